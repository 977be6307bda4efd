"""The fitted regressors and classifier of the estimators and the command."""

import dataclasses
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import special

from widelimit._inference.calibration import HeldOut, Link, exactly_held_out, fit_link
from widelimit._inference.gaussian_process import Posterior, posterior_mean
from widelimit._support.checks import Array
from widelimit._support.errors import FloatRangeError
from widelimit._support.memory import require_memory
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

    def predict_jointly(self, x_test: ArrayLike, runner: Runner) -> tuple[Array, Array]:
        """The mean, and the covariance without noise: (tests, tests), then any axis of targets."""
        prediction = self.posterior.predict(x_test, full_covariance=True, **vars(runner))
        assert prediction.covariance is not None
        what = f"The covariance of {len(prediction.mean):,} tests for each target"
        require_memory(2.0 * prediction.covariance.nbytes * self.scale.size, what, "Use fewer.")
        with np.errstate(over="ignore"):
            covariance = np.multiply.outer(prediction.covariance, self.scale) * self.scale
        if not np.isfinite(covariance).all():
            raise FloatRangeError("The covariance overflows float64. Scale y down.")
        return self.offset + self.scale * prediction.mean, covariance

    @property
    def inducing(self) -> int | None:
        return self.posterior.inducing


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

    def predict_jointly(self, x_test: ArrayLike, runner: Runner) -> tuple[Array, Array]:
        found = (part.predict_jointly(x_test, runner) for part in self.parts)
        means, covariances = zip(*found, strict=True)
        return self._joined(means), self._joined(covariances)

    @property
    def inducing(self) -> int | None:
        return self.parts[0].inducing

    def _joined(self, blocks: Iterable[Array]) -> Array:
        return np.concatenate(list(blocks), axis=-1)[..., self.order]


@dataclasses.dataclass(frozen=True, eq=False)
class Classifier:
    """Regression on centred one-hot labels (Lee et al., 2018). The highest score wins."""

    classes: NDArray[Any]
    scores: Regressor
    held_out: HeldOut | None = None  # A sparse posterior does not keep the rows to find these from.

    @property
    def inducing(self) -> int | None:
        return self.scores.inducing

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

    def predict_calibrated(self, x_test: ArrayLike, runner: Runner) -> tuple[NDArray[Any], Array]:
        """The labels, and for each its calibrated probability."""
        scores = self.scores.mean(x_test, runner)
        return self.classes[scores.argmax(axis=1)], self.probabilities(scores, runner).max(axis=1)

    def probabilities(self, scores: Array, runner: Runner) -> Array:
        """Of each class, calibrated. The first call calibrates, so that a fit need not."""
        if "_link" not in vars(self):
            scale, fitted = float(self.scores.scale[0]), self.scores.posterior
            means, labels, weights = self.held_out or exactly_held_out(fitted, scale, runner)
            vars(self)["_link"] = fit_link(self.scores.offset + scale * means, labels, weights)
        link: Link = vars(self)["_link"]
        return link(scores)
