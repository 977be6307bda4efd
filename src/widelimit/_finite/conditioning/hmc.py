"""Runs chains on the posterior within a budget, and keeps their draws for prediction."""

import dataclasses
import functools
import math

import numpy as np
from numpy.random import SeedSequence

from widelimit._finite.conditioning import diagnostics
from widelimit._finite.conditioning.chain import MOST_STEPS, TEST_FORCES, Sampler, State
from widelimit._finite.conditioning.hidden import Floats
from widelimit._finite.conditioning.likelihood import Likelihood
from widelimit._finite.conditioning.mixtures import Batch, NetworkMixture, batch_size, tests_at_once
from widelimit._finite.conditioning.results import Diagnostics, Evidence, Moments, Tests, effort_for
from widelimit._finite.conditioning.tempering import tempered_evidence
from widelimit._networks.graph import costs
from widelimit._support.budget import Budget
from widelimit._support.checks import Array
from widelimit._support.memory import require_memory
from widelimit._support.parallel import Runner, spans
from widelimit._support.progress import progress_bar
from widelimit.stored import stored_by_name

_FIRST_TUNING = 15  # Transitions, after which the step is known well enough to plan the rest.
_LEAST_TUNING = 10
_LEAST_DRAWS = 24
_TUNING_SHARE = 0.2
# In one transition, every chain moves once.
TRANSITIONS = Budget(
    nanoseconds=7.5e10, least=_FIRST_TUNING + _LEAST_TUNING + _LEAST_DRAWS, most=500, overrun=2
)
_TYPICAL_STEPS = 16  # For planning, before the step is known.
TYPICAL_FORCES = 4 * _TYPICAL_STEPS  # In a transition of four chains.
_STORED_BYTES = 2**28  # Of draws, at effort 1.
_ROUNDS = 10  # Of sampling, so that progress shows and a task returns few draws at once.
# float16 moves a weight by 2e-4. The posterior is at least about a step wide in any direction.
_LEAST_STEP_FOR_HALF = 0.01
_MOST_R_HAT = 1.05
_LEAST_EFFECTIVE = 100

_Leg = tuple[State, SeedSequence]  # Where some chains start a stretch, and its stream.


@stored_by_name
@dataclasses.dataclass(frozen=True, eq=False)
class Chains:
    sampler: Sampler
    draws: Floats  # (chains, draws, weights)
    at_limit: float  # The limit's log likelihood.
    log_likelihoods: Array  # (chains, draws)
    diagnostics: Diagnostics
    effort: float  # What these chains cost. The shortest cost more than was asked for.
    seed: int

    @classmethod
    def run(
        cls,
        likelihood: Likelihood,
        at_limit: float,
        effort: float,
        stream: SeedSequence,
        runner: Runner,
    ) -> "Chains":
        tasks, together = (2, 8) if 3 * likelihood.nanoseconds < costs.CHAIN_CALL else (4, 1)
        force = tasks * (together * likelihood.nanoseconds + costs.CHAIN_CALL)
        # However small the step turns out, the shortest run keeps within twice the budget.
        most = 2 * max(effort, 1) * TRANSITIONS.nanoseconds / (force * TRANSITIONS.least)
        sampler = Sampler(likelihood, most_steps=int(np.clip(most, _TYPICAL_STEPS, MOST_STEPS)))
        generator = np.random.default_rng(stream.spawn(1)[0])
        states = [sampler.start(likelihood.layers.draw(together, generator)) for _ in range(tasks)]
        sampler, states = _tune(sampler, states, _FIRST_TUNING, stream, runner)
        whole = TRANSITIONS.affordable((sampler.steps + TEST_FORCES) * force, effort)
        further = max(int(_TUNING_SHARE * whole) - _FIRST_TUNING, _LEAST_TUNING)
        sampler, states = _tune(sampler, states, further, stream, runner)
        cost = (sampler.steps + TEST_FORCES) * force
        per_effort = (1 - _TUNING_SHARE) * TRANSITIONS.affordable(cost)
        transitions = max(int(effort * per_effort), _LEAST_DRAWS)
        room = _STORED_BYTES * max(1, math.sqrt(effort))
        draws, logs = _collect(sampler, states, transitions, room, stream, runner)
        seed = int(generator.integers(2**63))
        return cls(sampler, draws, at_limit, logs, _diagnosed(logs), transitions / per_effort, seed)

    @property
    def chains(self) -> int:
        return len(self.draws)

    @property
    def networks(self) -> int:
        return self.log_likelihoods.size

    @property
    def block(self) -> int:
        return tests_at_once(self.networks, self.sampler.likelihood)

    def traces(self, x: Array, runner: Runner) -> tuple[NetworkMixture, Array, Array]:
        """The mixture, and the (chains, draws, tests, targets) that average to its two moments."""
        likelihood, weights = self.sampler.likelihood, self.draws.reshape(self.networks, -1)
        batches = [
            Batch(span.stop - span.start, SeedSequence([self.seed, span.start]), weights[span])
            for span in spans(self.networks, batch_size(likelihood))
        ]
        mixture = NetworkMixture.at(x, likelihood, batches, runner)
        shape = (*self.log_likelihoods.shape, *mixture.means.shape[1:])
        squares = mixture.second_moments(mixture.means.mean(axis=0))
        return mixture, mixture.means.reshape(shape), squares.reshape(shape)

    def moments(self, tests: Tests, runner: Runner) -> tuple[Moments, Diagnostics]:
        _, *traces = self.traces(tests.x, runner)
        averages = (each.mean(axis=(0, 1)) for each in traces)
        errors = map(diagnostics.mean_standard_error, traces)
        return Moments(*averages, *errors), _diagnosed(*traces)

    def displacements(self, tests: Tests, runner: Runner) -> tuple[Array, Diagnostics]:
        mixture, *traces = self.traces(tests.x, runner)
        weights = np.full(self.networks, 1 / self.networks)
        batches = self.chains * (3 if self.chains == 4 else 1)
        return mixture.displacements(tests, weights, batches, runner.workers), _diagnosed(*traces)

    def evidence(self, effort: float, runner: Runner) -> Evidence:
        stream = SeedSequence(self.seed, spawn_key=(1,))
        weights, logs = self.draws.reshape(self.networks, -1), self.log_likelihoods.ravel()
        found = tempered_evidence(self.sampler, weights, logs, effort, stream, runner)
        caveat = self.caveat(self.diagnostics) or found.caveat
        return Evidence(found.shift - self.at_limit, found.standard_error, caveat)

    def caveat(self, diagnostics: Diagnostics) -> str | None:
        r_hat, samples = diagnostics.r_hat or 1.0, diagnostics.effective_samples or 1.0
        if r_hat < _MOST_R_HAT and samples >= _LEAST_EFFECTIVE:
            return None
        # R̂² − 1 falls as 1 / length. The factor 3 allows for the noise in both diagnostics.
        lacking = max((r_hat**2 - 1) / (_MOST_R_HAT**2 - 1), _LEAST_EFFECTIVE / samples)
        # Chains that are shorter than the default's say too little of how predictions mix.
        advice = effort_for(max(3 * min(lacking, 10) * self.effort, 1))
        return (
            f"The chains have not converged: R̂ is {r_hat:.3g} and the effective sample size is "
            f"{samples:.3g}, where under {_MOST_R_HAT} and at least "
            f"{_LEAST_EFFECTIVE} are needed. The results and their errors may be far off. "
            f"Give finite_posterior {advice}. If that does not help, the posterior has separate "
            "modes, which a larger noise_variance, fewer rows or wider layers join."
        )


def _diagnosed(*traces: Array) -> Diagnostics:
    r_hat = max(float(diagnostics.r_hat(each).max()) for each in traces)
    return Diagnostics(r_hat, min(float(diagnostics.bulk_ess(each).min()) for each in traces))


def _tune(
    sampler: Sampler, states: list[State], transitions: int, stream: SeedSequence, runner: Runner
) -> tuple[Sampler, list[State]]:
    """Each task tunes its own step, and all go on with their geometric mean."""
    legs = list(zip(states, stream.spawn(len(states)), strict=True))
    tune = functools.partial(_tuning_leg, sampler, transitions)
    steps, ends = zip(*runner.map(tune, legs, "Warming up"), strict=True)
    return dataclasses.replace(sampler, step=math.exp(np.log(steps).mean())), list(ends)


def _tuning_leg(sampler: Sampler, transitions: int, leg: _Leg) -> tuple[float, State]:
    state, seed = leg
    sampler, state = sampler.tuned(state, transitions, np.random.default_rng(seed))
    return sampler.step, state


def _stored_type(sampler: Sampler) -> np.dtype[np.floating]:
    coarse = sampler.step >= _LEAST_STEP_FOR_HALF
    return np.dtype(np.float16 if coarse else sampler.likelihood.precision)


def _collect(
    sampler: Sampler,
    states: list[State],
    transitions: int,
    room: float,
    stream: SeedSequence,
    runner: Runner,
) -> tuple[Floats, Array]:
    """The draws and their log likelihoods, thinned to fit in `room` bytes if that is possible."""
    chains, size = len(states) * len(states[0].weights), sampler.likelihood.layers.size
    draw_bytes = chains * size * _stored_type(sampler).itemsize
    thinning = min(math.ceil(transitions * draw_bytes / room), transitions // _LEAST_DRAWS)
    count = transitions // thinning // 6 * 6  # Chains are cut into halves, and into thirds.
    require_memory(
        1.2 * count * draw_bytes, "The chains' draws", "Lower the effort, or narrow the network."
    )
    draws, logs = np.empty((chains, count, size), _stored_type(sampler)), np.empty((chains, count))
    rounds, quiet = spans(count, -(-count // _ROUNDS)), dataclasses.replace(runner, progress=False)
    with progress_bar("Sampling", len(rounds), runner.progress) as advance:
        for span in rounds:
            sample = functools.partial(_sampling_leg, sampler, span.stop - span.start, thinning)
            legs = list(zip(states, stream.spawn(len(states)), strict=True))
            places = spans(chains, chains // len(states))
            for task, outcome in enumerate(quiet.map(sample, legs, "Sampling")):
                states[task], draws[places[task], span], logs[places[task], span] = outcome
            advance()
    return draws, logs


def _sampling_leg(
    sampler: Sampler, count: int, thinning: int, leg: _Leg
) -> tuple[State, Floats, Array]:
    state, seed = leg
    (chains, size), generator = state.weights.shape, np.random.default_rng(seed)
    draws, logs = np.empty((chains, count, size), _stored_type(sampler)), np.empty((chains, count))
    for index in range(count):
        for _ in range(thinning):
            state, _ = sampler.transition(state, generator)
        draws[:, index], logs[:, index] = state.weights, state.log_likelihood
    return state, draws, logs
