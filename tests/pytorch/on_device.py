"""Each call gives on a device what it gives on the CPU. test_torch_device.py runs this file.

It takes a GPU if there is one, and otherwise a simulated device.
"""

import pytest
import torch
from bodies import build
from recipes import MLP, Transformer, adam, batches_for, cross_entropy
from torch import nn

import widelimit as wl
from widelimit import differentiable

if torch.cuda.is_available():
    DEVICE = "cuda:0"
else:
    from simulated_device import DEVICE

X = torch.randn(4, 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


def sampled(width):
    return nn.Sequential(nn.Linear(3, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Linear(width, 2))


def converted(width):
    return nn.Sequential(nn.Linear(3, width), nn.ReLU(), nn.Linear(width, 1))


def model(make, device, width=8):
    return wl.TorchModel(make, width=width, device=device)


def scaling(architecture, device):
    options = {"loss": cross_entropy, "optimizer": adam, "widths": [16, 32, 64], "steps": 1}
    found = wl.check_scaling(
        model(architecture, device, 16), batches_for(architecture), **options, rng=0
    )
    return list(found.exponents.values())


def numbers(record):
    return [each for each in record.to_dict().values() if isinstance(each, float)]


def health(module, device):
    found = wl.check_initialization(module.to(device), X.float().to(device), rng=0)
    return [each for layer in found.layers for each in numbers(layer)]


def trained(device):
    options = {"steps": 2, "learning_rate": 0.01, "effort": 0.01, "rng": 0}
    x = X.to(device)
    return wl.trained_distance(model(converted, device), x[:2], x[:2, 0], x[2:], **options).relative


def gradient(name, device):
    net, x = build(name)
    x = torch.tensor(x).to(device).requires_grad_()
    differentiable.ntk(net, x).sum().backward()
    assert x.grad.device == x.device
    return x.grad.cpu().numpy()


def forward(device):
    net, x = build("transformer")
    return wl.to_torch(net, x, rng=0).to(device)(torch.tensor(x).to(device)).tolist()[0]


CALLS = {
    "sample": lambda on: wl.sample(model(sampled, on), X.to(on), 3, rng=0),
    "sample_kernels": lambda on: wl.sample_kernels(
        model(sampled, on), X.to(on), 2, kind="ntk", rng=0
    ),
    "nngp": lambda on: wl.nngp(model(converted, on), X.to(on)),
    "estimate_nngp": lambda on: wl.estimate_nngp(model(sampled, on), X, effort=0.01, rng=0).value,
    "marginal_distance": lambda on: (
        wl.marginal_distance(model(sampled, on), X.to(on), effort=0.01, rng=0).relative
    ),
    "empirical_ntk": lambda on: wl.empirical_ntk(sampled(8).to(on), X.float().to(on)),
    "from_torch": lambda on: wl.nngp(wl.from_torch(converted(64).to(on), quiet=True), X),
    "check_initialization": lambda on: health(sampled(8), on),
    "check_initialization of a model": lambda on: (
        wl.check_initialization(model(sampled, on), X.to(on), rng=0).passed
    ),
    "check_scaling": lambda on: scaling(MLP, on),
    "check_scaling with attention": lambda on: scaling(Transformer, on),
    "trained_distance": trained,
    "to_torch": forward,
    "differentiable, attention": lambda on: gradient("transformer", on),
    "differentiable, pooling": lambda on: gradient("padding left out", on),
    "differentiable, quadrature": lambda on: gradient("zero weights", on),
}


@pytest.mark.parametrize("name", CALLS)
def test_the_device_changes_nothing(name):
    def call(device):
        torch.manual_seed(0)
        return CALLS[name](device)

    assert call(DEVICE) == pytest.approx(call("cpu"), rel=1e-4, abs=1e-8)
