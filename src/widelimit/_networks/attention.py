"""Self-attention in the scaling that has a Gaussian limit (Hron et al., 2020)."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, cast

import numpy as np

from widelimit._networks.affine import Dense
from widelimit._networks.base import Composite, Layer
from widelimit._networks.merges import Add
from widelimit._networks.operation import Call, Fixed, Shape, Signal, Wiring
from widelimit._networks.windows import require_positions
from widelimit._support import checks
from widelimit._support.arrays import Tensor, detached, namespace, positive_part
from widelimit._support.checks import Array
from widelimit._support.errors import InputError


def _softmax(logits: Tensor) -> Tensor:
    xp = namespace(logits)
    powers = xp.exp(logits - detached(xp.max(logits, axis=-1, keepdims=True)))
    return powers / xp.sum(powers, axis=-1, keepdims=True)


MECHANISMS: dict[str, Callable[[Tensor], Tensor]] = {
    "softmax": _softmax,
    "identity": lambda logits: logits,
    "relu": positive_part,
    "abs": abs,
}


def _projection(width: int, variance: float, name: str) -> Dense:
    return Dense(width, weight_variance=checks.real_or_traced(variance, name, minimum=0))


@dataclasses.dataclass(frozen=True, repr=False)
class Attend(Fixed):
    """Takes (values, keys). The keys serve as queries too, and logits are their mean products.

    Each of the `heads` takes an equal share of both. As they widen, every head's logits tend to the
    keys' kernel of the input with itself, so the weights of attention are no longer random.
    """

    _mixes_positions = True
    heads: int = 1
    mechanism: str = "softmax"

    def __post_init__(self) -> None:
        vars(self)["heads"] = checks.integer(self.heads, "heads")
        checks.one_of(self.mechanism, "mechanism", MECHANISMS)

    def _output(self, *inputs: Signal) -> Signal:
        require_positions(inputs[0].positions)
        return inputs[0]


@dataclasses.dataclass(frozen=True, init=False, repr=False, eq=False)
class SelfAttention(Composite):
    """Attention among all positions, followed by a `Dense` layer of `width` units.

    Queries equal keys, and their products are divided by a head's width, not by its root. That is
    the scaling in which softmax attention has a limit in closed form (Hron et al., 2020).
    PyTorch's attention has no such limit: see `TorchModel`.

    Parameters
    ----------
    width, heads
        Keys, values and outputs have `width` channels, which the `heads` share out.
    key_variance, value_variance
        The `weight_variance` of those two projections, which have no biases.
    weight_variance, bias_variance
        Of the output layer.
    mechanism
        What turns logits into weights: "softmax", "identity", "relu" or "abs".
    """

    parts: tuple[Layer, ...]

    def __init__(
        self,
        width: int,
        *,
        heads: int = 1,
        key_variance: float = 1.0,
        value_variance: float = 1.0,
        weight_variance: float = 1.0,
        bias_variance: float = 0.0,
        mechanism: str = "softmax",
    ) -> None:
        keys = _projection(width, key_variance, "key_variance")
        values = _projection(width, value_variance, "value_variance")
        output = Dense(width, weight_variance=weight_variance, bias_variance=bias_variance)
        attend = Attend(checks.integer(heads, "heads", maximum=width), mechanism)
        self._hold((keys, values, attend, output))

    def _call(self) -> str:
        keys, values, attend, output = cast(Any, self.parts)
        return (
            f"SelfAttention({output.width}, heads={attend.heads}, "
            f"key_variance={keys.weight_variance}, value_variance={values.weight_variance}, "
            f"weight_variance={output.weight_variance}, bias_variance={output.bias_variance}, "
            f"mechanism={attend.mechanism!r})"
        )

    def _wire(self, signal: Signal) -> Wiring:
        to_keys, to_values, attend, to_output = self.parts
        keys = yield Call(to_keys, (signal,), where="")
        values = yield Call(to_values, (signal,), where="")
        attended = yield Call(attend, (values, keys), where="")
        return (yield Call(to_output, (attended,), where=""))


@dataclasses.dataclass(frozen=True, repr=False)
class Positions(Fixed):
    """Features that depend on the position alone. A `Dense` layer makes an embedding of them.

    Their kernel is `covariance(positions)`, a matrix over the flattened positions, or the identity.
    """

    covariance: Callable[[Shape], Array] | None = None

    def _features(self, positions: Shape) -> Array:
        count = math.prod(positions)
        if self.covariance is None:
            return math.sqrt(count) * np.eye(count)
        values, vectors = np.linalg.eigh(self.covariance(positions))
        if values[0] < -1e-9 * values[-1]:
            raise InputError("The covariance of the positions is not positive semidefinite.")
        return vectors * np.sqrt(count * np.maximum(values, 0))

    def _output(self, *inputs: Signal) -> Signal:
        require_positions(positions := inputs[0].positions)
        return Signal(positions, math.prod(positions))


@dataclasses.dataclass(frozen=True, init=False, repr=False, eq=False)
class PositionalEmbedding(Composite):
    """Adds a learned vector to each position. Its entries start as independent N(0, `variance`).

    `width` is the number of channels of the input, which must come from `Dense` or `Conv`.
    """

    parts: tuple[Layer, ...]

    def __init__(self, width: int, *, variance: float = 1.0) -> None:
        self._hold((Positions(), _projection(width, variance, "variance")))

    def _call(self) -> str:
        dense = cast(Dense, self.parts[1])
        return f"PositionalEmbedding({dense.width}, variance={dense.weight_variance})"

    def _wire(self, signal: Signal) -> Wiring:
        embedding = signal
        for part in self.parts:
            embedding = yield Call(part, (embedding,), where="")
        return (yield Call(Add(), (signal, embedding), where=""))
