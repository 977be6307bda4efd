"""Gaussian-process regression with the kernel of an infinitely wide network."""

import dataclasses
import logging
import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from widelimit._limit.families import Layout, Model, arranged, limit_of
from widelimit._limit.inference import remainder, scale_and_noise, sparse
from widelimit._limit.inference.prediction import Prediction, Predictor
from widelimit._limit.inference.sparse import Inducing, SparseSystem, Spectrum
from widelimit._limit.inference.system import System, solve_system
from widelimit._limit.inference.training import (
    KERNELS,
    Anchors,
    Rows,
    TrainingSet,
    checked_rows,
    merged,
)
from widelimit._limit.kernels import distinct_points, kernel_matrices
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
        As given. For a `TorchModel`, `net` is its limit's network, which takes channels last.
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
    _layout: Layout = dataclasses.field(default=None, repr=False)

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
        tests = predictor.checked(arranged(self._layout, x_test, "x_test"))
        unscaled = predictor.predict(tests, self._rule, full_covariance)
        covariance = unscaled.covariance
        if covariance is not None:
            covariance *= self.kernel_scale
            if self.missed_variance:
                covariance += self.missed_variance * same_point(self.net, tests)
        variance = self.kernel_scale * unscaled.variance + self.missed_variance
        return Prediction(math.sqrt(self.kernel_scale) * unscaled.mean, variance, covariance)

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
        tests = predictor.checked(arranged(self._layout, x_test, "x_test"))
        tests, copies = distinct_points(lower(self.net, tests.shape[1:]), tests)
        shape = (checks.integer(draws, "draws"), len(copies), math.prod(self._data.target_shape))
        require_memory(
            8.0 * (math.prod(shape) + 4 * len(tests) ** 2),
            f"{shape[0]:,} draws at {shape[1]:,} tests",
            "Ask for fewer of either.",
        )
        on_tests = dataclasses.replace(self, _layout=None)  # They are arranged already.
        prediction = on_tests.predict(tests, full_covariance=True, **vars(runner))
        assert prediction.covariance is not None
        prior = self.kernel_scale * predictor.prior_variances(tests) + self.missed_variance
        values = sample_gaussian(prediction.covariance, prior, shape, copies, stream, runner)
        values += prediction.mean.reshape(len(tests), -1)[copies]
        return values.reshape(*shape[:2], *self._data.target_shape)

    def _predictor(self, runner: Runner) -> Predictor:
        return Predictor(self.net, self._data, (self.kernel,), runner)

    def _mean(self, x_test: ArrayLike, runner: Runner) -> Array:
        """At the network's own scale. A test takes n operations, where its variance takes n²."""
        predictor = self._predictor(runner)
        return predictor.means(predictor.checked(x_test), self._system.mean)

    def _rule(self, cross: Array) -> tuple[Array, Array, Array]:
        whitened = self._system.whitened(cross)
        return self._system.mean(cross), whitened, whitened


def posterior(
    net: Network | Model,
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
        An `MLP` or a `layers.Sequential`. Its number of outputs plays no part. Or a `TorchModel`
        as for `nngp`: all inputs, tests too, are then in the module's own layout.
    x
        Shape (inputs, features), or (inputs, rows, columns, channels) for images.
    y
        Shape (inputs,), or (inputs, targets) for independent targets that share the kernel.
    kernel
        "nngp", for Bayesian inference in the infinitely wide network, or "ntk".
    noise_variance
        The variance of the observation noise: absolute, in the squared units of `y`. By default
        the one of highest marginal likelihood, for all targets together. Give 0 to interpolate.
        Where the data plainly reject the network's own scale, the kernel is rescaled too, and
        `Posterior.kernel_scale` and the logger "widelimit" say by how much.
    inducing
        For more rows than an exact fit can hold: a count of rows to choose at random, the same
        in every call, or an array of inputs. The result is then the sparse variational posterior
        (Titsias, 2009), which learns from all rows through its values at those inputs. Its memory
        does not grow with the rows. If they include every distinct row, it is the exact one.
    workers, executor, progress
        The number of threads, an executor or Dask client for the kernel or the blocks of rows, and
        progress bars.
    """
    net, layout = limit_of(net, x)
    rows, runner = checked_rows(net, arranged(layout, x), y), Runner(workers, executor, progress)
    kernel = checks.one_of(kernel, "kernel", KERNELS)
    if (noise := noise_variance) is not None:
        noise = checks.real(noise, "noise_variance", minimum=0)
    if not np.isscalar(inducing):
        inducing = arranged(layout, inducing, "inducing")
    return dataclasses.replace(_fitted(net, rows, kernel, noise, inducing, runner), _layout=layout)


def _fitted(
    net: Network, rows: Rows, kernel: str, noise: float | None, inducing: Inducing, runner: Runner
) -> Posterior:
    if (inputs := sparse.inducing_inputs(net, rows, inducing)) is not None:
        spectrum = sparse.spectrum_of(net, kernel, rows, inputs, runner)
        if noise is None:
            return _sparse_with_chosen_noise(spectrum, runner)
        return sparsely_conditioned(spectrum, noise)
    data = merged(net, rows)
    data.require_room(remedy="Train on fewer, or give inducing=2000 for a sparse posterior.")
    (matrix,) = kernel_matrices(net, data.x, None, (kernel,), runner)
    if noise is not None:
        return conditioned(net, kernel, matrix, data, noise, runner)
    unit = float(np.abs(rows.targets).max()) or 1.0
    modes = scale_and_noise.exact_modes(matrix, data, rows.in_units(unit), runner)
    noise, scale = scale_and_noise.noise_and_kernel_scale(modes, unit)
    data = merged(net, rows.in_units(math.sqrt(scale)))
    fitted = conditioned(net, kernel, matrix, data, noise / scale, runner)
    return _rescaled(fitted, scale, rows.targets.size)


def _sparse_with_chosen_noise(spectrum: Spectrum, runner: Runner) -> Posterior:
    """The likeliest noise includes what the inducing inputs miss, so it serves only a first fit."""
    unit = float(spectrum.sizes.max())
    modes = scale_and_noise.sparse_modes(spectrum.in_units(unit))
    ridge, scale = scale_and_noise.noise_and_kernel_scale(modes, unit)
    ridge, spectrum = max(ridge / scale, spectrum.least_noise), spectrum.in_units(math.sqrt(scale))
    first = sparsely_conditioned(spectrum, ridge)
    noise = float(remainder.noise_variances(first.predict, spectrum, ridge, runner).mean())
    noise = max(noise, spectrum.least_noise) or ridge
    missed = float(remainder.missed_variances(spectrum, noise, noise).mean())
    fitted = dataclasses.replace(sparsely_conditioned(spectrum, noise), missed_variance=missed)
    return _rescaled(fitted, scale, spectrum.rows.targets.size)


def _rescaled(fitted: Posterior, scale: float, observations: int) -> Posterior:
    """The posterior of y under `scale` times the kernel, from that of y / √scale."""
    if scale == 1:
        return fitted
    logging.getLogger("widelimit").warning(
        "posterior multiplied the kernel by %.3g, since the data reject the network's own scale. "
        "To keep that scale, give noise_variance.",
        scale,
    )
    variances = "noise_variance", "regularization", "unexplained_variance", "missed_variance"
    changes: dict[str, Any] = {name: scale * getattr(fitted, name) for name in variances}
    likelihood = fitted.log_marginal_likelihood - observations * math.log(scale) / 2
    return dataclasses.replace(
        fitted, kernel_scale=scale, log_marginal_likelihood=likelihood, **changes
    )


def conditioned(
    net: Network, kernel: str, matrix: Array, data: TrainingSet, noise: float, runner: Runner
) -> Posterior:
    """The posterior, from the training kernel `matrix`, which becomes its factor."""
    return _posterior(net, kernel, noise, data, solve_system(matrix, data, noise, runner))


def sparsely_conditioned(spectrum: Spectrum, noise: float) -> Posterior:
    anchors = Anchors(spectrum.x, spectrum.rows.target_shape, spectrum.rows.columns)
    return dataclasses.replace(
        _posterior(spectrum.net, spectrum.kernel, noise, anchors, sparse.solve(spectrum, noise)),
        inducing=len(spectrum.x),
        unexplained_variance=spectrum.unexplained / spectrum.count * spectrum.unit,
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


def same_point(net: Network, x: Array) -> Flags:
    """For each pair of rows, whether the function has one value at both."""
    places = distinct_points(lower(net, x.shape[1:]), x)[1]
    return np.equal.outer(places, places)
