"""Gaussian-process regression with the kernel of an infinitely wide network."""

import dataclasses
import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from widelimit._limit.inference.inducing import Spectrum
from widelimit._limit.inference.prediction import Prediction, Predictor
from widelimit._limit.inference.sparse_system import SparseSystem, solve_sparse
from widelimit._limit.inference.system import System, solve_system
from widelimit._limit.inference.training import Anchors, TrainingSet
from widelimit._limit.kernels import distinct_points
from widelimit._limit.sampling import sample_gaussian
from widelimit._networks import Network
from widelimit._networks.graph import lower
from widelimit._support import checks
from widelimit._support.checks import Array, Flags
from widelimit._support.errors import warn_accuracy
from widelimit._support.memory import require_memory
from widelimit._support.parallel import Runner
from widelimit._support.phrases import option
from widelimit._support.results import Result
from widelimit._support.streams import Seed, root_stream


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Posterior(Result):
    """A Gaussian process given its training data, as `posterior` returns it.

    Attributes
    ----------
    net, kernel
        As given.
    noise_variance
        As given, or as it was chosen.
    kernel_scale
        The prior's covariance is this times the network's kernel. It is 1, unless the noise was
        chosen and the data rejected the network's own scale.
    regularization
        What was added to `noise_variance` because the kernel was singular in float64. Usually 0.
    log_marginal_likelihood
        log N(y; 0, K + (noise_variance + regularization) I), summed over the targets. With no
        noise, a repeated observation counts once, and contradictory ones give -inf. So does a
        value below float64's range, as for targets over 1e154 times the prior's deviation.
        For a sparse posterior it is Titsias's lower bound on that value, and -inf with no noise.
    inducing
        The number of inducing inputs in use, or None if the posterior is exact. Those that the
        others determine in float64 are not used.
    unexplained_variance
        The prior variance that the inducing inputs leave out, averaged over the training rows.
        It is 0 for an exact posterior.
    missed_variance
        What a sparse posterior that chose its own noise adds to every predicted variance, for the
        part of the function that it was measured to miss beyond that. Otherwise 0.
    """

    net: Network
    kernel: str
    noise_variance: float
    regularization: float
    log_marginal_likelihood: float
    inducing: int | None = None
    unexplained_variance: float = 0.0
    missed_variance: float = 0.0
    kernel_scale: float = 1.0
    _data: Anchors = dataclasses.field(repr=False)
    _system: System | SparseSystem = dataclasses.field(repr=False)

    def predict(
        self,
        x_test: ArrayLike,
        *,
        full_covariance: bool = False,
        workers: int | None = None,
        executor: Any = None,
        progress: bool = False,
    ) -> Prediction:
        """The mean and variance at `x_test`, and with `full_covariance` their covariance."""
        predictor = self._predictor(Runner(workers, executor, progress))
        return self._predict(predictor, predictor.checked(x_test), full_covariance)

    def sample(
        self,
        x_test: ArrayLike,
        draws: int,
        *,
        rng: Seed = None,
        workers: int | None = None,
        executor: Any = None,
        progress: bool = False,
    ) -> Array:
        """Functions drawn from the posterior, without observation noise.

        The shape is (draws, tests) or (draws, tests, targets), as y has one dimension or two.
        """
        runner, stream = Runner(workers, executor, progress), root_stream(rng)
        predictor = self._predictor(runner)
        tests = predictor.checked(x_test)
        tests, copies = distinct_points(lower(self.net, tests.shape[1:]), tests)
        shape = (checks.integer(draws, "draws"), len(copies), math.prod(self._data.target_shape))
        require_memory(
            8.0 * (shape[0] * shape[1] * shape[2] + 4 * len(tests) ** 2),
            f"{shape[0]:,} draws at {shape[1]:,} tests",
            "Ask for fewer of either.",
        )
        prediction = self._predict(predictor, tests, full_covariance=True)
        assert prediction.covariance is not None
        prior = self.kernel_scale * predictor.prior_variances(tests) + self.missed_variance
        values = sample_gaussian(prediction.covariance, prior, shape, copies, stream, runner)
        values += prediction.mean.reshape(len(tests), -1)[copies]
        return values.reshape(*shape[:2], *self._data.target_shape)

    def _predictor(self, runner: Runner) -> Predictor:
        return Predictor(self.net, self._data, (self.kernel,), runner)

    def _predict(self, predictor: Predictor, tests: Array, full_covariance: bool) -> Prediction:
        found = predictor.predict(tests, self._rule, full_covariance)
        covariance = found.covariance
        if covariance is not None:
            covariance *= self.kernel_scale
            if self.missed_variance:
                covariance += self.missed_variance * same_point(self.net, tests)
        variance = self.kernel_scale * found.variance + self.missed_variance
        return Prediction(math.sqrt(self.kernel_scale) * found.mean, variance, covariance)

    def _rule(self, cross: Array) -> tuple[Array, Array, Array]:
        whitened = self._system.whitened(cross)
        return self._system.mean(cross), whitened, whitened


def same_point(net: Network, x: Array) -> Flags:
    """For each pair of rows, whether the function has one value at both."""
    places = distinct_points(lower(net, x.shape[1:]), x)[1]
    return np.equal.outer(places, places)


def posterior_mean(fitted: Posterior, x_test: ArrayLike, runner: Runner) -> Array:
    """The mean alone: n operations for a test, where its variance takes n²."""
    predictor = fitted._predictor(runner)
    return predictor.means(predictor.checked(x_test), fitted._system.mean)


def conditioned(
    net: Network,
    kernel: str,
    matrix: Array,
    data: TrainingSet,
    noise_variance: float,
    runner: Runner,
) -> Posterior:
    """The posterior, from the training kernel `matrix`, which becomes its factor."""
    system = solve_system(matrix, data, noise_variance, runner)
    return _posterior(net, kernel, noise_variance, data, system)


def sparsely_conditioned(
    net: Network, kernel: str, spectrum: Spectrum, rows: Anchors, noise_variance: float
) -> Posterior:
    anchors = Anchors(spectrum.x, rows.target_shape, rows.columns)
    return dataclasses.replace(
        _posterior(net, kernel, noise_variance, anchors, solve_sparse(spectrum, noise_variance)),
        inducing=len(spectrum.x),
        unexplained_variance=spectrum.unexplained / spectrum.rows * spectrum.unit,
    )


def _posterior(
    net: Network, kernel: str, noise_variance: float, data: Anchors, system: System | SparseSystem
) -> Posterior:
    if caveat := system.caveat(option("noise_variance")):
        warn_accuracy(caveat)
    return Posterior(
        net=net,
        kernel=kernel,
        noise_variance=noise_variance,
        regularization=system.regularization,
        log_marginal_likelihood=system.log_marginal_likelihood,
        _data=data,
        _system=system,
    )
