"""The common hidden width at which a network is within a tolerance of its limit."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from widelimit._bounds import Spectra, bound_from, layer_spectra
from widelimit._distance import estimate_distance
from widelimit._distance.true_distance import gaussian_given_features
from widelimit._graph import as_mlp, check_network, lower
from widelimit._kernels import kernel_diagonals, limit_size
from widelimit._networks import MLP, Network
from widelimit._networks.layers import MAX_WIDTH
from widelimit._one_input import one_input_distance
from widelimit._planning.extrapolation import extrapolated_width
from widelimit._planning.search import least_width
from widelimit._support import checks
from widelimit._support.checks import Array
from widelimit._support.errors import FloatRangeError, NotCoveredError, ResourceError
from widelimit._support.parallel import Runner
from widelimit._support.results import Result
from widelimit._support.streams import Seed, root_stream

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
    """

    estimated: int | None
    guaranteed: int | None
    tolerance: float
    estimated_method: str
    guaranteed_method: str

    def __repr__(self) -> str:
        answers = (self.estimated, self.estimated_method), (self.guaranteed, self.guaranteed_method)
        reasons = "".join(f"\n  {method}" for width, method in answers if width is None)
        return (
            f"RequiredWidth(estimated={self.estimated}, guaranteed={self.guaranteed}, "
            f"tolerance={self.tolerance:g}){reasons}"
        )


def required_width(
    net: Network,
    x: ArrayLike,
    tolerance: float,
    *,
    rng: Seed = None,
    workers: int | None = None,
    executor: Any = None,
    progress: bool = False,
) -> RequiredWidth:
    """The width n of the hidden layers at which W₂ ≤ `tolerance` · √(outputs · tr K) on `x`.

    The true distance falls as 1/n, and the proven bound as 1/√n or more slowly, so the guaranteed
    width is far above the estimated one.

    Parameters
    ----------
    net
        As for `distance`. In a plain stack, every hidden layer gets the width n. In any other
        network the narrowest does, and the others keep their proportions to it.
    x
        As for `distance`.
    tolerance
        The relative distance to reach, such as 0.01.
    rng
        A seed or a NumPy generator, for the estimate on several inputs.
    workers, executor, progress
        The number of threads, an executor to use instead, and whether to show a progress bar.
    """
    return plan_width(net, x, tolerance, rng, Runner(workers, executor, progress))


def plan_width(
    net: Any,
    x: Any,
    tolerance: float,
    rng: Seed,
    runner: Runner,
    spectra: Spectra | None = None,
    effort: float = 1.0,
) -> RequiredWidth:
    """`required_width`, for a caller that may already have the `layer_spectra` of net and x."""
    check_network(net)
    x = checks.inputs(x)
    graph = lower(net, x.shape[1:])
    net, graph, caveat = gaussian_given_features(net, graph)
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
    if not graph.last.input_is_random or not size:
        estimated = guaranteed = 1
        why = "its output is zero" if graph.last.input_is_random else "it has no hidden layer"
        found = proven = f"The network equals its limit, since {why}: any width serves."
    else:
        guaranteed, proven = _guaranteed(net, x, tolerance, runner, spectra)
        if mlp:
            estimated, found = _estimated(mlp, x, tolerance, size, seed, runner)
        else:
            estimated, found = extrapolated_width(net, x, tolerance * size, effort, seed, runner)
        if guaranteed is not None and (estimated is None or guaranteed < estimated):
            estimated, found = guaranteed, "The guaranteed width, which is below the estimate."
    return RequiredWidth(
        estimated=estimated,
        guaranteed=guaranteed,
        tolerance=tolerance,
        estimated_method=f"{found} {caveat}".strip(),
        guaranteed_method=f"{proven} {caveat}".strip(),
    )


def _estimated(
    net: MLP, x: Array, tolerance: float, size: float, seed: Seed, runner: Runner
) -> tuple[int | None, str]:
    def relative(width: int) -> float:
        wide = dataclasses.replace(net, hidden=(width,) * len(net.hidden))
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
