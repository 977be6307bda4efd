"""The cost of entropy-regularised transport, converged or refused."""

import math

import numpy as np

from widelimit._support.checks import Array
from widelimit._support.errors import ConvergenceError
from widelimit._support.interrupts import interruptibly
from widelimit._support.parallel import checkpoint
from widelimit._transport.clouds import EPS, row_blocks, weighted_median

BYTES_PER_PAIR = 48

_COOLING = 4
_SWEEPS = 20
_MAX_NEWTON_STEPS = 200
_MAX_GRADIENT_STEPS = 1000
_MAX_FACTORED = 3000  # Up to here, a step that conjugate gradients find hard is solved directly.
_WARM_ERROR = 1e-4  # Misplaced mass allowed on the way down to the real regularisation,
_FINAL_ERROR = 1e-9  # and at it. The error of the cost is of second order in this.


def entropic_cost(a: Array, b: Array, costs: Array, regularization: float, scale: float) -> float:
    """min ⟨P, C⟩ + ε KL(P ‖ a ⊗ b) over couplings P, through its dual.

    ε is lowered in stages from the scale of the costs. Sinkhorn's sweeps alone stall when it is
    small, so Newton's method finishes each stage. Errors far below `scale` do not matter.
    """
    prices = np.zeros(len(b))
    temperature = float(costs.max())
    while True:
        temperature = max(temperature / _COOLING, regularization)
        last = temperature == regularization
        dual = _Dual(a, b, costs, temperature)
        if dual.solves(np.zeros(len(b)), _WARM_ERROR):
            prices = np.zeros(len(b))  # Drops large offsets between clusters that have parted.
        elif not dual.solves(prices, _WARM_ERROR):
            prices = dual.swept(prices)
        prices, value, rounding = dual.maximum(prices, _FINAL_ERROR if last else _WARM_ERROR)
        if not last and temperature * math.log(len(b) + 1) < 1e-11 * max(value, scale):
            # The entropy is at most ε log(points), so a lower ε would change no digit.
            regularization = temperature
        if last:
            if rounding > 1e-9 * max(value, scale, temperature):
                raise _unconverged()
            return value


class _Dual:
    """The concave function a·f + b·g of the prices g, where f is the soft minimum of C − g."""

    def __init__(self, a: Array, b: Array, costs: Array, temperature: float) -> None:
        self.a, self.b, self.costs, self.temperature = a, b, costs, temperature
        self.shares = np.empty_like(costs)  # Each row of the plan, divided by its mass.

    def offers(self, prices: Array) -> Array:
        """f for these prices. Their plan is left in `shares`."""
        offers = np.empty(len(self.a))
        for rows in row_blocks(*self.costs.shape):
            block = prices - self.costs[rows]
            best = block.max(axis=1)
            block -= best[:, None]
            # Denormal numbers are slow, and a quotient could overflow.
            np.maximum(block, -500 * self.temperature, out=block)
            block /= self.temperature
            shares = np.multiply(np.exp(block), self.b, out=self.shares[rows])
            totals = shares.sum(axis=1)
            shares /= totals[:, None]
            nearly_flat = block.min() > -1
            logs = np.log1p(np.expm1(block) @ self.b) if nearly_flat else np.log(totals)
            offers[rows] = -best - self.temperature * logs
        return offers

    def solves(self, prices: Array, error: float) -> bool:
        self.offers(prices)
        return bool(np.abs(self.a @ self.shares - self.b).sum() <= error)

    def swept(self, prices: Array) -> Array:
        """Prices after POT's sweeps. They start from the present plan, so nothing underflows."""
        import ot

        surprises = np.empty_like(self.shares)
        for rows in row_blocks(*surprises.shape):
            surprises[rows] = -np.log(np.maximum(self.a[rows, None] * self.shares[rows], 1e-100))
        a, b = np.maximum(self.a, 1e-50), np.maximum(self.b, 1e-50)
        _, log = interruptibly(
            ot.bregman.sinkhorn_knopp, a, b, surprises, 1.0, _SWEEPS, log=True, warn=False
        )
        return prices + self.temperature * np.log(log["v"])

    def maximum(self, prices: Array, error: float) -> tuple[Array, float, float]:
        """The best prices, the value there, and its rounding error."""
        prices = prices - weighted_median(prices, self.b)
        offers = self.offers(prices)
        for _ in range(_MAX_NEWTON_STEPS):
            value = float(self.a @ offers + self.b @ prices)
            rounding = 8 * EPS * float(self.a @ np.abs(offers) + self.b @ np.abs(prices))
            excess = self.b - self.a @ self.shares
            if np.abs(excess).sum() <= max(error, rounding / self.temperature):
                return prices, value, rounding
            step = self.temperature * self._newton_step(excess)
            for _ in range(40):
                offers = self.offers(prices + step)
                gain = self.a @ offers + self.b @ (prices + step) - value
                if gain >= 0.1 * (excess @ step) - rounding - 8 * EPS * self.temperature:
                    break
                step /= 2
            else:
                break
            prices = prices + step
        raise _unconverged()

    def _newton_step(self, excess: Array) -> Array:
        from scipy.sparse.linalg import LinearOperator, cg

        # Damping in proportion to the error bounds the step where the plan falls into pieces.
        arrived = self.b - excess
        diagonal = arrived + 0.1 * np.abs(excess).sum() * self.b + np.abs(excess) / 10
        scales = 1 / np.sqrt(diagonal)

        def curvature(vector: Array) -> Array:
            checkpoint()
            return vector - scales * ((self.a * (self.shares @ (scales * vector))) @ self.shares)

        size = len(excess)
        patience = _MAX_GRADIENT_STEPS if size > _MAX_FACTORED else size // 16 + 10
        hessian = LinearOperator((size, size), curvature, dtype=float)
        step, unfinished = cg(hessian, scales * excess, rtol=1e-2, maxiter=patience)
        if unfinished and size <= _MAX_FACTORED:
            step = interruptibly(self._factored_step, scales, scales * excess)
        return scales * step

    def _factored_step(self, scales: Array, gradient: Array) -> Array:
        root = self.shares * np.sqrt(self.a)[:, None] * scales
        root[root < 1e-100] = 0  # Denormal products are slow.
        return np.asarray(np.linalg.solve(np.eye(len(scales)) - root.T @ root, gradient), float)


def _unconverged() -> ConvergenceError:
    return ConvergenceError(
        "The Sinkhorn divergence did not converge: regularization is too small beside the squared "
        "distances. Raise it, or use wasserstein, whose square is the limit at 0."
    )
