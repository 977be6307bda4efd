"""The stable limit of a network with heavy-tailed weights, and the distance from it."""

import dataclasses
import math

from numpy.typing import ArrayLike

from widelimit._distance.one_input.exact import distance_given, row_deviations, stack_on_one_row
from widelimit._distance.one_input.stable_law import (
    LINEAR_GROWTH,
    growth_exponent,
    log_absolute_moment,
)
from widelimit._finite.subject import NetworkSubject, network_subject
from widelimit._finite.variance_errors import spread_of
from widelimit._networks import MLP, Network
from widelimit._support import checks
from widelimit._support.errors import InputError, NotCoveredError
from widelimit._support.estimate import DistanceResult, Estimate, Kind
from widelimit._support.parallel import SERIAL
from widelimit._support.streams import Seed, root_stream


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class StableDistance(DistanceResult):
    """W_p between one output of a network with stable weights and its stable limit.

    Attributes
    ----------
    scale
        The limit has the characteristic function exp(−|scale·t|^alpha), as SciPy's
        ``levy_stable(alpha, 0, scale=scale)`` does. At alpha = 2 its variance is 2·scale².
    value, lower, upper
        The distance, and the ends of its range.
    standard_error
        An estimate of the numerical error of `value`, which is not sampled.
    relative, relative_range
        The distance and its range, divided by `limit_size`.
    limit_size
        The limit's p-th absolute moment, rooted. Only at p = 2 is it a root mean square.
    kind
        "exact", or "sampled" if it depends on variances that `from_torch` could only measure.
    alpha, p, method
        The index of the weights, the order of the distance, and how it was found.
    """

    scale: float
    value: float
    lower: float
    upper: float
    standard_error: float
    relative: float
    limit_size: float
    kind: Kind
    alpha: float
    p: float
    method: str

    @property
    def relative_range(self) -> tuple[float, float]:
        size = self.limit_size or 1.0
        return self.lower / size, self.upper / size

    def __repr__(self) -> str:
        return (
            f"StableDistance(value={self.value:.4g} ± {self.standard_error:.1g}, "
            f"relative={self.relative:.4g}, scale={self.scale:.4g}, alpha={self.alpha:g}, "
            f"p={self.p:g}, kind={self.kind!r})"
        )


def stable_distance(
    net: Network, x: ArrayLike, *, alpha: float, p: float = 1, rng: Seed = None
) -> StableDistance:
    """The limit of a network with heavy-tailed weights on one row, and the distance from it.

    A parameter whose stated variance is v gets the characteristic function exp(−(v/2)^(α/2) |t|^α),
    with the exponent divided by the fan-in for a weight. At α = 2 that is the Gaussian network.
    Below 2, the limit is α-stable (Peluchetti et al., 2020). All outputs have the same law, and
    the result is that of any one of them.

    Parameters
    ----------
    net
        An `MLP`, or a `Sequential` that is a plain stack, with the default law of its weights.
        For α < 2, the activation must be bounded or grow more slowly than a line.
    x
        One row: shape (1, features).
    alpha
        The index of the weights and biases: above 1, and at most 2.
    p
        The order: at least 1, and below α unless α is 2.
    rng
        Taken as by the other distances. Nothing is sampled, so all seeds give one result.
    """
    subject = network_subject(net, x, SERIAL)
    alpha, p = checks.real(alpha, "alpha", above=0), checks.real(p, "p", minimum=1)
    root_stream(rng)
    _require_finite_answer(stack_on_one_row(subject, "stable_distance"), alpha, p)

    def measure(each: NetworkSubject) -> tuple[float, float, Estimate]:
        stack = stack_on_one_row(each, "stable_distance")
        deviations = row_deviations(stack, each.flat[0], alpha)
        scale = deviations[-1] / math.sqrt(2)
        value, error = map(float, distance_given(stack, deviations, p, alpha))
        found = Estimate.exact(value, error, "quadrature over the law of the output's scale")
        return scale, scale * math.exp(log_absolute_moment(alpha, p) / p), found

    def relative(each: NetworkSubject, effort: float) -> float:
        _, size, found = measure(each)
        return found.value / (size or 1.0)

    scale, size, found = measure(subject)
    found = spread_of(subject, relative, effort=1).around(found)
    return StableDistance(
        scale=scale,
        relative=found.value / (size or 1.0),
        limit_size=size,
        alpha=alpha,
        p=p,
        **found._asdict(),
    )


def _require_finite_answer(net: MLP, alpha: float, p: float) -> None:
    if alpha > 2:
        raise InputError(f"alpha must be at most 2, as no stable law has more; got {alpha:g}.")
    if alpha == 2:
        return
    if alpha <= 1:
        raise NotCoveredError(
            f"With alpha={alpha:g} the outputs have no mean, and a Wasserstein distance of order "
            "p ≥ 1 needs finite p-th moments. Use alpha above 1."
        )
    if p >= alpha:
        raise NotCoveredError(
            f"With alpha={alpha:g} the moments of order p={p:g} are infinite, for the network and "
            "for its limit. Use p below alpha."
        )
    if net.hidden and growth_exponent(net.activation) >= LINEAR_GROWTH:
        raise NotCoveredError(
            f"The activation {net.activation} overflows, or grows at least as fast as a line. With "
            f"alpha={alpha:g} the mean of |activation|^alpha is then infinite, and the outputs "
            "diverge as the network widens. Use one that is bounded or grows more slowly, such as "
            "tanh."
        )
