"""Models and optimisers in the standard, NTK, muP and mean-field parameterizations.

Each matrix is a multiplier n^-a times parameters of deviation n^-b, with the rate n^-c, as in the
abc-parameterizations of Yang and Hu (2021). Here n is the width over the base width.
"""

import functools

import torch
from torch import nn
from torch.nn import functional

BASE = 64
# For the roles input, hidden and readout: a, b, and c under SGD and under Adam.
ROLES = {
    "standard": ((0, 0, 0, 0), (0, 0.5, 0, 0), (0, 0.5, 0, 0)),
    "ntk": ((0, 0, 0, 0.5), (0.5, 0, 0, 1), (0.5, 0, 0, 0.5)),
    "mup": ((0, 0, -1, 0), (0, 0.5, 0, 1), (0, 1, 1, 1)),
    "mean-field": ((0, 0, -1, 0), (1, -0.5, -2, 0), (1, 0, -1, 0)),
}
REGIMES = {
    "standard": "unstable",
    "ntk": "kernel",
    "mup": "feature-learning",
    "mean-field": "feature-learning",
}


class MLP(nn.Sequential):
    def __init__(self, n):
        super().__init__(nn.Linear(8, n), nn.ReLU(), nn.Linear(n, n), nn.ReLU(), nn.Linear(n, 4))


class CNN(nn.Sequential):
    def __init__(self, n):
        blocks = [(nn.Conv2d(c, n, 3, padding=1), nn.BatchNorm2d(n), nn.ReLU()) for c in (3, n)]
        super().__init__(*blocks[0], *blocks[1], nn.AvgPool2d(4), nn.Flatten(), nn.Linear(n, 4))


class LSTM(nn.Module):
    def __init__(self, n):
        super().__init__()
        self.lstm, self.head = nn.LSTM(8, n, batch_first=True), nn.Linear(n, 4)

    def forward(self, x):
        return self.head(self.lstm(x)[0][:, -1])


class Block(nn.Module):
    def __init__(self, n, heads, power):
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(n, n) for _ in range(4))
        self.norm, self.heads, self.power = nn.LayerNorm(n), heads, power
        self.mlp = nn.Sequential(
            nn.LayerNorm(n), nn.Linear(n, 2 * n), nn.GELU(), nn.Linear(2 * n, n)
        )

    def forward(self, x):
        parts = (each(self.norm(x)) for each in (self.query, self.key, self.value))
        q, k, v = (each.unflatten(2, (self.heads, -1)).transpose(1, 2) for each in parts)
        scale = (q.shape[-1] / 16) ** -self.power / 4
        mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True, scale=scale)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Transformer(nn.Module):
    """With no number of `heads`, they have a fixed size. Scores are divided by size^`power`."""

    def __init__(self, n, heads=None, power=0.5, tied=False):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(20, n), nn.LayerNorm(n)
        self.blocks = nn.Sequential(*(Block(n, heads or n // 16, power) for _ in range(2)))
        self.head = nn.Linear(n, 20, bias=False)
        if tied:
            self.head.weight = self.embedding.weight

    def forward(self, ids):
        return self.head(self.norm(self.blocks(self.embedding(ids))))


def batches_for(architecture):
    seeded = {"generator": torch.Generator().manual_seed(0)}
    if (shape := {MLP: (16, 8), CNN: (8, 3, 4, 4), LSTM: (16, 5, 8)}.get(architecture)) is None:
        return [tuple(torch.randint(20, (2, 4, 8), **seeded)) for _ in range(3)]
    return [(torch.randn(shape, **seeded), torch.randint(4, shape[:1], **seeded)) for _ in range(3)]


def cross_entropy(module, batch):
    return functional.cross_entropy(module(batch[0]).flatten(0, -2), batch[1].flatten())


def roles(architecture):
    """By name: 0 for an input matrix or a vector, 1 for a hidden matrix, 2 for the readout."""
    narrow, wide = (dict(architecture(n).named_parameters()) for n in (32, 64))
    found = {}
    for name, each in narrow.items():
        grows = [a != b for a, b in zip(each.shape, wide[name].shape, strict=True)]
        if any(grows):
            found[name] = 0 if "embedding" in name or not any(grows[1:]) else 1 if grows[0] else 2
    return found


class Multiplied(nn.Module):
    """Runs a module with some parameters multiplied by constants."""

    def __init__(self, inner, factors):
        super().__init__()
        self.inner, self.factors = inner, factors

    def forward(self, x):
        weights = {name: self.inner.get_parameter(name) * c for name, c in self.factors.items()}
        return torch.func.functional_call(self.inner, weights, (x,))


def recipe(architecture, kind, adam, rates=None, sizes=None, factors=None, **options):
    """`make` and `optimizer`. The last three add to the powers of some names, to plant faults."""
    role_of, table = roles(architecture), ROLES[kind]

    def extra(powers, name):
        return sum(power for part, power in (powers or {}).items() if part in name)

    def make(width):
        module, n, multipliers = architecture(width), width / BASE, {}
        for name, role in role_of.items():
            each, (a, b, _, _) = module.get_parameter(name), table[role]
            if each.ndim > 1:
                fan_in = 1 if "embedding" in name else each[0].numel() / (n if role else 1)
                nn.init.normal_(each, std=fan_in**-0.5 * n ** (extra(sizes, name) - b))
                if power := extra(factors, name) - a:
                    multipliers[name] = n**power
            elif "bias" in name:
                nn.init.zeros_(each)
        return Multiplied(module, multipliers)

    def optimizer(module, width):
        groups = []
        for name, each in module.inner.named_parameters():
            power = -table[role_of[name]][3 if adam else 2] if name in role_of else 0
            rate = (1e-3 if adam else 0.1) * (width / BASE) ** (power + extra(rates, name))
            groups.append({"params": [each], "lr": rate})
        return (torch.optim.Adam if adam else torch.optim.SGD)(groups, **options)

    return make, optimizer


GROWING_HEADS = functools.partial(Transformer, heads=4, power=1)


def frozen(make):
    def without_first(width):
        (module := make(width)).inner[0].weight.requires_grad_(False)
        return module

    return without_first


def forgetting(optimizer):
    def without_hidden(module, width):
        del (made := optimizer(module, width)).param_groups[2]
        return made

    return without_hidden


def planted(architecture, is_adam=True, **faults):
    return *recipe(architecture, "mup", is_adam, **faults), architecture


MAKE, OPTIMIZER = recipe(MLP, "mup", True)
SHARP = functools.partial(Transformer, heads=4)
# With the parameters that grow, and those that stall.
FAULTS = {
    "a hidden rate that is not scaled": (planted(MLP, rates={"2.weight": 1}), ["2.weight"], []),
    "a hidden rate scaled by the root": (planted(MLP, rates={"2.weight": 0.5}), ["2.weight"], []),
    "a hidden rate scaled twice": (planted(MLP, rates={"2.weight": -1}), [], ["2.weight"]),
    "a readout rate that is not scaled": (planted(MLP, rates={"4.weight": 1}), ["4.weight"], []),
    "a readout rate scaled twice": (planted(MLP, rates={"4.weight": -1}), [], ["4.weight"]),
    "Adam's input rate under SGD": (planted(MLP, False, rates={"0.weight": -1}), [], ["0.weight"]),
    "a bias with a matrix's rate": (planted(MLP, rates={"2.bias": -1}), [], ["2.bias"]),
    "a frozen input layer": ((frozen(MAKE), OPTIMIZER, MLP), [], ["0.weight"]),
    "a layer that the optimiser lacks": ((MAKE, forgetting(OPTIMIZER), MLP), [], ["2.weight"]),
    "a rate of a convolution": (planted(CNN, rates={"3.weight": 1}), ["3.weight"], []),
    "a recurrent rate": (
        planted(LSTM, rates={"hh_l0": -1}),
        [],
        ["lstm.weight_hh_l0", "lstm.bias_hh_l0"],
    ),
    "an embedding with a matrix's rate": (
        planted(Transformer, rates={"embedding": -1}),
        [],
        ["embedding.weight"],
    ),
    "one block's rate": (
        planted(Transformer, rates={"1.value.weight": 1}),
        ["blocks.1.value.weight"],
        [],
    ),
    "a query rate under muP's attention": (
        planted(GROWING_HEADS, rates={"0.query.weight": -1}),
        [],
        ["blocks.0.query.weight"],
    ),
    "scores over the root of a growing head": (
        planted(SHARP),
        [f"blocks.{block}.{each}.weight" for block in "01" for each in ("query", "key")],
        [],
    ),
}
# With one parameter that must be named, among others.
SPREADING_FAULTS = {
    "a hidden layer of fixed deviation": ({"sizes": {"2.weight": 0.5}}, "growing", "2.weight"),
    "a standard readout": ({"sizes": {"4.weight": 0.5}}, "growing", "2.weight"),
    "a readout's multiplier applied twice": ({"factors": {"4.weight": -1}}, "stalled", "4.weight"),
    "Adam's ε of 0.01": ({"eps": 0.01}, "stalled", "2.weight"),
}


def with_mup(mup):
    """`make`, for an MLP that is set up with the package `mup`."""

    def build(width):
        return nn.Sequential(*list(MLP(width))[:-1], mup.MuReadout(width, 4))

    return lambda width: mup.set_base_shapes(build(width), build(BASE), delta=build(2 * BASE))


def adam(module, width):
    return torch.optim.Adam(module.parameters(), 1e-3)
