"""An upper confidence limit from the heat path, within a budget. Any plan gives a valid bound."""

import functools
import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import special

from widelimit._distance.joint.heat_path import BANDS, MIDDLES, HeatPath, Schedule
from widelimit._support.checks import Array
from widelimit._support.parallel import Runner, spans

_FREE_SHARE = 0.02  # Of the budget. It is spent twice: on the pilot, and on the bound.
_TUNING_SHARE = 0.08
_FREE_RANGE = 12, 512  # Networks without chains.
_NEGLIGIBLE = 0.02  # A band that is shorter than this share of the estimate needs no chains.

# Tuning starts from the step 2·(s/λ₁)^0.42, fitted to ReLU networks on wine and MNIST.
_STEP_FACTOR = 2.0
_STEP_POWER = 0.42
_TUNED_EVERY = 4  # Bands. The step is smooth in the noise, so the others are interpolated.
_TUNING_RANGE = 10, 40  # Transitions.
_TUNING_STEPS = 8
# Rejections repeat a state, which costs more here than in a posterior mean. So the tuned step is
# cut, and cut again for longer trajectories, since each kink crossed adds to the energy's error.
_CAUTION = 0.75
_LENGTH_POWER = 0.25
_ANGLE = 1.4  # Of a trajectory.
_LARGEST_STEP = 0.5
_MOST_STEPS = 24

# The forecast, fitted on the same networks.
_CORRELATION = 0.3  # Of v at lag 1. It falls as the square of the lag.
_DETOUR = 1.5  # The path's length over the distance, with perfect chains.
_SHAPES = [
    (transitions, lag)
    for transitions in (3, 4, 5, 6, 8, 12, 16, 24, 32, 48, 64)
    for lag in (2, 4, 6, 8, 12, 16, 24, 32)
    if lag < transitions
]
_COUNTS = np.unique(np.geomspace(2, 1e6, 80).round())


class HeatPlan(NamedTuple):
    chains: dict[int, tuple[Schedule, int]]  # For some bands, how chains run and how many.
    free_networks: int  # For the other pieces of the path.
    free_squares: Array  # The pilot's mean of `HeatPath.without_chains`.
    forecast: float  # Of the bound.


def plan_heat(
    path: HeatPath, estimate: float, budget: float, stream: np.random.SeedSequence, runner: Runner
) -> HeatPlan:
    """For `budget` nanoseconds, and a distance near `estimate` in the eigenbasis's unit."""
    count = int(np.clip(_FREE_SHARE * budget / path.free_nanoseconds, *_FREE_RANGE))
    squares = free_squares(path, count, stream, runner).mean(axis=0)
    lengths = np.sqrt(squares)
    (bands,) = np.nonzero(lengths[:BANDS] > _NEGLIGIBLE * estimate)
    if not len(bands):
        return HeatPlan({}, count, squares, lengths.sum())
    steps = _tuned_steps(path, bands, _TUNING_SHARE * budget, stream, runner)
    floor = min(_DETOUR * estimate / lengths.sum(), 1) ** 2
    options = [
        _options(path, int(band), step, floor) for band, step in zip(bands, steps, strict=True)
    ]
    shares, costs = map(np.array, zip(*options, strict=True))
    left = (1 - _TUNING_SHARE - 2 * _FREE_SHARE) * budget
    chosen = _cheapest_gains(shares * lengths[bands, None], costs, left)

    chains = {}
    for band, step, share, option in zip(bands, steps, shares, chosen, strict=True):
        lengths[band] *= share[option]
        if option:
            shape, number = divmod(option - 1, len(_COUNTS))
            chains[int(band)] = Schedule(step, _steps(step), *_SHAPES[shape]), int(_COUNTS[number])
    return HeatPlan(chains, count, squares, lengths.sum())


def heat_bound(
    path: HeatPath, plan: HeatPlan, risk: float, stream: np.random.SeedSequence, runner: Runner
) -> float:
    """In the eigenbasis's unit. It fails with about this `risk`, and is infinite after overflow."""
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
    return upper_limit(free, {band: np.array(each) for band, each in found.items()}, plan, risk)


def upper_limit(free: Array, chained: dict[int, Array], plan: HeatPlan, risk: float) -> float:
    """From estimates of the squared lengths: `free` for every piece, `chained` for some bands."""
    if not all(np.isfinite(each).all() for each in (free, *chained.values())):
        return math.inf
    # For any q > 0, (Σ √u)² ≤ Σ q · Σ u/q, which is linear in the estimates of u.
    is_free = ~np.isin(np.arange(free.shape[1]), list(chained))
    guesses = _guessed_lengths(plan.free_squares, chained)
    terms = [free[:, is_free] @ (1 / guesses[is_free])]
    terms += [each / guesses[band] for band, each in chained.items()]
    mean = sum(each.mean() for each in terms)
    error = math.sqrt(sum(each.var(ddof=1) / len(each) for each in terms))
    freedom = _degrees_of_freedom(guesses[list(chained)], [len(each) for each in chained.values()])
    limit = max(mean, 0) - special.stdtrit(freedom or len(free) - 1, risk) * error
    return math.sqrt(guesses.sum() * max(limit, 0))


def free_squares(
    path: HeatPath, count: int, stream: np.random.SeedSequence, runner: Runner
) -> Array:
    """`HeatPath.without_chains` of `count` networks."""
    generators = [np.random.default_rng(each) for each in stream.spawn(count)]
    return np.array(list(runner.map(path.without_chains, generators, "Networks on the heat path")))


def _steps(step: float) -> int:
    return min(round(_ANGLE / step), _MOST_STEPS)


def _tuned_steps(
    path: HeatPath,
    bands: NDArray[np.intp],
    budget: float,
    stream: np.random.SeedSequence,
    runner: Runner,
) -> Array:
    """Tunes a few bands on outputs of their own, and interpolates between them."""
    tuned = np.arange(bands[0] + 1, bands[-1] + 2, _TUNED_EVERY).clip(max=BANDS - 1)
    tune = functools.partial(_tune, path, budget / len(tuned))
    tasks = list(zip(tuned, stream.spawn(len(tuned)), strict=True))
    logs = np.log(list(runner.map(tune, tasks, "Tuning the chains")))
    trend = _STEP_POWER * MIDDLES
    offsets = logs - trend[tuned]
    # A step that is further above the trend than its neighbours' was probably lucky.
    if (is_small := logs < math.log(_LARGEST_STEP)).any():
        smoothed = np.convolve(np.pad(offsets[is_small], 1, "edge"), [1 / 3] * 3, "valid")
        offsets[is_small] = np.minimum(offsets[is_small], smoothed)
    steps = np.exp(np.interp(bands, tuned, offsets) + trend[bands])
    lengths = np.clip(_ANGLE / (_CAUTION * steps), _TUNING_STEPS, _MOST_STEPS)
    return np.minimum(_CAUTION * steps * (_TUNING_STEPS / lengths) ** _LENGTH_POWER, _LARGEST_STEP)


def _tune(path: HeatPath, budget: float, task: tuple[int, np.random.SeedSequence]) -> float:
    band, stream = task
    affordable = budget / path.transition_nanoseconds(band, _TUNING_STEPS)
    transitions = int(np.clip(affordable, *_TUNING_RANGE))
    count = int(np.clip(affordable / transitions, 1, max(path.together, 4)))
    guess = min(_STEP_FACTOR * math.exp(_STEP_POWER * MIDDLES[band]), _LARGEST_STEP)
    chain = Schedule(guess, _TUNING_STEPS, transitions, 0)
    return path.tuned_step(band, chain, count, np.random.default_rng(stream))


def _options(path: HeatPath, band: int, step: float, floor: float) -> tuple[Array, Array]:
    """For no chains, then each shape and count: the share of the length left, and the cost.

    `floor` is the share of the squared length that perfect chains would leave.
    """
    directions = path.directions(band)
    start, transition = (path.transition_nanoseconds(band, steps) for steps in (0, _steps(step)))
    shares, costs = [np.ones(1)], [np.zeros(1)]
    for transitions, least_lag in _SHAPES:
        lags = np.arange(least_lag, transitions + 1)
        pairs = transitions + 1 - lags
        mean = floor + _CORRELATION * np.average(1 / lags**2, weights=pairs)
        # From the noise of the states, from rejections, and from the differences between outputs.
        variance = (2 / pairs.sum() + 4 * mean / transitions) / directions
        variance += (mean - floor) / 2 / pairs.sum() + (1 + 8 / directions) * mean**2
        shares.append(np.sqrt(mean + np.sqrt(variance / _COUNTS)))
        costs.append(_COUNTS * (transitions * transition + start))
    return np.concatenate(shares), np.concatenate(costs)


def _cheapest_gains(lengths: Array, costs: Array, budget: float) -> NDArray[np.intp]:
    """One option in each row, with the least total length within the budget.

    It bisects the price of a nanosecond, at which every row minimises its length plus its cost.
    """
    low, high = lengths.max() / budget * 1e-9, lengths.max() / budget * 1e3
    for _ in range(30):
        price = math.sqrt(low * high)
        chosen = np.argmin(lengths + price * costs, axis=1)
        is_affordable = np.take_along_axis(costs, chosen[:, None], 1).sum() <= budget
        low, high = (low, price) if is_affordable else (price, high)
    return np.argmin(lengths + high * costs, axis=1)


def _run(path: HeatPath, task: tuple[int, Schedule, int, np.random.SeedSequence]) -> Array:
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


def _degrees_of_freedom(deviations: Array, sizes: list[int]) -> float:
    """Satterthwaite's, for samples whose deviations are in these proportions. 0 for no samples.

    The samples' own deviations would serve worse. The terms are skewed upwards, so they would
    widen only those limits that an outlier has already raised.
    """
    if not sizes:
        return 0.0
    variances = np.square(deviations / deviations.max()) / sizes
    return float(variances.sum() ** 2 / (variances**2 / np.subtract(sizes, 1)).sum())
