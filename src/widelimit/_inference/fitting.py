"""Fits regressors and classifiers with ready defaults: exactly, or sparsely on many rows."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from widelimit._inference.calibration import sparsely_held_out
from widelimit._inference.gaussian_process import Posterior, conditioned, sparsely_conditioned
from widelimit._inference.inducing import Inducing, inducing_inputs, memory_needed, spectrum_of
from widelimit._inference.learners import Classifier, GroupedRegressor, Regressor
from widelimit._inference.scale_and_noise import Group, exact_modes, likeliest_groups, sparse_modes
from widelimit._inference.sparse_system import least_noise
from widelimit._inference.training import (
    KERNELS,
    Rows,
    TrainingSet,
    checked_rows,
    labelled_rows,
    merged,
)
from widelimit._kernels import kernel_matrices
from widelimit._networks import Network
from widelimit._support import checks, memory
from widelimit._support.checks import Array
from widelimit._support.constancy import is_constant
from widelimit._support.errors import FloatRangeError, InputError, ResourceError, warn_accuracy
from widelimit._support.parallel import Runner

USUAL_INDUCING = 2000
_FEWEST_INDUCING = 125
_MOST_TYPICAL_WEIGHT = 5


class _Settings(NamedTuple):
    net: Network
    kernel: str
    noise_variance: ArrayLike | None
    inducing: Inducing
    runner: Runner
    least_ratio: float
    pooled: bool  # Whether the targets share their scale.


def fit_regressor(
    net: Network,
    x: ArrayLike,
    y: ArrayLike,
    runner: Runner,
    *,
    kernel: str = "nngp",
    noise_variance: ArrayLike | None = None,
    inducing: Inducing = None,
    weights: ArrayLike | None = None,
    least_ratio: float = 0.0,
) -> Regressor | GroupedRegressor:
    """The posterior of the centred targets.

    Marginal likelihood chooses each target's scale, and its noise unless `noise_variance` is given.
    A noise that it chooses is at least `least_ratio` times the kernel's mean diagonal.
    """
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
    settings = _Settings(net, kernel, noise_variance, inducing, runner, least_ratio, pooled=False)
    parts, columns = _fit(dataclasses.replace(rows, targets=targets), offset, unit, settings)
    return parts[0] if len(parts) == 1 else GroupedRegressor(tuple(parts), np.argsort(columns))


def fit_classifier(
    net: Network,
    x: ArrayLike,
    labels: ArrayLike,
    runner: Runner,
    *,
    kernel: str = "nngp",
    noise_variance: float | None = None,
    inducing: Inducing = None,
    weights: ArrayLike | None = None,
    least_ratio: float = 0.0,
) -> Classifier:
    """The options are those of `fit_regressor`."""
    classes, rows = labelled_rows(net, x, labels, weights)
    if noise_variance is not None:
        noise_variance = checks.real(noise_variance, "noise_variance", minimum=0)
    unit = np.ones(len(classes))
    settings = _Settings(net, kernel, noise_variance, inducing, runner, least_ratio, pooled=True)
    (scores,), _ = _fit(rows, unit / len(classes), unit, settings)
    if scores.inducing is None:
        return Classifier(classes, scores)
    held_out = sparsely_held_out(scores.posterior, rows, float(scores.scale[0]), runner)
    return Classifier(classes, scores, held_out)


def _fit(
    rows: Rows, offset: Array, unit: Array, settings: _Settings
) -> tuple[list[Regressor], NDArray[np.intp]]:
    """Regressors for y = offset + unit × the rows' targets, and the columns that they take."""
    checks.one_of(settings.kernel, "kernel", KERNELS)
    given = settings.noise_variance
    noise = None if given is None else _relative_noise(given, unit)
    if noise is None and (typical := np.median(rows.all_weights)) > _MOST_TYPICAL_WEIGHT:
        warn_accuracy(
            f"A typical sample_weight is {typical:.3g}, and counts as that many copies of its row, "
            "so the fit may follow the noise. If the weights are relative, divide them by their "
            "mean."
        )
    found = _exact_or_inducing(rows, settings)
    if isinstance(found, TrainingSet):
        fits = _exact_fits(rows, found, noise, settings)
    else:
        fits = _sparse_fits(rows, found, noise, settings)
    parts, columns = [], []
    for group, fitted in fits:
        # A single target has no axis of columns, and its predictions have none either.
        chosen: Any = group.columns if rows.target_shape else ...
        with np.errstate(over="ignore"):
            scale = unit[chosen] * (group.amplitudes if rows.target_shape else group.amplitudes[0])
        if not np.isfinite(scale).all():
            raise FloatRangeError("y is too large for this kernel in float64. Scale y down.")
        parts.append(Regressor(fitted, np.asarray(offset)[chosen], scale))
        columns.append(group.columns)
    return parts, np.concatenate(columns)


def _exact_or_inducing(rows: Rows, settings: _Settings) -> TrainingSet | Array:
    """The training set of an exact fit, or else the inducing inputs of a sparse one."""
    net, inducing = settings.net, settings.inducing
    if (inputs := inducing_inputs(net, rows, inducing)) is not None:
        return inputs
    data = merged(net, rows)
    if inducing is None:
        with contextlib.suppress(ResourceError):
            data.require_room(1.1)
            return data
        count = USUAL_INDUCING
        while count > _FEWEST_INDUCING and not memory.fits(memory_needed(count, settings.runner)):
            count //= 2
        if (inputs := inducing_inputs(net, rows, count)) is not None:
            warn_accuracy(
                f"An exact fit on {len(data.x):,} distinct rows would not fit in memory, so this "
                f"is the sparse approximation, with {count:,} inducing rows. For another "
                "number, give inducing=N."
            )
            return inputs
    data.require_room(1.1, "Use fewer inducing rows.")
    return data


def _exact_fits(
    rows: Rows, data: TrainingSet, noise: Array | None, settings: _Settings
) -> Iterator[tuple[Group, Posterior]]:
    net, kernel, runner = settings.net, settings.kernel, settings.runner
    (matrix,) = kernel_matrices(net, data.x, None, (kernel,), runner)
    modes = exact_modes(matrix, data.copies, rows)
    groups = likeliest_groups(modes, noise, matrix.size, settings.pooled, settings.least_ratio)
    data.require_room(len(groups) - 1)
    for group in groups:
        own = merged(net, _of_group(rows, group))
        factor = matrix if group is groups[-1] else matrix.copy()
        yield group, conditioned(net, kernel, factor, own, float(group.ratio), runner)


def _sparse_fits(
    rows: Rows, inputs: Array, noise: Array | None, settings: _Settings
) -> Iterator[tuple[Group, Posterior]]:
    net, kernel = settings.net, settings.kernel
    spectrum = spectrum_of(net, kernel, rows, inputs, settings.runner)
    modes = sparse_modes(spectrum)
    for group in likeliest_groups(modes, noise, len(inputs), settings.pooled, settings.least_ratio):
        own = dataclasses.replace(
            spectrum,
            products=spectrum.products[:, group.columns],
            squares=spectrum.squares[group.columns],
            sizes=spectrum.sizes[group.columns] / group.amplitudes,
        )
        ratio = float(max(group.ratio, least_noise(spectrum) if noise is None else 0))
        yield group, sparsely_conditioned(net, kernel, own, _of_group(rows, group), ratio)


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
        raise FloatRangeError("noise_variance is over 1e200 times the variance of y. Lower it.")
    return relative
