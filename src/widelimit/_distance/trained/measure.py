"""One measurement: draws the networks, and combines their samples.

f is a trained network, h its own linearisation, and g the same start under the limit's NTK. For any
statistic a of a law,

    a(f) − a(limit) = [a(f) − a(h)] + [a(h) − a(g)] + [a(g) − a(limit)].

Each bracket is estimated on coupled samples. Only the first needs training.
"""

import math
from typing import NamedTuple

import numpy as np

from widelimit._distance.trained import quantiles
from widelimit._distance.trained.effort import Counts, plan_counts, require_feasible
from widelimit._distance.trained.quantiles import GROUPS, Summary, summarise
from widelimit._distance.trained.results import TrainedDistance
from widelimit._finite.training.descent import Descent, require_in_range
from widelimit._finite.training.limit import Starts, TrainedLimit
from widelimit._finite.training.runs import Predictions, Trained, joined
from widelimit._finite.training.trainer import Trainer
from widelimit._support.checks import Array, Flags
from widelimit._support.errors import ConvergenceError
from widelimit._support.jackknife import standard_error
from widelimit._support.parallel import Runner
from widelimit._support.phrases import counted

# A variance below this share of the prior's is a difference of kernels that is mostly their error.
_LEAST_VARIANCE = 1e-10
# Below this share, the few slowest networks carry the distance, and a sample often misses them.
_SMALL_VARIANCE = 1e-4
_LEAST_SAMPLE_VARIANCE = 1e-20  # Below this share of a sample's mean square, it is rounding.
_LEAST_SURVIVORS = 8  # Groups of the jackknife that must keep a network.


class DivergedError(ConvergenceError):
    """Too few networks survived training to say anything of them."""


class Measured(NamedTuple):
    result: TrainedDistance
    caveats: list[str]  # What to warn of.
    is_floored: bool  # No test row has a variance left, so the distance means nothing.


def measure(
    trainer: Trainer,
    descent: Descent,
    effort: float,
    stream: np.random.SeedSequence,
    shape: tuple[int, ...] = (-1,),
) -> Measured:
    """The result's arrays over tests and outputs get this `shape`."""
    ensemble, runner = trainer.ensemble(descent), trainer.subject.runner
    require_feasible(ensemble, descent, effort, runner)
    recorder, starts = trainer.comparison(descent)
    counts, streams = plan_counts(ensemble, starts, descent, effort), stream.spawn(3)
    runs = joined(ensemble.records(recorder, True, counts.trained, streams[0], runner))
    kept, tests = ~runs.diverged, len(descent.x_test)
    if len(set(np.flatnonzero(kept) % GROUPS)) < _LEAST_SURVIVORS:
        raise DivergedError(
            f"{runs.diverged.sum():,} of {counts.trained:,} networks diverged, although "
            f"{trainer.kernel_name} is stable. Lower learning_rate, scale y down, or widen net."
        )
    finite, own = summarise(runs.outputs[:, None], kept), summarise(runs.own[:, :1])
    excess = _difference(finite, own)
    if starts is None:
        centre, variance = own.coefficients[..., 0], own.variance
        floor = _LEAST_SAMPLE_VARIANCE * np.mean(runs.own**2, axis=(0, 1)).ravel()
        limit_losses = runs.total_linear_loss / counts.trained
    else:
        linear = [Predictions(runs.own, runs.shared)]
        if counts.untrained:
            linear += ensemble.records(recorder, False, counts.untrained, streams[1], runner)
        excess = _with_linear_terms(excess, linear, starts, counts.starts, streams[2], runner)
        centre, variance, floor = _columns(starts.limit)
        limit_losses = starts.limit.losses
    units = np.sqrt(np.maximum(variance, floor))
    units[units == 0] = 1  # Both laws are then a point.
    distance = quantiles.root_mean_square(excess.coefficients / units[..., None])
    mean, spread = centre + excess.coefficients[..., 0], variance + excess.variance
    coupling = _squared_gaps(runs.outputs, runs.shared, kept)
    relative_coupling = np.sqrt((coupling / units**2).mean(axis=1))
    own_gap = np.sqrt((_squared_gaps(runs.outputs, runs.own, kept) / units**2)[0].mean())
    # Without a limit, the NTK's error is its spread about its own mean.
    offset = 0 if starts else ((runs.total_error / counts.trained) ** 2).sum()
    result = TrainedDistance(
        relative=distance.value,
        standard_error=distance.standard_error,
        lower=distance.lower,
        upper=distance.upper,
        mean=mean[0].reshape(shape),
        mean_error=standard_error(mean).reshape(shape),
        variance=np.maximum(spread[0], 0).reshape(shape),
        variance_error=standard_error(spread).reshape(shape),
        limit_mean=centre[0].reshape(shape),
        limit_variance=variance[0].reshape(shape),
        coupling=float(relative_coupling[0]),
        coupling_error=float(standard_error(relative_coupling)),
        row_coupling=np.sqrt(coupling[0]).reshape(shape),
        row_coupling_error=standard_error(np.sqrt(coupling)).reshape(shape),
        linearisation_gap=float(own_gap),
        ntk_error=math.sqrt(max(runs.errors.mean() - offset, 0)),
        ntk_drift=math.sqrt(runs.drifts[kept].mean()),
        loss=runs.total_loss / kept.sum(),
        limit_loss=limit_losses,
        loss_curves=runs.curves,
        networks=counts.trained,
        diverged=int(runs.diverged.sum()),
        steps=descent.steps,
        learning_rate=descent.learning_rate,
        compared_with="limit" if starts else "linearisation",
        method=_method(runs, counts),
    )
    require_in_range(distance.upper, result.variance_error, result.loss, result.ntk_drift, own_gap)
    fitted = (variance[0] < floor).reshape(tests, -1).any(axis=1)
    small = variance[0] < floor * (_SMALL_VARIANCE / _LEAST_VARIANCE if starts else 1)
    nearly = small.reshape(tests, -1).any(axis=1) & ~fitted
    caveats = _caveats(runs, starts is not None) + _variance_caveats(descent, fitted, nearly)
    return Measured(result, caveats, is_floored=bool(fitted.all()))


def _difference(first: Summary, second: Summary) -> Summary:
    return Summary(*map(np.subtract, first, second))


def _with_linear_terms(
    excess: Summary,
    linear: list[Predictions],
    starts: Starts,
    draws: int,
    stream: np.random.SeedSequence,
    runner: Runner,
) -> Summary:
    """Adds a(h) − a(g), and a(g) − a(limit)."""
    own, shared = (summarise(np.concatenate(each)) for each in zip(*linear, strict=True))
    shifts, coupled = starts.sample(draws, stream, runner)
    if coupled is None:
        limit = quantiles.gaussian_summary(starts.limit.variance, draws * starts.values)
    else:
        limit = summarise(coupled)
    last = _difference(summarise(shifts), limit)
    last.coefficients[..., ::2] = 0  # The law of g is symmetric about the limit's mean.
    outputs = starts.limit.mean.shape[1]
    terms = zip(excess, _difference(own, shared), last, strict=True)
    return Summary(*(a + b + np.repeat(c, outputs, axis=1) for a, b, c in terms))


def _columns(limit: TrainedLimit) -> tuple[Array, Array, Array]:
    """Its mean, its variance, and the least variance to trust, at each test and output."""
    outputs = limit.mean.shape[1]
    variance, prior = np.repeat([limit.variance, limit.prior_variance], outputs, axis=1)
    return limit.mean.reshape(1, -1), variance[None], _LEAST_VARIANCE * prior


def _squared_gaps(outputs: Array, predictions: Array, kept: Flags) -> Array:
    return quantiles.means((outputs - predictions[:, 0]).reshape(len(outputs), -1) ** 2, kept)


def _method(runs: Trained, counts: Counts) -> str:
    method = f"An estimate from {counts.trained:,} trained networks, "
    if counts.starts:
        method += (
            f"{counts.untrained:,} more that were only linearised, and {counts.starts:,} draws of "
            "initial outputs, against the limit after the same steps."
        )
    else:
        method += "against their own linearisations."
    if diverged := runs.diverged.sum():
        method += f" It leaves out {counted(diverged, 'network')} that diverged."
    if unstable := runs.unstable.sum():
        method += (
            f" In {counted(unstable, 'linearisation')}, modes that would diverge were taken as "
            "fitted."
        )
    return method


def _caveats(runs: Trained, has_limit: bool) -> list[str]:
    caveats, networks = [], len(runs.diverged)
    if diverged := runs.diverged.sum():
        caveats.append(
            f"{diverged:,} of {networks:,} networks diverged, and the result describes only the "
            "others. Lower learning_rate, scale y down, or widen net."
        )
    if not has_limit and (unstable := runs.unstable.sum()):
        caveats.append(
            f"The linearisations of {unstable:,} of {networks:,} networks would diverge, so their "
            "unstable modes were taken as fitted. Lower learning_rate."
        )
    return caveats


def _variance_caveats(descent: Descent, fitted: Flags, nearly: Flags) -> list[str]:
    """For the test rows at which training leaves no variance, or little."""
    trained = {row.tobytes() for row in descent.x}
    are_trained = all(row.tobytes() in trained for row in descent.x_test[fitted | nearly])
    remedy = "Leave the training rows out of x_test." if are_trained else "Take fewer steps."
    caveats = []
    if fitted.any():
        caveats.append(
            f"At {counted(int(fitted.sum()), 'test row')} training leaves no variance to divide "
            f"by, so distances there are relative to a floor. {remedy}"
        )
    if nearly.any():
        caveats.append(
            f"At {counted(int(nearly.sum()), 'test row')} the limit keeps under "
            f"{_SMALL_VARIANCE:g} of its variance. A few slow networks then carry the distance, so "
            f"it and its interval may be too low. {remedy}"
        )
    return caveats
