"""The limit after discrete steps, and what it makes of a finite network's initial outputs.

Under the infinite NTK Θ, outputs that start as f₀ end as g = f₀(test) + M (y − f₀(train)), with
M = Θ_sd Θ_dd⁻¹ (I − (I − learning_rate Θ_dd / N)^steps) (Lee et al., 2019). If f₀ is the limit's
Gaussian process, so is g.
"""

import dataclasses
import functools

import numpy as np

from widelimit._finite.sampling import finite
from widelimit._finite.subject import NetworkSubject
from widelimit._finite.training.descent import Descent, require_in_range
from widelimit._limit.kernels import kernel_diagonals, kernel_matrices
from widelimit._networks import layers
from widelimit._networks.graph import Graph, Node, costs
from widelimit._support import tasks
from widelimit._support.checks import Array
from widelimit._support.interrupts import interruptibly
from widelimit._support.normals import standard_normal
from widelimit._support.parallel import Runner

_READOUTS = 16  # Output units drawn for each set of last features, which cost far more.


@dataclasses.dataclass(frozen=True)
class TrainedLimit:
    smoother: Array  # M
    mean: Array  # (tests, outputs)
    variance: Array  # (tests,)
    prior_variance: Array  # (tests,)
    losses: Array  # The expected loss after 0, 1, … steps.

    def shift(self, start: Array) -> Array:
        """g less its mean, from initial outputs (…, training rows + tests, outputs)."""
        rows = self.smoother.shape[1]
        return start[..., rows:, :] - self.smoother @ start[..., :rows, :]


def trained_limit(subject: NetworkSubject, tangent: Array, descent: Descent) -> TrainedLimit:
    net, runner, x, y, tests = subject.net, subject.runner, descent.x, descent.y, descent.x_test
    prior = subject.kernel_at(np.arange(len(x)))
    cross_prior, cross_tangent = kernel_matrices(net, tests, x, ("nngp", "ntk"), runner)
    (prior_variance,) = kernel_diagonals(net, tests, ("nngp",), runner)
    eigenvalues, modes = interruptibly(np.linalg.eigh, tangent)
    rates = descent.rates(eigenvalues)
    smoother = (cross_tangent @ modes * descent.gains(rates)) @ modes.T
    variance = prior_variance - (smoother * (2 * cross_prior - smoother @ prior)).sum(axis=1)
    squares = ((modes.T @ y) ** 2).sum(axis=1) + y.shape[1] * (modes * (prior @ modes)).sum(axis=0)
    losses = descent.losses(rates, np.maximum(squares, 0))
    require_in_range(losses, variance)
    return TrainedLimit(smoother, smoother @ y, np.maximum(variance, 0), prior_variance, losses)


@dataclasses.dataclass(frozen=True)
class Starts:
    """Draws g less its mean, which needs initial outputs only, and so mostly no weights."""

    graph: Graph[Node]
    points: Array  # The training rows, then the tests.
    limit: TrainedLimit

    @classmethod
    def of(cls, graph: Graph[Node], descent: Descent, limit: TrainedLimit) -> "Starts":
        *body, last = graph.nodes
        if isinstance(last.op, layers.Dense):  # Its units are alike, so we may draw any number.
            last = last._replace(op=last.op._with_width(_READOUTS), shape=(_READOUTS,))
        return cls(Graph((*body, last)), np.concatenate([descent.x, descent.x_test]), limit)

    @property
    def coupled(self) -> bool:
        """Whether g is Gaussian given the last features, so that rescaling it gives the limit."""
        return isinstance(self.graph.last.op, layers.Dense) and self.graph.last.op._is_gaussian

    @property
    def values(self) -> int:
        """How many a draw has for each test."""
        return self.graph.last.channels

    @property
    def nanoseconds(self) -> float:
        rows, tests = len(self.points), len(self.limit.variance)
        terms = min(rows, self.graph.last.fan_in + 1) if self.coupled else self.values
        cost = finite.choose_sampler(self.graph, self.points).nanoseconds
        return cost + costs.product(tests, rows - tests, terms, variate=0)

    def sample(
        self, draws: int, stream: np.random.SeedSequence, runner: Runner
    ) -> tuple[Array, Array | None]:
        """Values (draws, `values`, tests), and the limit's that are coupled to them, if any."""
        tests = len(self.limit.variance)
        size = tasks.task_size(self.nanoseconds, costs.NODE * len(self.graph.nodes))
        draw = functools.partial(_deviations if self.coupled else _shifts, self)
        shape = draws, tests, 1 if self.coupled else self.values
        found = tasks.collect(draw, shape, np.arange(tests), size, stream, runner).mT
        if not self.coupled:
            return found, None
        normal = standard_normal(np.random.default_rng(stream.spawn(1)[0]), (draws, self.values, 1))
        return normal * found, normal * np.sqrt(self.limit.variance)


def _deviations(starts: Starts, draws: int, generator: np.random.Generator) -> Array:
    """The deviation of g given the last features, as (draws, tests, 1)."""
    entries = len(starts.points) * min(len(starts.points), starts.graph.last.fan_in + 1)
    factors = (
        finite.output_factors(starts.graph, starts.points, count, generator)
        for count in finite.batches(draws, entries)
    )
    shifts = (starts.limit.shift(factor.mT) for factor in factors)
    return np.concatenate([np.linalg.norm(each, axis=2, keepdims=True) for each in shifts])


def _shifts(starts: Starts, draws: int, generator: np.random.Generator) -> Array:
    with np.errstate(all="ignore"):  # Each layer checks its own range.
        sampler = finite.choose_sampler(starts.graph, starts.points).prepared(draws)
        batches = finite.batches(draws, sampler.entries)
        return np.concatenate([starts.limit.shift(sampler.outputs(n, generator)) for n in batches])
