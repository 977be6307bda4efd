"""How an MLP's last covariance fluctuates, to first order in 1/width, at any width.

A fluctuation is A − K with entry (i, j) divided by √(K_ii K_jj). Each layer passes on those below
it through the derivative of the kernel map, and adds that of its own neurons.
"""

import dataclasses
import math

import numpy as np

from widelimit._activations import Activation, moment_matrix
from widelimit._kernels import layer_kernels
from widelimit._networks import MLP
from widelimit._sampling import standard_normal
from widelimit._support.checks import Array
from widelimit._support.parallel import SERIAL, checkpoint
from widelimit._support.ratios import ratio

_NEURONS = 16  # Summed in each sampled fluctuation. Half are subtracted, so the mean is 0.
_STEP = 0.01
_PARALLEL = 1e-10  # Of 1 − ρ². Below it ρ's own fluctuation is lost in rounding.
_CENTRAL = np.array([[0, 1, 0], [-0.5, 0, 0.5], [1, -2, 1]])  # Differences of order 0, 1 and 2.
# The derivatives needed, by their orders in (ρ_ij, K_ii, K_jj).
_ORDERS = np.array([(1, 0, 0), (0, 1, 0), (2, 0, 0), (1, 1, 0), (0, 2, 0), (0, 1, 1)])
_DIFFERENCES = np.einsum("na,nb,nc->nabc", *_CENTRAL[_ORDERS.T])


@dataclasses.dataclass(frozen=True)
class Fluctuations:
    correlation: Array  # Of the limit, (k, k).
    mean: Array  # (k, k)
    sample: Array  # (count, k, k), centred, with the covariance of the true fluctuations.


def fluctuations(net: MLP, x: Array, count: int, generator: np.random.Generator) -> Fluctuations:
    kernels = iter(layer_kernels(net, x, SERIAL))
    deviation, correlation = _standardised(next(kernels))
    mean, sample = np.zeros((len(x), len(x))), np.zeros((count, len(x), len(x)))
    signs = np.resize([1.0, -1.0], (_NEURONS, 1))
    layers = zip(kernels, net.hidden, net.weight_variances[1:], strict=True)
    for depth, (kernel, width, weight_variance) in enumerate(layers):
        checkpoint()
        next_deviation, next_correlation = _standardised(kernel)
        gain = ratio(math.sqrt(weight_variance), next_deviation)
        if depth:
            stencil = _stencil(net.activation, deviation, correlation) * gain * gain[:, None]
            mean, sample = _carried(stencil, correlation, mean, sample)
        values, vectors = np.linalg.eigh(correlation)
        root = (vectors * np.sqrt(np.maximum(values, 0))).T * deviation
        fields = standard_normal(generator, (count * _NEURONS, len(x))) @ root
        neurons = (net.activation(fields) * gain).reshape(count, _NEURONS, len(x))
        sample += neurons.mT @ (neurons * (signs / math.sqrt(_NEURONS * width)))
        deviation, correlation = next_deviation, next_correlation
    return Fluctuations(correlation, mean, sample)


def _standardised(kernel: Array) -> tuple[Array, Array]:
    deviation = np.sqrt(kernel.diagonal())
    inverse = ratio(1.0, deviation)
    return deviation, (kernel * inverse * inverse[:, None]).clip(-1, 1)


def _correlation_steps(correlation: Array) -> Array:
    """Steps that stay inside [−1, 1], and shrink as the kernel map's curvature grows."""
    room = 1 - correlation**2
    return np.where(room > _PARALLEL, _STEP * room, 0)


def _stencil(f: Activation, deviation: Array, correlation: Array) -> Array:
    """E f(uᵢ) f(uⱼ) a step down, at and a step up in (ρ_ij, K_ii, K_jj): shape (3, 3, 3, k, k).

    An entry depends on these three numbers alone, so one call differentiates every entry.
    """
    offsets, rows = np.arange(-1.0, 2.0), len(deviation)
    moved = correlation + offsets[:, None, None] * _correlation_steps(correlation)
    deviations = np.outer(np.sqrt(1 + _STEP * offsets), deviation).ravel()
    moments = moment_matrix(f, np.tile(moved, (3, 3)) * deviations * deviations[:, None])
    return moments.reshape(3, 3, rows, 3, rows).swapaxes(2, 3)


def _carried(stencil: Array, correlation: Array, mean: Array, sample: Array) -> tuple[Array, Array]:
    """The sample through the kernel map to first order, and the mean to second, by Taylor."""
    per_step = ratio(1.0, _correlation_steps(correlation))
    # Derivatives per step of c, the correlation, and of the variances of row i and column j.
    d_c, d_i, d_cc, d_ci, d_ii, d_ij = np.tensordot(_DIFFERENCES, stencil, 3)

    def first_order(changes: Array) -> tuple[Array, Array, Array]:
        rows = np.diagonal(changes, axis1=-2, axis2=-1)[..., None]
        rho_steps = (changes - correlation / 2 * (rows + rows.mT)) * per_step
        through_rows = d_i / _STEP * rows
        return d_c * rho_steps + through_rows + through_rows.mT, rho_steps, rows[..., 0] / _STEP

    carried, rho_steps, rows = first_order(sample)
    rho_rho = np.einsum("pij,pij->ij", rho_steps, rho_steps) / len(sample)
    rho_row = np.einsum("pij,pi->ij", rho_steps, rows) / len(sample)
    row_row = rows.T @ rows / len(sample)
    own = row_row.diagonal()[:, None]
    # The correlation is not linear in the covariance, so it has a second-order drift of its own.
    drift = _STEP**2 / 8 * correlation * per_step * (own - row_row) - _STEP / 2 * rho_row
    half = d_c * drift + d_cc * rho_rho / 4 + d_ci * rho_row + (d_ii * own + d_ij * row_row) / 2
    return first_order(mean)[0] + half + half.T, carried
