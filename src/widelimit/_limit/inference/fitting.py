"""The one pipeline of the command and the estimators: it checks, tunes and fits."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from widelimit._limit.inference import calibration, remainder, scale_and_noise, sparse
from widelimit._limit.inference.choice import Choice, Settings, choose_network
from widelimit._limit.inference.gaussian_process import conditioned, sparsely_conditioned
from widelimit._limit.inference.learners import Classifier, GroupedRegressor, Regressor
from widelimit._limit.inference.scale_and_noise import likeliest_groups
from widelimit._limit.inference.sparse import Spectrum
from widelimit._limit.inference.system import TOO_LARGE
from widelimit._limit.inference.training import KERNELS, Indices, Rows, checked_rows, merged
from widelimit._limit.kernels import kernel_matrices
from widelimit._networks import Network
from widelimit._support import checks, memory
from widelimit._support.checks import Array
from widelimit._support.errors import FloatRangeError, InputError, ResourceError, warn_accuracy
from widelimit._support.floats import is_constant
from widelimit._support.parallel import Runner
from widelimit._support.phrases import option

_MOST_EXACT_ROWS = 20_000  # Their kernel takes 3.2 GB, and its factor about a minute.
_USUAL_INDUCING = 2000  # A million rows then take under two minutes.
_FEWEST_INDUCING = 125  # The usual number is halved until it fits in memory, but not below this.
_MOST_TYPICAL_WEIGHT = 5  # Larger weights are more likely relative ones than counts.
_MOST_NOISE = 1e200  # Relative to a target's variance. More would overflow in the fit.


class Fit(NamedTuple):
    model: GroupedRegressor | Classifier  # It takes `choice.inputs(x)`.
    choice: Choice
    inducing: int | None  # The number in use.


def fit(
    net: Network,
    x: ArrayLike,
    y: ArrayLike,
    settings: Settings,
    runner: Runner,
    weights: ArrayLike | None = None,
) -> Fit:
    """The posterior of the centred targets. Every refusal comes before the search for a network."""
    if settings.classify:
        classes, codes = np.unique(np.asarray(y), return_inverse=True)
        used, given = _one_hot(checked_rows(net, x, codes, weights))
        offset, unit = np.average(given.targets, axis=0, weights=given.weights), np.ones(len(used))
        targets = given.targets - offset
    else:
        given = checked_rows(net, x, y, weights)
        offset, unit, targets = _standardised(given)
    rows = dataclasses.replace(given, targets=targets, target_shape=unit.shape)
    checks.one_of(settings.kernel, "kernel", KERNELS)
    noise = _relative_noise(settings, unit)
    if noise is None and (typical := np.median(rows.weights)) > _MOST_TYPICAL_WEIGHT:
        warn_accuracy(
            f"A typical sample_weight is {typical:.3g}, and counts as that many copies of its row, "
            "so the fit may follow the noise. If the weights are relative, divide them by their "
            "mean."
        )
    inputs, choice = _inducing_unless_exact(net, rows, settings, runner), Choice(net)
    if settings.tune:
        choice = choose_network(net, rows, settings, runner)
    rows = dataclasses.replace(rows, x=choice.inputs(rows.x))
    if inputs is None:
        groups = list(_exact_parts(choice, rows, noise, settings, runner))
    else:
        inputs = choice.inputs(inputs)
        spectrum = sparse.spectrum_of(choice.net, settings.kernel, rows, inputs, runner)
        groups = list(_sparse_parts(choice, spectrum, noise, settings, runner))
    parts = tuple(_in_units_of_y(part, offset[columns], unit[columns]) for columns, part in groups)
    fitted = parts[0].posterior
    if not settings.classify:
        order = np.argsort(np.concatenate([columns for columns, _ in groups]))
        regressor = GroupedRegressor(parts, order.reshape(given.target_shape))
        return Fit(regressor, choice, fitted.inducing)
    held_out = None
    if fitted.inducing:
        one_hot = dataclasses.replace(given, x=rows.x)
        held_out = calibration.sparsely_held_out(fitted, one_hot, offset, parts[0].scale[0], runner)
    classifier = Classifier(classes[used], parts[0], held_out, calibration.rare_classes(given))
    if classifier.rare:  # Every prediction will need it.
        classifier.calibration(runner)
    return Fit(classifier, choice, fitted.inducing)


def _one_hot(rows: Rows) -> tuple[Indices, Rows]:
    """The codes that occur among the targets, and the rows with a column for each."""
    codes = np.unique(rows.targets).astype(np.intp)
    what = f"{len(codes):,} classes on {len(rows.x):,} rows"
    remedy = "If the target is a quantity, use regression."
    memory.require_memory(24.0 * len(rows.x) * len(codes), what, remedy)
    return codes, dataclasses.replace(rows, targets=(rows.targets == codes).astype(float))


def _standardised(rows: Rows) -> tuple[Array, Array, Array]:
    """Each target's mean and deviation, and the targets in those units. A constant one gives 0."""
    # A power of two scales exactly, and keeps sums and squares in range.
    exponent = np.frexp(np.abs(rows.targets).max(axis=0))[1]
    scaled, constant = np.ldexp(rows.targets, -exponent), is_constant(rows.targets)
    mean = np.average(scaled, axis=0, weights=rows.weights)
    variance = np.average(np.square(scaled - mean), axis=0, weights=rows.weights)
    deviation = np.where(constant, 1, np.sqrt(variance))
    targets = np.where(constant, 0, (scaled - mean) / deviation)
    return np.ldexp(mean, exponent), np.where(constant, 1, np.ldexp(deviation, exponent)), targets


def _relative_noise(settings: Settings, unit: Array) -> Array | None:
    """Each target's given noise variance, over the square of its `unit`."""
    given, name = settings.noise_variance, option("noise_variance")
    if given is None:
        return None
    if settings.classify or np.ndim(given) == 0:
        given = checks.real(given, name, minimum=0)
    noise = checks.finite_array(given, name).reshape(-1)
    if len(noise) not in (1, unit.size) or noise.min() < 0:
        raise InputError(
            f"{name} must be at least 0, as one number or one for each of the {unit.size} "
            f"target(s); got {given!r}."
        )
    with np.errstate(over="ignore"):
        relative = np.square(np.sqrt(noise) / unit)
    if relative.max() > _MOST_NOISE:
        raise FloatRangeError(f"{name} is over {_MOST_NOISE:g} times the variance of y. Lower it.")
    return relative


def _inducing_unless_exact(
    net: Network, rows: Rows, settings: Settings, runner: Runner
) -> Array | None:
    """The inducing inputs of a sparse fit, or None if the fit is to be exact.

    Unless they are given, a fit turns sparse where the exact one would not fit in memory. Tuning
    leaves the choices to us, so a tuned fit also turns sparse where the exact one would be slow.
    """
    if (wanted := settings.inducing) is None:
        if not settings.tune or len(rows.x) <= _MOST_EXACT_ROWS:
            with contextlib.suppress(ResourceError):
                merged(net, rows).require_room()
                return None
        wanted = _USUAL_INDUCING
        while wanted > _FEWEST_INDUCING and not memory.fits(sparse.memory_needed(wanted, runner)):
            wanted //= 2
    if (inputs := sparse.inducing_inputs(net, rows, wanted)) is None:
        merged(net, rows).require_room(remedy="Use fewer inducing rows.")
        return None
    sparse.require_room(len(inputs), runner)
    if settings.inducing is None:
        warn_accuracy(
            f"An exact fit on {len(rows.x):,} rows would be slow or would not fit in memory, so "
            f"this is the sparse approximation, with {wanted:,} inducing rows. For another "
            f"number, give {option('inducing', 'N')}."
        )
    return inputs


def _exact_parts(
    choice: Choice, rows: Rows, noise: Array | None, settings: Settings, runner: Runner
) -> Iterator[tuple[Indices, Regressor]]:
    """For each group of targets, its columns and its regressor, in the units of the `rows`."""
    net, data = choice.net, merged(choice.net, rows)
    (matrix,) = kernel_matrices(net, data.x, None, (settings.kernel,), runner)
    modes = scale_and_noise.exact_modes(matrix, data, rows, runner)
    groups = likeliest_groups(modes, matrix.size, noise, choice.least_ratio, settings.classify)
    data.require_room(len(groups) - 1)
    for columns, amplitudes, ratio in groups:
        data = merged(net, rows.in_units(amplitudes, columns))
        factor = matrix if columns is groups[-1].columns else matrix.copy()
        fitted = conditioned(net, settings.kernel, factor, data, ratio, runner)
        yield columns, Regressor(fitted, np.zeros(len(columns)), amplitudes)


def _sparse_parts(
    choice: Choice, spectrum: Spectrum, noise: Array | None, settings: Settings, runner: Runner
) -> Iterator[tuple[Indices, Regressor]]:
    """What the inducing inputs miss acts on the fit as more noise, so a quantity's given noise is
    only a floor. A classifier states no deviation, so it need not tell the two apart."""
    fixed, floor = (noise, None) if settings.classify else (None, noise)
    modes, entries = scale_and_noise.sparse_modes(spectrum), len(spectrum.x)
    groups = likeliest_groups(modes, entries, fixed, choice.least_ratio, settings.classify, floor)
    for columns, amplitudes, ratio in groups:
        own = spectrum.in_units(amplitudes, columns)
        ridge = float(max(ratio, spectrum.least_noise)) if fixed is None else ratio
        part = Regressor(sparsely_conditioned(own, ridge), np.zeros(len(columns)), amplitudes)
        if not settings.classify:
            if floor is None:
                true_noise = remainder.noise_variances(part.posterior.predict, own, ridge, runner)
            else:
                true_noise = floor[columns] / np.square(amplitudes)
            missed = remainder.missed_variances(own, ridge, true_noise)
            part = dataclasses.replace(part, noise=true_noise, missed=missed)
        yield columns, part


def _in_units_of_y(part: Regressor, offset: Array, unit: Array) -> Regressor:
    with np.errstate(over="ignore"):
        scale = unit * part.scale
    if not np.isfinite(scale).all():
        raise FloatRangeError(TOO_LARGE)
    return dataclasses.replace(part, offset=offset, scale=scale)
