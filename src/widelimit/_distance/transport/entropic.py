"""Entropy-regularised transport (Cuturi, 2013) and its divergence, converged or refused.

Sinkhorn's iterations stall at small ε, so Newton's method finishes them (Brauer et al., 2017). On
100 points at ε = 0.01, each of POT's four solvers, log-domain and ε-scaling included, still has
1e-5 of the mass misplaced after 4 to 200 times our time for 1e-9 (benchmarks/own_numerics.py).
"""

import math

import numpy as np
from numpy.typing import ArrayLike

from widelimit._distance.transport import clouds
from widelimit._distance.transport.clouds import EPS, Cloud, row_blocks, weighted_median
from widelimit._support import checks
from widelimit._support.blas import one_blas_thread
from widelimit._support.checks import Array
from widelimit._support.errors import ConvergenceError, InputError
from widelimit._support.interrupts import interruptibly
from widelimit._support.memory import require_memory
from widelimit._support.parallel import checkpoint

_BYTES_PER_PAIR = 48
_EPSILON_STEP = 4  # The ratio of ε from one stage to the next.
_ITERATIONS = 20  # Of Sinkhorn's, at the start of a stage.
_MAX_NEWTON_STEPS = 200  # In one stage.
_MAX_GRADIENT_STEPS = 1000  # In one Newton step.
_MAX_FACTORED = 3000  # Up to here, a step that conjugate gradients find hard is solved directly.
_WARM_ERROR = 1e-4  # Misplaced mass allowed on the way down to the real regularisation,
_FINAL_ERROR = 1e-9  # and at it. The error of the cost is of second order in this.
_MOST_ROUNDING = 1e-9  # Relative. A cost with more is refused.
_NEGLIGIBLE_ENTROPY = 1e-11  # Relative to the cost.
_LEAST_EPSILON = 1e-200  # In units of the clouds' squared extent.
_LEAST_ENTRY = 1e-100  # Of a plan. Products of smaller ones turn subnormal, and slow.
_ARMIJO = 0.1  # The share of its predicted rise that a step must deliver.
_UNCONVERGED = (
    "The Sinkhorn divergence did not converge: regularization is too small beside the squared "
    "distances. Raise it, or use wasserstein, whose square is the limit at 0."
)


def sinkhorn_divergence(
    points: ArrayLike,
    points2: ArrayLike,
    *,
    regularization: float,
    weights: ArrayLike | None = None,
    weights2: ArrayLike | None = None,
) -> float:
    """The debiased Sinkhorn divergence between two samples (Feydy et al., 2019).

    S = T(x, y) − T(x, x)/2 − T(y, y)/2, where T is the least value over couplings P of
    Σ P_ij |x_i − y_j|² + ε KL(P ‖ weights ⊗ weights2). It is zero from a sample to itself.

    Parameters
    ----------
    points, points2, weights, weights2
        As in `wasserstein`.
    regularization
        ε > 0, in the units of a squared distance.

    Returns
    -------
    float
        S, which is **not rooted**: it tends to W₂² as ε → 0.
    """
    regularization = checks.real(regularization, "regularization", above=0)
    one, two, unit = clouds.checked_clouds(points, points2, weights, weights2)
    size = max(one.size, two.size)
    require_memory(
        _BYTES_PER_PAIR * size**2,
        f"The Sinkhorn divergence of {size:,} points",
        "Use fewer points, or sliced_wasserstein.",
    )
    extent = np.ptp(np.vstack([one.points, two.points]), axis=0).max()
    if extent == 0 or all(map(np.array_equal, one, two)):
        return 0.0
    # In units of the clouds' extent, an ε above 2^100 acts as an infinite one, so it is capped.
    shift = math.frexp(extent)[1]
    unit += shift
    mantissa, exponent = math.frexp(regularization)
    epsilon = math.ldexp(mantissa, min(exponent - 2 * unit, 100))
    if epsilon < _LEAST_EPSILON:
        raise InputError(
            f"regularization is below {_LEAST_EPSILON:g} times the squared distances. Raise it, or "
            "use wasserstein, whose square is the limit at 0."
        )

    def cost(source: Cloud, target: Cloud, scale: float) -> float:
        costs = clouds.distance_matrix(source, target)
        np.square(np.ldexp(costs, -shift, out=costs), out=costs)
        with one_blas_thread():  # Threads only slow its many short products down.
            return entropic_cost(source.masses, target.masses, costs, epsilon, scale)

    between = cost(one, two, 0)
    divergence = between - cost(one, one, between) / 2 - cost(two, two, between) / 2
    return clouds.in_original_units(max(divergence, 0.0), 2 * unit)


def entropic_cost(a: Array, b: Array, costs: Array, regularization: float, scale: float) -> float:
    """min ⟨P, C⟩ + ε KL(P ‖ a ⊗ b) over couplings P, through its dual.

    ε is lowered in stages from the largest cost (Schmitzer, 2019). Errors far below `scale` do not
    matter: the caller subtracts the result from a number of that size.
    """
    g = np.zeros(len(b))
    epsilon = float(costs.max())
    while True:
        epsilon = max(epsilon / _EPSILON_STEP, regularization)
        last = epsilon == regularization
        dual = _Dual(a, b, costs, epsilon)
        if dual.is_solved_by(np.zeros(len(b)), _WARM_ERROR):
            # Clusters that exchange no mass keep large offsets in g, which would cost digits.
            g = np.zeros(len(b))
        elif not dual.is_solved_by(g, _WARM_ERROR):
            g = dual.iterated(g)
        g, value, rounding = dual.maximum(g, _FINAL_ERROR if last else _WARM_ERROR)
        if last:
            if rounding > _MOST_ROUNDING * max(value, scale, epsilon):
                raise ConvergenceError(_UNCONVERGED)
            return value
        if epsilon * math.log(len(b) + 1) < _NEGLIGIBLE_ENTROPY * max(value, scale):
            # The entropy term is at most ε log(points), so a lower ε would change no digit.
            regularization = epsilon


class _Dual:
    """The concave function a·f + b·g of the potential g, where f is the soft minimum of C − g."""

    def __init__(self, a: Array, b: Array, costs: Array, epsilon: float) -> None:
        self.a, self.b, self.costs, self.epsilon = a, b, costs, epsilon
        self.conditional = np.empty_like(costs)  # Each row of the plan, divided by its mass.

    def soft_minimum(self, g: Array) -> Array:
        """The best f for this g. It leaves their plan in `conditional`."""
        f = np.empty(len(self.a))
        for rows in row_blocks(*self.costs.shape):
            block = g - self.costs[rows]
            best = block.max(axis=1)
            block -= best[:, None]
            # Subnormal numbers are slow, and a quotient could overflow.
            np.maximum(block, -500 * self.epsilon, out=block)
            block /= self.epsilon
            conditional = np.multiply(np.exp(block), self.b, out=self.conditional[rows])
            totals = conditional.sum(axis=1)
            conditional /= totals[:, None]
            nearly_flat = block.min() > -1
            # At large ε every total is near 1, and its plain logarithm would lose the digits.
            logs = np.log1p(np.expm1(block) @ self.b) if nearly_flat else np.log(totals)
            f[rows] = -best - self.epsilon * logs
        return f

    def is_solved_by(self, g: Array, error: float) -> bool:
        self.soft_minimum(g)
        return bool(np.abs(self.a @ self.conditional - self.b).sum() <= error)

    def iterated(self, g: Array) -> Array:
        """g after POT's iterations. Their kernel is the present plan, so nothing underflows.

        They save no time, but without them Newton's method fails more often on very light points.
        """
        import ot

        neg_log_plan = np.empty_like(self.conditional)
        for rows in row_blocks(*neg_log_plan.shape):
            plan = self.a[rows, None] * self.conditional[rows]
            neg_log_plan[rows] = -np.log(np.maximum(plan, _LEAST_ENTRY))
        a, b = (np.maximum(masses, math.sqrt(_LEAST_ENTRY)) for masses in (self.a, self.b))
        solve = ot.bregman.sinkhorn_knopp
        _, log = interruptibly(solve, a, b, neg_log_plan, 1.0, _ITERATIONS, log=True, warn=False)
        return g + self.epsilon * np.log(log["v"])

    def maximum(self, g: Array, error: float) -> tuple[Array, float, float]:
        """The best g by damped Newton steps, the value there, and its rounding error."""
        g = g - weighted_median(g, self.b)
        f = self.soft_minimum(g)
        for _ in range(_MAX_NEWTON_STEPS):
            value = float(self.a @ f + self.b @ g)
            rounding = 8 * EPS * float(self.a @ np.abs(f) + self.b @ np.abs(g))
            gradient = self.b - self.a @ self.conditional
            if np.abs(gradient).sum() <= max(error, rounding / self.epsilon):
                return g, value, rounding
            step = self.epsilon * self._newton_step(gradient)
            for _ in range(40):  # Backtracking, until Armijo's condition holds up to rounding.
                f = self.soft_minimum(g + step)
                rise = self.a @ f + self.b @ (g + step) - value
                if rise >= _ARMIJO * (gradient @ step) - rounding - 8 * EPS * self.epsilon:
                    break
                step /= 2
            else:
                break
            g = g + step
        raise ConvergenceError(_UNCONVERGED)

    def _newton_step(self, gradient: Array) -> Array:
        from scipy.sparse.linalg import LinearOperator, cg

        # A plan with disconnected blocks has a singular Hessian, so damp it by the present error.
        marginal = self.b - gradient
        diagonal = marginal + 0.1 * np.abs(gradient).sum() * self.b + np.abs(gradient) / 10
        scales = 1 / np.sqrt(diagonal)

        def hessian_times(vector: Array) -> Array:
            checkpoint()
            row_means = self.conditional @ (scales * vector)
            return vector - scales * ((self.a * row_means) @ self.conditional)

        size = len(gradient)
        most_steps = _MAX_GRADIENT_STEPS if size > _MAX_FACTORED else size // 16 + 10
        hessian = LinearOperator((size, size), hessian_times, dtype=float)
        step, unfinished = cg(hessian, scales * gradient, rtol=1e-2, maxiter=most_steps)
        if unfinished and size <= _MAX_FACTORED:
            step = interruptibly(self._factored_step, scales, scales * gradient)
        return scales * step

    def _factored_step(self, scales: Array, gradient: Array) -> Array:
        root = self.conditional * np.sqrt(self.a)[:, None] * scales
        root[root < _LEAST_ENTRY] = 0
        return np.asarray(np.linalg.solve(np.eye(len(scales)) - root.T @ root, gradient), float)
