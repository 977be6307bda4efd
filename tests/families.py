"""Families of PyTorch modules, and their distances by plain PyTorch and closed forms."""

import functools
import itertools
import math

import numpy as np
import torch
from scipy import special
from torch import nn

X = torch.randn(4, 10, generator=torch.Generator().manual_seed(0), dtype=torch.float64).numpy()


def mlp(width, depth=2, activation=nn.ReLU, weights=None, biases=None):
    sizes = [10, *[width] * depth, 1]
    linear = [nn.Linear(a, b) for a, b in itertools.pairwise(sizes)]
    for layer in linear if weights else ():
        weights(layer.weight)
        (biases or nn.init.zeros_)(layer.bias)
    return nn.Sequential(*[part for layer in linear for part in (layer, activation())][:-1])


he = functools.partial(mlp, weights=nn.init.kaiming_normal_)


class Scaled(nn.Module):
    def __init__(self, module, factor=1.0):
        super().__init__()
        self.module, self.factor = module, factor

    def forward(self, x):
        return self.module(x) * self.factor


class Opaque(Scaled):
    """The same function, written so that it does not convert."""

    def forward(self, x):
        return super().forward(torch.maximum(x, x - 1))


def opaque(width):
    return Opaque(mlp(width))


def default_variances(x):
    """Of the default two-layer ReLU `mlp` in the limit, where only the first bias is left."""
    return (np.square(x).mean(axis=1) / 3 + 1 / 30) / 36


def default_outputs(width, x, draws, seed):
    """Of the default two-layer ReLU `mlp`, with all its weights drawn, as (draws, rows)."""
    generator, outputs = torch.Generator().manual_seed(seed), []
    chunk = max(2**22 // width**2, 1)
    for _ in range(math.ceil(draws / chunk)):
        values = torch.tensor(x, dtype=torch.float32).expand(chunk, -1, -1)
        for units, last in ((width, False), (width, False), (1, True)):
            fan_in = values.shape[-1]
            drawn = torch.rand(chunk, fan_in + 1, units, generator=generator) * 2 - 1
            values = (values @ drawn[:, 1:] + drawn[:, :1]) / math.sqrt(fan_in)
            values = values if last else values.relu()
        outputs.append(values[..., 0])
    return torch.cat(outputs).double().numpy()


def sorted_distance(outputs, variances):
    """W₂ of (draws, rows) from centred normals, relative to them, and its standard error."""

    def squares(values):
        scores = special.ndtri((np.arange(len(values)) + 0.5) / len(values))
        return np.square(np.sort(values, axis=0) / np.sqrt(variances) - scores[:, None]).mean()

    parts = np.sqrt([squares(each) for each in np.array_split(outputs, 10)])
    return math.sqrt(squares(outputs)), parts.std(ddof=1) / math.sqrt(10)
