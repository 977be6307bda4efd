"""What the errors of a converted module's variances do to a distance, and to a width.

Only the relative change of the distance is needed. So each group of layers has its variances moved
to the ends of their ranges, and the distance is measured again: roughly, but with the same random
numbers, whose noise then cancels in the ratio. A network without such errors costs nothing.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, TypeVar, cast

import numpy as np

from widelimit._finite.subject import NetworkSubject, Subject
from widelimit._networks.graph.patterns import affine_nodes
from widelimit._networks.graph.rescaling import with_layer_variances
from widelimit._networks.layers import MAX_WIDTH
from widelimit._networks.variances import REACH, factors_of, relative_error
from widelimit._support.checks import Array
from widelimit._support.errors import InputError, ResourceError
from widelimit._support.estimate import CONFIDENCE, Estimate, unless_unresolved
from widelimit._support.floats import ratio

_NAMES = "weight_variance", "bias_variance"
_EFFORT_SHARE = 1 / 32  # For each of at most 13 measurements.
_ROWS = 8  # The relative change hardly depends on which rows are used.
_UNCHANGED = 1e-6  # A smaller relative change is the error of a quadrature.
_STRIDE = 4  # Widths this far apart show the rate at which a rough distance falls.

# A positive distance, or an array of them, from a subject and an effort. Its seed must be fixed.
Rough: TypeAlias = Callable[[NetworkSubject, float], Any]
Ends: TypeAlias = tuple[int, int | None]
Member = TypeVar("Member", bound=Subject)


class Spread(NamedTuple):
    """The true network's distance over that of the measured one, at least and at most."""

    down: Any = 1.0
    up: Any = 1.0

    @property
    def matters(self) -> bool:
        return bool(np.max(self.up) > 1 + _UNCHANGED or np.min(self.down) < 1 - _UNCHANGED)

    def ends(self, lower: Any, upper: Any, confidence: float = CONFIDENCE) -> tuple[Any, Any]:
        """A range for the true network, from one for the measured network."""
        from scipy import special

        power = float(special.ndtri((1 + confidence) / 2)) / REACH
        return lower * self.down**power, upper * np.where(upper, self.up, 1) ** power

    def around(self, found: Estimate, confidence: float = CONFIDENCE) -> Estimate:
        if not self.matters or not found.upper:
            return found
        lower, upper = map(float, self.ends(found.lower, found.upper, confidence))
        error = found.value and found.value * max(self.up - 1, 1 - self.down) / REACH
        kind, method = found.kind, f"{found.method}; the range allows for the measured variances"
        if kind == "exact":
            kind, method = "sampled", f"sampled: the variances, in one module; given them, {method}"
        if found.lower:
            kind = unless_unresolved(kind, lower)
        error = math.hypot(found.standard_error, error)
        return Estimate(found.value, lower, upper, error, kind, method)

    def widths(self, ends: Ends | None, rate: float = 1.0) -> Ends | None:
        """A range of widths, for a distance that falls as width^−`rate`."""
        if not ends or not self.matters:
            return ends
        with np.errstate(over="ignore", divide="ignore"):
            power = 1 / np.float64(max(rate, 0))
            low, high = ends[0] * self.down**power, (ends[1] or math.inf) * self.up**power
        return max(math.floor(low), 1), math.ceil(high) if high <= MAX_WIDTH else None


def _variances(subject: NetworkSubject, name: str) -> list[float]:
    return [getattr(node.op, name) for node in affine_nodes(subject.graph)]


def has_variance_errors(subject: Subject) -> bool:
    network = subject.network
    return any(relative_error(v) for name in _NAMES if network for v in _variances(network, name))


def without_variance_errors(subject: Member) -> Member:
    """For work that compares or searches, and allows for the errors once, at its end."""
    if not subject.network or not has_variance_errors(subject):
        return subject
    net = subject.network.net
    for name in _NAMES:
        net = with_layer_variances(net, name, map(float, _variances(subject.network, name)))
    return cast(Member, dataclasses.replace(subject.network, net=net))


def spread_of(subject: Subject, rough: Rough, effort: float, rows: int = _ROWS) -> Spread:
    """`rough` gets networks that have no errors, on at most so many `rows`."""
    if not subject.network or not has_variance_errors(subject):
        return Spread()
    plain = _on_few_rows(subject.network, rows)
    own, low = _roughly(rough, plain, effort)

    def change(name: str, variances: list[float]) -> Any:
        try:
            moved = rough(plain.with_net(with_layer_variances(plain.net, name, variances)), low)
        except InputError:  # As when training diverges. Nothing then limits the distance.
            moved = own + math.inf
        return np.log(np.maximum(ratio(np.asarray(moved), own, 1.0), _UNCHANGED))

    squares, places = np.zeros((2, *own.shape)), range(len(affine_nodes(plain.graph)))
    for name in _NAMES:
        variances, total = _variances(subject.network, name), np.zeros_like(squares)
        # The first and the last layer may pull against those between, so they move apart from them.
        for group in dict.fromkeys((places[:1], places[1:-1], places[-1:])):
            if any(relative_error(variances[place]) for place in group):
                logs = [change(name, _moved(variances, group, end)) for end in range(2)]
                total += np.maximum([-np.minimum(*logs), np.maximum(*logs)], 0)
        # Layers may have been measured together, but weights and biases never are.
        squares += total**2
    return Spread(np.exp(-np.sqrt(squares[0])), np.exp(np.sqrt(squares[1])))


def widths_of(
    subject: Subject, width: int | None, ends: Ends | None, rough: Rough, effort: float
) -> Ends | None:
    """The range `ends` around `width`, for a distance that may fall more slowly than 1/width."""
    if not (subject.network and subject.width and width) or not has_variance_errors(subject):
        return ends
    network = subject.network
    if not (spread := spread_of(network.at_width(width), rough, effort)).matters:
        return ends
    plain, wider = _on_few_rows(network, _ROWS), network.fitting_width(_STRIDE * width)
    sizes = width, min(wider, MAX_WIDTH)
    near, far = (_roughly(rough, plain.at_width(each), effort)[0] for each in sizes)
    return spread.widths(ends, min(math.log(near / far, wider / width), 1) if near and far else 1)


def _roughly(rough: Rough, subject: NetworkSubject, effort: float) -> tuple[Array, float]:
    """The distance, and the effort that it took."""
    try:
        return np.asarray(rough(subject, _EFFORT_SHARE * effort)), _EFFORT_SHARE * effort
    except ResourceError:  # Even the least sample of a large network may need the whole effort.
        return np.asarray(rough(subject, effort)), effort


def _on_few_rows(subject: NetworkSubject, rows: int) -> NetworkSubject:
    some = subject.on_rows(np.arange(0, len(subject.x), math.ceil(len(subject.x) / rows)))
    quiet = dataclasses.replace(subject.runner, progress=False)
    return dataclasses.replace(without_variance_errors(some), runner=quiet)


def _moved(variances: list[float], group: range, end: int) -> list[float]:
    return [v * (factors_of(v)[end] if place in group else 1) for place, v in enumerate(variances)]
