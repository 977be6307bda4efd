"""Which runs to make at one width. The choice depends only on the losses, so a rerun repeats it."""

import itertools
import math
from collections.abc import Iterator
from typing import TypeAlias

import numpy as np

from widelimit._distance.transfer.minimum import LossCurve, Losses
from widelimit._support.estimate import CONFIDENCE

Round: TypeAlias = list[tuple[float, int]]  # The rate and repeat of runs that can go side by side.

_LEAST_GRID = 5  # Rates. The curve has about as many parameters.
_BRACKET = 2.0  # The ratio of neighbouring rates at which one seed has done what it can.
_FINEST = 1.1  # The ratio of rates that nobody needs to tell apart.
_NEIGHBOURS = 2  # On each side of the best rate, which are repeated with every seed.
_RULED_OUT = (1 - CONFIDENCE) / 2  # The chance of the minimum in a gap that is not worth a run.


def search(losses: Losses, least: float, most: float, seeds: int) -> Iterator[Round]:
    """Yields rounds of runs. The caller adds each round's results to `losses` before the next."""
    yield [(rate, 0) for rate in _first_grid(least, most)]
    while True:
        curve = LossCurve.of(losses)
        if np.isinf(curve.means).all():
            return
        gaps = [pair for pair in itertools.pairwise(_near_best(curve, 1)) if _is_wide(*pair)]
        if not gaps:
            break
        yield [(_between(*pair), 0) for pair in gaps]

    # Three seeds and four decades take at most 25 runs. More seeds can resolve a finer grid.
    new_rates = {1: 6, 2: 3, 3: 2}.get(seeds, 4)
    budget = len(losses) + (2 * _NEIGHBOURS + 1) * (seeds - 1) + new_rates * seeds
    if seeds > 1:
        trial = _stable(curve, _near_best(curve, 1))
        yield [(rate, 1) for rate in trial]
        if all(losses[rate, 1] == losses[rate, 0] for rate in trial):
            seeds = 1  # The training ignores the seed, so the runs are better spent on new rates.
            for rate in trial:
                del losses[rate, 1]
            budget -= len(trial)
    while (wanted := _refinement(losses, seeds)) and len(losses) + len(wanted) <= budget:
        yield wanted


def _refinement(losses: Losses, seeds: int) -> Round:
    """The repeats that the best rates lack; or else a new rate where the minimum may be."""
    curve = LossCurve.of(losses)
    near = _stable(curve, _near_best(curve, _NEIGHBOURS))
    if missing := [run for run in itertools.product(near, range(seeds)) if run not in losses]:
        return missing
    steps = np.diff(np.log(curve.rates))
    if curve.outcome() != "found":
        # A valley can hide between two rates, as between slow learning and a plateau of noise.
        is_wide = steps > 2 * math.log(_BRACKET)
        means = np.nan_to_num(np.minimum(curve.means[1:], curve.means[:-1]))
        lowest = np.where(is_wide, means, np.inf).argmin()
        return [(_between(*curve.rates[lowest:][:2]), 0)] if is_wide.any() else []
    # What a gap adds to the deviation of the minimum's place.
    chances = curve.fitted[0].reshape(len(steps), -1).sum(axis=1)
    doubts = steps * np.sqrt(chances) * (steps > math.log(_FINEST)) * (chances > _RULED_OUT)
    rate = _between(*curve.rates[doubts.argmax() :][:2])
    return [(rate, repeat) for repeat in range(seeds) if doubts.any()]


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


def _near_best(curve: LossCurve, neighbours: int) -> list[float]:
    best = int(curve.means.argmin())
    return curve.rates[max(best - neighbours, 0) : best + neighbours + 1].tolist()


def _stable(curve: LossCurve, rates: list[float]) -> list[float]:
    return [rate for rate in rates if rate in curve.rates[np.isfinite(curve.means)]]


def _is_wide(low: float, high: float) -> bool:
    return high > _BRACKET * low


def _between(low: float, high: float) -> float:
    """The geometric mean to three digits, which every machine rounds alike."""
    return float(f"{math.sqrt(low) * math.sqrt(high):.3g}")
