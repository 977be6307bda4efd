"""The self-attention of stax, wired from our layers."""

import contextlib
import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from widelimit._networks import layers
from widelimit._networks.activations.callbacks import jax_like_numpy
from widelimit._networks.graph.forward import forward
from widelimit._networks.operation import Shape, Signal
from widelimit._support import checks
from widelimit._support.arrays import Tensor, like, namespace
from widelimit._support.errors import InputError
from widelimit.compat import _jax
from widelimit.compat._blocks import Leaf, root
from widelimit.compat._functions import Triple, triple
from widelimit.compat._left_out import left_out
from widelimit.compat._linear import if_traced, usual_axes, variance, variances
from widelimit.stored import stored_by_name


@stored_by_name
@dataclasses.dataclass(frozen=True)
class _Decay:
    """The covariance of two positions: `function` of Σ |offset|^power over the axes."""

    function: Callable[[Tensor], Any]
    power: float

    def __call__(self, positions: Shape) -> Tensor:
        places = np.indices(positions, dtype=float).reshape(len(positions), -1)
        distances = (np.abs(places[:, :, None] - places[:, None]) ** self.power).sum(axis=0)
        with jax_like_numpy():
            values = checks.finite_array(self.function(distances), "The result of pos_emb_decay_fn")
        return np.broadcast_to(values, distances.shape)


@stored_by_name
@dataclasses.dataclass(frozen=True)
class _Embedding:
    positions: layers.Positions
    merge: layers.Add | layers.Join
    variance: float
    channels: int | None  # None for as many as the input has.
    in_values: bool

    def width(self, channels: int | None) -> int:
        is_sum = isinstance(self.merge, layers.Add)
        if is_sum and channels and self.channels not in (None, channels):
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

    def merged_with(self, x: Tensor, normals: Tensor) -> Tensor:
        """`normals` are independent, and have the shape (1, *positions, width)."""
        vectors = like(self._factor(x.shape[1:-1]), x) @ normals.reshape(-1, normals.shape[-1])
        vectors = root(self.variance) * vectors.reshape(normals.shape)
        return forward(self.merge, None, x[None], vectors.repeat(len(x), axis=0)[None])

    def _factor(self, positions: Shape) -> Tensor:
        """Any root of the covariance gives one law, but only Cholesky's the outputs of stax."""
        if covariance := self.positions.covariance:
            with contextlib.suppress(np.linalg.LinAlgError):  # It is singular.
                return np.linalg.cholesky(covariance(positions)).astype(float)
        return self.positions._features(positions) / math.sqrt(math.prod(positions))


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

    @property
    def is_traced(self) -> bool:
        return _jax.has_traced_settings(
            self.layer((self.embedding and self.embedding.channels) or 1)
        )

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

    def _output(self, signal: Signal) -> Signal:
        return self.op._output(self.attend._output(signal))

    def _parameter_shapes(self, shape: Shape) -> list[Shape | None]:
        heads, for_keys, for_values, embeddings = self.attend.heads, shape[-1], shape[-1], None
        if embedding := self.embedding:
            embeddings = (1, *shape[1:-1], embedding.width(shape[-1]))
            for_keys += embeddings[-1] if isinstance(embedding.merge, layers.Join) else 0
            for_values = for_keys if embedding.in_values else for_values
        return [
            None,
            (heads, for_keys, self.keys.width // heads),
            (heads, for_values, self.values.width // heads),
            (self.values.width, self.op.width),
            (*[1] * (len(shape) - 1), self.op.width) if self.op.trainable is True else None,
            embeddings,
        ]

    def apply(self, params: Any, x: Tensor) -> Tensor:
        _, to_keys, to_values, weights, biases, embeddings = self._checked(params, x)
        xp = namespace(x)
        for_keys = for_values = x[None]
        if embedding := self.embedding:
            for_keys = embedding.merged_with(x, embeddings)
            for_values = for_keys if embedding.in_values else for_values
        keys = self._affine(self.keys, for_keys, xp.hstack(to_keys))
        values = self._affine(self.values, for_values, xp.hstack(to_values))
        # These rows are ordered by (channel, head), and the output of `Attend` by (head, channel).
        weights = xp.vstack(weights.reshape(-1, self.attend.heads, self.op.width).swapaxes(0, 1))
        return self._affine(self.op, forward(self.attend, None, values, keys), weights, biases)[0]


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
    pos_emb_decay_fn: Callable[[Tensor], Any] | None = None,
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
    tied = root(variance(W_key_std, "W_key_std") * variance(W_query_std, "W_query_std"))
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
    parts = output, keys, values, attend, embedding
    return triple(_Attention(name, *parts, axes=axes, b_std=if_traced(b_std)))
