"""The self-attention of stax, wired from our layers."""

import contextlib
import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from widelimit._networks import layers
from widelimit._networks.graph.forward import forward
from widelimit._networks.operation import Operation, Shape
from widelimit._networks.windows import require_positions
from widelimit._support import checks
from widelimit._support.checks import Array
from widelimit._support.errors import InputError
from widelimit.compat._blocks import Extras, Leaf
from widelimit.compat._functions import Triple, triple
from widelimit.compat._layers import (
    affine,
    checked_parameters,
    drawn,
    usual_axes,
    variance,
    variances,
)
from widelimit.compat._left_out import left_out


@dataclasses.dataclass(frozen=True)
class _Decay:
    """The covariance of two positions: `function` of Σ |offset|^power over the axes."""

    function: Callable[[Array], Any]
    power: float

    def __call__(self, positions: Shape) -> Array:
        places = np.indices(positions, dtype=float).reshape(len(positions), -1)
        distances = (np.abs(places[:, :, None] - places[:, None]) ** self.power).sum(axis=0)
        values = checks.finite_array(self.function(distances), "The result of pos_emb_decay_fn")
        return np.broadcast_to(values, distances.shape)


class _CholeskyPositions(layers.Positions):
    """Every factor gives one law, but the same `params` must give neural-tangents' outputs."""

    def _features(self, positions: Shape) -> Array:
        if self.covariance is not None:
            with contextlib.suppress(np.linalg.LinAlgError):  # It is singular.
                factor = np.linalg.cholesky(self.covariance(positions))
                return math.sqrt(len(factor)) * factor.astype(float)
        return super()._features(positions)


@dataclasses.dataclass(frozen=True)
class _Embedding:
    positions: layers.Positions
    merge: layers.Add | layers.Join
    variance: float
    channels: int | None  # None for as many as the input has.
    in_values: bool

    def width(self, channels: int | None) -> int:
        if (
            isinstance(self.merge, layers.Add)
            and channels
            and self.channels not in (None, channels)
        ):
            raise InputError(
                f"A 'SUM' embedding has the {channels} channels of its input, but n_chan_pos_emb "
                f"is {self.channels}. Leave it out."
            )
        if (width := self.channels or channels) is None:
            raise InputError(
                "The width of this positional embedding depends on the inputs, so the model is no "
                "network by itself. Give n_chan_pos_emb, or put a Dense layer first."
            )
        return width


@dataclasses.dataclass(frozen=True)
class _Attention(Leaf):
    """Its `op` is the output layer.

    Its parameters are (None, keys, values, output weights, output biases, embeddings). The first
    place is that of the queries, which are tied to the keys.
    """

    op: layers.Dense
    keys: layers.Dense
    values: layers.Dense
    attend: layers.Attend
    embedding: _Embedding | None

    def layer(self, channels: int | None) -> layers.Wired:
        parts: list[layers.Layer] = []
        inputs: list[tuple[int, ...]] = []
        if embedding := self.embedding:
            dense = layers.Dense(embedding.width(channels), weight_variance=embedding.variance)
            parts, inputs = [embedding.positions, dense, embedding.merge], [(0,), (1,), (0, 2)]
        last = len(parts)
        for_values = last if embedding and embedding.in_values else 0
        parts += [self.keys, self.values, self.attend, self.op]
        inputs += [(last,), (for_values,), (last + 2, last + 1), (last + 3,)]
        return layers.Wired(*parts, inputs=inputs)

    def output_shape(self, shape: Any) -> Shape:
        try:
            require_positions(shape[1:-1])
        except InputError as reason:
            raise InputError(f"{self.name} cannot take the shape {shape}: {reason}") from None
        return super().output_shape(shape)

    def _shapes(self, shape: Shape) -> list[Shape | None]:
        heads, for_keys, for_values, embeddings = self.attend.heads, shape[-1], shape[-1], None
        if embedding := self.embedding:
            embeddings = (1, *shape[1:-1], embedding.width(shape[-1]))
            for_keys += embeddings[-1] * isinstance(embedding.merge, layers.Join)
            for_values = for_keys if embedding.in_values else for_values
        return [
            None,
            (heads, for_keys, self.keys.width // heads),
            (heads, for_values, self.values.width // heads),
            (self.values.width, self.op.width),
            (*[1] * (len(shape) - 1), self.op.width) if self.op.trainable is True else None,
            embeddings,
        ]

    def draw(self, shape: Any, generator: np.random.Generator) -> Any:
        return drawn(self._shapes(shape), generator)

    def apply(self, params: Any, x: Any, extras: Extras) -> Array:
        given = checked_parameters(self.name, params, self._shapes(x.shape))
        _, keys, values, weights, biases, embeddings = given
        # These rows are ordered by (channel, head), and the output of `Attend` by (head, channel).
        weights = np.vstack(weights.reshape(-1, len(keys), self.op.width).swapaxes(0, 1))
        # The weights and biases of the wiring's dense layers, in its order.
        dense = [(np.hstack(keys), None), (np.hstack(values), None), (weights, biases)]
        if embeddings is not None:
            dense.insert(0, (embeddings.reshape(-1, embeddings.shape[-1]), None))
        wired, outputs = self.layer(x.shape[-1]), [x[None]]
        for part, sources in zip(wired.parts, wired.inputs, strict=True):
            inputs = [outputs[each] for each in sources]
            if isinstance(part, layers.Dense):
                outputs.append(affine(part, *dense.pop(0), inputs[0]))
            elif isinstance(part, layers.Positions):
                outputs.append(forward(_CholeskyPositions(part.covariance), None, *inputs))
            else:
                assert isinstance(part, Operation)
                outputs.append(forward(part, None, *inputs))
        return outputs[-1][0]


def GlobalSelfAttention(
    n_chan_out: int,
    n_chan_key: int,
    n_chan_val: int,
    n_heads: int,
    linear_scaling: bool = True,
    W_key_std: float = 1.0,
    W_value_std: float = 1.0,
    W_query_std: float = 1.0,
    W_out_std: float = 1.0,
    b_std: float | None = None,
    attention_mechanism: str = "SOFTMAX",
    pos_emb_type: str = "NONE",
    pos_emb_p_norm: float = 2,
    pos_emb_decay_fn: Callable[[Array], Any] | None = None,
    n_chan_pos_emb: int | None = None,
    W_pos_emb_std: float = 1.0,
    val_pos_emb: bool = False,
    batch_axis: int = 0,
    channel_axis: int = -1,
) -> Triple:
    """Attention as in `layers.SelfAttention`, with `n_chan_key` and `n_chan_val` for each head.

    With a `pos_emb_type` of "SUM" or "CONCAT", random embeddings of the positions join the input of
    the keys, and with `val_pos_emb` that of the values. They are independent, or have the
    covariance `pos_emb_decay_fn`(Σ |offset|^`pos_emb_p_norm`).
    """
    if not linear_scaling:
        raise left_out("linear_scaling=False", "That attention has no limit in closed form.")
    heads = checks.integer(n_heads, "n_heads")
    # Queries and keys share their weights, so the logits see only the product of their deviations.
    tied = math.sqrt(variance(W_key_std, "W_key_std") * variance(W_query_std, "W_query_std"))
    keys = layers.Dense(heads * checks.integer(n_chan_key, "n_chan_key"), weight_variance=tied)
    values = layers.Dense(
        heads * checks.integer(n_chan_val, "n_chan_val"),
        weight_variance=variance(W_value_std, "W_value_std"),
    )
    output = layers.Dense(n_chan_out, **variances(W_out_std, b_std, "W_out_std"))
    attend, embedding = layers.Attend(heads, str(attention_mechanism).lower()), None
    kind = checks.one_of(str(pos_emb_type).upper(), "pos_emb_type", ("NONE", "SUM", "CONCAT"))
    if kind != "NONE":
        power = checks.real(pos_emb_p_norm, "pos_emb_p_norm", above=0)
        embedding = _Embedding(
            layers.Positions(None if pos_emb_decay_fn is None else _Decay(pos_emb_decay_fn, power)),
            layers.Add() if kind == "SUM" else layers.Join(),
            variance(W_pos_emb_std, "W_pos_emb_std"),
            None if n_chan_pos_emb is None else checks.integer(n_chan_pos_emb, "n_chan_pos_emb"),
            bool(val_pos_emb),
        )
    name = "GlobalSelfAttention"
    axes = usual_axes(name, batch_axis, channel_axis)
    return triple(_Attention(name, output, keys, values, attend, embedding, axes=axes))
