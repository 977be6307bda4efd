"""Chooses among the first-order correction, importance sampling and Hamiltonian Monte Carlo."""

import functools
import math
from typing import TypeAlias

import numpy as np

from widelimit._finite.conditioning import first_order, hmc, importance
from widelimit._finite.conditioning.first_order import FirstOrder
from widelimit._finite.conditioning.hidden import HiddenLayers
from widelimit._finite.conditioning.hmc import Chains
from widelimit._finite.conditioning.importance import ImportanceSample
from widelimit._finite.conditioning.likelihood import Likelihood
from widelimit._support.blas import one_blas_thread
from widelimit._support.budget import Budget, require_effort
from widelimit._support.checks import Array
from widelimit._support.interrupts import interruptibly
from widelimit._support.memory import require_memory
from widelimit._support.parallel import Runner

# Each takes at most `block` tests in a call, and gives `moments`, `displacements`, `evidence`, and
# a `caveat` for its `diagnostics`. Displacements are (tests, targets, batches, terms): each batch
# estimates a vector whose length is W₂, in deviations of the limit. The batches divide among
# `chains` independent runs.
Method: TypeAlias = FirstOrder | ImportanceSample | Chains

METHODS = ("auto", "first_order", "importance", "hmc")
# At an expansion parameter η, the correction errs as η², and a sampler as √(η / networks).
_BREAK_EVEN = 30  # The η³·networks at which importance sampling draws level with the correction.
_BEATS_CHAINS = 0.3  # The η at which chains do, at effort 1.
_LEAST_SHARE = 0.05  # Effective over all networks. Below it the weights have long tails.
_ENOUGH_TRANSITIONS = 100  # Chains that cannot afford so many yield to a correction that holds.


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
    networks = importance.NETWORKS.draws(likelihood.nanoseconds, effort)
    beats_chains = _BEATS_CHAINS / math.sqrt(max(effort, 1))
    if parameter <= min(beats_chains, (_BREAK_EVEN / networks) ** (1 / 3)):
        return "first_order", problem
    at_limit = interruptibly(likelihood.at_kernel, kernel)
    # Each sampler has its own stream, so that naming the one that was chosen repeats the result.
    pilot_stream, importance_stream, chain_stream = stream.spawn(3)
    draw = functools.partial(ImportanceSample.draw, likelihood, at_limit, runner=runner)
    if name == "importance" or (name == "auto" and networks > 2 * importance.LEAST_EFFECTIVE):
        _require(likelihood, importance.NETWORKS, likelihood.nanoseconds, effort, runner)
        if name == "importance":
            return name, draw(networks, importance_stream)
        share = max(_LEAST_SHARE, importance.LEAST_EFFECTIVE / networks)
        pilot = draw(importance.NETWORKS.least, pilot_stream)
        if pilot.effective_samples >= 2 * share * pilot.networks:
            sample = draw(networks, importance_stream)
            if sample.effective_samples >= share * networks:
                return "importance", sample
    transition = hmc.TYPICAL_FORCES * likelihood.nanoseconds
    short = hmc.TRANSITIONS.affordable(transition, max(effort, 1)) < _ENOUGH_TRANSITIONS
    if parameter <= (first_order.LARGEST_PARAMETER if short else beats_chains):
        return "first_order", problem
    _require(likelihood, hmc.TRANSITIONS, transition, effort, runner)
    with one_blas_thread():
        return "hmc", Chains.run(likelihood, at_limit, effort, chain_stream, runner)


def _require(
    likelihood: Likelihood, budget: Budget, cost: float, effort: float, runner: Runner
) -> None:
    remedy = "Use fewer rows or narrower layers"
    require_effort(budget.least_effort(cost), effort, "This posterior", remedy)
    size = 8.0 * likelihood.entries * (min(runner.threads, 4) + 1)
    require_memory(size, "Sampling this posterior", f"{remedy}.")
