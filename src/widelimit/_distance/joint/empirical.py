"""The two-sample estimate of the distance, beside its noise floor."""

import dataclasses
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from widelimit._distance.transport import require_solvable, wasserstein
from widelimit._finite.sampling import draw_nanoseconds
from widelimit._finite.subject import NetworkSubject, network_subject
from widelimit._networks import Network
from widelimit._support import checks
from widelimit._support.checks import Array
from widelimit._support.estimate import DistanceResult, Kind, unless_unresolved
from widelimit._support.memory import require_memory
from widelimit._support.parallel import Runner
from widelimit._support.streams import Seed, root_stream
from widelimit._support.tasks import require_feasible

_SAMPLES_HELD = 9  # Three samples, and the solver's scaled and sorted copies.
_SOLVED_TOGETHER = 1000  # Draws. With more, two matrices of costs might not fit in memory.
# Each sample is about one floor from its law. In one dimension the floor is itself noisy, and this
# multiple held the exact distance in 98.5% to 100% of seeds, where 2 held it in as few as 95.5%.
_FLOORS = 3.0


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class EmpiricalDistance(DistanceResult):
    """A noisy estimate of W_p, biased upwards. It means little unless well above its floor.

    Attributes
    ----------
    value
        W_p between a sample of the network and a sample of its limit.
    noise_floor
        W_p between two samples of the limit: what a perfect network would score.
    relative
        `value` divided by the size of the limit, √(outputs · tr K).
    relative_range
        `relative`, give or take three times the floor. The floor has an error of its own, so this
        is rough, and it can be too low where rare large outputs carry the distance.
    kind
        "sampled", or "unresolved" if that range reaches 0.
    draws
        The size of each sample.
    p
        The order of the distance.
    """

    value: float
    noise_floor: float
    relative: float
    draws: int
    p: float

    @property
    def relative_range(self) -> tuple[float, float]:
        margin = _FLOORS * self.noise_floor * (self.relative / self.value if self.value else 0.0)
        return max(self.relative - margin, 0.0), self.relative + margin

    @property
    def kind(self) -> Kind:
        return unless_unresolved("sampled", self.relative_range[0])

    def __repr__(self) -> str:
        return (
            f"EmpiricalDistance(value={self.value:.4g}, noise_floor={self.noise_floor:.4g}, "
            f"relative={self.relative:.4g}, draws={self.draws}, p={self.p:g})"
        )


def empirical_distance(
    net: Network,
    x: ArrayLike,
    *,
    draws: int,
    p: float = 2,
    rng: Seed = None,
    workers: int | None = None,
    executor: Any = None,
    progress: bool = False,
) -> EmpiricalDistance:
    """W_p between samples of the network and of its limit (Basteri and Trevisan, 2022, Section 6).

    Each draw is a point of dimension inputs × outputs. Two samples of one law are already about
    draws^(−1/dimension) apart, so a second sample of the limit measures that floor. Where
    `distance` applies, prefer it: it has no floor.

    Parameters
    ----------
    net
        An `MLP` with any law of weights, or a `layers.Sequential`.
    x
        Shape (inputs, features), or (inputs, rows, columns, channels) for images.
    draws
        The size of each sample: say 100,000 in one dimension, and 1000 in more.
    p
        The order of the distance, at least 1.
    rng
        A seed or a NumPy generator. One seed gives one result, whatever the workers.
    workers, executor, progress
        The number of threads, an executor or Dask client to sample on, and a progress bar.
    """
    subject = network_subject(net, x, Runner(workers, executor, progress))
    draws, p = checks.integer(draws, "draws"), checks.real(p, "p", minimum=1)
    return compare_samples(subject, draws, p, rng)[0]


def compare_samples(
    subject: NetworkSubject, draws: int, p: float, rng: Seed
) -> tuple[EmpiricalDistance, Array]:
    """Also the sample of the finite networks."""
    require_comparable(subject, draws, p)
    stream, limit_stream = map(root_stream, root_stream(rng).spawn(2))
    limit, limit2 = np.split(subject.draw_limit(2 * draws, limit_stream), 2)
    finite = subject.draw("outputs", draws, stream)
    runner = Runner(subject.runner.workers if draws <= _SOLVED_TOGETHER else 1)
    value, noise_floor = runner.map(
        lambda other: wasserstein(other, limit, p=p), (finite, limit2), "Transport"
    )
    relative = value / subject.size if subject.size else 0.0
    found = EmpiricalDistance(
        value=value, noise_floor=noise_floor, relative=relative, draws=draws, p=p
    )
    return found, finite


def require_comparable(subject: NetworkSubject, draws: int, p: float) -> None:
    """Refuse samples that could not be drawn, held or transported."""
    x, outputs = subject.x, subject.outputs
    dimension, remedy = len(x) * outputs, "Ask for fewer draws, inputs or outputs."
    require_solvable(draws, draws, dimension, p, remedy)
    what = f"Comparing {draws:,} draws of dimension {dimension:,}"
    require_memory(8.0 * _SAMPLES_HELD * draws * dimension, what, remedy)
    require_feasible((draws, len(x), outputs), draw_nanoseconds(subject.graph, x), subject.runner)
