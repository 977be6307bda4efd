"""The evidence E exp(ℓ), by tempering between the prior and the posterior in both directions.

A run moves one network through the laws prior·exp(βℓ), with one trajectory at each β, and sums
Δβ·ℓ on its way. Runs up from the prior tend to fall short of the log evidence, and runs down from
the posterior to exceed it. Bennett's acceptance ratio combines them, and their overlap checks it.
"""

import dataclasses
import functools
import itertools
import math

import numpy as np
import scipy  # It loads `optimize`, which is slow, on first use.
from scipy import special

from widelimit._finite.conditioning.chain import LARGEST_STEP, TEST_FORCES, Sampler
from widelimit._finite.conditioning.hidden import Floats
from widelimit._finite.conditioning.mixtures import Batch, batch_size
from widelimit._finite.conditioning.results import Evidence, effort_for
from widelimit._support.budget import Budget
from widelimit._support.checks import Array
from widelimit._support.parallel import Runner, spans

_TRAJECTORIES = Budget(nanoseconds=2.5e10, most=2**13)  # In each direction.
_PILOT = 16  # Networks from the prior, to plan the path.
_LEAST_RUNS = 12  # In each direction.
_MOST_RUNS = 512
_LEAST_STAGES = 8
_LEAST_OVERLAP = 5.0  # Runs that could be of either direction. With fewer, the error is unreliable.


def tempered_evidence(
    sampler: Sampler,
    draws: Floats,
    log_likelihoods: Array,
    effort: float,
    stream: np.random.SeedSequence,
    runner: Runner,
) -> Evidence:
    """log E exp(ℓ), given `draws` of the posterior and the `sampler` that was tuned on them."""
    likelihood, generator = sampler.likelihood, np.random.default_rng(stream.spawn(1)[0])
    pilot = (likelihood.layers.draw(1, generator) for _ in range(_PILOT))
    fits = runner.map(likelihood.fit, pilot, "Tempering", _PILOT)
    at_prior = np.concatenate([log for log, _ in fits])
    growth, length = _path(at_prior, log_likelihoods)
    per_effort = _TRAJECTORIES.affordable((sampler.steps + TEST_FORCES) * likelihood.nanoseconds)
    # A run's sum has a variance near length² / stages, and further stages gain no more than runs.
    most_runs = max(min(_MOST_RUNS, len(draws) // 8), _LEAST_RUNS)
    wanted = effort * per_effort / (4 * length**2 + _LEAST_STAGES)
    runs = int(np.clip(wanted, _LEAST_RUNS, most_runs))
    stages = max(int(effort * per_effort / runs), _LEAST_STAGES)
    powers = np.expm1(np.linspace(0, growth, stages + 1)) / math.expm1(growth)
    starts = draws[np.linspace(0, len(draws) - 1, runs).astype(int)]
    chunks = spans(runs, min(batch_size(likelihood), -(-runs // 2)))
    tasks = [
        (Batch(len(starts[each]), stream.spawn(1)[0], weights), path)
        for each in chunks
        for weights, path in ((None, powers), (starts[each], powers[::-1]))
    ]
    sums = list(runner.map(functools.partial(_anneal, sampler), tasks, "Tempering"))
    upward, downward = np.concatenate(sums[::2]), -np.concatenate(sums[1::2])
    value, error, overlap = _acceptance_ratio(upward, downward)
    if overlap >= _LEAST_OVERLAP:
        return Evidence(value, error)
    spent = runs * stages / per_effort
    advice = effort_for(max(4 * spent, _LEAST_RUNS * 2 * length**2 / per_effort))
    caveat = (
        "Tempering up from the prior and down from the posterior hardly agree, so the log evidence "
        f"and its error may be far off. Call evidence({advice})."
    )
    return Evidence(value, error, caveat)


def _path(at_prior: Array, at_posterior: Array) -> tuple[float, float]:
    """Takes ℓ's deviation at β to be c / (β + β₀), as it is for a Gaussian likelihood.

    Returns log(1 + 1/β₀), and the integral of the deviation. Since Var ℓ is the slope of Eℓ in β,
    both follow from the rise of ℓ and its deviation in the posterior.
    """
    deviation = max(float(at_posterior.std()), 1e-6)
    rise = float(at_posterior.mean() - at_prior[np.isfinite(at_prior)].mean())
    excess = max(rise / deviation**2 - 1, 0.01)
    return math.log1p(excess), deviation * (1 + 1 / excess) * math.log1p(excess)


def _anneal(sampler: Sampler, task: tuple[Batch, Array]) -> Array:
    """Σ Δβ·ℓ for each network of the batch."""
    batch, powers = task
    generator, weights = np.random.default_rng(batch.seed), batch.weights
    if weights is None:
        weights = sampler.likelihood.layers.draw(batch.networks, generator)
    state, total = sampler.start(weights), np.zeros(batch.networks)
    for before, power in itertools.pairwise(powers):
        total += (power - before) * state.log_likelihood
        if power != powers[-1]:
            # A weaker likelihood allows a longer step. The rule is fixed, so the moves stay exact.
            step = min(sampler.step / power ** (1 / 3), LARGEST_STEP)
            tempered = dataclasses.replace(sampler, step=step, power=power)
            state, _ = tempered.transition(state, generator)
    return total


def _acceptance_ratio(upward: Array, downward: Array) -> tuple[float, float, float]:
    """The log evidence, its standard error, and how many runs could be of either direction."""

    def log_shares(value: float) -> tuple[Array, Array]:
        return special.log_expit(upward - value), special.log_expit(value - downward)

    def imbalance(value: float) -> float:
        up, down = map(special.logsumexp, log_shares(value))
        return float(up - down)

    finite = np.concatenate([upward[np.isfinite(upward)], downward])
    value = scipy.optimize.brentq(imbalance, finite.min() - 50, finite.max() + 50)
    shares = log_shares(value)
    variance = sum(len(each) * special.softmax(each).var(ddof=1) for each in shares)
    return value, math.sqrt(variance), float(np.exp(shares).sum())
