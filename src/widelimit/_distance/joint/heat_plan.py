"""Shares a budget among the heat path's bands of noise. Any plan gives a valid bound."""

import dataclasses
import functools
import math

import numpy as np
from numpy.typing import NDArray

from widelimit._distance.joint.heat_path import BANDS, MIDDLES, Chain, HeatPath
from widelimit._support.checks import Array
from widelimit._support.parallel import Runner

_FREE_SHARE, _TUNING_SHARE = 0.02, 0.08  # Of the budget. The first is spent twice.
_LEAST_FREE, _MOST_FREE = 12, 512
_NEGLIGIBLE = 0.02  # A band that is shorter than this share of the estimate needs no chains.

# Tuning starts from the step 2·(s/λ₁)^0.42, fitted to ReLU networks on wine and MNIST.
_STEP_FACTOR, _STEP_POWER = 2.0, 0.42
_TUNED_EVERY, _LEAST_TUNING, _MOST_TUNING, _TUNING_STEPS = 4, 10, 40, 8
# Rejections repeat a state, which costs more here than in a posterior mean. So the tuned step is
# cut, and cut again for longer trajectories, since each kink crossed adds to the energy's error.
_CAUTION, _LENGTH_POWER = 0.75, 0.25
_ANGLE, _LARGEST_STEP, _MOST_STEPS = 1.4, 0.5, 24

# The forecast, fitted on the same networks. The correlation of v at lag l is 0.3/l², and
# with perfect chains the path is 1.5 times the distance.
_CORRELATION, _DECAY, _DETOUR = 0.3, 2.0, 1.5
_SHAPES = [
    (transitions, lag)
    for transitions in (3, 4, 5, 6, 8, 12, 16, 24, 32, 48, 64)
    for lag in (2, 4, 6, 8, 12, 16, 24, 32)
    if lag < transitions
]
_COUNTS = np.unique(np.geomspace(2, 1e6, 80).round())


@dataclasses.dataclass(frozen=True)
class HeatPlan:
    chains: dict[int, tuple[Chain, int]]  # For some bands, how chains run and how many.
    free_networks: int  # For the other pieces of the path.
    free_squares: Array  # The pilot's mean of `HeatPath.without_chains`.
    forecast: float  # Of the bound.


def plan_heat(
    path: HeatPath, estimate: float, budget: float, stream: np.random.SeedSequence, runner: Runner
) -> HeatPlan:
    """For `budget` nanoseconds, and a distance near `estimate` in the eigenbasis's unit."""
    count = int(np.clip(_FREE_SHARE * budget / path.free_nanoseconds, _LEAST_FREE, _MOST_FREE))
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
            chains[int(band)] = Chain(step, _steps(step), *_SHAPES[shape]), int(_COUNTS[number])
    return HeatPlan(chains, count, squares, lengths.sum())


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
    transitions = int(np.clip(affordable, _LEAST_TUNING, _MOST_TUNING))
    count = int(np.clip(affordable / transitions, 1, max(path.together, 4)))
    guess = min(_STEP_FACTOR * math.exp(_STEP_POWER * MIDDLES[band]), _LARGEST_STEP)
    chain = Chain(guess, _TUNING_STEPS, transitions, 0)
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
        mean = floor + _CORRELATION * np.average(lags**-_DECAY, weights=pairs)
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
