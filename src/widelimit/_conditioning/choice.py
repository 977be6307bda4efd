"""Chooses among the first-order correction, importance sampling and Hamiltonian Monte Carlo."""

import dataclasses
import math

import numpy as np

from widelimit._conditioning import first_order, hmc, importance
from widelimit._conditioning.estimates import LEAST_IMPORTANCE_ESS, Method, effort_for
from widelimit._conditioning.first_order import FirstOrder
from widelimit._conditioning.hidden import HiddenLayers
from widelimit._conditioning.hmc import Chains
from widelimit._conditioning.importance import ImportanceSample
from widelimit._conditioning.likelihood import Likelihood
from widelimit._support.blas import one_blas_thread
from widelimit._support.checks import Array
from widelimit._support.errors import NotCoveredError, ResourceError
from widelimit._support.memory import require_memory
from widelimit._support.parallel import Runner

METHODS = ("auto", "first_order", "importance", "hmc")
# Expansion parameters below which the correction is more accurate, at effort 1, than each sampler.
_BEATS_IMPORTANCE, _BEATS_CHAINS = 0.05, 0.3
_LEAST_SHARE = (
    0.05  # Of the networks, that must be effective. Below it the weights have long tails.
)
_ENOUGH_DRAWS = 400  # Chains that cannot afford so many yield to a correction that still holds.


def solve(
    problem: FirstOrder, kernel: Array, name: str, stream: np.random.SeedSequence, runner: Runner
) -> tuple[str, Method]:
    """The method that `name` asks for, run on `problem`, whose limit has the training `kernel`."""
    net, effort, quiet = problem.net, problem.effort, dataclasses.replace(runner, progress=False)
    if not net.hidden:
        return "exact", problem
    parameter = math.inf
    if name in ("auto", "first_order") and first_order.is_expandable(net):
        problem = problem.with_parameter(runner)
        parameter = problem.parameter
    elif name == "first_order":
        raise NotCoveredError(
            f"The activation {net.activation} jumps, so two or more hidden layers have no correction "
            'of order 1/width. Use method="auto".'
        )
    if name == "first_order" or parameter <= _BEATS_IMPORTANCE / max(effort, 1) ** 0.5:
        return "first_order", problem
    with one_blas_thread():
        likelihood = Likelihood.of(HiddenLayers.on(net, problem.x), problem.y, problem.noise)
        at_limit = likelihood.at_kernel(kernel)
    # Each sampler has its own stream, so that naming the one that was chosen repeats the result.
    pilot_stream, importance_stream, chain_stream = stream.spawn(3)
    networks = importance.affordable_networks(likelihood, effort)
    if name == "importance":
        _require(likelihood, importance.LEAST_NETWORKS, importance.NANOSECONDS, effort, runner)
        return name, ImportanceSample.draw(
            likelihood, at_limit, networks, importance_stream, runner
        )
    if name == "auto" and networks > 2 * LEAST_IMPORTANCE_ESS:
        _require(likelihood, importance.LEAST_NETWORKS, importance.NANOSECONDS, effort, runner)
        share = max(_LEAST_SHARE, LEAST_IMPORTANCE_ESS / networks)
        pilot = ImportanceSample.draw(
            likelihood, at_limit, importance.LEAST_NETWORKS, pilot_stream, quiet
        )
        if pilot.effective_samples >= 2 * share * pilot.networks:
            sample = ImportanceSample.draw(
                likelihood, at_limit, networks, importance_stream, runner
            )
            if sample.effective_samples >= share * networks:
                return "importance", sample
    short = hmc.affordable_draws(likelihood, max(effort, 1)) < _ENOUGH_DRAWS
    if parameter <= (
        first_order.LARGEST_PARAMETER if short else _BEATS_CHAINS / max(effort, 1) ** 0.5
    ):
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
        raise ResourceError(
            f"Sampling this posterior takes at least {needed * 2 * budget / 6e10:.2g} core-minutes, "
            f"which is too long for effort={effort:g}. Use fewer rows or narrower layers, or give "
            f"{effort_for(needed)}."
        )
    size = 8.0 * likelihood.entries * (min(runner.threads, 4) + 1)
    require_memory(size, "Sampling this posterior", "Use fewer rows or narrower layers.")
