"""Runs chains on the posterior within a budget, and keeps their draws for prediction."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import numpy as np

from widelimit._finite.conditioning import diagnostics, estimates
from widelimit._finite.conditioning.chain import MOST_STEPS, Sampler, State
from widelimit._finite.conditioning.estimates import Diagnostics, Evidence, Moments, Tests
from widelimit._finite.conditioning.hidden import Floats
from widelimit._finite.conditioning.likelihood import Likelihood
from widelimit._finite.conditioning.mixtures import Batch, Mixture, batch_size, tests_at_once
from widelimit._finite.conditioning.tempering import tempered_evidence
from widelimit._support.checks import Array
from widelimit._support.memory import require_memory
from widelimit._support.parallel import Runner, spans
from widelimit._support.progress import progress_bar
from widelimit.stored import stored_by_name

# At effort 1: the time for all chains, a chain's transitions, and the bytes of stored draws.
NANOSECONDS, _TRANSITIONS, _STORED_BYTES = 7.5e10, 500, 2**28
_FIRST_TUNING, _LEAST_TUNING, _LEAST_DRAWS = 15, 10, 24
_TUNING_SHARE = 0.2
_TYPICAL_STEPS = 16  # For planning, before the step is known.
LEAST_FORCES = 4 * (_FIRST_TUNING + _LEAST_TUNING + _LEAST_DRAWS) * _TYPICAL_STEPS
_CALL_NANOSECONDS = 6e4  # Python's share of a force, which the chains of one task split.
_ROUNDS = 10
# float16 moves a weight by 2e-4. The posterior is at least about a step wide in any direction.
_LEAST_STEP_FOR_HALF = 0.01


class _Leg(NamedTuple):
    """A stretch of some chains."""

    state: State
    transitions: int
    seed: np.random.SeedSequence
    thinning: int = 1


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
        stream: np.random.SeedSequence,
        runner: Runner,
    ) -> "Chains":
        tasks, together = (2, 8) if 3 * likelihood.nanoseconds < _CALL_NANOSECONDS else (4, 1)
        force = tasks * (together * likelihood.nanoseconds + _CALL_NANOSECONDS)
        # However small the step turns out, the shortest run keeps within twice the budget.
        most = 2 * max(effort, 1) * NANOSECONDS / (force * LEAST_FORCES / 4 / _TYPICAL_STEPS)
        sampler = Sampler(likelihood, most_steps=int(np.clip(most, _TYPICAL_STEPS, MOST_STEPS)))
        generator = np.random.default_rng(stream.spawn(1)[0])
        states = [sampler.start(likelihood.layers.draw(together, generator)) for _ in range(tasks)]

        def per_effort(sampler: Sampler) -> float:
            return min(_TRANSITIONS, NANOSECONDS / ((sampler.steps + 1.5) * force))

        sampler, states = _tune(sampler, states, _FIRST_TUNING, stream, runner)
        tuning = max(
            int(_TUNING_SHARE * effort * per_effort(sampler)) - _FIRST_TUNING, _LEAST_TUNING
        )
        sampler, states = _tune(sampler, states, tuning, stream, runner)
        transitions = max(int((1 - _TUNING_SHARE) * effort * per_effort(sampler)), _LEAST_DRAWS)
        room = _STORED_BYTES * max(1, math.sqrt(effort))
        draws, logs = _collect(sampler, states, transitions, room, stream, runner)
        spent = transitions / ((1 - _TUNING_SHARE) * per_effort(sampler))
        seed = int(generator.integers(2**63))
        return cls(sampler, draws, at_limit, logs, _diagnosed(logs), spent, seed)

    @property
    def chains(self) -> int:
        return len(self.draws)

    @property
    def networks(self) -> int:
        return self.log_likelihoods.size

    @property
    def block(self) -> int:
        return tests_at_once(self.networks, self.sampler.likelihood)

    def traces(self, x: Array, runner: Runner) -> tuple[Mixture, Array, Array]:
        """The mixture, and the (chains, draws, tests, targets) that average to its two moments."""
        likelihood, weights = self.sampler.likelihood, self.draws.reshape(self.networks, -1)
        batches = [
            Batch(
                len(weights[each]), np.random.SeedSequence([self.seed, each.start]), weights[each]
            )
            for each in spans(self.networks, batch_size(likelihood))
        ]
        mixture = Mixture.at(x, likelihood, batches, runner)
        shape = (*self.log_likelihoods.shape, *mixture.means.shape[1:])
        squares = mixture.second_moments(mixture.means.mean(axis=0))
        return mixture, mixture.means.reshape(shape), squares.reshape(shape)

    def moments(self, tests: Tests, runner: Runner) -> tuple[Moments, Diagnostics]:
        _, *traces = self.traces(tests.x, runner)
        averages = (each.mean(axis=(0, 1)) for each in traces)
        return Moments(*averages, *map(diagnostics.mean_standard_error, traces)), _diagnosed(
            *traces
        )

    def displacements(self, tests: Tests, runner: Runner) -> tuple[Array, Diagnostics]:
        mixture, *traces = self.traces(tests.x, runner)
        weights = np.full(self.networks, 1 / self.networks)
        batches = self.chains * (3 if self.chains == 4 else 1)
        return mixture.displacements(tests, weights, batches, runner.workers), _diagnosed(*traces)

    def evidence(self, effort: float, runner: Runner) -> Evidence:
        stream = np.random.SeedSequence(self.seed, spawn_key=(1,))
        weights, logs = self.draws.reshape(self.networks, -1), self.log_likelihoods.ravel()
        found = tempered_evidence(self.sampler, weights, logs, effort, stream, runner)
        caveat = self.caveat(self.diagnostics) or found.caveat
        return Evidence(found.shift - self.at_limit, found.standard_error, caveat)

    def caveat(self, diagnostics: Diagnostics) -> str | None:
        r_hat, samples = diagnostics.r_hat or 1.0, diagnostics.effective_samples or 1.0
        if r_hat < estimates.MOST_R_HAT and samples >= estimates.LEAST_CHAIN_ESS:
            return None
        # R̂² − 1 falls as 1 / length. The factor 3 allows for the noise in both diagnostics.
        lacking = (
            (r_hat**2 - 1) / (estimates.MOST_R_HAT**2 - 1),
            estimates.LEAST_CHAIN_ESS / samples,
        )
        # Chains that are shorter than the default's say too little of how predictions mix.
        advice = estimates.effort_for(max(3 * min(max(lacking), 10) * self.effort, 1))
        return (
            f"The chains have not converged: R̂ is {r_hat:.3g} and the effective sample size is "
            f"{samples:.3g}, where under {estimates.MOST_R_HAT} and at least "
            f"{estimates.LEAST_CHAIN_ESS} are needed. The results and their errors may be far off. "
            f"Give finite_posterior {advice}. If that does not help, the posterior has separate "
            "modes, which a larger noise_variance, fewer rows or wider layers join."
        )


def affordable_draws(likelihood: Likelihood, effort: float) -> float:
    return effort * NANOSECONDS / (_TYPICAL_STEPS * likelihood.nanoseconds)


def _diagnosed(*traces: Array) -> Diagnostics:
    r_hat = max(float(diagnostics.r_hat(each).max()) for each in traces)
    return Diagnostics(r_hat, min(float(diagnostics.bulk_ess(each).min()) for each in traces))


def _tune(
    sampler: Sampler,
    states: list[State],
    transitions: int,
    stream: np.random.SeedSequence,
    runner: Runner,
) -> tuple[Sampler, list[State]]:
    """Each task tunes its own step, and all go on with their geometric mean."""
    legs = [_Leg(state, transitions, stream.spawn(1)[0]) for state in states]
    tune = functools.partial(_tuning_leg, sampler)
    steps, ends = zip(*runner.map(tune, legs, "Warming up"), strict=True)
    return dataclasses.replace(sampler, step=math.exp(np.log(steps).mean())), list(ends)


def _tuning_leg(sampler: Sampler, leg: _Leg) -> tuple[float, State]:
    sampler, state = sampler.tuned(leg.state, leg.transitions, np.random.default_rng(leg.seed))
    return sampler.step, state


def _stored_type(sampler: Sampler) -> np.dtype[Any]:
    coarse = sampler.step >= _LEAST_STEP_FOR_HALF
    return np.dtype(np.float16 if coarse else sampler.likelihood.precision)


def _collect(
    sampler: Sampler,
    states: list[State],
    transitions: int,
    room: float,
    stream: np.random.SeedSequence,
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
    sample = functools.partial(_sampling_leg, sampler)
    with progress_bar("Sampling", len(rounds), runner.progress) as advance:
        for span in rounds:
            length = span.stop - span.start
            legs = [_Leg(each, length, stream.spawn(1)[0], thinning) for each in states]
            places = spans(chains, chains // len(states))
            for task, outcome in enumerate(quiet.map(sample, legs, "Sampling")):
                states[task], draws[places[task], span], logs[places[task], span] = outcome
            advance()
    return draws, logs


def _sampling_leg(sampler: Sampler, leg: _Leg) -> tuple[State, Floats, Array]:
    state, generator = leg.state, np.random.default_rng(leg.seed)
    chains, size = state.weights.shape
    draws = np.empty((chains, leg.transitions, size), _stored_type(sampler))
    logs = np.empty(draws.shape[:2])
    for index in range(leg.transitions):
        for _ in range(leg.thinning):
            state, _ = sampler.transition(state, generator)
        draws[:, index], logs[:, index] = state
    return state, draws, logs
