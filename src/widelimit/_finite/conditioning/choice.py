"""Chooses among the first-order correction, importance sampling and Hamiltonian Monte Carlo."""

import functools
import math

import numpy as np

from widelimit._finite.conditioning import first_order, hmc, importance
from widelimit._finite.conditioning.estimates import (
    LEAST_IMPORTANCE_ESS,
    MAX_EFFORT,
    Method,
    effort_for,
)
from widelimit._finite.conditioning.first_order import FirstOrder
from widelimit._finite.conditioning.hidden import HiddenLayers
from widelimit._finite.conditioning.hmc import Chains
from widelimit._finite.conditioning.importance import ImportanceSample
from widelimit._finite.conditioning.likelihood import Likelihood
from widelimit._support.blas import one_blas_thread
from widelimit._support.checks import Array
from widelimit._support.errors import ResourceError
from widelimit._support.interrupts import interruptibly
from widelimit._support.memory import require_memory
from widelimit._support.parallel import Runner

METHODS = ("auto", "first_order", "importance", "hmc")
# At an expansion parameter η, the correction errs as η², and a sampler as √(η / networks).
_BREAK_EVEN = 30  # The η³·networks at which importance sampling draws level with the correction.
_BEATS_CHAINS = 0.3  # The η at which chains do, at effort 1.
_LEAST_SHARE = 0.05  # Effective over all networks. Below it the weights have long tails.
_ENOUGH_DRAWS = 400  # Chains that cannot afford so many yield to a correction that still holds.


def solve(
    problem: FirstOrder, kernel: Array, name: str, stream: np.random.SeedSequence, runner: Runner
) -> tuple[str, Method]:
    """The method that `name` asks for, run on `problem`, whose limit has the training `kernel`."""
    net, effort = problem.net, problem.effort
    if not net.hidden:
        return "exact", problem
    if name == "first_order":
        first_order.require_expandable(net, 'Use method="auto".')
        return name, problem.with_parameter(runner)
    parameter = math.inf
    screened = name == "auto" and first_order.is_expandable(net)
    if screened and problem.least_parameter(kernel) <= first_order.LARGEST_PARAMETER:
        problem = problem.with_parameter(runner)
        parameter = problem.parameter
    with one_blas_thread():
        likelihood = Likelihood.of(HiddenLayers.on(net, problem.x), problem.y, problem.noise)
    networks = importance.affordable_networks(likelihood, effort)
    beats_chains = _BEATS_CHAINS / math.sqrt(max(effort, 1))
    if parameter <= min(beats_chains, (_BREAK_EVEN / networks) ** (1 / 3)):
        return "first_order", problem
    at_limit = interruptibly(likelihood.at_kernel, kernel)
    # Each sampler has its own stream, so that naming the one that was chosen repeats the result.
    pilot_stream, importance_stream, chain_stream = stream.spawn(3)
    draw = functools.partial(ImportanceSample.draw, likelihood, at_limit, runner=runner)
    if name == "importance":
        _require(likelihood, importance.LEAST_NETWORKS, importance.NANOSECONDS, effort, runner)
        return name, draw(networks, importance_stream)
    if name == "auto" and networks > 2 * LEAST_IMPORTANCE_ESS:
        _require(likelihood, importance.LEAST_NETWORKS, importance.NANOSECONDS, effort, runner)
        share = max(_LEAST_SHARE, LEAST_IMPORTANCE_ESS / networks)
        pilot = draw(importance.LEAST_NETWORKS, pilot_stream)
        if pilot.effective_samples >= 2 * share * pilot.networks:
            sample = draw(networks, importance_stream)
            if sample.effective_samples >= share * networks:
                return "importance", sample
    short = hmc.affordable_draws(likelihood, max(effort, 1)) < _ENOUGH_DRAWS
    if parameter <= (first_order.LARGEST_PARAMETER if short else beats_chains):
        return "first_order", problem
    _require(likelihood, hmc.LEAST_FORCES, hmc.NANOSECONDS, effort, runner)
    with one_blas_thread():
        return "hmc", Chains.run(likelihood, at_limit, effort, chain_stream, runner)


def _require(
    likelihood: Likelihood, least: int, budget: float, effort: float, runner: Runner
) -> None:
    """Refuse a sampler whose `least` number of evaluations takes over twice its `budget`."""
    needed = least * likelihood.nanoseconds / (2 * budget)
    if needed > max(effort, 1):
        minutes = least * likelihood.nanoseconds / 6e10
        remedy = f", or give {effort_for(needed)}" if needed < MAX_EFFORT / 2 else ""
        raise ResourceError(
            f"Sampling this posterior takes at least {minutes:,.0f} core-minutes, which is too "
            f"long for effort={effort:g}. Use fewer rows or narrower layers{remedy}."
        )
    size = 8.0 * likelihood.entries * (min(runner.threads, 4) + 1)
    require_memory(size, "Sampling this posterior", "Use fewer rows or narrower layers.")
