"""Which runs to make at one width. The choice depends only on the losses, so a rerun repeats it."""

import itertools
import math
from collections.abc import Iterator
from typing import TypeAlias

import numpy as np

from widelimit._distance.transfer.minimum import Curve, Losses

Round: TypeAlias = list[tuple[float, int]]  # The rate and repeat of runs that can go side by side.

_LEAST_GRID = 5  # Rates. The curve has about as many parameters.
_BRACKET = 2.0  # The ratio of neighbouring rates at which one seed has done what it can.
_FINEST = 1.1  # The ratio of rates that nobody needs to tell apart.
_NEIGHBOURS = 2  # On each side of the best rate, which are repeated with every seed.
_EXTRA_RATES = 2  # With every seed. Three seeds and four decades then take at most 25 runs.


def search(losses: Losses, least: float, most: float, seeds: int) -> Iterator[Round]:
    """Yields rounds of runs. The caller adds each round's results to `losses` before the next."""
    yield [(rate, 0) for rate in _first_grid(least, most)]
    while True:
        curve = Curve.of(losses)
        if np.isinf(curve.means).all():
            return
        gaps = [pair for pair in itertools.pairwise(_near_best(curve, 1)) if _is_wide(*pair)]
        if not gaps:
            break
        yield [(_between(*pair), 0) for pair in gaps]

    budget = len(losses) + (2 * _NEIGHBOURS + 1) * (seeds - 1) + _EXTRA_RATES * max(seeds, 3)
    if seeds > 1:
        trial = [rate for rate in _near_best(curve, 1) if math.isfinite(losses[rate, 0])]
        yield [(rate, 1) for rate in trial]
        if all(losses[rate, 1] == losses[rate, 0] for rate in trial):
            seeds = 1  # The training ignores the seed, so the runs are better spent on new rates.
            for rate in trial:
                del losses[rate, 1]
            budget -= len(trial)
    while (wanted := _refinement(losses, seeds)) and len(losses) + len(wanted) <= budget:
        yield wanted


def _refinement(losses: Losses, seeds: int) -> Round:
    """The repeats that the best rates lack; or else a new rate where the minimum is likeliest."""
    curve = Curve.of(losses)
    stable = curve.rates[np.isfinite(curve.means)]
    near = [rate for rate in _near_best(curve, _NEIGHBOURS) if rate in stable]
    if missing := [run for run in itertools.product(near, range(seeds)) if run not in losses]:
        return missing
    if curve.outcome() != "found":
        return []
    gap = curve.fit(curve.means)[0].reshape(len(curve.rates) - 1, -1).sum(axis=1).argmax()
    low, high = curve.rates[gap : gap + 2].tolist()
    return [(_between(low, high), k) for k in range(seeds)] if high > _FINEST * low else []


def _first_grid(least: float, most: float) -> list[float]:
    """Powers of ten, so that a search over other `rates` finds most of its runs in the journal."""
    powers = (
        float(f"1e{k}") for k in range(math.ceil(math.log10(least)), int(math.log10(most)) + 1)
    )
    grid = [
        least,
        *(rate for rate in powers if _is_wide(least, rate) and _is_wide(rate, most)),
        most,
    ]
    while len(grid) < _LEAST_GRID:
        widest = max(itertools.pairwise(grid), key=lambda pair: pair[1] / pair[0])
        grid = sorted([*grid, _between(*widest)])
    return grid


def _near_best(curve: Curve, neighbours: int) -> list[float]:
    best = int(curve.means.argmin())
    return curve.rates[max(best - neighbours, 0) : best + neighbours + 1].tolist()


def _is_wide(low: float, high: float) -> bool:
    return high > _BRACKET * low


def _between(low: float, high: float) -> float:
    """The geometric mean to three digits, which every machine rounds alike."""
    return float(f"{math.sqrt(low) * math.sqrt(high):.3g}")
