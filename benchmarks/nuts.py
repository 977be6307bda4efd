"""Times NumPyro's NUTS on one ReLU network, in its own environment. posterior.py calls it.

It gets its best: float32, standardised weights, one chain for each core, and a clock that starts
after compilation and warm-up. It samples either every weight, or the hidden ones with the last
layer integrated out.
"""

import json
import sys
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from numpyro import distributions, infer

CHAINS = 2
numpyro.set_host_device_count(CHAINS)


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


def main(folder):
    job = json.loads((folder / "job.json").read_text())
    x, y, x_test = (jnp.asarray(np.load(folder / "job.npz")[key]) for key in ("x", "y", "x_test"))
    # The weights are standardised, so the unit mass matrix is better than one from a short warm-up.
    kernel = infer.NUTS(
        lambda: model(job, x, y), adapt_mass_matrix=False, init_strategy=infer.init_to_sample
    )
    lengths = {"num_warmup": job["warmup"], "num_samples": job["draws"]}
    chains = infer.MCMC(kernel, **lengths, num_chains=CHAINS, progress_bar=False)
    chains.warmup(jax.random.key(0))
    jax.block_until_ready(chains.post_warmup_state)
    compiling = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, seconds, **_: compiling.append(seconds * event.endswith("compile_duration"))
    )
    start = time.perf_counter()
    chains.run(jax.random.key(1))
    draws = jax.block_until_ready(chains.get_samples())
    seconds = time.perf_counter() - start - sum(compiling)
    means = jax.lax.map(lambda weights: conditional_mean(job, weights, x, y, x_test), draws)
    np.savez(folder / "answer.npz", means=means.reshape(CHAINS, -1, len(x_test)), seconds=seconds)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
