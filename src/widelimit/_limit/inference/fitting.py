"""Checks, tunes and fits a regressor or a classifier, for the command and the estimators alike."""

import contextlib
import dataclasses
from collections.abc import Collection, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from widelimit._limit.inference.calibration import rare_classes, sparsely_held_out
from widelimit._limit.inference.choice import Choice, choose_network
from widelimit._limit.inference.gaussian_process import Posterior, conditioned, sparsely_conditioned
from widelimit._limit.inference.inducing import (
    Inducing,
    inducing_inputs,
    memory_needed,
    require_room,
    spectrum_of,
)
from widelimit._limit.inference.learners import Classifier, GroupedRegressor, Regressor
from widelimit._limit.inference.remainder import missed_variances, noise_variances
from widelimit._limit.inference.scale_and_noise import (
    Group,
    exact_modes,
    likeliest_groups,
    sparse_modes,
)
from widelimit._limit.inference.sparse_system import least_noise
from widelimit._limit.inference.training import KERNELS, Rows, checked_rows, labelled_rows, merged
from widelimit._limit.kernels import kernel_matrices
from widelimit._networks import Network
from widelimit._support import checks, memory
from widelimit._support.checks import Array
from widelimit._support.constancy import is_constant
from widelimit._support.errors import FloatRangeError, InputError, ResourceError, warn_accuracy
from widelimit._support.parallel import Runner
from widelimit._support.phrases import option

USUAL_INDUCING = 2000
_FEWEST_INDUCING = 125
_MOST_TYPICAL_WEIGHT = 5


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class Settings:
    """Marginal likelihood chooses each target's scale, and its noise unless that is given."""

    kernel: str = "nngp"
    noise_variance: ArrayLike | None = None
    inducing: Inducing = None
    tune: bool = False
    kept: Collection[str] = ()  # The network's settings that tuning must leave alone.


class _Problem(NamedTuple):
    """The rows' targets are y in standard units: y = offset + unit × targets."""

    net: Network
    rows: Rows
    offset: Array
    unit: Array
    labels: bool  # One-hot labels share their scale and their noise.
    settings: Settings
    runner: Runner


class _Part(NamedTuple):
    """The fit of one group of targets. The last two fields are as in `Regressor`."""

    group: Group
    posterior: Posterior
    noise: Array | None = None
    missed: Array | None = None


def fit_regressor(
    net: Network,
    x: ArrayLike,
    y: ArrayLike,
    settings: Settings,
    runner: Runner,
    weights: ArrayLike | None = None,
) -> tuple[Choice, Regressor | GroupedRegressor]:
    """The network in use, and the posterior of the centred targets on its inputs."""
    rows = checked_rows(net, x, y, weights)
    y = rows.targets.reshape(-1, *rows.target_shape)
    # A power of two scales exactly, and keeps sums and squares in range.
    exponent = np.frexp(np.abs(y).max(axis=0))[1]
    scaled, constant = np.ldexp(y, -exponent), is_constant(y)
    mean = np.average(scaled, axis=0, weights=rows.weights)
    variance = np.average(np.square(scaled - mean), axis=0, weights=rows.weights)
    deviation = np.where(constant, 1, np.sqrt(variance))
    targets = np.where(constant, 0, (scaled - mean) / deviation).reshape(len(y), -1)
    offset, unit = np.ldexp(mean, exponent), np.where(constant, 1, np.ldexp(deviation, exponent))
    rows = dataclasses.replace(rows, targets=targets)
    choice, parts, columns = _fit(_Problem(net, rows, offset, unit, False, settings, runner))
    if len(parts) == 1:
        return choice, parts[0]
    return choice, GroupedRegressor(tuple(parts), np.argsort(columns))


def fit_classifier(
    net: Network,
    x: ArrayLike,
    labels: ArrayLike,
    settings: Settings,
    runner: Runner,
    weights: ArrayLike | None = None,
) -> tuple[Choice, Classifier]:
    """The prior mean of a class's score is its share of the rows."""
    classes, rows = labelled_rows(net, x, labels, weights)
    if settings.noise_variance is not None:
        checks.real(settings.noise_variance, "noise_variance", minimum=0)
    shares, unit = np.average(rows.targets, axis=0, weights=rows.weights), np.ones(len(classes))
    centred = dataclasses.replace(rows, targets=rows.targets - shares)
    choice, (scores,), _ = _fit(_Problem(net, centred, shares, unit, True, settings, runner))
    held_out = None
    if scores.inducing is not None:
        rows = dataclasses.replace(rows, x=choice.inputs(rows.x))
        held_out = sparsely_held_out(scores.posterior, rows, shares, scores.scale[0], runner)
    classifier = Classifier(classes, scores, held_out, rare_classes(rows))
    if classifier.rare:  # Every prediction will need it.
        classifier.calibration(runner)
    return choice, classifier


def _fit(problem: _Problem) -> tuple[Choice, list[Regressor], NDArray[np.intp]]:
    """The regressors, and the columns that they take. Every refusal comes before the search."""
    net, rows, _, unit, labels, settings, runner = problem
    checks.one_of(settings.kernel, "kernel", KERNELS)
    given = settings.noise_variance
    noise = None if given is None else _relative_noise(given, unit)
    if noise is None and (typical := np.median(rows.all_weights)) > _MOST_TYPICAL_WEIGHT:
        warn_accuracy(
            f"A typical sample_weight is {typical:.3g}, and counts as that many copies of its row, "
            "so the fit may follow the noise. If the weights are relative, divide them by their "
            "mean."
        )
    inputs, choice = _inducing_unless_exact(problem), Choice(net)
    if settings.tune:
        choice = choose_network(
            net, rows, runner, kernel=settings.kernel, kept=settings.kept, labels=labels
        )
    rows = dataclasses.replace(rows, x=choice.inputs(rows.x))
    problem = problem._replace(net=choice.net, rows=rows)
    if inputs is None:
        parts = list(_exact_parts(problem, noise, choice.least_ratio))
    else:
        parts = list(_sparse_parts(problem, choice.inputs(inputs), noise, choice.least_ratio))
    columns = np.concatenate([part.group.columns for part in parts])
    return choice, [_regressor(part, problem) for part in parts], columns


def _regressor(part: _Part, problem: _Problem) -> Regressor:
    # A single target has no axis of columns, and its predictions have none either.
    shape = part.group.columns.shape if problem.rows.target_shape else ()
    offset, unit = (
        np.reshape(each, -1)[part.group.columns].reshape(shape)
        for each in (problem.offset, problem.unit)
    )
    with np.errstate(over="ignore"):
        scale = unit * part.group.amplitudes.reshape(shape)
    if not np.isfinite(scale).all():
        raise FloatRangeError("y is too large for this kernel in float64. Scale y down.")
    if part.noise is None or part.missed is None:
        return Regressor(part.posterior, offset, scale)
    return Regressor(
        part.posterior, offset, scale, part.noise.reshape(shape), part.missed.reshape(shape)
    )


def _inducing_unless_exact(problem: _Problem) -> Array | None:
    """The inducing inputs of a sparse fit, or None if the fit is to be exact."""
    net, rows, runner = problem.net, problem.rows, problem.runner
    inducing = problem.settings.inducing
    if (inputs := inducing_inputs(net, rows, inducing)) is not None:
        require_room(len(inputs), runner)
        return inputs
    data = merged(net, rows)
    if inducing is None:
        with contextlib.suppress(ResourceError):
            data.require_room(1.1)
            return None
        count = USUAL_INDUCING
        while count > _FEWEST_INDUCING and not memory.fits(memory_needed(count, runner)):
            count //= 2
        if (inputs := inducing_inputs(net, rows, count)) is not None:
            warn_accuracy(
                f"An exact fit on {len(data.x):,} distinct rows would not fit in memory, so this "
                f"is the sparse approximation, with {count:,} inducing rows. For another "
                f"number, give {option('inducing', 'N')}."
            )
            return inputs
    data.require_room(1.1, "Use fewer inducing rows.")
    return None


def _exact_parts(problem: _Problem, noise: Array | None, least_ratio: float) -> Iterator[_Part]:
    net, rows, kernel, runner = problem.net, problem.rows, problem.settings.kernel, problem.runner
    data = merged(net, rows)
    (matrix,) = kernel_matrices(net, data.x, None, (kernel,), runner)
    modes = exact_modes(matrix, data, rows, runner)
    groups = likeliest_groups(
        modes, matrix.size, noise=noise, least_ratio=least_ratio, pooled=problem.labels
    )
    data.require_room(len(groups) - 1)
    for group in groups:
        own = merged(net, _of_group(rows, group))
        factor = matrix if group is groups[-1] else matrix.copy()
        yield _Part(group, conditioned(net, kernel, factor, own, float(group.ratio), runner))


def _sparse_parts(
    problem: _Problem, inputs: Array, noise: Array | None, least_ratio: float
) -> Iterator[_Part]:
    """What the inducing inputs miss acts on the fit as more noise, so a quantity's given noise is
    only a floor. A classifier states no deviation, so it need not tell the two apart."""
    net, kernel, labels = problem.net, problem.settings.kernel, problem.labels
    spectrum = spectrum_of(net, kernel, problem.rows, inputs, problem.runner)
    fixed, floor = (noise, None) if labels else (None, noise)
    groups = likeliest_groups(
        sparse_modes(spectrum),
        len(inputs),
        noise=fixed,
        least_noise=floor,
        least_ratio=least_ratio,
        pooled=labels,
    )
    for group in groups:
        rows = _of_group(problem.rows, group)
        own = dataclasses.replace(
            spectrum,
            products=spectrum.products[:, group.columns],
            squares=spectrum.squares[group.columns],
            sizes=spectrum.sizes[group.columns] / group.amplitudes,
        )
        ridge = float(max(group.ratio, least_noise(spectrum) if fixed is None else 0))
        fitted = sparsely_conditioned(net, kernel, own, rows, ridge)
        if labels:
            yield _Part(group, fitted)
            continue
        if noise is None:
            true_noise = noise_variances(fitted.predict, net, rows, own, ridge, problem.runner)
        else:
            true_noise = noise[group.columns] / np.square(group.amplitudes)
        yield _Part(group, fitted, true_noise, missed_variances(rows, own, ridge, true_noise))


def _of_group(rows: Rows, group: Group) -> Rows:
    targets = rows.targets[:, group.columns] / group.amplitudes
    shape = group.columns.shape if rows.target_shape else ()
    return dataclasses.replace(rows, targets=targets, target_shape=shape)


def _relative_noise(noise_variance: ArrayLike, unit: Array) -> Array:
    """Each target's noise variance over the square of its `unit`."""
    if np.ndim(noise_variance) == 0:
        noise_variance = checks.real(noise_variance, "noise_variance", minimum=0)
    noise = checks.finite_array(noise_variance, "noise_variance").reshape(-1)
    if len(noise) not in (1, unit.size) or noise.min() < 0:
        raise InputError(
            f"noise_variance must be at least 0, as one number or one for each of the {unit.size} "
            f"target(s); got {noise_variance!r}."
        )
    with np.errstate(over="ignore"):
        relative = np.square(np.sqrt(noise) / unit)
    if relative.max() > 1e200:
        raise FloatRangeError(
            f"{option('noise_variance')} is over 1e200 times the variance of y. Lower it."
        )
    return relative
