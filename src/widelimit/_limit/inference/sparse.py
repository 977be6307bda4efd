"""The sparse posterior: one pass reduces the rows to their moments on a few inducing inputs.

Let L Lᵀ be the kernel of the inducing inputs z. A row x has the features φ = L⁻¹ K(z, x), and
Q = φᵀφ′ is the part of the kernel that z explains. The sparse posterior needs only the sums of
φ φᵀ, φ y, y² and K − Q over the rows, so blocks of rows can be summed anywhere and then dropped.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike
from scipy import linalg

from widelimit._limit.inference.system import (
    TOO_LARGE,
    backward_solve,
    forward_solve,
    noise_added,
)
from widelimit._limit.inference.training import Indices, Rows
from widelimit._limit.kernels import distinct_rows, kernel_diagonals, kernel_matrices
from widelimit._limit.kernels.driver import Errors
from widelimit._networks import Network
from widelimit._networks.graph import lower
from widelimit._networks.graph.patterns import has_noise_per_row
from widelimit._support import checks
from widelimit._support.blas import one_blas_thread
from widelimit._support.checks import Array
from widelimit._support.errors import FloatRangeError
from widelimit._support.interrupts import interruptibly
from widelimit._support.memory import require_memory
from widelimit._support.parallel import SERIAL, Runner, checkpoint, spans
from widelimit.stored import stored_by_name

Inducing: TypeAlias = int | ArrayLike | None

_RESOLVED = 100 * float(np.finfo(np.float64).eps)  # Relative to the largest eigenvalue.
_REDUNDANT = 1e-12  # An inducing input goes if the others leave no more of its variance.
# Of the pivots that are divided out after the sum. On 1 to 10 features, with ReLU, erf and rbf,
# this moved the mean by at most 6e-8 of the targets.
_MILD_SPREAD = 1e5
_LEAST_HEAD = 64  # The first features take the kernel's largest eigenvalues with them.
_BLOCK_ROWS = 2048  # Tasks, and draws of inducing inputs, take whole blocks.
_HELD_ROWS = 4096  # The rows whose kernel with the inducing inputs a thread holds at a time.
_TILE_BYTES = 6e6  # What a thread needs besides, to compute that kernel.
_STRIP_ROWS = 128  # So many rows of it stay in cache.
_SOLVED_ROWS = 256  # In one thread's task.
_MOST_BLOCKS = 16  # In one task. Each task returns a whole matrix, so few large ones send less.
_MOST_TASK_BYTES = 2**25  # Of the rows that a task is sent.
_FEWEST_TASKS = 16  # To keep the workers busy.
_MOST_DRAWS = 32  # Blocks of random rows. If they hold too few distinct ones, all are searched.


@dataclasses.dataclass(frozen=True, eq=False)
class Spectrum:
    """The moments of the `rows`, for features that are rotated to make Σ w φ φᵀ diagonal.

    The kernel is in units of `unit`, and each target in units of its `sizes` entry.
    """

    net: Network
    kernel: str
    rows: Rows
    x: Array  # The inducing inputs in use.
    to_features: Array  # φ = K(row, x) @ to_features
    eigenvalues: Array  # Σ w φ²
    products: Array  # Σ w φ y, of shape (features, targets)
    squares: Array  # Σ w y²
    unexplained: float  # Σ w (K − Q)
    count: float  # Of the rows. One of weight w > 1 counts w times.
    unit: float
    sizes: Array

    @property
    def least_noise(self) -> float:
        """With less, the rounding of the eigenvalues would matter."""
        return max(_RESOLVED * (self.eigenvalues[-1] or 1) - self.eigenvalues[0], 0) * self.unit

    def in_units(self, units: Array | float, columns: Indices | slice = slice(None)) -> "Spectrum":
        """As `Rows.in_units`."""
        return dataclasses.replace(
            self,
            rows=self.rows.in_units(units, columns),
            products=self.products[:, columns],
            squares=self.squares[columns],
            sizes=self.sizes[columns] / units,
        )


def inducing_inputs(net: Network, rows: Rows, inducing: Inducing) -> Array | None:
    """Those given, or that many distinct rows at random. None where the fit is to be exact.

    It is exact without `inducing`, and where the inputs would cover every row.
    """
    if inducing is None:
        return None
    x = rows.x
    equal_rows_differ = has_noise_per_row(lower(net, x.shape[1:]))
    if not np.isscalar(inducing):
        checks.same_order(inducing, "inducing", rows.columns)
        given = checks.inputs_like(inducing, "inducing", x)
        known = {row.tobytes() for row in given}
        covered = not equal_rows_differ and all(row.tobytes() in known for row in x)
        return None if covered else given
    count = checks.integer(inducing, "inducing")
    if count >= len(x):
        return None
    require_room(count, SERIAL)
    # The rows come in one order for every count, so that a larger count only adds inputs.
    rng, blocks, found = np.random.default_rng(0), spans(len(x), _BLOCK_ROWS), x[:0]
    draws = (x[rng.integers(len(x), size=_BLOCK_ROWS)] for _ in range(3 * len(blocks)))
    for more in itertools.chain(itertools.islice(draws, _MOST_DRAWS), (x[at] for at in blocks)):
        found = distinct_rows(np.concatenate([found, more]))[0]
        if len(found) > count:
            break
    return found[:count] if len(found) > count or equal_rows_differ else None


def memory_needed(count: int, runner: Runner) -> float:
    """The peak in bytes, for `count` inducing inputs and any number of rows."""
    threads = 1 if runner.is_cluster else runner.threads
    matrices = 8.0 * count * max(6 * count, 3 * count + threads * (3 * count + _HELD_ROWS))
    return matrices + threads * _TILE_BYTES


def require_room(count: int, runner: Runner) -> None:
    what = f"A fit with {count:,} inducing inputs"
    require_memory(memory_needed(count, runner), what, "Use fewer, or fewer workers.")


def spectrum_of(net: Network, kernel: str, rows: Rows, inputs: Array, runner: Runner) -> Spectrum:
    require_room(len(inputs), runner)
    basis = _basis(net, kernel, inputs, runner)
    sizes = np.maximum(rows.targets.max(axis=0), -rows.targets.min(axis=0))
    sizes[sizes == 0] = 1
    # The tasks ignore the number of workers, so rounding does too.
    most = min(_MOST_BLOCKS, _MOST_TASK_BYTES // (_BLOCK_ROWS * rows.x[0].nbytes))
    blocks = max(1, min(most, len(rows.x) // (_FEWEST_TASKS * _BLOCK_ROWS)))
    parts = spans(len(rows.x), blocks * _BLOCK_ROWS)
    task = functools.partial(_sums, runner.share(basis), sizes)
    total = _Sums(len(basis.x), len(sizes))
    for sums in runner.map(task, map(rows.take, parts), "Summing rows", len(parts)):
        total.add(sums)
    total.errors.warn()
    if not np.isfinite(total.gram).all() or not np.isfinite(total.variance):
        raise FloatRangeError(
            "Some rows are too large beside the inducing inputs for float64. Standardise x."
        )
    return _diagonalised(basis, total, rows, sizes, Runner(runner.workers))


class _Basis(NamedTuple):
    net: Network
    kernel: str
    x: Array
    unit: float
    scales: Array  # Of the kernel's columns, for a `factor` with rows of length 1.
    factor: Array
    head: int  # The number of features that are formed before the sum.


def _basis(net: Network, kernel: str, inputs: Array, runner: Runner) -> _Basis:
    """Cholesky with pivoting drops redundant inputs, so that no jitter is needed.

    Summing K(z, x) K(x, z) and dividing by L afterwards would halve the work, and square the
    condition number. The first pivots are the large ones, so only they are divided out beforehand.
    """
    (matrix,) = kernel_matrices(net, inputs, None, (kernel,), runner)
    variances = matrix.diagonal().copy()
    unit = float((variances / len(variances)).sum()) or 1.0
    deviations = np.sqrt(np.where(variances > 0, variances, unit))
    matrix /= deviations
    matrix /= deviations[:, None]
    if not variances.any():  # Every feature is then 0, whatever it is divided by.
        matrix[0, 0] = 1
    with one_blas_thread():
        factor, order, rank, _ = linalg.lapack.dpstrf(matrix.T, _REDUNDANT, overwrite_a=True)
    factor, kept = np.tril(factor.T[:rank, :rank]), order[:rank] - 1
    pivots = factor.diagonal() ** 2
    head = max(int((pivots > _MILD_SPREAD * pivots[-1]).sum()), min(_LEAST_HEAD, rank))
    scales = 1 / deviations[kept] / np.sqrt(unit)
    return _Basis(net, kernel, inputs[kept], unit, scales, factor, head)


class _Sums:
    def __init__(self, features: int, targets: int) -> None:
        self.gram, self.products = np.zeros((features, features)), np.zeros((features, targets))
        self.squares, self.variance, self.count = np.zeros(targets), 0.0, 0.0
        self.errors = Errors()

    @np.errstate(over="ignore", invalid="ignore")
    def add(self, other: "_Sums") -> None:
        self.gram += other.gram
        self.products += other.products
        self.squares += other.squares
        self.variance += other.variance
        self.count += other.count
        self.errors.note(other.errors)


@np.errstate(over="ignore", invalid="ignore")  # The sums are checked at the end.
def _sums(basis: _Basis, sizes: Array, rows: Rows) -> _Sums:
    total, kinds = _Sums(len(basis.x), len(sizes)), (basis.kernel,)
    held = np.empty((min(len(rows.x), _HELD_ROWS), len(basis.x)))
    gram = np.empty_like(total.gram)
    for block in map(rows.take, spans(len(rows.x), _HELD_ROWS)):
        checkpoint()
        cross = held[: len(block.x)]
        kernel_matrices(basis.net, block.x, basis.x, kinds, SERIAL, [cross], errors=total.errors)
        (variances,) = kernel_diagonals(basis.net, block.x, kinds, SERIAL, errors=total.errors)
        roots = np.sqrt(block.weights)[:, None]
        targets = block.targets / sizes * roots
        for strip in spans(len(cross), _STRIP_ROWS):
            _divide_head(basis, cross[strip], roots[strip])
        total.gram += np.matmul(cross.T, cross, out=gram)
        total.products += cross.T @ targets
        total.squares += np.square(targets).sum(axis=0)
        total.variance += float(block.weights @ (variances / basis.unit))
        total.count += float(np.maximum(block.weights, 1).sum())
    return total


def _divide_head(basis: _Basis, cross: Array, roots: Array) -> None:
    """Scales and weights these rows of the kernel, and takes the first features out of them."""
    head = basis.head
    cross *= basis.scales
    if (roots != 1).any():
        cross *= roots
    forward_solve(basis.factor[:head, :head], cross[:, :head])
    cross[:, head:] -= cross[:, :head] @ basis.factor[head:, :head].T


def _diagonalised(
    basis: _Basis, total: _Sums, rows: Rows, sizes: Array, threads: Runner
) -> Spectrum:
    def solved(solve: Callable[[Array, Array], Array], factor: Array, matrix: Array) -> Array:
        parts = [matrix[span] for span in spans(len(matrix), _SOLVED_ROWS)]
        list(threads.map(functools.partial(solve, factor), parts, "Solving"))
        return matrix

    tail, gram = slice(basis.head, None), total.gram
    for sums in (gram, gram.T, total.products.T):
        solved(forward_solve, basis.factor[tail, tail], sums[:, tail])
    eigenvalues, rotation = interruptibly(np.linalg.eigh, gram)
    with one_blas_thread():
        products = rotation.T @ total.products  # Before the next solve overwrites the rotation.
    return Spectrum(
        net=basis.net,
        kernel=basis.kernel,
        rows=rows,
        x=basis.x,
        to_features=(solved(backward_solve, basis.factor, rotation.T) * basis.scales).T,
        eigenvalues=np.maximum(eigenvalues, 0),
        products=products,
        squares=total.squares,
        unexplained=max(total.variance - float(np.trace(gram)), 0),
        count=total.count,
        unit=basis.unit,
        sizes=sizes,
    )


@stored_by_name
@dataclasses.dataclass(frozen=True, eq=False)
class SparseSystem:
    """The posterior of Titsias (2009), with the inducing inputs in place of the training inputs.

    The function is φᵀu plus an independent remainder with the kernel K − Q. The data inform only
    the standard normal u, by linear regression, and the remainder keeps its prior.
    """

    to_features: Array  # Shared by all targets' systems, and so stored once.
    informed: Array  # The root of the prior variance that the data remove from each feature.
    precisions: Array  # Each feature's eigenvalue, plus the noise.
    coefficients: Array
    regularization: float
    log_marginal_likelihood: float

    def mean(self, cross: Array) -> Array:
        return cross @ self.coefficients

    def whitened(self, cross: Array) -> Array:
        return (cross @ self.to_features) * self.informed

    def leverages(self, cross: Array) -> Array:
        """How far a training row of weight 1 at each test moves the mean towards its target."""
        return np.square(cross @ self.to_features) @ (1 / self.precisions)

    def caveat(self, option: str) -> str | None:
        reason = "The rows do not determine the values at the inducing inputs"
        return noise_added(reason, self.regularization, option) if self.regularization else None


def solve(spectrum: Spectrum, noise: float) -> SparseSystem:
    added = max(spectrum.least_noise - noise, 0.0)
    relative = (noise + added) / spectrum.unit
    totals = spectrum.eigenvalues + relative
    with np.errstate(over="ignore", invalid="ignore"):
        weights = spectrum.products / totals[:, None]
        coefficients = spectrum.to_features @ weights * spectrum.sizes
    if not np.isfinite(coefficients).all():
        raise FloatRangeError(TOO_LARGE)
    informed = np.sqrt(spectrum.eigenvalues / totals * spectrum.unit)
    bound = _bound(spectrum, weights, noise + added) if relative else -math.inf
    return SparseSystem(spectrum.to_features, informed, totals, coefficients, float(added), bound)


def _bound(spectrum: Spectrum, weights: Array, noise: float) -> float:
    """log N(y; 0, Q + noise) − tr(K − Q) / (2 noise), summed over the targets."""
    with np.errstate(over="ignore", divide="ignore"):
        residuals = np.maximum(spectrum.squares - (weights * spectrum.products).sum(axis=0), 0)
        misfit = np.square(np.sqrt(residuals) * spectrum.sizes / math.sqrt(noise)).sum()
        log_ratio = math.log(spectrum.unit) - math.log(noise)
        log_determinant = np.logaddexp(0, np.log(spectrum.eigenvalues) + log_ratio).sum()
        log_determinant += spectrum.count * (math.log(2 * math.pi) + math.log(noise))
        trace = np.float64(spectrum.unexplained) * spectrum.unit / noise
        return -0.5 * float(misfit + len(spectrum.sizes) * (log_determinant + trace))
