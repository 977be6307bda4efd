"""The common hidden width at which a network is within a tolerance of its limit."""

import dataclasses
from typing import Any

from numpy.typing import ArrayLike

from widelimit._distance.joint.true_distance import require_gaussian_given_features
from widelimit._distance.marginals.contrasts import MARGINAL_QUESTIONS
from widelimit._distance.planning.joint import joint_widths
from widelimit._distance.planning.marginal import marginal_width
from widelimit._distance.planning.search import Width
from widelimit._finite.subject import network_subject, subject_of
from widelimit._networks import Network
from widelimit._support import checks
from widelimit._support.budget import checked_effort
from widelimit._support.parallel import Runner
from widelimit._support.results import Result
from widelimit._support.streams import Seed, whole_seed
from widelimit._torch import TorchModel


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
    of = checks.one_of(of, "of", ("joint", *MARGINAL_QUESTIONS))
    tolerance = checks.real(tolerance, "tolerance", above=0)
    runner, effort, seed = (
        Runner(workers, executor, progress),
        checked_effort(effort),
        whole_seed(rng),
    )
    if of == "joint":
        network = network_subject(net, x, runner)
        require_gaussian_given_features(network.graph)
        return as_required(*joint_widths(network, tolerance, effort, seed), tolerance, of)
    found = marginal_width(subject_of(net, x, runner), of, tolerance, effort, seed)
    proven = Width(None, None, 'The proven bound concerns all rows together: see of="joint".')
    return as_required(found, proven, tolerance, of)


def as_required(found: Width, proven: Width, tolerance: float, of: str) -> RequiredWidth:
    return RequiredWidth(
        estimated=found.estimated,
        guaranteed=proven.estimated,
        tolerance=tolerance,
        estimated_method=found.method,
        guaranteed_method=proven.method,
        estimated_range=found.range,
        of=of,
    )
