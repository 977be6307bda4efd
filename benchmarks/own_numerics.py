"""Each hand-written numerical routine beside the library's, on one thread.

    python benchmarks/own_numerics.py [name ...]

The docstring of each routine quotes its figures from here. Where the library has caught up, the
routine should go. Times are CPU times, the least of several calls.
"""

import functools
import math
import sys
import threading
import time
import warnings

import numba
import numpy as np
import ot
import psutil
from scipy import linalg, optimize, special, stats

import widelimit as wl
from widelimit._distance.one_input import radial
from widelimit._distance.transport.auction import auction_plan
from widelimit._distance.transport.entropic import entropic_cost
from widelimit._finite.sampling import affine
from widelimit._limit.inference.system import factor_in_place
from widelimit._limit.sampling import pivoted_cholesky
from widelimit._networks.activations import arcs
from widelimit._support.blas import one_blas_thread
from widelimit._support.normals import standard_normal
from widelimit._support.parallel import SERIAL

RNG = np.random.default_rng(0)


def cpu_time(work, *arguments, repeats=5):
    best = math.inf
    for _ in range(repeats):
        start = time.process_time()
        work(*arguments)
        best = min(best, time.process_time() - start)
    return best


def compare(case, own, library, *arguments, repeats=5):
    ours, theirs = (cpu_time(work, *arguments, repeats=repeats) for work in (own, library))
    print(f"  {case}: own {ours:.3g} s, library {theirs:.3g} s, ratio {theirs / ours:.3g}")


def watch(name, work, matrix):
    """A call that holds the GIL in another thread keeps this one, and so Ctrl-C, waiting."""
    process, thread = psutil.Process(), threading.Thread(target=work, args=[matrix])
    ticks, memory = [time.perf_counter()], [process.memory_info().rss]
    thread.start()
    while thread.is_alive():
        time.sleep(0.001)
        ticks.append(time.perf_counter())
        memory.append(process.memory_info().rss)
    ticks.append(time.perf_counter())
    wait, copies = np.diff(ticks).max(), (max(memory) - memory[0]) / matrix.nbytes
    print(f"    {name}: Ctrl-C waits up to {wait:.2g} s; {copies:.1f} more matrices in memory")


def correlation_matrix(rows):
    points = RNG.normal(size=(rows, 20))
    points /= np.linalg.norm(points, axis=1, keepdims=True)
    return np.exp(points @ points.T - 1)


def pivoted():
    matrix = correlation_matrix(6000)
    watch("pstrf through SciPy's wrapper", linalg.lapack.dpstrf, matrix)
    watch("pstrf by its address", pivoted_cholesky, matrix)


def cholesky():
    def in_place(matrix):
        factor_in_place(matrix, np.ones(len(matrix)), 0.0, SERIAL)

    matrix = correlation_matrix(4000)
    for name, library in (("SciPy", linalg.lapack.dpotrf), ("NumPy", np.linalg.cholesky)):
        compare(f"4000 rows, {name}", lambda m: in_place(m.copy()), library, matrix, repeats=2)
        watch(name, library, matrix)
    watch("own", in_place, matrix)


def gram_schmidt():
    for points, terms in ((2, 16), (4, 64), (6, 256), (16, 256), (32, 256), (64, 256), (64, 1024)):
        compare(
            f"{points} points, {terms} terms, batched QR",
            lambda factor: affine.compress(factor.copy()),
            lambda factor: affine._householder(factor.copy()),
            RNG.normal(size=(2**18 // (points * terms), points, terms)),
        )


def sinkhorn():
    """POT gets 10,000 sweeps to misplace as little mass as we do, 1e-9."""
    x, y = RNG.normal(size=(2, 100, 2))
    masses, costs = np.full(100, 0.01), ot.dist(x, y)
    for epsilon in (1, 1e-2, 1e-3):
        seconds = cpu_time(entropic_cost, masses, masses, costs, epsilon, 0, repeats=2)
        print(f"  100 points, ε = {epsilon:g}: own {seconds:.2g} s")
        for method in ("", "_log", "_stabilized", "_epsilon_scaling"):
            sweeps = 100 if method == "_epsilon_scaling" else 10_000  # It has 100 in each stage.
            start = time.process_time()
            with warnings.catch_warnings(action="ignore"):
                plan = ot.sinkhorn(
                    masses, masses, costs, epsilon, f"sinkhorn{method}", sweeps, stopThr=1e-10
                )
            seconds = time.process_time() - start
            misplaced = sum(np.abs(plan.sum(axis) - masses).sum() for axis in (0, 1))
            print(f"    sinkhorn{method}: {seconds:.2g} s, {misplaced:.0e} of the mass misplaced")


def normals():
    for bits in (np.random.PCG64, np.random.SFC64):
        compare(
            f"65,536 variates, {bits.__name__}",
            lambda generator: standard_normal(generator, 2**16),
            lambda generator: generator.standard_normal(2**16),
            np.random.Generator(bits(0)),
            repeats=50,
        )


@numba.njit(fastmath={"contract"}, error_model="numpy")
def relu_by_libm(correlation, gap):
    for j in range(len(gap)):
        angle = 2 * math.asin(math.sqrt(gap[j] / 2))
        excess = (math.sqrt(gap[j] * (2 - gap[j])) - angle * (1 - gap[j])) / math.pi
        correlation[j] = max(correlation[j], 0) + excess
        gap[j] = 1 - correlation[j]


def relu_by_numpy(correlation, gap):
    angle = np.arccos(correlation)
    return (np.sqrt(gap * (2 - gap)) + (math.pi - angle) * correlation) / math.pi


def arcsine():
    correlation = RNG.uniform(-1, 1, 2**14)
    gap, no_tangent = 1 - np.abs(correlation), np.empty(0)
    for name, library in (("the C library", relu_by_libm), ("NumPy", relu_by_numpy)):
        compare(
            f"ReLU on 16,384 pairs, {name}",
            lambda: arcs.map_homogeneous(correlation.copy(), gap.copy(), no_tangent, 0.0),
            lambda library=library: library(correlation.copy(), gap.copy()),
            repeats=200,
        )


def logsumexp():
    for shape in ((200,), (128, 50)):
        compare(
            f"shape {shape}",
            radial._log_sum,
            lambda logs: special.logsumexp(logs, axis=-1),
            RNG.normal(size=shape),
            repeats=200,
        )


def chi_square_tails():
    for degrees in (1, 1000):
        own = radial.LogChiSquare(degrees).log_tail(np.log([5000 / degrees]), upper=True)[0]
        library = stats.chi2.logsf(5000, degrees)
        print(f"  log P(χ² > 5000), {degrees} degrees: own {own:.6g}, library {library:.6g}")


def line():
    """The truths: both laws are the same; and a mass of 1e-20 moves by 1e10."""
    for truth, x, y, a, b in (
        (0, [0, 0, 1e9], [0, 1e9], [0.1, 0.2, 0.7], [0.3, 0.7]),
        (1, [0, 1e10], [0, 0], [1, 1e-20], [0.5, 0.5]),
    ):
        x, y, a, b = (np.array(each, float) for each in (x, y, a, b))
        own = wl.wasserstein(x, y, weights=a, weights2=b)
        library = ot.wasserstein_1d(x, y, a, b, p=2) ** 0.5
        print(f"  W₂ = {truth}: own {own:.3g}, library {library:.3g}")
    compare(
        "100,000 points",
        wl.wasserstein,
        lambda x, y: ot.wasserstein_1d(x, y, p=2),
        *RNG.normal(size=(2, 100_000)),
    )


def auction():
    own, masses = functools.partial(auction_plan, tolerance=5e-11), np.ones(3000)
    own(np.eye(2))
    for dimension in (2, 6):
        costs = ot.dist(*RNG.normal(size=(2, 3000, dimension)))
        for name, library in (
            ("emd", lambda costs: ot.emd(masses, masses, costs, sys.maxsize)),
            ("linear_sum_assignment", optimize.linear_sum_assignment),
        ):
            compare(
                f"3000 points in {dimension} dimensions, {name}", own, library, costs, repeats=2
            )


def bures():
    covariance = np.array([[2.0, 1.0], [1.0, 2.0]])
    close, mean = covariance * (1 + 1e-9), np.zeros(2)
    library = ot.gaussian.bures_wasserstein_distance(mean, mean, covariance, close)
    own = wl.gaussian_wasserstein(covariance, close)
    print(f"  W₂ = 1e-09: own {own:.3g}, library {library:.3g}")


COMPARISONS = (
    *(pivoted, cholesky, gram_schmidt, sinkhorn, normals),
    *(arcsine, logsumexp, chi_square_tails, line, auction, bures),
)

if __name__ == "__main__":
    with one_blas_thread():
        for comparison in COMPARISONS:
            if comparison.__name__ in sys.argv[1:] or len(sys.argv) == 1:
                print(comparison.__name__)
                comparison()
