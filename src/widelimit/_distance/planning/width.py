"""The common hidden width at which a network is within a tolerance of its limit."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from widelimit._distance.bounds import Spectra, bound_from, layer_spectra
from widelimit._distance.joint import Distance, distance, estimate_distance
from widelimit._distance.joint.true_distance import require_gaussian_given_features
from widelimit._distance.marginals.items import QUESTIONS
from widelimit._distance.marginals.question import Question
from widelimit._distance.one_input import one_input_distance, row_distances
from widelimit._distance.planning.extrapolation import extrapolated_width
from widelimit._distance.planning.marginal_width import marginal_width
from widelimit._distance.planning.search import least_width
from widelimit._limit.kernels import kernel_diagonals, limit_size
from widelimit._networks import MLP, Network
from widelimit._networks.graph import as_mlp, check_network, lower
from widelimit._networks.layers import MAX_WIDTH
from widelimit._support import checks
from widelimit._support.checks import Array
from widelimit._support.errors import FloatRangeError, NotCoveredError, ResourceError
from widelimit._support.parallel import Runner
from widelimit._support.results import Result
from widelimit._support.streams import Seed, root_stream, whole_seed
from widelimit._torch import TorchModel

_SLACK = 0.02  # The estimate for several inputs is no more accurate than this.


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class RequiredWidth(Result):
    """The width of the hidden layers that brings the relative W₂ within a tolerance.

    Attributes
    ----------
    estimated
        From the true distance. For a plain stack on one input it is the least width that serves,
        and otherwise an estimate. None if no width up to 10¹⁵ serves.
    guaranteed
        The least width at which `bound` proves it. None if there is no such bound or width.
    tolerance
        The relative distance that was asked for.
    estimated_method, guaranteed_method
        A sentence on how each was found, or why it is None.
    estimated_range
        The least and the greatest width that the answer may be, or None for the greatest if
        nothing limits it. For outputs and differences it holds at about 99%. For all rows together
        it comes from bounds on the distance, and can be wide.
    of
        "joint", "outputs" or "differences".
    """

    estimated: int | None
    guaranteed: int | None
    tolerance: float
    estimated_method: str
    guaranteed_method: str
    estimated_range: tuple[int, int | None] | None = None
    of: str = "joint"

    def __repr__(self) -> str:
        answers = [
            (self.estimated, self.estimated_method),
            (self.guaranteed, self.guaranteed_method),
        ]
        answers = answers if self.of == "joint" else answers[:1]
        reasons = "".join(f"\n  {method}" for width, method in answers if width is None)
        return (
            f"RequiredWidth(estimated={self.estimated}, estimated_range={self.estimated_range}, "
            f"guaranteed={self.guaranteed}, tolerance={self.tolerance:g}, of={self.of!r}){reasons}"
        )


def required_width(
    net: Network | TorchModel,
    x: ArrayLike,
    tolerance: float,
    *,
    of: str = "joint",
    effort: float = 1.0,
    rng: Seed = None,
    workers: int | None = None,
    executor: Any = None,
    progress: bool = False,
) -> RequiredWidth:
    """The width n of the hidden layers at which the relative distance on `x` is `tolerance`.

    The true distance falls as 1/n, and the proven bound as 1/√n or more slowly, so the guaranteed
    width is far above the estimated one.

    Parameters
    ----------
    net
        As for `distance` or `marginal_distance`. In a plain stack, every hidden layer gets the
        width n. In any other network the narrowest does, and the others keep their proportions to
        it. For a `TorchModel`, n is what `make` is called with.
    x
        As for `distance`.
    tolerance
        The relative distance to reach, such as 0.01.
    of
        "joint" for the `distance` of all rows together, which grows with their number. "outputs"
        or "differences" for the `marginal_distance`, which does not.
    effort
        Scales the amount of sampling, where there is any.
    rng
        A seed or a NumPy generator.
    workers, executor, progress
        The number of threads, an executor to use instead, and whether to show a progress bar.
    """
    runner = Runner(workers, executor, progress)
    if checks.one_of(of, "of", ("joint", *QUESTIONS)) == "joint":
        return plan_width(
            net, x, tolerance, rng, runner, effort=checks.real(effort, "effort", above=0)
        )
    tolerance = checks.real(tolerance, "tolerance", above=0)
    found = marginal_width(Question.checked(net, x, of, effort, whole_seed(rng), runner), tolerance)
    return RequiredWidth(
        estimated=found.estimated,
        guaranteed=None,
        tolerance=tolerance,
        estimated_method=found.method,
        guaranteed_method='The proven bound concerns all rows together: see of="joint".',
        estimated_range=found.range,
        of=of,
    )


def plan_width(
    net: Any,
    x: Any,
    tolerance: float,
    rng: Seed,
    runner: Runner,
    spectra: Spectra | None = None,
    effort: float = 1.0,
    own: Distance | None = None,
) -> RequiredWidth:
    """For all rows together. A caller may already have the `layer_spectra`, and the `distance`."""
    check_network(net)
    x = checks.inputs(x)
    graph = lower(net, x.shape[1:])
    require_gaussian_given_features(graph)
    if mlp := as_mlp(graph):
        net, x = mlp, x.reshape(len(x), -1)
    tolerance = checks.real(tolerance, "tolerance", above=0)
    stream = root_stream(rng)
    # Every width must see the same random numbers: those that `distance` gets from a seed.
    seed = stream if rng is None or isinstance(rng, np.random.Generator) else rng

    (variances,) = kernel_diagonals(net, x, ("nngp",), runner)
    size = limit_size(variances, graph.last.channels)
    estimated: int | None
    guaranteed: int | None
    bracket = 1.0, 1.0  # The true distance over its estimate, at least and at most.
    if not graph.last.input_is_random or not size:
        estimated = guaranteed = 1
        why = "its output is zero" if graph.last.input_is_random else "it has no hidden layer"
        found = proven = f"The network equals its limit, since {why}: any width serves."
    else:
        guaranteed, proven = _guaranteed(net, x, tolerance, runner, spectra)
        if mlp:
            estimated, found = _estimated(mlp, x, tolerance, size, seed, runner)
            if estimated and len(x) > 1 and not own:
                # The rows' exact distances give a lower bound, and only `bound` an upper one.
                rows, _ = row_distances(_widened(mlp, estimated), x, 2, runner)
                bracket = math.hypot(*rows) / (tolerance * size), math.inf
        else:
            estimated, found, sampled = extrapolated_width(
                net, x, tolerance * size, effort, seed, runner
            )
            own = own or distance(sampled, x, effort=effort, rng=seed, **vars(runner))
        if own and own.value and not (mlp and len(x) == 1):
            bracket = own.lower / own.value, own.upper / own.value
        if guaranteed is not None and (estimated is None or guaranteed < estimated):
            estimated, found = guaranteed, "The guaranteed width, which is below the estimate."
    return RequiredWidth(
        estimated=estimated,
        guaranteed=guaranteed,
        tolerance=tolerance,
        estimated_method=found,
        guaranteed_method=proven,
        estimated_range=_range(estimated, guaranteed, *bracket) if estimated else None,
    )


def _range(width: int, guaranteed: int | None, low: float, high: float) -> tuple[int, int | None]:
    """The bracket is carried to other widths as 1/width."""
    most = min(width * high, guaranteed or math.inf)
    return max(math.floor(width * min(low, 1)), 1), math.ceil(most) if most <= MAX_WIDTH else None


def _widened(net: MLP, width: int) -> MLP:
    return dataclasses.replace(net, hidden=(width,) * len(net.hidden))


def _estimated(
    net: MLP, x: Array, tolerance: float, size: float, seed: Seed, runner: Runner
) -> tuple[int | None, str]:
    def relative(width: int) -> float:
        wide = _widened(net, width)
        if len(x) == 1:
            return one_input_distance(wide, x[0], 2)[0] / size
        return estimate_distance(wide, x, seed, runner) / size

    # About right for ReLU and too wide for most others, which is the cheap side to start from.
    start = 2 * len(net.hidden) * math.sqrt(net.outputs) / tolerance
    width = least_width(relative, tolerance, start, _SLACK if len(x) > 1 else 0.0)
    if width is None:
        return None, _out_of_reach("distance", relative)
    if len(x) == 1:
        return width, "The least width at which the exact distance is within the tolerance."
    return width, "The width at which the estimated distance meets the tolerance; not a bound."


def _guaranteed(
    net: Network, x: Array, tolerance: float, runner: Runner, spectra: Spectra | None
) -> tuple[int | None, str]:
    try:
        known = spectra or layer_spectra(net, x, None, runner)
    except (NotCoveredError, ResourceError, FloatRangeError) as refusal:
        return None, str(refusal)

    def relative(width: int) -> float:
        return bound_from(known, "sharpest", [width] * len(known.unit)).relative

    width = least_width(relative, tolerance, start=MAX_WIDTH)
    if width is None:
        return None, _out_of_reach("proven bound", relative)
    return width, "The least width at which the proven bound is within the tolerance."


def _out_of_reach(what: str, relative: Callable[[int], float]) -> str:
    return (
        f"The tolerance is out of reach: at the largest width, {MAX_WIDTH:.0e}, the relative "
        f"{what} is still {relative(MAX_WIDTH):.2g}."
    )
