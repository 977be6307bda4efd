"""How often the ranges and widths of a `TorchModel` hold, against plain PyTorch. Needs PyTorch.

    python benchmarks/ranges.py [NAME...]

The true distance is that of sorted outputs from the limit's quantiles, and its own noise is
allowed for. The limit's variance is a closed form, or a mean over millions of single units.
"""

import functools
import math
import sys

import numpy as np
import torch
from scipy import special
from torch import nn

import widelimit as wl

SEEDS, EFFORT, WIDTH = 20, 0.1, 32
torch.manual_seed(0)
X, CATEGORY = torch.randn(6, 10), torch.arange(6) % 5


def mlp(width, features=10, middle=nn.Identity):
    first, second = ([nn.Linear(n, width), middle(width), nn.ReLU()] for n in (features, width))
    return nn.Sequential(*first, *second, nn.Linear(width, 1))


def normalised(width):
    return mlp(width, middle=functools.partial(nn.BatchNorm1d, track_running_stats=False))


class Tabular(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.embedding, self.body = nn.Embedding(5, 4), mlp(width, 14)

    def forward(self, x, category):
        return self.body(torch.cat([x, self.embedding(category)], 1))


def normalised_variances():
    def layer(values):
        features = nn.functional.batch_norm(values, None, None, training=True).relu()
        return features @ features.T / values.shape[1] / 3

    units = 4_000_000
    first = layer(X.double() @ (torch.rand(10, units).double() * 2 - 1) / math.sqrt(10))
    return layer(torch.linalg.cholesky(first) @ torch.randn(len(X), units).double()).diagonal()


def plain_outputs(make, arguments, width):
    """Of many modules at PyTorch's default initialisation, drawn side by side."""
    module = make(width)
    size = sum(each.numel() for each in module.parameters())
    chunk = max(2**23 // size, 1)

    def drawn():
        for path, part in module.named_modules():
            for name, each in part.named_parameters(path, recurse=False):
                values = torch.empty(chunk, *each.shape)
                if isinstance(part, nn.Linear):
                    yield name, values.uniform_(-1, 1) / math.sqrt(part.in_features)
                elif isinstance(part, nn.Embedding):
                    yield name, values.normal_()

    run = torch.vmap(lambda values: torch.func.functional_call(module, values, arguments))
    with torch.no_grad():
        return torch.cat([run(dict(drawn())) for _ in range(max(10**9 // size // chunk, 1))])[
            ..., 0
        ]


def sorted_distance(outputs, variances):
    """With its standard error."""

    def distance(values):
        scores = special.ndtri((np.arange(len(values)) + 0.5) / len(values))
        return math.sqrt(np.square(np.sort(values, 0) / variances**0.5 - scores[:, None]).mean())

    outputs, variances = outputs.double().numpy(), variances.numpy()
    return distance(outputs), np.std(list(map(distance, np.array_split(outputs, 10))), ddof=1) / 3


SQUARES = X.square().sum(1).double()
FAMILIES = {  # With the limit's variances, and a tolerance that the width can meet.
    "MLP": (mlp, (X,), lambda: (SQUARES + 1) / 30 / 36, 0.25),
    "BatchNorm": (normalised, (X,), normalised_variances, 0.03),
    "Tabular": (Tabular, (X, CATEGORY), lambda: (SQUARES + 4 + 1) / 42 / 36, 0.25),
}


def measure(name, make, arguments, limit, tolerance):
    model, variances = wl.TorchModel(make, width=WIDTH, multiple_of=8), limit()
    plain = functools.cache(lambda n: sorted_distance(plain_outputs(make, arguments, n), variances))
    (truth, error), covered, served, scores, widths, kinds = plain(WIDTH), 0, 0, [], [], []
    for seed in range(SEEDS):
        options = {"effort": EFFORT, "rng": seed}
        answer = wl.report(model, arguments, tolerance=tolerance, **options).answers["outputs"]
        low, high = answer.relative_range
        covered += low - 2 * error <= truth <= high + 2 * error
        kinds.append(answer.limit_kind)
        if answer.width:
            widths.append(answer.width_range[1])
            served += plain(widths[-1])[0] - 2 * plain(widths[-1])[1] <= tolerance
        kernel = wl.estimate_nngp(model, arguments, **options)
        scores += [
            *((kernel.value.diagonal() - variances.numpy()) / kernel.standard_error.diagonal())
        ]
    kinds = ", ".join(f"{kinds.count(each)} {each}" for each in sorted(set(kinds)))
    print(
        f"| {name} | {truth:.2%} | {covered} of {SEEDS} | {served} of {len(widths)}, for "
        f"{tolerance:.0%}: {min(widths)} to {max(widths)} | {kinds} "
        f"| {math.sqrt(np.mean(np.square(scores))):.2f} |",
        flush=True,
    )


if __name__ == "__main__":
    print("| Model | True distance | In the range | Widths that serve | Limit | Kernel's error |")
    print("|---" * 6 + "|")
    for name in sys.argv[1:] or FAMILIES:
        measure(name, *FAMILIES[name])
