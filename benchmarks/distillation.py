"""One jitted step of distillation, beside neural-tangents: the loss's gradient in ten images.

    python benchmarks/distillation.py .venv-peer/bin/python

Each library runs in a process of its own, in turns. The peer has the last JAX that it imports on.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from timing import best_time

ROUNDS = 2
# The name, and how many of the digits the ten images must explain in one step.
MODELS = {"MLP, 2 hidden layers": 1200, "CNN, 3 convolutions, pooled": 128}
TYPES = ("float32", "float64")


def ours(is_mlp):
    from widelimit import differentiable, layers

    variances, relu = {"weight_variance": 2, "bias_variance": 0.01}, layers.Nonlinearity("relu")
    dense, conv = layers.Dense(1, **variances), layers.Conv(1, 3, **variances)
    body = [layers.Flatten(), *[dense, relu] * 2] if is_mlp else [conv, relu] * 3
    net = layers.Sequential(*body, *[layers.GlobalAvgPool()] * (not is_mlp), dense)
    return lambda x, x2: differentiable.ntk(net, x, x2)


def theirs(is_mlp):
    from neural_tangents import stax

    deviations, relu = {"W_std": 2**0.5, "b_std": 0.1}, stax.Relu()
    dense, conv = stax.Dense(1, **deviations), stax.Conv(1, (3, 3), padding="SAME", **deviations)
    body = [stax.Flatten(), *[dense, relu] * 2] if is_mlp else [conv, relu] * 3
    kernel = stax.serial(*body, *[stax.GlobalAvgPool()] * (not is_mlp), dense)[2]
    return lambda x, x2: kernel(x, x2, "ntk")


def measure(library, folder):
    import jax

    jax.config.update("jax_enable_x64", True)
    digits, found = np.load(folder / "digits.npz"), {}

    def loss(ntk, images, x, targets):
        codes, ridge = (np.eye(10) - 0.1).astype(x.dtype), 1e-3 * np.eye(10, dtype=x.dtype)
        weights = jax.numpy.linalg.solve(ntk(images, None) + ridge, codes)
        return ((ntk(x, images) @ weights - targets) ** 2).mean()

    for name, count in MODELS.items():
        ntk = {"ours": ours, "theirs": theirs}[library](name.startswith("MLP"))
        step = jax.jit(jax.grad(loss, 1), static_argnums=0)
        for dtype in TYPES:
            arrays = digits["x"][-10:], digits["x"][:count], digits["targets"][:count]
            arrays = [jax.numpy.asarray(each, dtype) for each in arrays]
            found[f"{name} {dtype} seconds"], found[f"{name} {dtype}"] = best_time(
                lambda step=step, ntk=ntk, arrays=arrays: step(ntk, *arrays).block_until_ready(),
                repeats=300 if name.startswith("MLP") else 3,
            )
    np.savez(folder / "answer.npz", **found)


def main(peer):
    from sklearn.datasets import load_digits

    digits, runs = load_digits(), {"ours": [], "theirs": []}
    with tempfile.TemporaryDirectory() as folder:
        x, targets = digits.images[..., None] / 8 - 1, np.eye(10)[digits.target] - 0.1
        np.savez(f"{folder}/digits.npz", x=x, targets=targets)
        for library, python in [("ours", sys.executable), ("theirs", peer)] * ROUNDS:
            subprocess.run([python, __file__, library, folder], check=True)
            runs[library].append(dict(np.load(f"{folder}/answer.npz")))
    print("| Model | Digits | Type | widelimit | Peer | Times as fast | Gradients differ by |")
    print("|---|---|---|---|---|---|---|")
    for name, count in MODELS.items():
        for dtype in TYPES:
            key = f"{name} {dtype}"
            own, other = (min(run[f"{key} seconds"] for run in each) for each in runs.values())
            gradient, gradient2 = (each[0][key] for each in runs.values())
            error = np.abs(gradient - gradient2).max() / np.abs(gradient2).max()
            times = f"{own:.3g} s | {other:.3g} s | {other / own:.1f}"
            print(f"| {name} | {count} | {dtype} | {times} | {error:.0e} |")


if __name__ == "__main__":
    if len(sys.argv) == 3:
        measure(sys.argv[1], Path(sys.argv[2]))
    else:
        main(sys.argv[1])
