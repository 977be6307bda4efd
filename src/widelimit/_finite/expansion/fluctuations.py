"""How an MLP's last covariance fluctuates, to first order in 1/width, at any width.

A fluctuation is A − K with entry (i, j) divided by √(K_ii K_jj). Each layer passes on those below
it through the derivative of the kernel map, and adds that of its own neurons.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from widelimit._limit.kernels import layer_matrices
from widelimit._networks import MLP
from widelimit._networks.activations import Activation, moment_matrix
from widelimit._support.checks import Array
from widelimit._support.normals import standard_normal
from widelimit._support.parallel import SERIAL, checkpoint
from widelimit._support.ratios import ratio
from widelimit.stored import stored_by_name

_NEURONS = 16  # Summed in each sampled fluctuation. Half are subtracted, so the mean is 0.
_STEP = 0.01
_PARALLEL = 1e-10  # Of 1 − ρ². Below it ρ's own fluctuation is lost in rounding.
_CENTRAL = np.array([[0, 1, 0], [-0.5, 0, 0.5], [1, -2, 1]])  # Differences of order 0, 1 and 2.
# The derivatives needed, by their orders in (ρ_ij, K_ii, K_jj).
_ORDERS = np.array([(1, 0, 0), (0, 1, 0), (2, 0, 0), (1, 1, 0), (0, 2, 0), (0, 1, 1)])
_DIFFERENCES = np.einsum("na,nb,nc->nabc", *_CENTRAL[_ORDERS.T])
# The steps are even in the deviations, which makes them exact for a scale-free activation. By the
# chain rule, the second derivative in a variance then has a term from the first.
_DIFFERENCES[-2] -= _STEP / 2 * _DIFFERENCES[1]
# With this mixed difference, a diagonal entry's curvature comes from equal variances alone. That
# matters at a kink, where the map is less smooth across K_ii = K_jj than along it.
_DIFFERENCES[-1, 1] = np.array([[1, -1, 0], [-1, 2, -1], [0, -1, 1]]) / 2


class PairMoments(NamedTuple):
    """The second moments of a fluctuation D that involve two rows at most, each (k, k)."""

    entry_entry: Array  # E D_ij²
    entry_row: Array  # E D_ij D_ii
    row_row: Array  # E D_ii D_jj

    @classmethod
    def of(cls, sample: Array) -> "PairMoments":
        rows = np.diagonal(sample, axis1=1, axis2=2)
        sums = np.einsum("pij,pij->ij", sample, sample), np.einsum("pij,pi->ij", sample, rows)
        return cls(*(each / len(sample) for each in (*sums, rows.T @ rows)))

    def plus(self, other: "PairMoments", factor: float = 1.0) -> "PairMoments":
        return PairMoments(*(a + factor * b for a, b in zip(self, other, strict=True)))


class Linear(NamedTuple):
    """The map D_ij ↦ entry_ij D_ij + row_ij D_ii + row_ji D_jj. Kernel maps have such slopes."""

    entry: Array
    row: Array

    def __call__(self, changes: Array) -> Array:
        through_rows = self.row * np.diagonal(changes, axis1=-2, axis2=-1)[..., None]
        return self.entry * changes + (through_rows + through_rows.mT)

    @property
    def on_diagonal(self) -> Array:
        """The factor of each D_ii, as a column."""
        return (self.entry.diagonal() + 2 * self.row.diagonal())[:, None]

    def after(self, first: "Linear") -> "Linear":
        return Linear(
            self.entry * first.entry, self.entry * first.row + self.row * first.on_diagonal
        )

    def products(self, old: PairMoments) -> tuple[Array, Array]:
        """The mean products of a mapped entry with itself, and with the old D_ii."""
        through_rows = self.row * old.entry_row
        with_entry = self.entry * old.entry_entry + through_rows + through_rows.T
        own = old.row_row.diagonal()[:, None]
        with_row = self.entry * old.entry_row + self.row * own + self.row.T * old.row_row
        through_rows = self.row * with_row
        return self.entry * with_entry + through_rows + through_rows.T, with_row

    def moments(self, old: PairMoments) -> PairMoments:
        (with_itself, with_row), factors = self.products(old), self.on_diagonal
        return PairMoments(with_itself, with_row * factors, old.row_row * factors * factors.T)


@stored_by_name
@dataclasses.dataclass(frozen=True)
class KernelMap:
    """One layer's map of fluctuations, to second order by Taylor."""

    correlation: Array  # At which it is expanded.
    # Per step of c, the correlation, and of the variances of row i and column j: the derivatives
    # in c, i, cc, ci, ii and ij.
    differences: Array

    @property
    def _in_steps(self) -> Linear:
        """From a fluctuation to that of the correlation, in steps."""
        per_step = ratio(1.0, _correlation_steps(self.correlation))
        return Linear(per_step, -self.correlation / 2 * per_step)

    @property
    def slope(self) -> Linear:
        (d_c, d_i, *_), steps = self.differences, self._in_steps
        return Linear(d_c * steps.entry, d_c * steps.row + d_i / _STEP)

    def shift(self, moments: PairMoments) -> Array:
        """The mean of the second-order term, for fluctuations with these `moments`."""
        (d_c, _, d_cc, d_ci, d_ii, d_ij), steps = self.differences, self._in_steps
        rho_rho, rho_row = steps.products(moments)
        row_row, own = moments.row_row, moments.row_row.diagonal()[:, None]
        # The correlation is not linear in the covariance, so it drifts at second order.
        drift = steps.row / 4 * (row_row - own) - rho_row / 2
        half = d_c * drift + d_cc * rho_rho / 4 + d_ci * rho_row / _STEP
        half += (d_ii * own + d_ij * row_row) / (2 * _STEP**2)
        return half + half.T


@stored_by_name
@dataclasses.dataclass(frozen=True)
class HiddenLayer:
    width: int
    root: Array  # Standard normal rows times this are neurons' inputs. The largest row is last.
    other_bias: float  # The deviation of a bias that is not Gaussian, which `root` leaves out.
    gain: Array  # Scales the neurons' outputs so that their products are fluctuations.
    kernel_map: KernelMap | None  # None in the first layer, whose input does not fluctuate.


@dataclasses.dataclass(frozen=True)
class Fluctuations:
    correlation: Array  # Of the limit, (k, k).
    mean: Array  # (k, k)
    sample: Array  # (count, k, k), centred, with the covariance of the true fluctuations.


def limit_kernels(net: MLP, x: Array) -> list[Array]:
    """The NNGP kernel after each affine layer."""
    return [kernel for _, (kernel,) in layer_matrices(net, x, None, ("nngp",), SERIAL)]


def hidden_layers(net: MLP, kernels: list[Array]) -> Iterator[HiddenLayer]:
    """The kernel maps are those of Gaussian biases, whatever their law."""
    has_other_biases = (net.biases or net.weights) != "gaussian"
    layers = zip(net.hidden, net.weight_variances[1:], net.bias_variances[:-1], strict=True)
    for depth, (width, weight_variance, bias_variance) in enumerate(layers):
        checkpoint()
        deviation, correlation = _standardised(kernels[depth])
        gain = ratio(math.sqrt(weight_variance), np.sqrt(kernels[depth + 1].diagonal()))
        kernel_map = None
        if depth:
            stencil = _scaled(_stencil(net.activation, deviation, correlation), gain)
            kernel_map = KernelMap(correlation, np.tensordot(_DIFFERENCES, stencil, 3))
        other_bias = bias_variance if has_other_biases else 0.0
        if other_bias:
            deviation, correlation = _standardised(kernels[depth] - other_bias)
        values, vectors = np.linalg.eigh(correlation)
        root = (vectors * np.sqrt(np.maximum(values, 0))).T * deviation
        yield HiddenLayer(width, root, math.sqrt(other_bias), gain, kernel_map)


def fluctuations(net: MLP, x: Array, count: int, generator: np.random.Generator) -> Fluctuations:
    kernels = limit_kernels(net, x)
    mean, sample = np.zeros((len(x), len(x))), np.zeros((count, len(x), len(x)))
    signs = np.resize([1.0, -1.0], (_NEURONS, 1))
    for layer in hidden_layers(net, kernels):
        if layer.kernel_map:
            slope = layer.kernel_map.slope
            mean = slope(mean) + layer.kernel_map.shift(PairMoments.of(sample))
            sample = slope(sample)
        fields = standard_normal(generator, (count * _NEURONS, len(x))) @ layer.root
        neurons = (net.activation(fields) * layer.gain).reshape(count, _NEURONS, len(x))
        sample += neurons.mT @ (neurons * (signs / math.sqrt(_NEURONS * layer.width)))
    return Fluctuations(_standardised(kernels[-1])[1], mean, sample)


def _scaled(matrices: Array, factors: Array) -> Array:
    """Rows and columns times `factors`, rounded alike at (i, j) and at (j, i).

    Near ρ = 1, one rounding of asymmetry would spoil the cancellations in `KernelMap.shift`.
    """
    return matrices * np.minimum.outer(factors, factors) * np.maximum.outer(factors, factors)


def _standardised(kernel: Array) -> tuple[Array, Array]:
    deviation = np.sqrt(np.maximum(kernel.diagonal(), 0))
    inverse = ratio(1.0, deviation)
    return deviation, _scaled(kernel, inverse).clip(-1, 1)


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
    deviations = np.outer(1 + _STEP / 2 * offsets, deviation).ravel()
    moments = moment_matrix(f, np.tile(moved, (3, 3)) * deviations * deviations[:, None])
    return moments.reshape(3, 3, rows, 3, rows).swapaxes(2, 3)
