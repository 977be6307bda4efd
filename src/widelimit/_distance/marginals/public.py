"""The distance of one output, or of one difference, from its Gaussian limit."""

import dataclasses
from typing import Any

from numpy.typing import ArrayLike

from widelimit._distance.marginals.answer import measure_marginal
from widelimit._distance.marginals.contrasts import MARGINAL_QUESTIONS
from widelimit._distance.marginals.histograms import BATCHES
from widelimit._finite.subject import subject_of
from widelimit._networks import Network
from widelimit._support import checks
from widelimit._support.budget import checked_effort
from widelimit._support.estimate import DistanceResult, Estimate, Kind, stored_kind
from widelimit._support.parallel import Runner
from widelimit._support.streams import Seed, whole_seed
from widelimit._torch import TorchModel


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class MarginalDistance(DistanceResult):
    """What `marginal_distance` found.

    Attributes
    ----------
    relative
        W₂ over the limit's standard deviation, in root mean square over rows or pairs of rows.
    standard_error
        That of sampling networks and rows, with an allowance for a change of width. For an exact
        value, its numerical error.
    relative_range
        Its range at 99%.
    kind
        "exact"; "sampled"; "extrapolated", from narrower networks by the rate 1/width; or
        "unresolved", if the range reaches 0.
    of
        "outputs" or "differences".
    method
        Begins with "exact" or "sampled", and says what was computed.
    """

    relative: float
    standard_error: float
    relative_range: tuple[float, float]
    kind: Kind
    of: str
    method: str

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "kind" not in state:  # Stored by version 1.
            value, error = state["relative"], state["standard_error"]
            found = Estimate.sampled(value, error, BATCHES)
            kind = stored_kind(state["method"], found.lower)
            found = Estimate.exact(value, error, "") if kind == "exact" else found
            state |= {"relative_range": (found.lower, found.upper), "kind": kind}
        vars(self).update(state)

    def __repr__(self) -> str:
        return (
            f"MarginalDistance(relative={self.relative:.4g}, "
            f"standard_error={self.standard_error:.2g}, of={self.of!r}, method={self.method!r})"
        )


def marginal_distance(
    net: Network | TorchModel,
    x: ArrayLike,
    *,
    of: str = "outputs",
    effort: float = 1.0,
    rng: Seed = None,
    workers: int | None = None,
    executor: Any = None,
    progress: bool = False,
) -> MarginalDistance:
    """How far one output at initialisation, or the difference of two, is from its Gaussian limit.

    For u = f(xᵢ) or u = f(xᵢ) − f(xⱼ) at one output unit, it is W₂(u, limit) over the limit's
    standard deviation. The result is the root mean square over rows, or over pairs of distinct
    rows, so it does not grow with their number. Those whose limit has no variance are left out.

    Only the last layer's input is sampled, so there is no noise floor: the error is relative.
    The law of the weights is kept.

    Parameters
    ----------
    net
        Any network that ends in `Dense`, or a `TorchModel`. A `TorchModel` has no known limit, so
        it is compared with the Gaussian of its own mean and variance. Its limit can be much
        farther, since these may change with the width.
    x
        As for `sample`. Of many rows or pairs, a random sample is taken.
    of
        "outputs", or "differences", which an offset common to all rows cannot hide.
    effort
        Scales the amount of sampling.
    rng
        A seed or a NumPy generator. One seed gives one result, whatever the workers.
    workers, executor, progress
        The number of threads, an executor or Dask client to use instead, and a progress bar.
    """
    of, effort = checks.one_of(of, "of", MARGINAL_QUESTIONS), checked_effort(effort)
    subject = subject_of(net, x, Runner(workers, executor, progress))
    found = measure_marginal(subject, of, effort, whole_seed(rng)).estimate
    return MarginalDistance(
        relative=found.value,
        standard_error=found.standard_error,
        relative_range=(found.lower, found.upper),
        kind=found.kind,
        of=of,
        method=found.method,
    )
