"""Runs a plan for the heat path, and turns its estimates into an upper confidence limit."""

import functools
import math
from typing import NamedTuple

import numpy as np
from scipy import special

from widelimit._distance.joint.heat_path import Chain, HeatPath
from widelimit._distance.joint.heat_plan import HeatPlan, free_squares
from widelimit._support.checks import Array
from widelimit._support.parallel import Runner, spans

_DEGREE_FOUR = 5  # W² over ∫ u d log s, for a Hermite term of degree 4 and equal eigenvalues.


class HeatBound(NamedTuple):
    """In the eigenbasis's unit."""

    upper: float
    length: float  # Of the path, without the margin of confidence.
    estimate: float  # Of the distance, with no expansion in 1/width. Slow chains raise it.
    estimate_error: float


def heat_bound(
    path: HeatPath, plan: HeatPlan, risk: float, stream: np.random.SeedSequence, runner: Runner
) -> HeatBound:
    """A bound that fails with probability about `risk`. It is infinite if a network overflowed."""
    free = free_squares(path, plan.free_networks, stream, runner)
    tasks = [
        (band, chain, span.stop - span.start, stream.spawn(1)[0])
        for band, (chain, count) in plan.chains.items()
        for span in spans(count, path.together)
    ]
    found: dict[int, list[float]] = {band: [] for band in plan.chains}
    outcomes = runner.map(functools.partial(_run, path), tasks, "Chains on the heat path")
    for (band, *_), outcome in zip(tasks, outcomes, strict=True):
        found[band].extend(outcome)
    chained = {band: np.array(each) for band, each in found.items()}
    if not all(np.isfinite(each).all() for each in (free, *chained.values())):
        return HeatBound(math.inf, math.inf, math.inf, math.inf)

    # For any q > 0, (Σ √u)² ≤ Σ q · Σ u/q, which is linear in the estimates of u.
    is_free = ~np.isin(np.arange(free.shape[1]), list(chained))
    guesses = _guessed_lengths(plan.free_squares, chained)
    terms = [free[:, is_free] @ (1 / guesses[is_free])]
    terms += [each / guesses[band] for band, each in chained.items()]
    mean, error = _sum_of_means(terms)
    freedom = _degrees_of_freedom(guesses[list(chained)], [len(each) for each in chained.values()])
    limit = max(mean, 0) - special.stdtrit(freedom or len(free) - 1, risk) * error

    roots = [math.sqrt(max(each.mean(), 0)) for each in chained.values()]
    length = np.sqrt(free.mean(axis=0)[is_free]).sum() + sum(roots)
    square, square_error = _sum_of_means([free[:, is_free].sum(axis=1), *chained.values()])
    estimate = math.sqrt(_DEGREE_FOUR * max(square, 0))
    estimate_error = math.sqrt(estimate**2 + _DEGREE_FOUR * square_error) - estimate
    return HeatBound(math.sqrt(guesses.sum() * max(limit, 0)), length, estimate, estimate_error)


def _run(path: HeatPath, task: tuple[int, Chain, int, np.random.SeedSequence]) -> Array:
    band, chain, count, stream = task
    return path.with_chains(band, chain, count, np.random.default_rng(stream))


def _guessed_lengths(free_squares: Array, chained: dict[int, Array]) -> Array:
    """Each piece's length, guessed without its own estimates, whose luck would bias the bound.

    Chains are taken to shorten a band by as much as they shortened its neighbours.
    """
    bands = np.array(list(chained), dtype=int)
    highs = [max(each.mean(), 0) + each.std(ddof=1) / len(each) ** 0.5 for each in chained.values()]
    shares = np.sqrt(highs / free_squares[bands])
    weights = np.exp(-np.abs(bands - bands[:, None]) / 2) - np.eye(len(bands))
    guesses = np.sqrt(free_squares)
    if len(bands) > 1 and shares.all():
        guesses[bands] *= weights @ shares / weights.sum(axis=1)
    return guesses


def _sum_of_means(samples: list[Array]) -> tuple[float, float]:
    """Of independent samples, with its standard error."""
    variance = sum(each.var(ddof=1) / len(each) for each in samples)
    return sum(each.mean() for each in samples), math.sqrt(variance)


def _degrees_of_freedom(deviations: Array, sizes: list[int]) -> float:
    """Satterthwaite's, for samples whose deviations are in these proportions. 0 for no samples.

    The samples' own deviations would serve worse. The terms are skewed upwards, so they would
    widen only those limits that an outlier has already raised.
    """
    if not sizes:
        return 0.0
    variances = np.square(deviations / deviations.max()) / sizes
    return float(variances.sum() ** 2 / (variances**2 / np.subtract(sizes, 1)).sum())
