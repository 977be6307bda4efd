"""Layers for networks beyond the MLP: convolutions, pooling, LayerNorm and residual blocks."""

from widelimit._networks.layers import (
    AvgPool,
    Conv,
    Dense,
    Flatten,
    GlobalAvgPool,
    LayerNorm,
    Nonlinearity,
    Residual,
    Sequential,
)

__all__ = [
    "AvgPool",
    "Conv",
    "Dense",
    "Flatten",
    "GlobalAvgPool",
    "LayerNorm",
    "Nonlinearity",
    "Residual",
    "Sequential",
]
