"""`gradient_flow` for kernels that are given as matrices, with no network behind them."""

import math

import numpy as np

from widelimit._limit.inference.flow import Dynamics
from widelimit._limit.inference.system import solve_system
from widelimit._limit.inference.training import TrainingSet
from widelimit._support.checks import Array
from widelimit._support.errors import InputError, warn_accuracy
from widelimit._support.interrupts import interruptibly
from widelimit._support.parallel import Runner

_ASYMMETRY = 1e-4  # Relative. Loose enough for a kernel that was computed in float32.


class MatrixFlow(Dynamics):
    """Training with the matrix `kernel` on `targets`, in the notation of `gradient_flow`.

    At infinite time, a `kernel` that is also the prior gives the posterior of a Gaussian process.
    """

    _ridge_name = "diag_reg"

    def __init__(self, kernel: Array, targets: Array, ridge: float, learning_rate: float) -> None:
        _check_kernel(kernel)
        rows = len(kernel)
        self.kernel, self.ridge, self.learning_rate = kernel, ridge, learning_rate
        # There are no inputs to compare, so every row counts as a distinct one.
        self._data = TrainingSet(
            np.empty((rows, 0)), targets.shape[1:], (), targets, np.ones(rows), np.arange(rows), 0.0
        )
        self._system = solve_system(kernel.copy(), self._data, ridge, Runner())
        self._nngp = None

    def regularized(self) -> Array:
        """R. Passed as `cross`, it predicts the outputs that the flow fits to the targets."""
        return self.kernel + self.ridge * np.eye(len(self.kernel))

    def mean(self, cross: Array, targets: Array, time: float) -> Array:
        """A(t) targets, for the kernel `cross` between the tests and the training inputs."""
        if time == math.inf:
            _warn(self._system.caveat(self._ridge_name))
            return cross @ self._system.weights(targets.T).T
        _, modes = self._spectrum
        loadings = modes.T @ targets
        gains, _, caveat = self._gains_at(time, loadings)
        _warn(caveat)
        return cross @ (modes @ (gains[:, None] * loadings))

    def covariance(
        self, cross: Array, prior: Array, time: float, nngp: tuple[Array, Array] | None = None
    ) -> Array:
        """Of the tests' outputs, whose covariance was `prior` before training.

        If the kernel that trains is not that of the prior, `nngp` holds K_dd and K_sd.
        """
        if nngp is not None:
            self._nngp = nngp[0]
        rule = self._converged if time == math.inf else self._rule_at(time)[0]
        _, left, right = rule(cross) if nngp is None else rule(nngp[1], cross)
        covariance = prior - left @ right.T
        covariance = (covariance + covariance.T) / 2
        np.fill_diagonal(covariance, np.maximum(covariance.diagonal(), 0))
        return covariance


def largest_learning_rate(kernel: Array, size: int, momentum: float, floor: float) -> float:
    """2 (1 + momentum) size / (λ + floor), for the largest eigenvalue λ of `kernel`.

    Beyond it, gradient descent on half the mean squared error of `size` targets diverges.
    """
    _check_kernel(kernel)
    largest = float(interruptibly(np.linalg.eigvalsh, kernel)[-1]) + floor
    return 2 * (1 + momentum) * size / largest if largest > 0 else math.inf


def _check_kernel(kernel: Array) -> None:
    if kernel.shape != kernel.T.shape:
        raise InputError(f"The training kernel must be square; its shape is {kernel.shape}.")
    diagonal = kernel.diagonal()
    if diagonal.min() < 0 or np.abs(kernel - kernel.T).max() > _ASYMMETRY * diagonal.max():
        raise InputError(
            "The training kernel must be symmetric, with no negative diagonal entry. Pass the "
            "kernel of the training inputs with themselves."
        )


def _warn(caveat: str | None) -> None:
    if caveat:
        warn_accuracy(caveat)
