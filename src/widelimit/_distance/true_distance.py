"""The Wasserstein distance between a finite network and its Gaussian limit."""

import dataclasses
import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from widelimit._distance.bracket import Bracket, Problem, mlp_bracket, sequential_bracket
from widelimit._distance.effort import least_effort
from widelimit._distance.first_order import mlp_estimate
from widelimit._kernels import distinct_rows, kernel_diagonals, kernel_matrices, limit_size
from widelimit._networks import MLP, Network, Node, check_network, lower
from widelimit._networks.layers import Dense
from widelimit._one_input import one_input_distance, row_distances
from widelimit._support import checks
from widelimit._support.blas import one_blas_thread
from widelimit._support.checks import Array
from widelimit._support.errors import NotCoveredError, ResourceError
from widelimit._support.interrupts import interruptibly
from widelimit._support.parallel import Runner
from widelimit._support.results import Result
from widelimit._support.streams import Seed, root_stream

MAX_ROWS = 4000
_MAX_EFFORT = 10_000
_SPECTRUM_ROWS = 2000


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Distance(Result):
    """W_p between a finite network's outputs and their limit, with a bracket around it.

    Attributes
    ----------
    value
        Exact for an MLP on one input. Otherwise an estimate, kept inside the bracket.
    lower, upper
        The true distance lies between them. For an exact value they carry its numerical error.
        `upper` is infinite if nothing bounds the distance.
    relative
        `value` divided by `limit_size`.
    method
        What produced each number, and whether it is exact, proven, sampled or an estimate.
    p
        The order of the distance.
    confidence
        The probability with which sampled ends hold, all together.
    limit_size
        The root mean square norm of the limit, √(outputs · tr K).
    row_range
        The least and the greatest exact distance of one row alone. None for a `Sequential`.
    """

    value: float
    lower: float
    upper: float
    relative: float
    method: str
    p: float
    confidence: float
    limit_size: float
    row_range: tuple[float, float] | None

    def __repr__(self) -> str:
        return (
            f"Distance(value={self.value:.4g}, lower={self.lower:.4g}, upper={self.upper:.4g}, "
            f"relative={self.relative:.4g}, p={self.p:g}, method={self.method!r})"
        )


def distance(
    net: Network,
    x: ArrayLike,
    *,
    p: float = 2,
    confidence: float = 0.99,
    effort: float = 1.0,
    rng: Seed = None,
    workers: int | None = None,
    executor: Any = None,
    progress: bool = False,
) -> Distance:
    """The true Wasserstein distance from a finite network to its limit, with no noise floor.

    It is W_p(F, G) = min (E ‖F − G‖^p)^(1/p) over couplings of the network's outputs F on all of
    `x` with the limit's, G. For an MLP on one input it is computed exactly. Otherwise W₂ is
    bracketed. The lower end is the better of the rows' exact distances and a quartic test
    function (Kantorovich duality). The upper end is the best of an averaged flow (Benamou and
    Brenier, 2000), the Bures coupling and `bound`.

    Parameters
    ----------
    net
        An `MLP` with Gaussian weights, or a `layers.Sequential` that ends in `Dense`.
    x
        Shape (inputs, features), or (inputs, rows, columns, channels). At most 4000 inputs.
    p
        Any order from 1 up for an MLP on one input. Otherwise 2.
    confidence
        The probability with which the bracket holds. Sampled ends are Student limits over
        independent batches, so it is approximate.
    effort
        Scales the amount of sampling. More takes longer, and narrows the bracket.
    rng
        A seed or a NumPy generator. One seed gives one result, whatever the workers.
    workers, executor, progress
        The number of threads, an executor or Dask client to use instead, and a progress bar.
    """
    check_network(net)
    x = checks.inputs(x)
    nodes = lower(net, x.shape[1:])
    p = checks.real(p, "p", minimum=1)
    confidence = checks.real(confidence, "confidence", above=0, below=1)
    effort = checks.real(effort, "effort", above=0, below=_MAX_EFFORT)
    runner, stream = Runner(workers, executor, progress), root_stream(rng)
    _require_gaussian_given_features(net, nodes)
    is_mlp, is_linear = isinstance(net, MLP), not nodes[-1].before.random
    if not is_linear and not (is_mlp and len(x) == 1):
        _require_bracket(net, x, p, effort)

    outputs = nodes[-1].after.shape[0]
    if is_linear:  # Any number of rows will do, since the whole kernel is never needed.
        (variances,) = kernel_diagonals(net, x, ("nngp",), runner)
    else:
        distinct, copies = distinct_rows(x)
        (kernel,) = kernel_matrices(net, distinct, None, ("nngp",), runner)
        variances = kernel.diagonal()[copies]
    size = limit_size(variances, outputs)
    if is_linear or size == 0:
        reason = "with no hidden layer the output is Gaussian" if size else "the output is zero"
        found = Bracket(0.0, 0.0, 0.0, f"exact: {reason}", (0.0, 0.0) if is_mlp else None)
    elif isinstance(net, MLP) and len(x) == 1:
        value, error = map(float, one_input_distance(net, x[0], p))
        method = "exact: quadrature over the law of the output's variance, with no sampling"
        found = Bracket(value, max(value - error, 0.0), value + error, method, (value, value))
    else:
        problem = Problem(distinct, copies, outputs, kernel, confidence, effort, stream, runner)
        found = (
            mlp_bracket(net, problem) if isinstance(net, MLP) else sequential_bracket(net, problem)
        )
    relative = found.value / size if size else 0.0
    return Distance(**vars(found), relative=relative, p=p, confidence=confidence, limit_size=size)


def estimate_distance(net: MLP, x: Array, rng: Seed, runner: Runner) -> float:
    """The `value` of `distance` without its bracket. With one seed it is smooth in the widths."""
    (variances,) = kernel_diagonals(net, x, ("nngp",), runner)
    if not net.hidden or not variances.any():
        return 0.0
    rows, _ = row_distances(net, x, 2, runner)
    if len(x) == 1:
        return float(rows[0])
    spaced = np.argsort(-variances, kind="stable")[:: math.ceil(len(x) / _SPECTRUM_ROWS)]
    distinct, copies = distinct_rows(x[spaced])
    (kernel,) = kernel_matrices(net, distinct, None, ("nngp",), runner)
    roots = np.sqrt(np.bincount(copies))
    kernel = kernel / variances.max() * np.outer(roots, roots)
    with one_blas_thread():
        spectrum = np.maximum(interruptibly(np.linalg.eigvalsh, kernel), 0)
    generator = np.random.default_rng(root_stream(rng).spawn(1)[0])
    return mlp_estimate(net, x, variances, spectrum / spectrum.sum(), rows, generator)


def _require_gaussian_given_features(net: Network, nodes: tuple[Node, ...]) -> None:
    if isinstance(net, MLP) and not net.is_gaussian:
        raise NotCoveredError(
            "distance needs a net whose weights and biases are Gaussian. "
            "For other laws, use empirical_distance."
        )
    if not isinstance(nodes[-1].layer, Dense):
        raise NotCoveredError(
            f"distance needs a net that ends in a Dense layer, but it ends in {nodes[-1].where}. "
            "Add a Dense layer, or use empirical_distance."
        )


def _require_bracket(net: Network, x: Array, p: float, effort: float) -> None:
    if p != 2:
        raise NotCoveredError(
            f"p={p:g} is known only for an MLP on one input. Use p=2, give an MLP one row of x "
            "at a time, or use empirical_distance."
        )
    if len(x) > MAX_ROWS:
        raise ResourceError(
            f"x has {len(x):,} rows, and distance takes at most {MAX_ROWS:,}. Give it a random "
            "subset of them: the relative distance changes slowly with their number."
        )
    if not isinstance(net, MLP) and effort < (needed := least_effort(net, distinct_rows(x)[0])):
        remedy = f"raise effort to {math.ceil(needed)}, " if needed + 1 < _MAX_EFFORT else ""
        raise ResourceError(
            "The distance of a Sequential comes from sampling, and this net is too large for "
            f"that at effort={effort:g}. Use fewer inputs or narrower layers, {remedy}or describe "
            "a plain network as an MLP, which needs no sampling."
        )
