"""Accuracy and time of `marginal_distance`, and the time of a distance and a width for modules.

python benchmarks/marginals.py
"""

import json
import time
from pathlib import Path

import numpy as np

import widelimit as wl

CASES = Path(__file__).parent.parent / "tests" / "reference" / "marginals.json"


def reference_cases():
    print("| Case | Reference | Error | Standard error | Seconds |\n|---|---|---|---|---|")
    for case in json.loads(CASES.read_text()):
        names = "activation", "weights", "weight_variance", "bias_variance"
        net = wl.MLP(case["hidden_widths"], **{name: case[name] for name in names})
        of = "outputs" if len(case["inputs"]) == 1 else "differences"
        start, truth = time.perf_counter(), case["relative"]
        found = wl.marginal_distance(net, case["inputs"], of=of, rng=0)
        print(
            f"| {case['id']} | {100 * truth:.3g}% | {found.relative / truth - 1:+.2%} "
            f"| {found.standard_error / truth:.2%} | {time.perf_counter() - start:.1f} |"
        )


def modules():
    from torch import nn

    class Encoder(nn.Module):
        def __init__(self, width):
            super().__init__()
            layer = nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True)
            self.embed, self.head = nn.Linear(8, width), nn.Linear(width, 10)
            self.layers = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)

        def forward(self, x):
            return self.head(self.layers(self.embed(x)).mean(1))

    def convolution(channels, width):
        return [nn.Conv2d(channels, width, 3, padding=1), nn.BatchNorm2d(width)]

    class Block(nn.Module):
        def __init__(self, width):
            super().__init__()
            parts = *convolution(width, width), nn.ReLU(), *convolution(width, width)
            self.branch = nn.Sequential(*parts)

        def forward(self, x):
            return (x + self.branch(x)).relu()

    def resnet(width):
        head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10)
        return nn.Sequential(*convolution(3, width), nn.ReLU(), Block(width), Block(width), *head)

    print("\n| Module | One output | Width for 0.1% | Seconds for both |\n|---|---|---|---|")
    for title, make, shape in (
        ("Encoder of 2 layers, 8 tokens", Encoder, (8, 8)),
        ("ResNet of 2 blocks, 8 × 8", resnet, (3, 8, 8)),
        ("The same, 32 × 32", resnet, (3, 32, 32)),
    ):
        model, x = wl.TorchModel(make, width=64), np.random.default_rng(0).normal(size=(32, *shape))
        start = time.perf_counter()
        found = wl.marginal_distance(model, x, rng=0)
        width = wl.required_width(model, x, 0.001, of="outputs", rng=0)
        print(
            f"| {title} | {found.relative:.3%} ± {found.standard_error:.3%} "
            f"| {width.estimated} {width.estimated_range} | {time.perf_counter() - start:.0f} |"
        )


if __name__ == "__main__":
    reference_cases()
    modules()
