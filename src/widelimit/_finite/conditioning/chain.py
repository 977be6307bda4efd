"""Hamiltonian Monte Carlo for standard normal weights under a likelihood, on many chains at once.

The prior's part of the motion is a rotation of (weights, momenta), which is done exactly. Only the
likelihood is integrated, by kicks between rotations. So a step is an angle, a quarter turn gives an
independent draw of the prior, and the step need not shrink as the network widens.

Forces may be inexact: any function of the weights keeps the motion reversible and preserves volume,
and the Metropolis test uses the exact likelihood. See docs/methods/finite-posterior.md.
"""

import dataclasses
import math
from typing import NamedTuple

import numpy as np

from widelimit._finite.conditioning.hidden import Floats
from widelimit._finite.conditioning.likelihood import Likelihood
from widelimit._support.checks import Array
from widelimit._support.compiled import compiled_sums
from widelimit._support.memory import keep_freed_pages
from widelimit._support.normals import standard_normal
from widelimit._support.parallel import checkpoint
from widelimit.stored import stored_by_name

LARGEST_STEP = 0.6
MOST_STEPS = 256
TEST_FORCES = 1.5  # The cost of a Metropolis test and of fresh momenta.
# Predictions are nearly even in each layer's weights, so they decorrelate before a quarter turn.
_ANGLE = 1.15
_ACCEPTANCE = 0.75
_JITTER = 0.25  # Each trajectory's step is up to this share off, which prevents resonance.
_ROUNDING = 1.4  # Kinks are rounded over this many steps, at the speed of a typical unit.
_DIVERGENT_KICK = 100.0  # A root mean square. Momenta have 1.


class State(NamedTuple):
    weights: Floats  # (chains, size)
    log_likelihood: Array  # (chains,)
    residuals: Array  # Of the regression on each chain's features, (chains, rows, targets).


@stored_by_name
@dataclasses.dataclass(frozen=True)
class Sampler:
    """Moves that leave N(0, I)·exp(power·ℓ) invariant.

    Chains may start anywhere, and `likelihood` may give each its own targets and noise. One that
    starts at a draw of the posterior stays in it, provided that `step` was tuned on other chains.
    """

    likelihood: Likelihood
    step: float = 0.1
    angle: float = _ANGLE  # Of a trajectory, unless that takes more than `most_steps`.
    most_steps: int = MOST_STEPS
    power: float = 1.0

    @property
    def steps(self) -> int:
        return min(max(round(self.angle / self.step), 1), self.most_steps)

    def start(self, weights: Floats) -> State:
        weights = weights.astype(self.likelihood.precision, copy=False)
        return State(weights, *self.likelihood.fit(weights))

    def transition(self, state: State, generator: np.random.Generator) -> tuple[State, Array]:
        """The state after one trajectory with fresh momenta, and the chances of acceptance."""
        keep_freed_pages()
        weights = state.weights.copy()
        momenta = standard_normal(generator, weights.shape).astype(weights.dtype)
        steps = self.step * generator.uniform(1 - _JITTER, 1 + _JITTER, len(weights))
        work = np.zeros(len(weights))  # The energy that the kicks add. Rotations keep it.
        for _ in range(self.steps):
            checkpoint()
            _rotate(weights, momenta, steps / 2)
            force = self.likelihood.force(weights, _ROUNDING * self.step)
            _kick(momenta, force, self.power * steps, work)
            _rotate(weights, momenta, steps / 2)
        proposed = self.start(weights)
        with np.errstate(invalid="ignore"):
            gain = self.power * (proposed.log_likelihood - state.log_likelihood) - work
        probability = np.exp(np.minimum(np.fmax(gain, -np.inf), 0))
        rejected = generator.random(len(probability)) >= probability
        for new, old in zip(proposed, state, strict=True):
            new[rejected] = old[rejected]
        return proposed, probability

    def tuned(
        self, state: State, transitions: int, generator: np.random.Generator
    ) -> tuple["Sampler", State]:
        """Warms the chains up, while stochastic approximation sets the step for the acceptance."""
        sampler, logs = self, []
        for done in range(transitions):
            state, probability = sampler.transition(state, generator)
            change = (probability.mean() - _ACCEPTANCE) * 2 / (done + 3) ** 0.6
            step = min(sampler.step * math.exp(change), LARGEST_STEP)
            sampler = dataclasses.replace(sampler, step=step)
            logs.append(math.log(step))
        return dataclasses.replace(self, step=math.exp(np.mean(logs[len(logs) // 2 :]))), state


@compiled_sums
def _rotate(weights: Floats, momenta: Floats, angles: Array) -> None:
    """By three shears, which preserve volume exactly however their factors are rounded."""
    real = weights.dtype.type
    for chain in range(len(weights)):
        q, p = weights[chain], momenta[chain]
        tangent, sine = real(math.tan(angles[chain] / 2)), real(math.sin(angles[chain]))
        for index in range(len(q)):
            middle = q[index] + tangent * p[index]
            p[index] -= sine * middle
            q[index] = middle + tangent * p[index]


@compiled_sums
def _kick(momenta: Floats, force: Floats, sizes: Array, work: Array) -> None:
    """A force that is huge or NaN ends the chain's trajectory, as it would the reversed one."""
    for chain in range(len(momenta)):
        p, f, size = momenta[chain], force[chain], momenta.dtype.type(sizes[chain])
        along, square = 0.0, 0.0
        for index in range(len(p)):
            along += np.float64(f[index]) * p[index]
            square += np.float64(f[index]) * f[index]
        if work[chain] < np.inf and size * size * square < _DIVERGENT_KICK**2 * len(p):
            work[chain] += size * (along + size * square / 2)
            for index in range(len(p)):
                p[index] += size * f[index]
        else:
            work[chain] = np.inf
