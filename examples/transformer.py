"""A transformer block tells whether a sequence rises. Without positions it cannot."""

import numpy as np

from widelimit import layers
from widelimit.sklearn import NetworkClassifier

WIDTH = 64
block = layers.Sequential(
    layers.Residual(layers.LayerNorm(), layers.SelfAttention(WIDTH, heads=4)),
    layers.Residual(
        layers.LayerNorm(),
        layers.Dense(4 * WIDTH),
        layers.Nonlinearity("gelu"),
        layers.Dense(WIDTH),
    ),
)

rng = np.random.default_rng(0)
sequences = rng.standard_normal((600, 8, 1))
rises = sequences[:, 4:, 0].sum(axis=1) > sequences[:, :4, 0].sum(axis=1)

for name, positions in (
    ("with", layers.PositionalEmbedding(WIDTH)),
    ("without", layers.Identity()),
):
    net = layers.Sequential(
        layers.Dense(WIDTH), positions, block, layers.GlobalAvgPool(), layers.Dense(1)
    )
    classifier = NetworkClassifier(net, kernel="ntk").fit(sequences[:300], rises[:300])
    print(f"Accuracy {name} positions: {classifier.score(sequences[300:], rises[300:]):.3f}")
