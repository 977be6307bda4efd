"""Regression and classification with ready defaults, for the estimators and the command."""

import dataclasses
import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import special

from widelimit._inference.gaussian_process import Posterior, conditioned, posterior, posterior_mean
from widelimit._inference.training import KERNELS, checked_targets, training_set
from widelimit._kernels import kernel_matrices
from widelimit._networks import Network
from widelimit._support import checks
from widelimit._support.blas import one_blas_thread
from widelimit._support.checks import Array
from widelimit._support.errors import InputError
from widelimit._support.parallel import Runner

_SUBSET = 1000
_NOISE_RATIOS = np.logspace(-10, 1, 111)  # To the mean prior variance.


@dataclasses.dataclass(frozen=True, eq=False)
class Regressor:
    """y = offset + scale × (the process of `posterior`)."""

    posterior: Posterior
    offset: Array
    scale: Array

    @property
    def noise_variance(self) -> Array:
        """In the squared units of y, for each target."""
        return self.posterior.noise_variance * self.scale**2

    def mean(self, x_test: ArrayLike, runner: Runner) -> Array:
        return self.offset + self.scale * posterior_mean(self.posterior, x_test, runner)

    def predict(self, x_test: ArrayLike, runner: Runner) -> tuple[Array, Array]:
        """The mean and the standard deviation without noise, both shaped like y."""
        prediction = self.posterior.predict(x_test, **vars(runner))
        deviation = np.multiply.outer(np.sqrt(prediction.variance), self.scale)
        return self.offset + self.scale * prediction.mean, deviation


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
        spread = np.hypot(deviation, np.sqrt(self.scores.noise_variance))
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
    noise_variance: float | None = None,
) -> Regressor:
    """The posterior of the centred targets.

    Unless `noise_variance` is given, marginal likelihood chooses it and the targets' scale.
    """
    x = checks.inputs(x)
    y = checked_targets(y, len(x))
    offset = y.mean(axis=0)
    # hypot, since squares of the targets may overflow.
    deviation = np.hypot.reduce(y - offset, axis=0, initial=0.0) / math.sqrt(len(y))
    unit = np.where(deviation > 0, deviation, 1.0)
    return _fit(net, x, y, offset, unit, kernel, noise_variance, runner)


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
    return Classifier(
        classes, _fit(net, x, one_hot, unit / len(classes), unit, kernel, noise_variance, runner)
    )


def _fit(
    net: Network,
    x: Array,
    y: Array,
    offset: Array,
    unit: Array,
    kernel: str,
    noise_variance: float | None,
    runner: Runner,
) -> Regressor:
    kernel = checks.one_of(kernel, "kernel", KERNELS)
    if noise_variance is not None:
        fitted = posterior(
            net, x, y - offset, kernel=kernel, noise_variance=noise_variance, **vars(runner)
        )
        return Regressor(fitted, offset, np.ones_like(unit))
    targets = (y - offset) / unit
    data = training_set(net, x, targets)
    data.require_room(1.1)
    (matrix,) = kernel_matrices(net, data.x, None, (kernel,), runner)
    amplitude, noise = _amplitude_and_noise(matrix, data.copies, targets.reshape(len(y), -1))
    data = dataclasses.replace(data, means=data.means / amplitude, scatter=data.scatter / amplitude)
    return Regressor(
        conditioned(net, kernel, matrix, data, noise, runner), offset, unit * amplitude
    )


def _amplitude_and_noise(kernel: Array, copies: NDArray[np.intp], y: Array) -> tuple[float, float]:
    """The likeliest a and s for y ~ N(0, a² (K + s I)), on a subset.

    One eigendecomposition serves every s, and a then has a closed form.
    """
    # A copied row would look like proof that there is no noise.
    rows = np.unique(np.column_stack([copies, y]), axis=0, return_index=True)[1]
    rows = np.random.default_rng(0).permutation(rows)[:_SUBSET]
    matrix = kernel[np.ix_(copies[rows], copies[rows])]
    prior = float((matrix.diagonal() / len(rows)).sum()) or 1.0
    with one_blas_thread():
        eigenvalues, modes = np.linalg.eigh(matrix / prior)
    variances = np.maximum(eigenvalues, 0) + _NOISE_RATIOS[:, None]
    squares = (np.square(modes.T @ y[rows]).mean(axis=1) / variances).mean(axis=1)
    if not squares.any():  # Constant targets say nothing of either.
        return 1 / math.sqrt(prior), 1e-6 * prior
    best = np.argmin(np.log(squares) + np.log(variances).mean(axis=1))
    return math.sqrt(squares[best]) / math.sqrt(prior), float(_NOISE_RATIOS[best]) * prior
