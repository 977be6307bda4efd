"""Distances and bounds over a grid of widths, depths and orders."""

import contextlib
import dataclasses
import functools
import itertools
import logging
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike

from widelimit._distance.bounds import Bound, bound_from, spectra_of
from widelimit._distance.joint.effort import require_sampling
from widelimit._distance.joint.empirical import (
    EmpiricalDistance,
    compare_samples,
    require_comparable,
)
from widelimit._distance.joint.true_distance import (
    Distance,
    as_distance,
    joint_distance,
    require_gaussian_given_features,
)
from widelimit._distance.marginals.answer import measure_marginal, require_last_dense, shape_of
from widelimit._distance.marginals.contrasts import MARGINAL_QUESTIONS
from widelimit._distance.sweeps.journal import Journal, Record, open_journal
from widelimit._distance.sweeps.settings import network_settings, own_depth
from widelimit._distance.sweeps.slopes import Slope, distance_slope, kind_of
from widelimit._finite.subject import Subject, network_subject, subject_of
from widelimit._networks import Network
from widelimit._networks.graph.patterns import has_default_biases
from widelimit._networks.layers import MAX_WIDTH
from widelimit._networks.mlp import MAX_DEPTH
from widelimit._support import checks
from widelimit._support.budget import checked_effort
from widelimit._support.errors import FloatRangeError, InputError, NotCoveredError, ResourceError
from widelimit._support.estimate import CONFIDENCE
from widelimit._support.parallel import SERIAL, Runner
from widelimit._support.phrases import option
from widelimit._support.results import Result
from widelimit._support.streams import Seed, whole_seed
from widelimit._torch import TorchModel

MAX_POINTS = 10_000

Place: TypeAlias = tuple[int, int, float]  # width, depth, p
Value = TypeVar("Value")
Member = TypeVar("Member", bound=Subject)


@dataclasses.dataclass(frozen=True, kw_only=True)
class SweepPoint(Result):
    width: int
    depth: int
    p: float
    distance: Distance
    bound: Bound | None
    empirical_distance: EmpiricalDistance | None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Curve(Result):
    """The points of one depth and order, narrowest first."""

    depth: int
    p: float
    slope: Slope | None
    points: tuple[SweepPoint, ...]

    def __setstate__(self, state: dict[str, Any]) -> None:
        """An older pickle's slope does not say what it was fitted to."""
        vars(self).update(state)
        if self.slope and self.slope.fitted_to is None:
            vars(self)["slope"] = slope_of(self.points)

    def rate(self) -> str:
        """What is known of the slope, in words."""
        return self.slope.explained() if self.slope else "a slope needs two positive distances"


def slope_of(points: Sequence[SweepPoint], of: str = "joint") -> Slope | None:
    return distance_slope([each.width for each in points], [each.distance for each in points], of)


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Sweep(Result):
    """What `sweep` found.

    Attributes
    ----------
    settings
        Everything that the numbers depend on, apart from the grid.
    curves
        One for each depth and order, with its ``depth``, ``p``, ``points`` and ``slope``. The
        slope of log distance against log width has a ``value`` and a ``standard_error``. Its
        ``fitted_to`` is "exact", "sampled" or "estimate". The estimate assumes a slope of −1, so
        then only ``true_range``, the slopes that the brackets allow, is about the true distance.
    """

    settings: dict[str, Any]
    curves: tuple[Curve, ...]

    @property
    def points(self) -> tuple[SweepPoint, ...]:
        """Each has a ``width``, ``depth``, ``p``, ``distance``, ``bound`` and
        ``empirical_distance``. The bound is on W₂ whatever p, and None where none is proven.
        """
        return tuple(point for curve in self.curves for point in curve.points)

    def to_records(self) -> list[dict[str, Any]]:
        """A tidy table, with one flat dictionary for each point: ``pandas.DataFrame(records)``.

        The columns are the network's ``activation``, ``weight_variance`` and ``bias_variance``;
        ``of``, ``width``, ``depth`` and ``p``; the ``distance`` with its ``kind``, ``lower``,
        ``upper``, ``relative`` and ``limit_size``; the ``bound``; and the ``empirical_distance``
        with its ``noise_floor``. What a point lacks is None, and
        so is the bound for p above 2, where it does not hold.
        """
        shared = {
            name: tuple(value) if isinstance(value := self.settings[name], list) else value
            for name in ("activation", "weight_variance", "bias_variance")
        }
        shared["of"] = self.settings.get("of") or "joint"
        return [shared | _flat(point) for point in self.points]

    def __repr__(self) -> str:
        lines = (f"depth {each.depth}, p = {each.p:g}: {each.rate()}" for each in self.curves)
        return "\n  ".join([f"Sweep of {len(self.points)} points", *lines])


def _flat(point: SweepPoint) -> dict[str, Any]:
    found, sampled = point.distance, point.empirical_distance
    return {
        **{name: getattr(point, name) for name in ("width", "depth", "p")},
        "distance": found.value,
        "kind": kind_of([found]),
        **{name: getattr(found, name) for name in ("lower", "upper", "relative", "limit_size")},
        "bound": point.bound.value if point.bound and point.p <= 2 else None,
        "empirical_distance": sampled and sampled.value,
        "noise_floor": sampled and sampled.noise_floor,
    }


def sweep(
    net: Network | TorchModel,
    x: ArrayLike,
    *,
    widths: Iterable[int],
    of: str = "joint",
    depths: Iterable[int] | None = None,
    p: float | Iterable[float] = 2,
    draws: int | None = None,
    effort: float = 1.0,
    output: str | os.PathLike[str] | None = None,
    rng: Seed = None,
    workers: int | None = None,
    executor: Any = None,
    progress: bool = False,
) -> Sweep:
    """`distance` and `bound` for every width, depth and order, with the fitted rates.

    Parameters
    ----------
    net
        As for `distance`. A plain stack gets the hidden layers ``[width] * depth``. Any other
        network keeps its depth and its proportions, and its narrowest hidden layer gets `width`.
    x
        As for `distance`.
    widths, depths, p
        The grid, of at most 10,000 points. The depth is `net`'s by default. An order other than 2
        needs a single input.
    of
        "joint" for `distance`. With "outputs" or "differences", each point is a
        `marginal_distance`, in units of the limit's deviation and with its range at 99%. It then
        has no bound, and `net` may have any weight law or be a `TorchModel`.
    draws
        If given, each point also gets an `empirical_distance` from this many draws.
    effort
        As for `distance`.
    output
        A JSON Lines file that each finished point is appended to. Points that it already has are
        not computed again. A file from other settings or inputs is refused, and so is one that
        another sweep is using.
    rng
        A seed or a NumPy generator; by default, the seed in `output`. A point's numbers do not
        depend on the rest of the grid, or on where it runs.
    workers, executor, progress
        The number of threads, an executor or Dask client to use instead, and a progress bar.
    """
    of = checks.one_of(of, "of", ("joint", *MARGINAL_QUESTIONS))
    # Points run side by side, so the subject's own work gets only the threads that are left over.
    subject = (network_subject if of == "joint" else subject_of)(net, x, SERIAL)
    if subject.network and of == "joint":
        require_gaussian_given_features(subject.network.graph)
    require_last_dense(subject)
    if of != "joint" and (draws is not None or _axis(p, "p", checks.real) != [2]):
        raise InputError('draws, and orders p other than 2, need of="joint".')
    places = _grid(subject, widths, depths, p)
    draws = None if draws is None else checks.integer(draws, "draws")
    runner, effort = Runner(workers, executor, progress), checked_effort(effort)
    seed = whole_seed(rng)
    with contextlib.nullcontext() if output is None else open_journal(output) as journal:
        if journal and journal.records and rng is None:
            seed = journal.seed()
        settings = network_settings(subject) | {"seed": seed, "effort": effort, "draws": draws}
        settings |= {} if of == "joint" else {"of": of}
        if not subject.network and not (journal and _holds_shapes(journal)):
            settings["from"] = "limit"
        stored = journal.points(SweepPoint, settings) if journal else []
        done = {(at.width, at.depth, at.p): at for at in stored}
        missing = [place for place in places if place not in done]
        _require_feasible(subject, missing, of, effort, draws)
        append = journal and journal.start_appending()
        inner = 1 if executor is not None else max(1, runner.threads // max(len(missing), 1))
        subject = dataclasses.replace(subject, runner=Runner(inner))
        compute = functools.partial(_compute, subject, settings)
        for point, place in zip(runner.map(compute, missing, "Sweep"), missing, strict=True):
            done[place] = point
            if append:
                append({"settings": settings} | point.to_dict())

    curves = []
    for (depth, order), group in itertools.groupby(places, key=lambda place: place[1:]):
        points = tuple(done[place] for place in group)
        curves.append(Curve(depth=depth, p=order, slope=slope_of(points, of), points=points))
    return Sweep(settings=settings, curves=tuple(curves))


def _holds_shapes(journal: Journal) -> bool:
    """Version 1 measured only the shape of a `TorchModel`. Such a journal goes on in that way."""
    if holds := bool(journal.records) and "from" not in journal.records[0]["settings"]:
        logging.getLogger("widelimit").warning(
            f"{journal.path} holds distances from the Gaussian of the model's own mean and "
            "variance, and so will its new points. For those from the limit, start a new file."
        )
    return holds


def _require_feasible(
    subject: Subject, places: list[Place], of: str, effort: float, draws: int | None
) -> None:
    """Refuses before any point is computed."""
    if not (network := subject.network) or not places:
        return
    for width, depth, _ in [] if network.stack else places:
        _resized(network, width, depth)  # It may refuse a width.
    # The widest and the deepest network bound the cost of the others.
    for width, depth, order in {max(places), places[-1]}:
        largest = _resized(network, width, depth)
        if draws:
            require_comparable(largest, draws, order)
        if of == "joint" and not largest.stack:
            require_sampling(largest.graph, len(largest.x), effort)


def _resized(subject: Member, width: int, depth: int) -> Member:
    network = subject.network
    if network and network.stack and depth != own_depth(subject):
        net = dataclasses.replace(network.stack, hidden=(width,) * depth, trainable=True)
        return cast(Member, dataclasses.replace(network.with_net(net), x=network.flat))
    return subject.at_width(width)


def _axis(values: Any, name: str, check: Callable[[Any, str], Value]) -> list[Value]:
    values = values if np.iterable(values) and not isinstance(values, str) else [values]
    if not (kept := checks.at_most(values, name, MAX_POINTS)):
        raise InputError(f"{name} is empty. Give at least one value.")
    return sorted({check(value, name) for value in kept})  # type: ignore[type-var]


def _grid(subject: Subject, widths: Any, depths: Any, p: Any) -> list[Place]:
    widths = _axis(widths, "widths", functools.partial(checks.integer, maximum=MAX_WIDTH))
    depths = own_depth(subject) if depths is None else depths
    depths = _axis(depths, "depths", functools.partial(checks.integer, maximum=MAX_DEPTH))
    orders = _axis(p, "p", functools.partial(checks.real, minimum=1))
    if (count := len(widths) * len(depths) * len(orders)) > MAX_POINTS:
        raise ResourceError(
            f"The grid has {count:,} points, and a sweep takes at most {MAX_POINTS:,}. "
            "Use fewer widths: doubling from one to the next is enough for a slope."
        )
    if (rows := len(subject.x)) > 1 and orders != [2]:
        raise InputError(f"p must be 2 with {rows:,} inputs. Other orders need a single row.")
    stack, keeps_depth = subject.network and subject.network.stack, depths == [own_depth(subject)]
    if not stack and (not keeps_depth or orders != [2]):
        raise NotCoveredError(
            "Only a plain stack of dense layers can change its depth, or take p other than 2."
        )
    variances = (stack.weight_variance, stack.bias_variance) if stack else ()
    if not keeps_depth and tuple in map(type, variances):
        raise InputError(
            "With a variance for each layer the depth is fixed. Leave out depths, or give one "
            f"{option('weight_variance')} and one {option('bias_variance')}."
        )
    return [(width, depth, order) for depth in depths for order in orders for width in widths]


def _compute(subject: Subject, settings: Record, place: Place) -> SweepPoint:
    """A point follows from the `settings` that are stored beside it, and from nothing else."""
    width, depth, p = place
    of, effort, draws = settings.get("of", "joint"), settings["effort"], settings["draws"]
    rng = np.random.default_rng([settings["seed"], width, depth, *p.as_integer_ratio()])
    member, proven, sampled = _resized(subject, width, depth), None, None
    if of == "joint" and (network := member.network):
        found = joint_distance(network, effort, rng, p)
        # "No bound" is stored for good, so it must follow from the network, not from this machine.
        with contextlib.suppress(NotCoveredError, FloatRangeError):
            proven = bound_from(spectra_of(network))
        if draws is not None:
            sampled, _ = compare_samples(network, draws, p, rng)
    else:
        marginal = measure_marginal(member, of, effort, whole_seed(rng))
        from_limit = subject.network or "from" in settings
        estimate = marginal.estimate if from_limit else shape_of(member, marginal)
        found = as_distance(estimate, size=1.0, p=2.0, confidence=CONFIDENCE, row_range=None)
        if subject.network and has_default_biases(subject.network.graph):
            remark = "The biases shrink with the width, as PyTorch's default ones do."
            found = dataclasses.replace(found, method=f"{found.method}. {remark}")
    return SweepPoint(
        width=width, depth=depth, p=p, distance=found, bound=proven, empirical_distance=sampled
    )
