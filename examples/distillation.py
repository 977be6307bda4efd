"""Distils 1200 handwritten digits into ten images, by gradient descent through the NTK.

An infinitely wide network that learns the ten should classify the 1200 (Nguyen et al., 2021).

    python examples/distillation.py [--quick]

It needs JAX and the extra [sklearn], and writes distilled.png.
"""

import sys

import jax
import jax.numpy as jnp
from matplotlib import pyplot
from sklearn.datasets import load_digits

import widelimit as wl
from widelimit import differentiable

digits = load_digits()
inputs, labels = jnp.asarray(digits.data / 8 - 1), jnp.asarray(digits.target)
x, y, x_test, y_test = inputs[:1200], labels[:1200], inputs[1200:], labels[1200:]
codes = jnp.eye(10) - 0.1  # What the network should give for each digit.
net = wl.MLP([256, 256], weight_variance=2, bias_variance=0.01)


def predict(images, x):
    """The limit's mean outputs at x, after it was trained on the ten images."""
    kernel = differentiable.ntk(net, images) + 1e-3 * jnp.eye(10)
    return differentiable.ntk(net, x, images) @ jnp.linalg.solve(kernel, codes)


@jax.jit
def step(images, velocity):
    gradient = jax.grad(lambda images: jnp.mean((predict(images, x) - codes[y]) ** 2))(images)
    velocity = 0.9 * velocity - 30 * gradient
    return images + velocity, velocity


images = real = jnp.stack([x[y == digit][0] for digit in range(10)])
velocity = jnp.zeros_like(images)
for _ in range(5 if "--quick" in sys.argv else 500):
    images, velocity = step(images, velocity)

figure, rows = pyplot.subplots(2, 1, figsize=(7, 2.3), layout="constrained")
for ax, (name, ten) in zip(rows, {"real": real, "distilled": images}.items(), strict=True):
    accuracy = jnp.mean(jax.jit(predict)(ten, x_test).argmax(axis=1) == y_test)
    print(title := f"Ten {name} images: accuracy {accuracy:.1%} on {len(x_test)} unseen digits")
    ax.imshow(jnp.hstack(ten.reshape(10, 8, 8)), cmap="gray_r")
    ax.set(title=title, xticks=[], yticks=[])
figure.savefig("distilled.png", dpi=100)
