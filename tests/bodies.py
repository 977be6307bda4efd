"""Small networks that hold every operation between them, for the tests that all layers share."""

import numpy as np
import pytest
from scipy import stats

from widelimit._networks.graph.forward import forward
from widelimit._networks.graph.patterns import split_inputs
from widelimit.layers import (
    Aggregate,
    AvgPool,
    Concatenate,
    Conv,
    ConvTranspose,
    Dense,
    Dropout,
    Flatten,
    GlobalAvgPool,
    GlobalSumPool,
    Identity,
    LayerNorm,
    Nonlinearity,
    PositionalEmbedding,
    Product,
    Residual,
    Scale,
    SelfAttention,
    Sequential,
    Sum,
    SumPool,
)

RELU, ERF = Nonlinearity("relu"), Nonlinearity("erf")
VECTORS, SEQUENCES, IMAGES, VOLUMES = (4,), (5, 2), (4, 3, 2), (3, 2, 3, 1)
GRAPHS = (4, 2 + 4)  # Two features, then the edges.
STANDARD = {"parameterization": "standard"}
OUTPUTS = 40
# Where a random layer feeds a nonlinear one it is wide, so that the 1/width error stays unseen.
BODIES = {
    "stack": (VECTORS, [Dense(100, bias_variance=0.3), RELU, Dense(50, weight_variance=2), RELU]),
    "flattened": (IMAGES, [Conv(8, 3, bias_variance=0.2), RELU, Flatten()]),
    "strided": (IMAGES, [Conv(8, (2, 3), stride=(2, 1)), ERF, GlobalAvgPool()]),
    "pooled": (
        IMAGES,
        [Conv(8, 2, padding="valid"), RELU, AvgPool(2, stride=1, padding="same"), Flatten()],
    ),
    "circular": (IMAGES, [Conv(8, 3, stride=2, padding="circular"), AvgPool(2), RELU, Flatten()]),
    "pooled inputs": (IMAGES, [AvgPool(2), Flatten()]),
    "linear residual": (
        IMAGES,
        [Conv(8, 1), Residual(Conv(8, 2, bias_variance=0.3)), GlobalAvgPool()],
    ),
    "residual": (
        IMAGES,
        [Dense(100), RELU, Conv(50, 2), Residual(RELU, Conv(50, 1)), RELU, GlobalAvgPool()],
    ),
    "pooled branch": (
        IMAGES,
        [Conv(16, 1), Residual(ERF, AvgPool(2, stride=1, padding="same"), Dense(16)), Flatten()],
    ),
    "layer norm": (IMAGES, [Conv(200, 2), LayerNorm(), RELU, GlobalAvgPool()]),
    "image norm": (
        IMAGES,
        [Conv(200, 2), LayerNorm(over="channels_and_space", eps=0.5), RELU, Flatten()],
    ),
    "dilated": (SEQUENCES, [Conv(8, (2,), dilation=3), RELU, SumPool((2,), padding=1), Flatten()]),
    "volumes": (VOLUMES, [Conv(8, (2, 1, 3)), RELU, AvgPool((2, 2, 1)), GlobalSumPool()]),
    "transposed": (IMAGES, [ConvTranspose(8, (3, 2), stride=(2, 1)), RELU, GlobalAvgPool()]),
    "padding left out": (
        IMAGES,
        [Conv(8, 2), RELU, AvgPool(3, stride=2, padding=1, count_include_pad=False), Flatten()],
    ),
    "projection": (
        IMAGES,
        [Conv(16, 2), RELU, Sum(Conv(8, 1, stride=2), Conv(8, 3, stride=2)), GlobalAvgPool()],
    ),
    "sum with an activation": (
        VECTORS,
        [Dense(200), Sum(Sequential(Dense(200), RELU), Identity(), Dense(200)), Scale(-0.5)],
    ),
    "concatenated": (
        SEQUENCES,
        [Concatenate(Sequential(Dense(6), RELU), Identity(), Conv(3, (2,))), GlobalAvgPool()],
    ),
    "gated": (
        SEQUENCES,
        [Product(Dense(8), Sequential(Conv(8, (3,), bias_variance=1), RELU)), GlobalAvgPool()],
    ),
    "dropout": (VECTORS, [Dense(200), RELU, Dropout(0.3), Dense(20), ERF, Dropout(0.6)]),
    "pooled dropout": (IMAGES, [Conv(8, 2), RELU, Dropout(0.7), GlobalAvgPool()]),
    "dropout in a branch": (
        VECTORS,
        [Dense(300), Residual(Dense(300), Dropout(0.2)), LayerNorm()],
    ),
    "transformer": (
        SEQUENCES,
        [
            Dense(128),
            PositionalEmbedding(128, variance=0.5),
            Residual(LayerNorm(), SelfAttention(128, heads=2, key_variance=2, bias_variance=0.1)),
            RELU,
            Flatten(),
        ],
    ),
    "embedding alone": (SEQUENCES, [Dense(8), PositionalEmbedding(8), RELU, Flatten()]),
    "graph": (GRAPHS, [Aggregate(), Dense(8, bias_variance=1), RELU, Aggregate(), GlobalSumPool()]),
    "standard": (
        IMAGES,
        [Conv(60, 2, **STANDARD), RELU, Conv(8, 2, bias_variance=0.2, **STANDARD), Flatten()],
    ),
    "frozen": (
        VECTORS,
        [
            Dense(200, bias_variance=1, trainable="biases"),
            RELU,
            Dense(200, bias_variance=1, trainable=False),
            RELU,
            Dense(20, bias_variance=1, trainable="weights"),
            Scale(2, trainable=True),
        ],
    ),
    "learned gain": (
        SEQUENCES,
        [Conv(100, (2,)), Scale(-0.7, trainable=True), RELU, GlobalAvgPool()],
    ),
    "zero weights": (
        VECTORS,
        [Dense(8), RELU, Dense(8, weight_variance=0, **STANDARD), Nonlinearity("sigmoid")],
    ),
    "other laws": (
        VECTORS,
        [
            Dense(200, weights="rademacher", bias_variance=1, **STANDARD),
            RELU,
            Dense(20, bias_variance=2, weights="uniform", **STANDARD),
            ERF,
        ],
    ),
}


def build(name):
    shape, body = BODIES[name]
    x = np.random.default_rng(0).normal(0.5, 1, size=(3, *shape))
    return Sequential(*body, Dense(OUTPUTS, weight_variance=2, bias_variance=0.1)), x


every_body = pytest.mark.parametrize(("net", "x"), [*map(build, BODIES)], ids=BODIES)


def assert_mean_is(covariances, kernel):
    error = np.abs(covariances.mean(axis=0) - kernel)
    assert (error < 4.5 * stats.sem(covariances) + 1e-12).all()


def explicit_outputs(graph, parameters, x):
    """The outputs at `x`, given what `draw_parameters` returns for each node."""
    features, adjacency = split_inputs(graph, x)

    def apply(index, *values):
        op = graph.nodes[index].op
        return forward(op, adjacency if isinstance(op, Aggregate) else parameters[index], *values)

    return graph.walk(features[None], apply)
