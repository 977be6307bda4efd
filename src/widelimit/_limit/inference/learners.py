"""The fitted regressors and classifier of the estimators and the command."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import special

from widelimit._limit.inference.calibration import HeldOut, Link, exactly_held_out, fit_link
from widelimit._limit.inference.gaussian_process import Posterior, same_point
from widelimit._limit.inference.training import Indices
from widelimit._support.checks import Array
from widelimit._support.errors import FloatRangeError
from widelimit._support.memory import require_memory
from widelimit._support.parallel import Runner
from widelimit.stored import stored_by_name


@stored_by_name
@dataclasses.dataclass(frozen=True, eq=False)
class Regressor:
    """y = offset + scale × (the process of `posterior`).

    A sparse posterior takes what it cannot express for noise. So for each target, and in the
    posterior's units, `noise` holds the true noise variance and `missed` the function's share.
    """

    posterior: Posterior
    offset: Array
    scale: Array
    noise: Array | None = None
    missed: Array | float = 0.0

    @property
    def noise_deviation(self) -> Array:
        """In the units of y, for each target. Its square may be beyond float64."""
        noise = self.posterior.noise_variance if self.noise is None else self.noise
        return np.sqrt(noise) * self.scale

    def mean(self, x_test: Array, runner: Runner) -> Array:
        return self.offset + self.scale * self.posterior._mean(x_test, runner)

    def predict(self, x_test: Array, runner: Runner) -> tuple[Array, Array]:
        """The mean and the standard deviation without noise, both shaped like y."""
        prediction = self.posterior.predict(x_test, **vars(runner))
        missed = np.broadcast_to(self.missed, np.shape(self.scale))
        deviation = np.sqrt(np.add.outer(prediction.variance, missed)) * self.scale
        return self.offset + self.scale * prediction.mean, deviation

    def predict_jointly(self, x_test: Array, runner: Runner) -> tuple[Array, Array]:
        """The mean, and the covariance without noise: (tests, tests), then any axis of targets."""
        prediction = self.posterior.predict(x_test, full_covariance=True, **vars(runner))
        assert prediction.covariance is not None
        what = f"The covariance of {len(prediction.mean):,} tests for each target"
        require_memory(3.0 * prediction.covariance.nbytes * self.scale.size, what, "Use fewer.")
        with np.errstate(over="ignore"):
            covariance = np.multiply.outer(prediction.covariance, self.scale)
            if np.any(self.missed):
                same = same_point(self.posterior.net, x_test)
                covariance += np.multiply.outer(same, self.missed * self.scale)
            covariance *= self.scale
        if not np.isfinite(covariance).all():
            raise FloatRangeError("The covariance overflows float64. Scale y down.")
        return self.offset + self.scale * prediction.mean, covariance


@stored_by_name
@dataclasses.dataclass(frozen=True, eq=False)
class GroupedRegressor:
    """A `Regressor` for each group of targets that have the same share of noise."""

    parts: tuple[Regressor, ...]
    order: Indices  # Each target's place among the columns of all parts. Shaped like a row of y.

    @property
    def noise_deviation(self) -> Array:
        return self._joined(part.noise_deviation for part in self.parts)

    def mean(self, x_test: Array, runner: Runner) -> Array:
        return self._joined(part.mean(x_test, runner) for part in self.parts)

    def predict(self, x_test: Array, runner: Runner) -> tuple[Array, Array]:
        means, deviations = zip(*(part.predict(x_test, runner) for part in self.parts), strict=True)
        return self._joined(means), self._joined(deviations)

    def predict_jointly(self, x_test: Array, runner: Runner) -> tuple[Array, Array]:
        parts = (part.predict_jointly(x_test, runner) for part in self.parts)
        means, covariances = zip(*parts, strict=True)
        return self._joined(means), self._joined(covariances)

    def _joined(self, blocks: Iterable[Array]) -> Array:
        return np.concatenate(list(blocks), axis=-1)[..., self.order]


@stored_by_name
@dataclasses.dataclass(frozen=True, eq=False)
class Classifier:
    """Regression on centred one-hot labels (Lee et al., 2018). The highest score wins."""

    classes: NDArray[Any]
    scores: Regressor
    held_out: HeldOut | None = None  # A sparse posterior does not keep the rows to find these from.
    rare: tuple[int, ...] = ()  # The classes whose scores are calibrated before they compete.

    def decision_scores(self, x_test: Array, runner: Runner) -> Array:
        """Of shape (tests, classes). The highest also has the highest probability."""
        scores = self.scores.mean(x_test, runner)
        return self.calibration(runner).corrected(scores) if self.rare else scores

    def probabilities(self, x_test: Array, runner: Runner) -> Array:
        """Of each class, calibrated."""
        return special.softmax(self.calibration(runner).logits(self.scores.mean(x_test, runner)), 1)

    def calibration(self, runner: Runner) -> Link:
        """The first call calibrates, so that a fit need not."""
        if "_link" not in vars(self):
            fitted, offset, scale = self.scores.posterior, self.scores.offset, self.scores.scale[0]
            held_out = self.held_out or exactly_held_out(fitted, offset, scale, runner)
            means, labels, weights = held_out
            vars(self)["_link"] = fit_link(offset + scale * means, labels, weights, self.rare)
        return vars(self)["_link"]
