"""`posterior`: checks its arguments, chooses the noise if none is given, and conditions."""

import dataclasses
import logging
import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from widelimit._limit.inference.gaussian_process import Posterior, conditioned, sparsely_conditioned
from widelimit._limit.inference.inducing import Inducing, Spectrum, inducing_inputs, spectrum_of
from widelimit._limit.inference.remainder import missed_variances, noise_variances
from widelimit._limit.inference.scale_and_noise import (
    exact_modes,
    noise_and_kernel_scale,
    sparse_modes,
)
from widelimit._limit.inference.sparse_system import least_noise
from widelimit._limit.inference.training import KERNELS, Rows, checked_rows, merged
from widelimit._limit.kernels import kernel_matrices
from widelimit._networks import Network
from widelimit._support import checks
from widelimit._support.parallel import Runner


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
    rows, runner = checked_rows(net, x, y), Runner(workers, executor, progress)
    kernel = checks.one_of(kernel, "kernel", KERNELS)
    noise = noise_variance
    if noise is not None:
        noise = checks.real(noise, "noise_variance", minimum=0)
    if (inputs := inducing_inputs(net, rows, inducing)) is not None:
        spectrum = spectrum_of(net, kernel, rows, inputs, runner)
        if noise is None:
            return _sparse_with_chosen_noise(net, kernel, spectrum, rows, runner)
        return sparsely_conditioned(net, kernel, spectrum, rows, noise)
    data = merged(net, rows)
    data.require_room(1.1, "Train on fewer, or give inducing=2000 for a sparse posterior.")
    (matrix,) = kernel_matrices(net, data.x, None, (kernel,), runner)
    if noise is not None:
        return conditioned(net, kernel, matrix, data, noise, runner)
    unit = float(np.abs(rows.targets).max()) or 1.0
    modes = exact_modes(matrix, data, _divided(rows, unit), runner)
    noise, scale = noise_and_kernel_scale(modes, unit)
    data = merged(net, _divided(rows, math.sqrt(scale)))
    return _rescaled(conditioned(net, kernel, matrix, data, noise / scale, runner), scale, rows)


def _divided(rows: Rows, unit: float) -> Rows:
    return dataclasses.replace(rows, targets=rows.targets / unit)


def _rescaled(fitted: Posterior, scale: float, rows: Rows) -> Posterior:
    """The posterior of the `rows` under `scale` times the kernel, from that of y / √scale."""
    if scale == 1:
        return fitted
    logging.getLogger("widelimit").warning(
        "posterior multiplied the kernel by %.3g, since the data reject the network's own scale. "
        "To keep that scale, give noise_variance.",
        scale,
    )
    variances = "noise_variance", "regularization", "unexplained_variance", "missed_variance"
    changes: dict[str, Any] = {name: scale * getattr(fitted, name) for name in variances}
    likelihood = fitted.log_marginal_likelihood - rows.targets.size * math.log(scale) / 2
    return dataclasses.replace(
        fitted, kernel_scale=scale, log_marginal_likelihood=likelihood, **changes
    )


def _sparse_with_chosen_noise(
    net: Network, kernel: str, spectrum: Spectrum, rows: Rows, runner: Runner
) -> Posterior:
    unit, least = float(spectrum.sizes.max()), least_noise(spectrum)
    modes = sparse_modes(dataclasses.replace(spectrum, sizes=spectrum.sizes / unit))
    ridge, scale = noise_and_kernel_scale(modes, unit)
    ridge, rows = max(ridge / scale, least), _divided(rows, math.sqrt(scale))
    spectrum = dataclasses.replace(spectrum, sizes=spectrum.sizes / math.sqrt(scale))
    first = sparsely_conditioned(net, kernel, spectrum, rows, ridge)
    noise = float(noise_variances(first.predict, net, rows, spectrum, ridge, runner).mean())
    noise = max(noise, least) or ridge
    missed = missed_variances(rows, spectrum, noise, noise)
    fitted = sparsely_conditioned(net, kernel, spectrum, rows, noise)
    return _rescaled(dataclasses.replace(fitted, missed_variance=float(missed.mean())), scale, rows)
