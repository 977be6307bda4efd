"""`finite_width_corrections`, and its result."""

import dataclasses
import functools
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from widelimit._finite.expansion.fluctuations import hidden_layers, limit_kernels
from widelimit._finite.expansion.quadrature import AT_ONCE, Expansion
from widelimit._finite.subject import network_subject
from widelimit._limit.kernels import distinct_rows
from widelimit._networks import MLP, Network
from widelimit._support.blas import one_blas_thread
from widelimit._support.budget import checked_effort
from widelimit._support.checks import Array
from widelimit._support.errors import FloatRangeError, NotCoveredError, ResourceError, warn_accuracy
from widelimit._support.floats import ratio
from widelimit._support.memory import require_memory
from widelimit._support.parallel import Runner
from widelimit._support.results import Result, plain
from widelimit._support.streams import Seed, root_stream

MOST_COVARIANCE_ROWS = 100
_MOST_STORED_ROWS = 16  # `to_dict` has the covariance up to here: 65,536 numbers.
_REPLICATES = 16
_NEURONS = 4096  # In a replicate, at effort 1.
_MANY_ROWS = 32  # Beyond it a neuron is costly, and a quarter as many are taken.
_NOISY = 0.05  # A relative standard error at which the error itself is unreliable.
_PER_LAYER = 10  # Matrices of the kernel's size that a layer holds.
_PER_REPLICATE = 28  # The same for a replicate that is running.


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class FiniteWidthCorrections(Result):
    """How a finite network's last covariance A differs from the limit K, to first order in 1/width.

    Attributes
    ----------
    kernel
        K, as from `nngp`.
    mean_shift
        E A − K, of shape (inputs, inputs).
    variance
        The variance of each entry of A, of shape (inputs, inputs).
    mean_shift_standard_error, variance_standard_error
        The errors of integration, from 16 independent replicates. They leave out the higher orders,
        and the error of finite differences, which is about 1e-5 of the variance for each layer.
    expansion_parameter
        The largest variance or mean shift of an entry at any layer, in units of √(K_ii K_jj). It
        grows like depth / width, and estimates the size of the orders left out, relative to the
        largest entry of `mean_shift` or of `variance`.
    method
        Whether higher orders are left out, and anything else that is assumed.
    """

    kernel: Array
    mean_shift: Array
    variance: Array
    mean_shift_standard_error: Array
    variance_standard_error: Array
    expansion_parameter: float
    method: str
    _expansion: Expansion
    _seeds: tuple[np.random.SeedSequence, ...]
    _copies: NDArray[np.intp]  # For each row as given, its place among the distinct ones.
    _workers: int | None

    @property
    def covariance(self) -> Array:
        """Cov(A_ab, A_cd) at [a, b, c, d], for at most 100 inputs. It is computed on first use."""
        return self._covariance_and_error[0]

    @property
    def covariance_standard_error(self) -> Array:
        """The error of integration in each entry of `covariance`."""
        return self._covariance_and_error[1]

    @functools.cached_property
    def _covariance_and_error(self) -> tuple[Array, Array]:
        rows, runner = len(self.kernel), Runner(self._workers)
        remedy = "Use fewer rows, or variance, which has that of each entry."
        if rows > MOST_COVARIANCE_ROWS:
            raise ResourceError(
                f"The covariance on {rows:,} inputs would have {rows**4:,} entries; it takes "
                f"at most {MOST_COVARIANCE_ROWS} inputs. {remedy}"
            )
        # Two results; and triangles, each a quarter of that, in the sums and waiting for them.
        waiting = min(4 * runner.threads, _REPLICATES) + runner.threads
        require_memory(rows**4 * (24.0 + 2 * waiting), f"The covariance on {rows} inputs", remedy)
        packed = _mean_and_error(runner.map(self._expansion.covariance, self._seeds, "Covariance"))
        upper = np.triu_indices(len(self._expansion.x))
        places = np.zeros((len(self._expansion.x),) * 2, np.intp)
        places[upper] = places[upper[::-1]] = np.arange(len(upper[0]))
        places = places[np.ix_(self._copies, self._copies)]
        units = _units(self.kernel)
        covariance, error = (each[places[..., None, None], places] for each in packed)
        for row in range(rows):
            factors = np.multiply.outer(units[row], units)
            covariance[row] *= factors
            error[row] *= factors
        return covariance, error

    def to_dict(self) -> dict[str, Any]:
        """The fields as plain values. The covariance and its error are None beyond 16 inputs."""
        names = "covariance", "covariance_standard_error"
        small = len(self.kernel) <= _MOST_STORED_ROWS
        return super().to_dict() | {
            name: plain(getattr(self, name)) if small else None for name in names
        }

    def __repr__(self) -> str:
        units = _units(self.kernel)
        shift = ratio(np.abs(self.mean_shift), units).max()
        deviation = ratio(np.sqrt(self.variance), units).max()
        return (
            f"FiniteWidthCorrections({len(units)} × {len(units)}, relative mean shift up to "
            f"{shift:.3g}, relative deviation up to {deviation:.3g}, "
            f"expansion_parameter={self.expansion_parameter:.3g}, method={self.method!r})"
        )


def finite_width_corrections(
    net: Network,
    x: ArrayLike,
    *,
    effort: float = 1.0,
    rng: Seed = None,
    workers: int | None = None,
    executor: Any = None,
    progress: bool = False,
) -> FiniteWidthCorrections:
    """The mean and covariance of a finite network's kernel, to first order in 1/width.

    The kernel A is the covariance of an output given the last hidden layer, which `sample_kernels`
    draws. So the outputs have the covariance K + ``mean_shift``. If the last layer is Gaussian,
    their fourth cumulant is V_abcd + V_acbd + V_adbc, with V the ``covariance``.

    No finite network is drawn, so the cost does not depend on the widths. The moments of single
    neurons are integrated by randomised quasi-Monte Carlo, and carried through the layers.

    Parameters
    ----------
    net
        An `MLP`, or a `Sequential` that is a plain stack of dense layers, with any law of weights.
        Biases that are not Gaussian enter only approximately after the first layer, and ``method``
        then says so.
    x
        The inputs. The result's ``covariance`` takes at most 100, and the rest has no such limit.
    effort
        Scales the number of neurons. More takes longer, and lowers the standard errors.
    rng
        A seed or a NumPy generator. One seed gives one result, whatever the workers.
    workers, executor, progress
        The number of threads, an executor or Dask client to use instead, and a progress bar.
    """
    runner, effort = Runner(workers, executor, progress), checked_effort(effort)
    subject, seeds = network_subject(net, x, runner), tuple(root_stream(rng).spawn(_REPLICATES))
    if (mlp := subject.stack) is None:
        raise NotCoveredError(
            "finite_width_corrections needs a plain stack of dense layers, with one activation and "
            "one law of weights. For any other network, take the mean and covariance of "
            "sample_kernels(net, x, draws)."
        )
    distinct, copies = distinct_rows(x := subject.flat)
    rows = len(distinct)
    count = effort * (_NEURONS if rows <= _MANY_ROWS else _NEURONS / 4)
    count = 2 ** round(math.log2(max(count, AT_ONCE)))
    matrices = _PER_LAYER * len(mlp.hidden) + _PER_REPLICATE * runner.threads
    require_memory(
        8.0 * (rows**2 * matrices + 6 * len(x) ** 2 + 6 * count * rows * runner.threads),
        f"The corrections on {len(x):,} inputs",
        "Use fewer rows: an entry of mean_shift or variance depends on its own two alone.",
    )
    with one_blas_thread():
        kernels = limit_kernels(mlp, distinct)
        expansion = Expansion(mlp, distinct.copy(), tuple(hidden_layers(mlp, kernels)), count)
    largest = []

    def replicates() -> Iterable[Array]:
        for mean, variance, sizes in runner.map(expansion.entrywise, seeds, "Corrections"):
            largest.append(sizes)
            yield np.stack([mean, variance])

    with np.errstate(over="ignore", invalid="ignore", under="ignore"):
        relative, errors = _mean_and_error(replicates())
        units = np.stack([_units(kernels[-1]) ** power for power in (1, 2)])
        scaled = np.concatenate([relative * units, errors * units])
    if not np.isfinite(scaled).all() or (units[1] < np.finfo(float).tiny)[units[0] > 0].any():
        raise FloatRangeError(
            "The kernel's variance, which has the size of its square, leaves float64's range. "
            "Rescale the inputs, or choose a weight_variance nearer to critical_weight_variance."
        )
    parameter = float(np.mean(largest, axis=0).max())
    _warn_if_unreliable(mlp, parameter, relative[1], errors[1])
    pairs = np.ix_(copies, copies)
    return FiniteWidthCorrections(
        kernel=kernels[-1][pairs],
        mean_shift=scaled[0][pairs],
        variance=scaled[1][pairs],
        mean_shift_standard_error=scaled[2][pairs],
        variance_standard_error=scaled[3][pairs],
        expansion_parameter=parameter,
        method=_method(mlp),
        _expansion=expansion,
        _seeds=seeds,
        _copies=copies,
        _workers=runner.workers,
    )


def _units(kernel: Array) -> Array:
    deviation = np.sqrt(kernel.diagonal())
    return np.outer(deviation, deviation)


def _mean_and_error(replicates: Iterable[Array]) -> tuple[Array, Array]:
    """By Welford's updates, which hold one replicate at a time."""
    mean: Any = 0.0
    squares: Any = 0.0
    for count, replicate in enumerate(replicates, 1):
        change = replicate - mean
        mean += change / count
        squares += change**2 * (1 - 1 / count)
    return mean, np.sqrt(squares / (count * (count - 1)))


def _method(net: MLP) -> str:
    if len(net.hidden) < 2:
        return "exact at any width, up to the standard errors: there is at most one hidden layer"
    parts = ["first order in 1/width (estimate)"]
    if (biases := net.biases or net.weights) != "gaussian" and any(net.bias_variances[1:-1]):
        parts.append(
            f"an approximation: the kernel map is differentiated as if the {biases} biases "
            "were Gaussian"
        )
    if net.weights == "rademacher" and net.activation.kinks:
        parts.append("sums of rademacher weights are taken not to lie on a lattice")
    return "; ".join(parts)


def _warn_if_unreliable(net: MLP, parameter: float, variance: Array, error: Array) -> None:
    if len(net.hidden) > 1 and parameter > 1:
        warn_accuracy(
            f"The expansion parameter is {parameter:.3g}, so the orders that are left out may "
            "exceed the first. Widen the network, or use sample_kernels."
        )
    if error.max() > max(_NOISY * variance.max(), np.finfo(float).eps):
        warn_accuracy(
            f"The variances' standard error is {error.max() / variance.max():.0%}, which may "
            "be too low, as rare neurons dominate. Raise effort, or lower the weight variance."
        )
