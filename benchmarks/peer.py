"""Times neural-tangents on one job, in its own environment. speed.py calls it.

It gets its best: float64, jit, a warm-up, and the quickest of the whole matrix and of batches.
"""

import json
import sys
from pathlib import Path

import families
import jax
import jax.numpy as jnp
import neural_tangents as nt
import numpy as np
from neural_tangents import stax
from timing import COMPARED_REPEATS, best_time

jax.config.update("jax_enable_x64", True)

ACTIVATIONS = {
    "relu": stax.Relu,
    "erf": stax.Erf,
    "gelu": stax.Gelu,
    "tanh": lambda: stax.ElementwiseNumerical(jnp.tanh, deg=25),
}


def kernel_function(job):
    if "family" in job:
        return families.FAMILIES[job["family"]].model(stax)[2]
    deviations = {"W_std": job["weight_variance"] ** 0.5, "b_std": job["bias_variance"] ** 0.5}
    activation, dense = ACTIVATIONS[job["activation"]](), stax.Dense(1, **deviations)
    if not job["head"]:
        return stax.serial(*[dense, activation] * job["depth"], dense)[2]
    conv = stax.Conv(1, (3, 3), padding="SAME", **deviations)
    body = []
    for count in range(1, job["depth"] + 1):
        body += [conv, activation, *[stax.AvgPool((2, 2), (2, 2))] * (count in job["pools"])]
    return stax.serial(*body, getattr(stax, job["head"])(), dense)[2]


def work(kernel, job, arrays):
    if "y" not in arrays:
        return lambda: jax.block_until_ready(families.kernels(kernel, arrays, tuple(job["kinds"])))

    def fit_and_predict():
        predict = nt.predict.gradient_descent_mse_ensemble(
            kernel, arrays["x"], arrays["y"], diag_reg=job["noise"], diag_reg_absolute_scale=True
        )
        mean, covariance = predict(x_test=arrays["x_test"], get="nngp", compute_cov=True)
        return jax.block_until_ready((mean, jnp.diagonal(covariance)))

    return fit_and_predict


def main(folder):
    job = json.loads((folder / "job.json").read_text())
    arrays = {name: jnp.asarray(value) for name, value in np.load(folder / "job.npz").items()}
    plain = kernel_function(job)
    kernels = [jax.jit(plain, static_argnames="get")]
    kernels += [nt.batch(plain, batch_size=size) for size in job["batches"]]
    runs = [best_time(work(kernel, job, arrays), COMPARED_REPEATS) for kernel in kernels]
    seconds, results = min(runs, key=lambda run: run[0])
    np.savez(folder / "answer.npz", *results, seconds=seconds)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
