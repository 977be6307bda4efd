"""The expansion in 1/width of an MLP's last covariance A about its limit K.

A fluctuation is A − K with entry (i, j) divided by √(K_ii K_jj). Each layer passes on those below
it through its kernel map, and adds that of its own neurons. With J and H the map's first two
derivatives, s a neuron's scaled output, and n the layer's width, the mean m and covariance V follow

    m ← J m + ½ H : V,    V ← J V Jᵀ + Cov(s sᵀ) / n.

An entry of the map depends only on K_ij, K_ii and K_jj. So each derivative is one matrix of K's
size, and m needs only the covariances among those three entries.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from widelimit._limit.kernels import layer_matrices
from widelimit._networks import MLP
from widelimit._networks.activations import Activation, Tile
from widelimit._support.checks import Array
from widelimit._support.floats import ratio
from widelimit._support.normals import standard_normal
from widelimit._support.parallel import SERIAL, checkpoint
from widelimit.stored import stored_by_name

_NEURONS = 16  # Summed in each sampled fluctuation. Half are subtracted, so the mean is 0.
_STEP = 0.01  # Of a variance, relative; and of a correlation, times 1 − ρ². Stored maps assume it.
_PARALLEL = 1e-10  # Of 1 − ρ². Below it ρ's own fluctuation is lost in rounding.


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

    def plus(self, other: Sequence[Array], factor: float) -> "PairMoments":
        return PairMoments(*(a + factor * b for a, b in zip(self, other, strict=True)))


class KernelSlope(NamedTuple):
    """The map D_ij ↦ entry_ij D_ij + row_ij D_ii + row_ji D_jj."""

    entry: Array
    row: Array

    def __call__(self, changes: Array) -> Array:
        through_rows = self.row * np.diagonal(changes, axis1=-2, axis2=-1)[..., None]
        return self.entry * changes + (through_rows + through_rows.mT)

    @property
    def on_diagonal(self) -> Array:
        """The factor of each D_ii, as a column."""
        return (self.entry.diagonal() + 2 * self.row.diagonal())[:, None]

    def after(self, first: "KernelSlope") -> "KernelSlope":
        row = self.entry * first.row + self.row * first.on_diagonal
        return KernelSlope(self.entry * first.entry, row)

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
    differences: Sequence[Array]

    @classmethod
    def about(cls, f: Activation, kernel: Array, gain: Array) -> "KernelMap":
        """By central differences, whose steps are even in the deviations.

        That makes them exact for a scale-free activation.
        """
        deviation, correlation = standardised(kernel)
        steps, rows = _correlation_steps(correlation), len(deviation)
        deviations = np.outer(1 + _STEP / 2 * np.array([0, 1, -1]), deviation)  # Indexed by step.
        diagonal = f.diagonal_moments(deviations.reshape(1, -1) ** 2, tangent=False)
        tables = [each.copy() for each in np.split(diagonal.table, 3, axis=-1)]
        sizes = (np.sqrt(diagonal.mean_square).reshape(3, rows) * gain).astype(float)

        def at(c: int, i: int, j: int) -> Array:
            checkpoint()
            tile = Tile.from_correlation((correlation + c * steps)[None])
            f.map_correlations(tile, tables[i], tables[j])
            moments = tile.correlation[0] * np.outer(sizes[i], sizes[j])
            # Near ρ = 1, one rounding of asymmetry would spoil the cancellations in `next_mean`.
            return (moments + moments.T) / 2 if i == j else moments

        middle = at(0, 0, 0)
        c_up, c_down, i_up, i_down = at(1, 0, 0), at(-1, 0, 0), at(0, 1, 0), at(0, -1, 0)
        d_c, d_cc = (c_up - c_down) / 2, c_up + c_down - 2 * middle
        d_i, bend = (i_up - i_down) / 2, i_up + i_down - 2 * middle
        d_ci = (at(1, 1, 0) - at(1, -1, 0) - at(-1, 1, 0) + at(-1, -1, 0)) / 4
        d_ii = bend - _STEP / 2 * d_i  # By the chain rule, from the deviation to the variance.
        # With this mixed difference, a diagonal entry's curvature comes from equal variances alone.
        # That matters at a kink, where the map is less smooth across K_ii = K_jj than along it.
        d_ij = (at(0, 1, 1) + at(0, -1, -1) - 2 * middle - (bend + bend.T)) / 2
        return cls(correlation, (d_c, d_i, d_cc, d_ci, d_ii, d_ij))

    @property
    def slope(self) -> KernelSlope:
        return self._slopes()[0]

    def next_mean(self, mean: Array, moments: PairMoments) -> Array:
        """J m + ½ H : V, for fluctuations with this `mean` and these `moments`."""
        (d_c, _, d_cc, d_ci, d_ii, d_ij), (slope, steps) = self.differences, self._slopes()
        rho_rho, rho_row = steps.products(moments)
        row_row, own = moments.row_row, moments.row_row.diagonal()[:, None]
        # The correlation is not linear in the covariance, so it drifts at second order.
        drift = steps.row / 4 * (row_row - own) - rho_row / 2
        half = d_c * drift + d_cc * rho_rho / 4 + d_ci * rho_row / _STEP
        half += (d_ii * own + d_ij * row_row) / (2 * _STEP**2)
        return slope(mean) + (half + half.T)

    def _slopes(self) -> tuple[KernelSlope, KernelSlope]:
        """That of the map, and that of the correlation, in steps."""
        (d_c, d_i, *_), entry = self.differences, ratio(1.0, _correlation_steps(self.correlation))
        row = -self.correlation / 2 * entry
        return KernelSlope(d_c * entry, d_c * row + d_i / _STEP), KernelSlope(entry, row)


@stored_by_name
@dataclasses.dataclass(frozen=True)
class HiddenLayer:
    width: int
    root: Array  # Standard normal rows times this are neurons' inputs. The largest row is last.
    other_bias: float  # The deviation of a bias that is not Gaussian, which `root` leaves out.
    gain: Array  # Scales the neurons' outputs so that their products are fluctuations.
    kernel_map: KernelMap | None  # None in the first layer, whose input does not fluctuate.

    def next_moments(self, moments: PairMoments, powers: Array) -> PairMoments:
        """J V Jᵀ + Cov(s sᵀ) / n, from the `neuron_powers` of this layer.

        Centring by the sample's own means keeps the cancellations between nearly parallel rows.
        """
        (products, cubes, squares), own = powers, powers[0].diagonal()[:, None]
        centred = squares - products**2, cubes - own * products, squares - own * own.T
        mapped = self.kernel_map.slope.moments(moments) if self.kernel_map else moments
        return mapped.plus(centred, 1 / self.width)


def neuron_powers(outputs: Array, weights: Array | float) -> Array:
    """The weighted sums of s_i s_j, s_i³ s_j and s_i² s_j² over the rows s of `outputs`."""
    first = outputs * np.sqrt(weights)
    second = outputs * first
    return np.array([first.T @ first, (outputs * second).T @ first, second.T @ second])


def limit_kernels(net: MLP, x: Array) -> list[Array]:
    """The NNGP kernel after each affine layer."""
    return [kernel for _, (kernel,) in layer_matrices(net, x, None, ("nngp",), SERIAL)]


def _full_root(kernel: Array) -> Array:
    """A row for each direction of the correlations, so that small inputs stay accurate."""
    deviation, correlation = standardised(kernel)
    values, vectors = np.linalg.eigh(correlation)
    return (vectors * np.sqrt(np.maximum(values, 0))).T * deviation


def hidden_layers(
    net: MLP, kernels: list[Array], root_of: Callable[[Array], Array] = _full_root
) -> Iterator[HiddenLayer]:
    """The kernel maps are those of Gaussian biases, whatever their law."""
    has_other_biases = (net.biases or net.weights) != "gaussian"
    layers = zip(net.hidden, net.weight_variances[1:], net.bias_variances[:-1], strict=True)
    for depth, (width, weight_variance, bias_variance) in enumerate(layers):
        checkpoint()
        gain = ratio(math.sqrt(weight_variance), np.sqrt(kernels[depth + 1].diagonal()))
        kernel_map = KernelMap.about(net.activation, kernels[depth], gain) if depth else None
        other_bias = bias_variance if has_other_biases else 0.0
        root = root_of(kernels[depth] - other_bias)
        yield HiddenLayer(width, root, math.sqrt(other_bias), gain, kernel_map)


def onward_slopes(layers: Sequence[HiddenLayer]) -> list[KernelSlope | None]:
    """For each layer, the derivative of all later ones. None is the identity, after the last."""
    slopes: list[KernelSlope | None] = [None] if layers else []
    for layer in reversed(layers):
        if layer.kernel_map:
            later, own = slopes[-1], layer.kernel_map.slope
            slopes.append(later.after(own) if later else own)
    return slopes[::-1]


def sampled_fluctuations(
    net: MLP, kernels: list[Array], count: int, generator: np.random.Generator
) -> tuple[Array, Array]:
    """The mean m, and a centred sample (count, k, k) whose covariance is V."""
    rows, signs = len(kernels[0]), np.resize([1.0, -1.0], (_NEURONS, 1))
    mean, sample = np.zeros((rows, rows)), np.zeros((count, rows, rows))
    for layer in hidden_layers(net, kernels):
        if layer.kernel_map:
            mean = layer.kernel_map.next_mean(mean, PairMoments.of(sample))
            sample = layer.kernel_map.slope(sample)
        fields = standard_normal(generator, (count * _NEURONS, rows)) @ layer.root
        neurons = (net.activation(fields) * layer.gain).reshape(count, _NEURONS, rows)
        sample += neurons.mT @ (neurons * (signs / math.sqrt(_NEURONS * layer.width)))
    return mean, sample


def standardised(kernel: Array) -> tuple[Array, Array]:
    """The deviations, and the correlations, which are rounded alike at (i, j) and at (j, i)."""
    deviation = np.sqrt(np.maximum(kernel.diagonal(), 0))
    inverse = ratio(1.0, deviation)
    correlation = kernel * np.minimum.outer(inverse, inverse) * np.maximum.outer(inverse, inverse)
    return deviation, correlation.clip(-1, 1)


def _correlation_steps(correlation: Array) -> Array:
    """Steps that stay inside [−1, 1], and shrink as the kernel map's curvature grows."""
    room = 1 - correlation**2
    return np.where(room > _PARALLEL, _STEP * room, 0)
