"""Translates between the shapes in `predict` and the matrices of `MatrixFlow`."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from widelimit._limit.inference.matrix_flow import MatrixFlow
from widelimit._networks.operation import Shape
from widelimit._support import checks
from widelimit._support.checks import Array
from widelimit._support.errors import InputError
from widelimit.compat._kernel import axes_of, paired, unpaired


class Gaussian(NamedTuple):
    """A prediction. The covariance has each axis of the mean twice, but for the `trace_axes`."""

    mean: Array
    covariance: Array


class Matrix(NamedTuple):
    """A kernel with its two sides flattened, and the shapes that they had."""

    values: Array
    rows: Shape
    columns: Shape


def as_matrix(kernel: Any, name: str) -> Matrix:
    array = checks.finite_array(kernel, name)
    if array.ndim % 2 or not array.ndim or not array.size:
        raise InputError(f"{name} has shape {array.shape}, but a kernel has its axes in pairs.")
    rows, columns = array.shape[::2], array.shape[1::2]
    return Matrix(unpaired(array).reshape(math.prod(rows), -1), rows, columns)


def checked_times(t: Any) -> Array:
    """`t` as an array, in which None is infinity."""
    checks.refuse_non_numbers(t, "t")
    try:
        times = np.asarray(math.inf if t is None else t, dtype=float)
    except (TypeError, ValueError):
        times = np.empty(0)
    if not times.size or not (times >= 0).all():
        raise InputError(f"t must be None, or one or more times that are not negative; got {t!r}.")
    return times


def at_each(times: Array, function: Callable[[float], Array]) -> Array:
    """The axes of `times` come first."""
    values = np.array([function(float(time)) for time in times.flat])
    return values.reshape(times.shape + values.shape[1:])


class Training:
    """The targets and the settings of one call of `predict`, and the flows of its kernels.

    The axes of the targets in `trace_axes` become the columns of a matrix, and the others its rows.
    """

    def __init__(
        self, y_train: Any, trace_axes: Any, diag_reg: Any, absolute: bool, learning_rate: Any = 1.0
    ) -> None:
        self.y = checks.finite_array(y_train, "y_train").copy()
        if not self.y.size or not self.y.ndim:
            raise InputError(f"y_train has shape {self.y.shape}. Give it (inputs, outputs).")
        # The only axis of a vector is that of the inputs, which every kernel has.
        self._traced = axes_of(trace_axes, self.y.ndim, "trace_axes") if self.y.ndim > 1 else ()
        self._last = tuple(range(-len(self._traced), 0))
        shape = np.moveaxis(self.y, self._traced, self._last).shape
        kept = len(shape) - len(self._traced)
        self.rows, self._columns = shape[:kept], shape[kept:]
        self.targets = self.flat(self.y, "y_train", self.rows)
        self._diag_reg, self._absolute = checks.real(diag_reg, "diag_reg", minimum=0), absolute
        self._learning_rate = checks.real(learning_rate, "learning_rate", above=0)
        self._flows: dict[str, MatrixFlow] = {}

    def flat(self, outputs: Any, name: str, rows: Shape) -> Array:
        """The matrix of `outputs`, which may be a number."""
        array = checks.finite_array(outputs, name)
        shape = self.shaped(np.empty((math.prod(rows), math.prod(self._columns))), rows).shape
        try:
            array = np.broadcast_to(array, shape)
        except ValueError:
            raise InputError(f"{name} must have shape {shape}; it has {array.shape}.") from None
        return np.moveaxis(array, self._traced, self._last).reshape(math.prod(rows), -1)

    def shaped(self, matrix: Array, rows: Shape) -> Array:
        """The inverse of `flat`."""
        return np.moveaxis(matrix.reshape(rows + self._columns), self._last, self._traced)

    def cross(self, kernel: Any, name: str = "k_test_train") -> Matrix:
        matrix = as_matrix(kernel, name)
        if matrix.columns != self.rows:
            raise InputError(
                f"{name} has shape {np.shape(kernel)}, but y_train has shape {self.y.shape} and "
                f"trace_axes {self._traced}. Its second axis of each pair must be {self.rows}."
            )
        return matrix

    def square(self, kernel: Any, name: str, rows: Shape) -> Array:
        matrix = as_matrix(kernel, name)
        if not matrix.rows == matrix.columns == rows:
            wanted = tuple(np.repeat(rows, 2).tolist())
            raise InputError(
                f"{name} has shape {np.shape(kernel)}, but must have {wanted}, as y_train has "
                f"shape {self.y.shape} and trace_axes {self._traced}."
            )
        return matrix.values

    def flow(self, kind: str, kernel: Callable[[str], Any]) -> MatrixFlow:
        """That of the training kernel `kernel(kind)`, which is factored on first use."""
        if kind not in self._flows:
            matrix = self.square(kernel(kind), "k_train_train", self.rows)
            ridge = self._diag_reg * (1 if self._absolute else float(matrix.diagonal().mean()))
            self._flows[kind] = MatrixFlow(matrix, self.targets, ridge, self._learning_rate)
        return self._flows[kind]

    def predict(
        self,
        kind: str,
        times: Array,
        train: Callable[[str], Any],
        cross: Callable[[str], Any] | None,
        test: Callable[[str], Any] | None,
    ) -> Array | Gaussian:
        """The mean over initialisations, and with `test` the covariance.

        `train`, `cross` and `test` give a block of the "nngp" or of the "ntk". Without `cross`,
        the prediction is that on the training set.
        """
        trains, prior = "nngp" if kind == "nngp" else "ntk", "ntk" if kind == "ntkgp" else "nngp"
        if cross is None and np.isinf(times).all():  # The targets are fitted exactly.
            mean = at_each(times, lambda _: self.y)
            shape = times.shape + tuple(np.repeat(self.rows, 2))
            return mean if test is None else Gaussian(mean, np.zeros(shape))
        flow = self.flow(trains, train)
        if cross is None:
            between, rows = flow.regularized(), self.rows
        else:
            between, rows, _ = self.cross(cross(trains))
        mean = at_each(times, lambda t: self.shaped(flow.mean(between, self.targets, t), rows))
        if test is None:
            return mean

        nngp = None
        if prior != trains:
            on_train = self.square(train(prior), "k_train_train", self.rows)
            nngp = on_train, on_train if cross is None else self.cross(cross(prior)).values
        if cross is None:
            before = between if nngp is None else nngp[0]
        else:
            before = self.square(test(prior), "k_test_test", rows)

        def covariance(time: float) -> Array:
            return paired(flow.covariance(between, before, time, nngp).reshape(rows * 2))

        return Gaussian(mean, at_each(times, covariance))
