"""Networks run layer by layer: any `Sequential`, and MLPs whose weights are not Gaussian."""

import dataclasses
import math
from collections.abc import Iterator

import numpy as np

from widelimit._networks import Node, layers
from widelimit._networks.windows import window_taps
from widelimit._sampling import affine, costs
from widelimit._support.checks import Array
from widelimit._support.parallel import checkpoint


@dataclasses.dataclass(frozen=True)
class ForwardPass:
    """Carries values of shape (draws, inputs, ...), with 1 for draws until the first weights."""

    nodes: tuple[Node, ...]
    x: Array
    laws: tuple[str, str] = ("gaussian", "gaussian")  # Of weights, and of biases.

    def prepared(self, draws: int) -> "ForwardPass":
        return self

    @property
    def nanoseconds(self) -> float:
        """The rough cost of one draw."""
        return sum(map(self._cost, every_node(self.nodes)))

    @property
    def entries(self) -> int:
        """The size of the largest array that one draw holds."""
        largest = max(
            math.prod(signal.shape)
            for node in every_node(self.nodes)
            for signal in (node.before, node.after)
        )
        return len(self.x) * largest

    def outputs(self, draws: int, generator: np.random.Generator) -> Array:
        return self._through(self.nodes, self.x[None], draws, generator)

    def output_factors(self, draws: int, generator: np.random.Generator) -> Array:
        *body, last = self.nodes
        assert isinstance(last.layer, layers.Dense)
        features = self._through(tuple(body), self.x[None], draws, generator)
        blocks = affine.copied_blocks(features)
        return affine.layer_factor(
            blocks, last.layer, features.shape[-1], last.where, compressed=True
        )

    def _through(
        self, nodes: tuple[Node, ...], values: Array, draws: int, generator: np.random.Generator
    ) -> Array:
        for node in nodes:
            checkpoint()
            match layer := node.layer:
                case layers.Affine():
                    values = self._affine(node, layer, values, draws, generator)
                case layers.Residual():
                    values = values + self._through(node.branch, values, draws, generator)
                case layers.Nonlinearity():
                    values = layer.activation(values)
                case layers.AvgPool():
                    values = sum(_taps(layer, values), np.zeros(())) / math.prod(layer.size)
                case layers.GlobalAvgPool():
                    values = values.mean(axis=(2, 3))
                case layers.Flatten():
                    values = values.reshape(*values.shape[:2], -1)
                case layers.LayerNorm():
                    values = _normalised(layer, values)
                case _:
                    raise NotImplementedError(node.where)
        return values

    def _affine(
        self,
        node: Node,
        layer: layers.Affine,
        values: Array,
        draws: int,
        generator: np.random.Generator,
    ) -> Array:
        points, fan_in, units = self._sizes(node)
        read = _taps(layer, values) if isinstance(layer, layers.Conv) else [values]
        blocks = (each.reshape(len(each), points, -1) for each in read)
        shape = (draws, points, units)
        if self._is_gaussian and costs.worth_compressing(points, fan_in, units):
            copies = (copy for block in blocks for copy in affine.copied_blocks(block))
            factor = affine.layer_factor(copies, layer, fan_in, node.where, compressed=True)
            outputs = affine.weighted_sums([factor], shape, generator)
        else:
            outputs = affine.explicit_layer(
                blocks, layer, fan_in, shape, node.where, generator, self.laws
            )
        return outputs.reshape(draws, len(self.x), *node.after.shape)

    @property
    def _is_gaussian(self) -> bool:
        return self.laws == ("gaussian", "gaussian")

    def _sizes(self, node: Node) -> tuple[int, int, int]:
        """The points, fan-in and units of an affine layer."""
        *positions, units = node.after.shape
        area = math.prod(node.layer.size) if isinstance(node.layer, layers.Conv) else 1
        return len(self.x) * math.prod(positions), area * node.before.shape[-1], units

    def _cost(self, node: Node) -> float:
        if not isinstance(node.layer, layers.Affine):
            return costs.ENTRY * len(self.x) * math.prod(node.before.shape)
        if self._is_gaussian:
            return costs.gaussian_layer(*self._sizes(node))
        return costs.product(*self._sizes(node), costs.OTHER_VARIATE)


def every_node(nodes: tuple[Node, ...]) -> Iterator[Node]:
    for node in nodes:
        yield node
        yield from every_node(node.branch)


def _taps(layer: layers.Conv | layers.AvgPool, images: Array) -> Iterator[Array]:
    """For each place in the window, what it reads at every output position."""
    rows, columns = (window_taps(layer, axis, images.shape[2 + axis]) for axis in (0, 1))
    # A padded tap has the index -1, where it now finds a zero.
    padded = np.pad(images, ((0, 0), (0, 0), (0, 1), (0, 1), (0, 0)))
    for row in rows.T:
        band = padded.take(row, axis=2)
        for column in columns.T:
            checkpoint()
            yield band.take(column, axis=3)


def _normalised(layer: layers.LayerNorm, values: Array) -> Array:
    axes = (-1,) if layer.over == "channels" else tuple(range(2, values.ndim))
    centred = values - values.mean(axis=axes, keepdims=True)
    # In units of the largest entry, as squares leave the range of float64 long before values do.
    peak = np.abs(centred).max(axis=axes, keepdims=True)
    peak[peak == 0] = 1
    deviation = peak * np.sqrt(np.square(centred / peak).mean(axis=axes, keepdims=True))
    divisor = np.hypot(deviation, math.sqrt(layer.eps))
    return centred / np.where(divisor == 0, 1, divisor)
