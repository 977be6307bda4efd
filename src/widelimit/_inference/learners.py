"""Regression and classification with ready defaults, for the estimators and the command."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import special

from widelimit._inference.gaussian_process import Posterior, conditioned, posterior_mean
from widelimit._inference.scale_and_noise import likeliest_groups
from widelimit._inference.training import KERNELS, checked_targets, training_set
from widelimit._kernels import kernel_matrices
from widelimit._networks import Network
from widelimit._support import checks
from widelimit._support.checks import Array
from widelimit._support.constancy import is_constant
from widelimit._support.errors import FloatRangeError, InputError
from widelimit._support.parallel import Runner


@dataclasses.dataclass(frozen=True, eq=False)
class Regressor:
    """y = offset + scale × (the process of `posterior`)."""

    posterior: Posterior
    offset: Array
    scale: Array

    @property
    def noise_deviation(self) -> Array:
        """In the units of y, for each target. Its square may be beyond float64."""
        return math.sqrt(self.posterior.noise_variance) * self.scale

    def mean(self, x_test: ArrayLike, runner: Runner) -> Array:
        return self.offset + self.scale * posterior_mean(self.posterior, x_test, runner)

    def predict(self, x_test: ArrayLike, runner: Runner) -> tuple[Array, Array]:
        """The mean and the standard deviation without noise, both shaped like y."""
        prediction = self.posterior.predict(x_test, **vars(runner))
        deviation = np.multiply.outer(np.sqrt(prediction.variance), self.scale)
        return self.offset + self.scale * prediction.mean, deviation


@dataclasses.dataclass(frozen=True, eq=False)
class GroupedRegressor:
    """Targets that differ in their share of noise: a `Regressor` for each group of columns."""

    parts: tuple[Regressor, ...]
    order: NDArray[np.intp]  # Each target's place among the columns of all parts.

    @property
    def noise_deviation(self) -> Array:
        return self._joined(part.noise_deviation for part in self.parts)

    def mean(self, x_test: ArrayLike, runner: Runner) -> Array:
        return self._joined(part.mean(x_test, runner) for part in self.parts)

    def predict(self, x_test: ArrayLike, runner: Runner) -> tuple[Array, Array]:
        means, deviations = zip(*(part.predict(x_test, runner) for part in self.parts), strict=True)
        return self._joined(means), self._joined(deviations)

    def _joined(self, blocks: Iterable[Array]) -> Array:
        return np.concatenate(list(blocks), axis=-1)[..., self.order]


@dataclasses.dataclass(frozen=True, eq=False)
class Classifier:
    """Regression on centred one-hot labels (Lee et al., 2018). The highest score wins."""

    classes: NDArray[Any]
    scores: Regressor

    def predict(self, x_test: ArrayLike, runner: Runner) -> tuple[NDArray[Any], Array]:
        """The labels, and for each the model's probability that its noisy score is the highest."""
        scores, deviation = self.scores.predict(x_test, runner)
        count = len(self.classes)
        # Scores sum to 0, which spreads their differences more than independent ones would.
        spread = np.hypot(deviation, self.scores.noise_deviation)
        spread *= math.sqrt(count / max(count - 1, 1))
        margins = np.sort(scores.max(axis=1, keepdims=True) - scores)[:, 1:]
        margins /= np.maximum(spread[:, 1:], 1e-100)
        nodes, weights = special.roots_hermitenorm(48)
        wins = np.array([special.ndtr(node + margins).prod(axis=1) for node in nodes])
        return self.classes[scores.argmax(axis=1)], np.minimum(weights @ wins / weights.sum(), 1)


def fit_regressor(
    net: Network,
    x: ArrayLike,
    y: ArrayLike,
    runner: Runner,
    *,
    kernel: str = "nngp",
    noise_variance: ArrayLike | None = None,
) -> Regressor | GroupedRegressor:
    """The posterior of the centred targets.

    Marginal likelihood chooses each target's scale, and its noise unless `noise_variance` is given.
    """
    x = checks.inputs(x)
    y = checked_targets(y, len(x))
    # A power of two scales exactly, and keeps sums and squares in range.
    exponent = np.frexp(np.abs(y).max(axis=0))[1]
    scaled, constant = np.ldexp(y, -exponent), is_constant(y)
    mean, deviation = scaled.mean(axis=0), np.where(constant, 1, scaled.std(axis=0))
    targets = np.where(constant, 0, (scaled - mean) / deviation)
    offset, unit = np.ldexp(mean, exponent), np.where(constant, 1, np.ldexp(deviation, exponent))
    parts, columns = _fit(net, x, targets, offset, unit, kernel, noise_variance, runner)
    return parts[0] if len(parts) == 1 else GroupedRegressor(tuple(parts), np.argsort(columns))


def fit_classifier(
    net: Network,
    x: ArrayLike,
    labels: ArrayLike,
    runner: Runner,
    *,
    kernel: str = "nngp",
    noise_variance: float | None = None,
) -> Classifier:
    x, labels = checks.inputs(x), np.asarray(labels)
    if labels.shape != (len(x),):
        raise InputError(f"Give one label for each of the {len(x)} inputs; got {labels.shape}.")
    classes, indices = np.unique(labels, return_inverse=True)
    one_hot = np.equal.outer(indices, np.arange(len(classes))).astype(float)
    unit = np.ones(len(classes))
    if noise_variance is not None:
        noise_variance = checks.real(noise_variance, "noise_variance", minimum=0)
    offset = unit / len(classes)
    (scores,), _ = _fit(
        net, x, one_hot - offset, offset, unit, kernel, noise_variance, runner, pooled=True
    )
    return Classifier(classes, scores)


def _fit(
    net: Network,
    x: Array,
    targets: Array,
    offset: Array,
    unit: Array,
    kernel: str,
    noise_variance: ArrayLike | None,
    runner: Runner,
    *,
    pooled: bool = False,
) -> tuple[list[Regressor], NDArray[np.intp]]:
    """Regressors for y = offset + unit × `targets`, and the columns that they take in turn."""
    kernel = checks.one_of(kernel, "kernel", KERNELS)
    noise = None if noise_variance is None else _relative_noise(noise_variance, unit)
    data = training_set(net, x, targets)
    data.require_room(1.1)
    (matrix,) = kernel_matrices(net, data.x, None, (kernel,), runner)
    groups = likeliest_groups(
        matrix, data.copies, targets.reshape(len(x), -1), noise, pooled=pooled
    )
    data.require_room(len(groups) - 1)
    parts = []
    for group in groups:
        # A single target has no axis of columns, and its predictions have none either.
        chosen: Any = group.columns if targets.ndim == 2 else ...
        amplitudes = group.amplitudes if targets.ndim == 2 else group.amplitudes[0]
        own = training_set(net, x, targets[:, chosen] / amplitudes)
        factor = matrix if group is groups[-1] else matrix.copy()
        fitted = conditioned(net, kernel, factor, own, float(group.ratio), runner)
        with np.errstate(over="ignore"):
            scale = unit[chosen] * amplitudes
        if not np.isfinite(scale).all():
            raise FloatRangeError("y is too large for this kernel in float64. Scale y down.")
        parts.append(Regressor(fitted, np.asarray(offset)[chosen], scale))
    return parts, np.concatenate([group.columns for group in groups])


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
