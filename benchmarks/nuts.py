"""Times a chain of NumPyro's NUTS on a ReLU network, in its own environment. posterior.py calls it.

It gets its best: float32, standardised weights, a core for each chain, and a clock that starts
after compilation and warm-up. It samples either every weight, or the hidden ones with the last
layer integrated out.
"""

import json
import os
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro import distributions, infer

LEAST_DRAWS = 16


def scaled(job, values):
    gain = (job["weight_variance"] / values.shape[1]) ** 0.5
    return jnp.column_stack([gain * values, jnp.full(len(values), job["bias_variance"] ** 0.5)])


def features(job, weights, x):
    for layer in range(len(job["hidden"])):
        x = jax.nn.relu(scaled(job, x) @ weights[f"layer{layer}"])
    return scaled(job, x)


def normals(name, *shape):
    return numpyro.sample(name, distributions.Normal().expand(shape).to_event())


def model(job, x, y):
    sizes = zip([x.shape[1], *job["hidden"]], job["hidden"], strict=False)
    weights = {f"layer{i}": normals(f"layer{i}", a + 1, b) for i, (a, b) in enumerate(sizes)}
    last = features(job, weights, x)
    if job["integrated"]:
        covariance = last @ last.T + job["noise"] * jnp.eye(len(x))
        law = distributions.MultivariateNormal(jnp.zeros(len(x)), covariance)
    else:
        law = distributions.Normal(last @ normals("readout", last.shape[1]), job["noise"] ** 0.5)
    numpyro.sample("y", law, obs=y)


def conditional_mean(job, weights, x, y, x_test):
    """Given the hidden layers, which is the quantity that widelimit averages too."""
    last = features(job, weights, x)
    coefficients = jnp.linalg.solve(last @ last.T + job["noise"] * jnp.eye(len(x)), y)
    return features(job, weights, x_test) @ (last.T @ coefficients)


def main(folder, chain):
    if hasattr(os, "sched_setaffinity"):  # XLA's threads would otherwise fight the other chain's.
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, {cores[chain % len(cores)]})
    job = json.loads((folder / "job.json").read_text())
    x, y, x_test = (jnp.asarray(np.load(folder / "job.npz")[key]) for key in ("x", "y", "x_test"))
    # The weights are standardised, so the unit mass matrix is better than one from a short warm-up.
    kernel = infer.NUTS(
        lambda: model(job, x, y),
        step_size=job["step"],
        adapt_mass_matrix=False,
        init_strategy=infer.init_to_sample,
    )
    state = kernel.init(jax.random.key(chain), job["warmup"], model_args=(), model_kwargs={})
    advance = jax.jit(lambda state: kernel.sample(state, (), {}))
    mean = jax.jit(lambda weights: conditional_mean(job, weights, x, y, x_test))
    for _ in range(job["warmup"]):
        state = advance(state)
    np.asarray(mean(state.z))
    means, wall, cpu = [], [time.perf_counter()], [time.process_time()]
    while wall[-1] - wall[0] < job["seconds"] or len(means) < LEAST_DRAWS:
        state = advance(state)
        means.append(np.asarray(mean(state.z)))
        wall.append(time.perf_counter())
        cpu.append(time.process_time())
    np.savez(folder / f"chain{chain}.npz", means=means, wall=np.diff(wall), cpu=np.diff(cpu))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
