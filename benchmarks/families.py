"""One model for each family of layers, as a function of `stax`. Both libraries run the same one."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

WIDTH = 64
DEVIATIONS = {"W_std": 2.0**0.5, "b_std": 0.1**0.5}


def dense(stax, width=WIDTH, **options):
    return stax.Dense(width, **DEVIATIONS, **options)


def conv(stax, axes, stride=1):
    return stax.Conv(WIDTH, (3,) * axes, (stride,) * axes, "SAME", **DEVIATIONS)


def branches(stax, merge, *parts):
    return stax.serial(stax.FanOut(len(parts)), stax.parallel(*parts), merge)


def pooled(stax, *body):
    return stax.serial(*body, stax.GlobalAvgPool(), dense(stax, 1))


def resnet(stax):
    def block(stride):
        main = stax.serial(stax.Relu(), conv(stax, 2, stride), stax.Relu(), conv(stax, 2))
        return branches(stax, stax.FanInSum(), main, conv(stax, 2, stride))

    return pooled(stax, conv(stax, 2), block(1), block(2), stax.Relu())


def concatenated(stax):
    layer = stax.serial(dense(stax), stax.Relu())
    block = branches(stax, stax.FanInConcat(), layer, stax.serial(layer, layer))
    return stax.serial(*[block] * 4, dense(stax, 1))


def gated(stax):
    block = branches(stax, stax.FanInProd(), dense(stax), stax.serial(dense(stax), stax.Erf()))
    return stax.serial(*[block] * 4, dense(stax, 1))


def sequences(stax):
    return pooled(stax, *[conv(stax, 1), stax.Relu()] * 3)


def volumes(stax):
    return pooled(stax, *[conv(stax, 3), stax.Relu()] * 3)


def transposed(stax):
    layer = stax.ConvTranspose(WIDTH, (3, 3), (2, 2), "SAME", **DEVIATIONS)
    return stax.serial(*[layer, stax.Relu()] * 2, stax.Flatten(), dense(stax, 1))


def dropout(stax):
    return stax.serial(*[dense(stax), stax.Relu(), stax.Dropout(0.9)] * 10, dense(stax, 1))


def transformer(stax):
    def residual(*parts):
        branch = stax.serial(stax.LayerNorm(), *parts)
        return branches(stax, stax.FanInSum(), stax.Identity(), branch)

    attention = stax.GlobalSelfAttention(WIDTH, WIDTH, WIDTH, 4, pos_emb_type="SUM")
    perceptron = dense(stax, 4 * WIDTH), stax.Gelu(), dense(stax)
    return pooled(stax, dense(stax), residual(attention), residual(*perceptron))


def graph(stax):
    aggregate = stax.Aggregate(aggregate_axis=1, batch_axis=0, channel_axis=2)
    return pooled(stax, *[aggregate, dense(stax), stax.Relu()] * 3)


def kept_positions(stax):
    return stax.serial(*[conv(stax, 1), stax.Relu()] * 3, conv(stax, 1))


def standard(stax):
    hidden, last = (dense(stax, width, parameterization="standard") for width in (WIDTH, 1))
    return stax.serial(*[hidden, stax.Relu()] * 10, last)


class Family(NamedTuple):
    title: str
    model: Callable
    shape: tuple
    batch: int  # The size that the peer may use.
    entries: int  # The covariances of one pair that pass through an activation.

    def arrays(self):
        rng = np.random.default_rng(0)
        arrays = {"x": rng.standard_normal(self.shape)}
        if self.model is graph:
            graphs, nodes, _ = self.shape
            arrays["edges"] = ((rng.random((graphs, nodes, nodes)) < 0.2) + np.eye(nodes)) / 5
        return arrays


def kernels(kernel_fn, arrays, kinds=("nngp", "ntk")):
    options = {"pattern": (arrays["edges"],) * 2} if "edges" in arrays else {}
    return kernel_fn(arrays["x"], None, kinds, **options)


FAMILIES = {
    family.model.__name__: family
    for family in (
        Family(
            "ResNet, 2 projection blocks, 50 × 8 × 8",
            resnet,
            (50, 8, 8, 3),
            10,
            3 * 64**2 + 2 * 16**2,
        ),
        Family("4 concatenated blocks, 2000 × 784", concatenated, (2000, 784), 500, 12),
        Family("4 gated blocks, 2000 × 784", gated, (2000, 784), 500, 4),
        Family("3 convolutions in 1-D, pooled, 100 × 32", sequences, (100, 32, 4), 20, 3 * 32**2),
        Family(
            "3 convolutions in 3-D, pooled, 50 × 4 × 4 × 4",
            volumes,
            (50, 4, 4, 4, 3),
            10,
            3 * 64**2,
        ),
        Family("2 transposed convolutions, 400 × 4 × 4", transposed, (400, 4, 4, 3), 50, 64 + 256),
        Family("Dropout, 2000 × 784, depth 10", dropout, (2000, 784), 500, 10),
        Family("Transformer block, 400 × 16 tokens", transformer, (400, 16, 32), 40, 16**2),
        Family("Graph network, 3 rounds, 200 × 20 nodes", graph, (200, 20, 8), 25, 3 * 20**2),
        Family(
            "4 convolutions, positions kept, 100 × 32", kept_positions, (100, 32, 4), 20, 3 * 32**2
        ),
        Family("Standard parameterization, 2000 × 784, depth 10", standard, (2000, 784), 500, 10),
    )
}
