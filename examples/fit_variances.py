"""Fits each layer's variances and the activation's slope to handwritten digits, by gradient.

The loss is the negative log marginal likelihood of the network's Gaussian process.

    python examples/fit_variances.py [--quick]

It needs the extras [torch] and [sklearn].
"""

import sys

import torch
from sklearn.datasets import load_digits

import widelimit as wl
from widelimit import differentiable

digits = load_digits()
inputs, labels = torch.tensor(digits.data), torch.tensor(digits.target)  # Pixels from 0 to 16.
x, y, x_test, y_test = inputs[:300], labels[:300], inputs[300:], labels[300:]
targets = torch.eye(10, dtype=x.dtype)[y] - 0.1

# Of the three layers' weight variances, of their bias variances, and of the noise's variance.
logarithms = torch.zeros(7, requires_grad=True)
slope = torch.tensor(0.5, requires_grad=True)


def fit():
    """The network, and the law that it gives to each column of the targets."""
    weights, biases, noise = logarithms.exp().split(3)
    leaky = wl.activation("leaky_relu", slope=slope)
    net = wl.MLP([256, 256], activation=leaky, weight_variance=weights, bias_variance=biases)
    covariance = differentiable.nngp(net, x) + noise * torch.eye(len(x))
    return net, torch.distributions.MultivariateNormal(torch.zeros(len(x)), covariance)


@torch.no_grad()
def show(name):
    net, law = fit()
    means = differentiable.nngp(net, x_test, x) @ law.precision_matrix @ targets
    accuracy = (means.argmax(dim=1) == y_test).double().mean()
    evidence = law.log_prob(targets.T).sum()
    print(f"{name}: log evidence {evidence:.0f}, accuracy {accuracy:.1%} on {len(x_test)} digits")


show("Before")
optimizer = torch.optim.Adam([logarithms, slope], lr=0.2)
for _ in range(3 if "--quick" in sys.argv else 100):
    optimizer.zero_grad()
    (-fit()[1].log_prob(targets.T).mean()).backward()
    optimizer.step()
show("After")
weights, biases, noise = logarithms.detach().exp().split(3)
print(f"Weight variances: {weights}\nBias variances: {biases}")
print(f"Noise variance: {noise.item():.2g}. Slope: {slope.item():.2f}")
