"""Gaussian-process regression with the kernel of an infinitely wide network."""

import dataclasses
import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from widelimit._graph import lower
from widelimit._inference.inducing import Inducing, Spectrum, inducing_inputs, spectrum_of
from widelimit._inference.prediction import Prediction, Predictor
from widelimit._inference.remainder import missed_variances, noise_variances
from widelimit._inference.scale_and_noise import (
    Modes,
    exact_modes,
    noise_at_unit_scale,
    sparse_modes,
)
from widelimit._inference.sparse_system import SparseSystem, least_noise, solve_sparse
from widelimit._inference.system import System, solve_system
from widelimit._inference.training import KERNELS, Anchors, Rows, TrainingSet, checked_rows, merged
from widelimit._kernels import distinct_points, kernel_matrices
from widelimit._networks import Network
from widelimit._sampling import sample_gaussian
from widelimit._support import checks
from widelimit._support.checks import Array, Flags
from widelimit._support.errors import warn_accuracy
from widelimit._support.memory import require_memory
from widelimit._support.parallel import Runner
from widelimit._support.results import Result
from widelimit._support.streams import Seed, root_stream

_MOST_PRIOR_DEVIATIONS = 10  # Targets of a larger size are no draw from the prior.


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Posterior(Result):
    """A Gaussian process given its training data, as `posterior` returns it.

    Attributes
    ----------
    net, kernel
        As given.
    noise_variance
        As given, or as it was chosen.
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
        prior = predictor.prior_variances(tests) + self.missed_variance
        values = sample_gaussian(prediction.covariance, prior, shape, copies, stream, runner)
        values += prediction.mean.reshape(len(tests), -1)[copies]
        return values.reshape(*shape[:2], *self._data.target_shape)

    def _predictor(self, runner: Runner) -> Predictor:
        return Predictor(self.net, self._data, (self.kernel,), runner)

    def _predict(self, predictor: Predictor, tests: Array, full_covariance: bool) -> Prediction:
        found = predictor.predict(tests, self._rule, full_covariance)
        if not self.missed_variance:
            return found
        covariance = found.covariance
        if covariance is not None:
            covariance += self.missed_variance * same_point(self.net, tests)
        return Prediction(found.mean, found.variance + self.missed_variance, covariance)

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


def posterior(
    net: Network,
    x: ArrayLike,
    y: ArrayLike,
    *,
    kernel: str = "nngp",
    noise_variance: float | None = None,
    inducing: Inducing = None,
    workers: int | None = None,
    executor: Any = None,
    progress: bool = False,
) -> Posterior:
    """Gaussian-process regression with a network's kernel K, and prior mean 0.

    With d for the training inputs, s for the tests and R = K_dd + noise_variance I,

        mean = K_sd R⁻¹ y,    covariance = K_ss − K_sd R⁻¹ K_ds

    (Rasmussen and Williams, 2006, chapter 2). R is factored once, in the memory of K_dd.
    Repeated inputs are merged exactly. If R is still singular in float64, a little is added to its
    diagonal; `Posterior.regularization` and an `AccuracyWarning` say how much.

    Parameters
    ----------
    net
        An `MLP` or a `layers.Sequential`. Its number of outputs plays no part.
    x
        Shape (inputs, features), or (inputs, rows, columns, channels) for images.
    y
        Shape (inputs,), or (inputs, targets) for independent targets that share the kernel.
    kernel
        "nngp", for Bayesian inference in the infinitely wide network, or "ntk".
    noise_variance
        The variance of the observation noise: absolute, in the squared units of `y`. By default
        the one of highest marginal likelihood, for all targets together. Give 0 to interpolate.
    inducing
        For more rows than an exact fit can hold: a count of rows to choose at random, the same
        in every call, or an array of inputs. The result is then the sparse variational posterior
        (Titsias, 2009), which learns from all rows through its values at those inputs. Its memory
        does not grow with the rows. If they include every distinct row, it is the exact one.
    workers, executor, progress
        The number of threads, an executor or Dask client for the kernel or the blocks of rows, and
        progress bars.
    """
    rows, runner = checked_rows(net, x, y), Runner(workers, executor, progress)
    kernel = checks.one_of(kernel, "kernel", KERNELS)
    noise = (
        None if noise_variance is None else checks.real(noise_variance, "noise_variance", minimum=0)
    )
    if (inputs := inducing_inputs(net, rows, inducing)) is not None:
        spectrum = spectrum_of(net, kernel, rows, inputs, runner)
        if noise is None:
            return _sparse_with_chosen_noise(net, kernel, spectrum, rows, runner)
        return sparsely_conditioned(net, kernel, spectrum, rows, noise)
    data = merged(net, rows)
    data.require_room(1.1, "Train on fewer, or give inducing=2000 for a sparse posterior.")
    (matrix,) = kernel_matrices(net, data.x, None, (kernel,), runner)
    if noise is None:
        unit = float(np.abs(rows.targets).max()) or 1.0
        scaled = dataclasses.replace(rows, targets=rows.targets / unit)
        noise = _chosen_noise(exact_modes(matrix, data, scaled, runner), unit)
    return conditioned(net, kernel, matrix, data, noise, runner)


def _chosen_noise(modes: Modes, unit: float) -> float:
    """The prior is the network's own, so targets that it cannot have drawn pass for noise."""
    size = unit * math.sqrt(modes.energies.mean(axis=1).sum() / modes.counts.sum())
    noise, deviation = noise_at_unit_scale(modes, unit), math.sqrt(modes.prior)
    if size > _MOST_PRIOR_DEVIATIONS * deviation:
        warn_accuracy(
            f"y has a root mean square of {size:.2g}, and the network's outputs one of only "
            f"{deviation:.2g}, so signal may be taken for noise. Standardise x and y, or use "
            "NetworkRegressor, which chooses the kernel's scale too."
        )
    return noise


def _sparse_with_chosen_noise(
    net: Network, kernel: str, spectrum: Spectrum, rows: Rows, runner: Runner
) -> Posterior:
    unit, least = float(spectrum.sizes.max()), least_noise(spectrum)
    modes = sparse_modes(dataclasses.replace(spectrum, sizes=spectrum.sizes / unit))
    ridge = max(_chosen_noise(modes, unit), least)
    first = sparsely_conditioned(net, kernel, spectrum, rows, ridge)
    noise = float(noise_variances(first.predict, net, rows, spectrum, ridge, runner).mean())
    noise = max(noise, least) or ridge
    missed = missed_variances(rows, spectrum, noise, noise)
    fitted = sparsely_conditioned(net, kernel, spectrum, rows, noise)
    return dataclasses.replace(fitted, missed_variance=float(missed.mean()))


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
    if caveat := system.caveat("noise_variance"):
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
