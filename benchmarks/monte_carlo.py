"""The Monte Carlo NTK beside neural-tangents', on the same networks. It needs JAX.

Run it with the peer's Python as its argument. Each side runs this file in a process of its own, in
float64 and warm. The peer is jitted, by its `batch_size`, and contracts Jacobians as we do: its
structured derivatives do not run on its JAX.
"""

import importlib
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from timing import COMPARED_REPEATS, best_time

SAMPLES = 16
JOBS = {
    "Two ReLU layers of 512, 32 × 16": (32, 16),
    "Two convolutions of 32, 8 × 8 × 8 × 3": (8, 8, 8, 3),
}


def model(stax, on_images):
    deviations = {"W_std": 2**0.5, "b_std": 0.3}
    hidden = stax.Dense(512, **deviations)
    if on_images:
        hidden = stax.Conv(32, (3, 3), padding="SAME", **deviations)
    end = [stax.GlobalAvgPool()] if on_images else []
    return stax.serial(*[hidden, stax.Relu()] * 2, *end, stax.Dense(1, **deviations))


def measure(library, path):
    import jax

    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_threefry_partitionable", False)  # Both versions then draw alike.
    nt, results = importlib.import_module(library), []
    for shape in JOBS.values():
        x = jax.numpy.asarray(np.random.default_rng(0).normal(size=shape))
        network, key = model(nt.stax, len(shape) > 2)[:2], jax.random.PRNGKey(0)
        kernel_fn = nt.monte_carlo_kernel_fn(*network, key, SAMPLES, len(x), vmap_axes=0)
        results += best_time(
            lambda f=kernel_fn, x=x: np.asarray(f(x, None, "ntk")), COMPARED_REPEATS
        )
    np.savez(path, *results)


def main(peer):
    sides = []
    with tempfile.TemporaryDirectory() as folder:
        for python, library in (sys.executable, "widelimit.compat"), (peer, "neural_tangents"):
            subprocess.run([python, __file__, library, path := Path(folder, "a.npz")], check=True)
            with np.load(path) as stored:
                sides.append(list(stored.values()))
    print(f"| NTK of {SAMPLES} networks | widelimit | Peer | Times as fast | Differ by |")
    print("|---" * 5 + "|")
    for place, title in enumerate(JOBS):
        (ours, kernel), (theirs, expected) = (side[2 * place :][:2] for side in sides)
        error = np.abs(kernel - expected).max() / np.abs(expected).max()
        print(f"| {title} | {ours:.3g} s | {theirs:.3g} s | {theirs / ours:.2g} | {error:.0e} |")


if __name__ == "__main__":
    (main if len(sys.argv) == 2 else measure)(*sys.argv[1:])
