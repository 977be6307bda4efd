"""`MatrixFlow` for traced values. R is the training kernel with its ridge."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.scipy.linalg import cho_solve

from widelimit._support.arrays import Tensor
from widelimit.compat._jax import any_traced, float_type, warn_if

_REMEDY = "Give a larger diag_reg, or turn on jax_enable_x64."


class JaxFlow:
    def __init__(self, kernel: Tensor, targets: Tensor, ridge: Any, learning_rate: Any) -> None:
        kernel = jnp.asarray(kernel, jnp.promote_types(float_type(kernel, targets), jnp.float32))
        self._matrix = kernel + jnp.diag(jnp.full(len(kernel), ridge, kernel.dtype))
        self._speed = learning_rate / targets.size

    def regularized(self) -> Tensor:
        return self._matrix

    def mean(self, cross: Tensor, targets: Tensor, time: Any) -> Tensor:
        return _product(cross, self._trained(targets, time))

    def covariance(self, cross: Tensor, prior: Tensor, time: Any, nngp: Any = None) -> Tensor:
        if nngp is None:
            explained = _product(cross, self._trained(cross.T, 2 * time))
        else:
            weights = self._trained(cross.T, time)
            explained = _product(2 * nngp[1] - _product(weights.T, nngp[0]), weights)
        covariance = (prior - explained + (prior - explained).T) / 2
        return covariance - jnp.diag(jnp.minimum(covariance.diagonal(), 0))

    def _trained(self, columns: Tensor, time: Any) -> Tensor:
        """R⁻¹ (I − exp(−speed · time · R)) columns."""
        columns = jnp.asarray(columns, self._matrix.dtype)
        if not any_traced(time) and time == math.inf:
            return _solved(self._matrix, columns)
        is_end = jnp.isinf(time)  # Infinity is kept out of the product, for its gradient's sake.
        duration = jnp.where(is_end, jnp.inf, self._speed * jnp.where(is_end, 0, time))
        return _flowed(self._matrix, columns, duration.astype(columns.dtype))


_product = functools.partial(jnp.matmul, precision="highest")


@jax.jit
def _solved(matrix: Tensor, columns: Tensor) -> Tensor:
    """By Cholesky's factor. Where rounding leaves none, the diagonal is raised until it does."""
    count, fixed = len(matrix), jax.lax.stop_gradient(matrix)
    eps, scale = jnp.finfo(matrix.dtype).eps, fixed.diagonal().mean()
    scale = jnp.where(scale > 0, scale, 1)

    def failed(state: tuple[Tensor, Tensor]) -> Tensor:
        added, factor = state
        return ~jnp.all(factor.diagonal() ** 2 > 2 * eps * fixed.diagonal()) & (added < scale)

    def retried(state: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
        # With less, the kernel's rounding would move the result by more than this does.
        added = jnp.maximum(10 * state[0], eps ** (2 / 3) * count**0.5 * scale)
        return added, jnp.linalg.cholesky(fixed + added * jnp.eye(count, dtype=fixed.dtype))

    added, factor = jax.lax.while_loop(failed, retried, (0 * scale, jnp.linalg.cholesky(fixed)))
    singular = f"The training kernel is singular in {matrix.dtype}, so its diagonal was raised."
    warn_if(added > 0, f"{singular} {_REMEDY}")
    return jax.lax.custom_linear_solve(
        lambda x: _product(matrix, x) + added * x,
        columns,
        lambda _, right: cho_solve((factor, True), right),
        symmetric=True,
    )


def _spectrum(matrix: Tensor, duration: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Eigenvalues and eigenvectors, a finite duration with the same effect, and the lost modes.

    An eigenvalue within the rounding of the largest is unknown, which matters only if it acts.
    """
    rates, modes = jnp.linalg.eigh(matrix)
    resolution = 4 * jnp.finfo(rates.dtype).eps * jnp.where(rates[-1] > 0, rates[-1], 1)
    lost = (rates <= resolution) & (duration * resolution > 1)
    return jnp.maximum(rates, 0), modes, jnp.minimum(duration, 50 / resolution), lost


def _gains(rates: Tensor, duration: Tensor) -> Tensor:
    """(1 − exp(−duration · rate)) / rate. A series keeps the digits of its slope near 0."""
    small = duration * rates < jnp.finfo(rates.dtype).eps ** 0.25
    x, safe = jnp.where(small, duration * rates, 0), jnp.where(small, 1, rates)
    series = duration * (1 - x / 2 * (1 - x / 3 * (1 - x / 4)))
    return jnp.where(small, series, -jnp.expm1(-duration * safe) / safe)


@jax.custom_jvp
def _flowed(matrix: Tensor, columns: Tensor, duration: Tensor) -> Tensor:
    return _flowed_from(_spectrum(matrix, duration), columns)


def _flowed_from(spectrum: tuple[Tensor, ...], columns: Tensor) -> Tensor:
    rates, modes, duration, lost = spectrum
    untrained = (
        f"Directions in which the training kernel is 0 in {rates.dtype} were left untrained."
    )
    warn_if(lost.any(), f"{untrained} {_REMEDY}")
    gains = jnp.where(lost, 0, _gains(rates, duration))
    return _product(modes, gains[:, None] * _product(modes.T, columns))


@_flowed.defjvp
def _flowed_jvp(primals: Any, tangents: Any) -> tuple[Tensor, Tensor]:
    """Eigenvectors have no derivative where eigenvalues are equal, but a function of a matrix has.

    In the eigenvectors' basis, it multiplies by the gains' divided differences (Daleckii–Krein).
    """
    (matrix, columns, duration), (d_matrix, d_columns, d_duration) = primals, tangents
    spectrum = rates, modes, duration, lost = _spectrum(matrix, duration)
    found = jax.jvp(lambda each: _gains(each, duration), (rates,), (jnp.ones_like(rates),))
    gains, slopes, decays = (jnp.where(lost, 0, g) for g in (*found, jnp.exp(-duration * rates)))
    gaps = rates[:, None] - rates
    close = jnp.abs(gaps) <= jnp.finfo(rates.dtype).eps ** (1 / 3) * (rates + 1 / duration)
    quotients = (gains[:, None] - gains) / jnp.where(close, 1, gaps)
    quotients = jnp.where(close, (slopes[:, None] + slopes) / 2, quotients)
    turned = _product(modes.T, _product((d_matrix + d_matrix.T) / 2, modes))
    change = _product(
        quotients * turned + jnp.diag(decays * d_duration), _product(modes.T, columns)
    )
    change += gains[:, None] * _product(modes.T, d_columns)
    return _flowed_from(spectrum, columns), _product(modes, change)
