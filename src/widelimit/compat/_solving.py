"""What the functions of `predict` share: the shapes of kernels and targets, and the solver."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from widelimit._limit.inference.flow import MatrixFlow
from widelimit._limit.kernels.driver import KINDS
from widelimit._networks.operation import Shape
from widelimit._support import checks
from widelimit._support.arrays import Tensor, is_jax, namespace
from widelimit._support.errors import InputError
from widelimit.compat import _jax
from widelimit.compat._kernel import axes_of, paired


class Gaussian(NamedTuple):
    """A prediction. The covariance has each axis of the mean twice, but for the `trace_axes`."""

    mean: Tensor
    covariance: Tensor


class Training:
    """Translates between the shapes of neural-tangents and the matrices of `MatrixFlow`.

    The axes of the targets in `trace_axes` become the columns of a matrix, and the others its rows.
    """

    def __init__(
        self, kernel: Any, y: Any, trace_axes: Any, ridge: float, absolute: bool, rate: float = 1.0
    ) -> None:
        self._kernel, self._given = kernel, (y, ridge, rate)
        self.y = _jax.array(y, "y_train").copy()
        if not self.y.size or not self.y.ndim:
            raise InputError(f"y_train has shape {self.y.shape}. Give it (inputs, outputs).")
        # The only axis of a vector is that of the inputs, which every kernel has.
        self._traced = axes_of(trace_axes, self.y.ndim, "trace_axes") if self.y.ndim > 1 else ()
        self._last = tuple(range(-len(self._traced), 0))
        shape = namespace(self.y).moveaxis(self.y, self._traced, self._last).shape
        kept = len(shape) - len(self._traced)
        self.rows, self._columns = shape[:kept], shape[kept:]
        self.targets = self.flat(self.y, "y_train", self.rows)
        self._ridge, self._absolute = _jax.number(ridge, "diag_reg", minimum=0), absolute
        self._learning_rate = _jax.number(rate, "learning_rate", above=0)
        self._flows: dict[str, Any] = {}

    def flat(self, outputs: Any, name: str, rows: Shape) -> Tensor:
        """The matrix of `outputs`, which may be a number."""
        xp = namespace(array := _jax.array(outputs, name))
        shape = self.shaped(np.empty((math.prod(rows), math.prod(self._columns))), rows).shape
        try:
            array = xp.broadcast_to(array, shape)
        except ValueError:
            raise InputError(f"{name} must have shape {shape}; it has {array.shape}.") from None
        return xp.moveaxis(array, self._traced, self._last).reshape(math.prod(rows), -1)

    def shaped(self, matrix: Tensor, rows: Shape) -> Tensor:
        """The inverse of `flat`."""
        array = matrix.reshape(rows + self._columns)
        return namespace(array).moveaxis(array, self._last, self._traced)

    def cross(self, kernel: Any) -> tuple[Tensor, Shape]:
        """The matrix of a kernel between tests and training set, and the shape of the tests."""
        if kernel is None:
            raise InputError("fx_test_0 needs k_test_train, the kernel of tests and training set.")
        matrix, rows, columns = as_matrix(kernel, "k_test_train")
        if columns != self.rows:
            raise InputError(
                f"k_test_train has shape {np.shape(kernel)}, but y_train has shape {self.y.shape} "
                f"and trace_axes {self._traced}. Its second axis of each pair must be {self.rows}."
            )
        return matrix, rows

    def square(self, kernel: Any, name: str, rows: Shape) -> Tensor:
        matrix, *sides = as_matrix(kernel, name)
        if sides != [rows, rows]:
            raise InputError(
                f"{name} has shape {np.shape(kernel)}, but must have {_twice(rows)}, as y_train "
                f"has shape {self.y.shape} and trace_axes {self._traced}."
            )
        return matrix

    def _on_train(self, kind: str) -> Tensor:
        return self.square(field(self._kernel, "k_train_train", kind), "k_train_train", self.rows)

    def flow(self, kind: str, *operands: Any) -> Any:
        """That of the "nngp" or of the "ntk". Unless JAX traces, it is NumPy's and is kept."""
        kernel = field(self._kernel, "k_train_train", kind)
        is_traced = _jax.any_traced(kernel, self._given, operands)
        if kind in self._flows and not is_traced:
            return self._flows[kind]
        matrix = self._on_train(kind)
        ridge = self._ridge * (1 if self._absolute else matrix.diagonal().mean())
        settings = matrix, self.targets, ridge, self._learning_rate
        if not is_traced:
            flow = MatrixFlow(*settings)
            # What it adds to a singular kernel would be lost in the rounding of float32.
            if not (is_jax(kernel) and kernel.dtype != np.float64 and flow.is_singular):
                return self._flows.setdefault(kind, flow)
            settings = matrix.astype(kernel.dtype), self.targets.astype(kernel.dtype), *settings[2:]
        from widelimit.compat._jax_flow import JaxFlow

        return JaxFlow(*settings)

    def returned(self, result: Any, *arguments: Any) -> Any:
        """An array or a `Gaussian`, in the library of the targets and of these `arguments`."""
        if isinstance(result, Gaussian):
            return Gaussian(*(self.returned(each, *arguments) for each in result))
        return _jax.returned(result, self._given, arrays_of(*arguments))

    def predict(self, kind: str, times: Tensor, cross: Any, test: Any) -> Tensor | Gaussian:
        """The mean over initialisations, and with the kernel `test` the covariance.

        Without the kernel `cross`, the prediction is that on the training set.
        """
        trains, prior = "nngp" if kind == "nngp" else "ntk", "ntk" if kind == "ntkgp" else "nngp"
        if cross is None and is_end(times):  # The targets are fitted exactly.
            mean, shape = at_each(times, lambda _: self.y), times.shape + _twice(self.rows)
            return mean if test is None else Gaussian(mean, np.zeros(shape))
        # One mean is only a product with the kernel `cross`, whether that is traced or not.
        operands = () if test is None and not times.ndim else arrays_of(self._kernel, cross, test)
        flow = self.flow(trains, times, operands)
        if cross is None:
            between, rows = flow.regularized(), self.rows
        else:
            between, rows = self.cross(field(cross, "k_test_train", trains))
        mean = at_each(
            times, lambda t: self.shaped(flow.mean(between, self.targets, t), rows), flow
        )
        if test is None:
            return mean
        nngp = None  # Needed only where another kernel trains.
        if cross is None and prior == trains:
            before = between
        elif cross is None:
            before = self._on_train(prior)
            nngp = before, before
        else:
            before = self.square(field(test, "k_test_test", prior), "k_test_test", rows)
            if prior != trains:
                nngp = self._on_train(prior), self.cross(field(cross, "k_test_train", prior))[0]

        def covariance(time: float) -> Tensor:
            return paired(flow.covariance(between, before, time, nngp).reshape(rows * 2))

        return Gaussian(mean, at_each(times, covariance, flow))


def as_matrix(kernel: Any, name: str) -> tuple[Tensor, Shape, Shape]:
    """A kernel with its two sides flattened, and the shapes that they had."""
    array = _jax.array(kernel, name)
    if array.ndim % 2 or not array.ndim or not array.size:
        raise InputError(f"{name} has shape {array.shape}, but a kernel has its axes in pairs.")
    rows, columns = array.shape[::2], array.shape[1::2]
    by_side = array.transpose(*range(0, array.ndim, 2), *range(1, array.ndim, 2))
    return by_side.reshape(math.prod(rows), -1), rows, columns


def _twice(rows: Shape) -> Shape:
    return tuple(np.repeat(rows, 2).tolist())


def checked_times(t: Any) -> Tensor:
    """`t` as an array, in which None is infinity."""
    if _jax.any_traced(t):
        return _jax.as_jax(t)
    checks.refuse_non_numbers(t, "t")
    try:
        times = np.asarray(math.inf if t is None else t, dtype=float)
    except (TypeError, ValueError):
        times = np.empty(0)
    if not times.size or not (times >= 0).all():
        raise InputError(f"t must be None, or one or more times that are not negative; got {t!r}.")
    return times


def is_end(times: Any) -> bool:
    return not is_jax(times) and bool(np.isinf(times).all())


def at_each(times: Tensor, function: Callable[[Any], Tensor], flow: Any = None) -> Tensor:
    """The axes of `times` come first. `flow` is the one that `function` uses, if any."""
    if is_jax(times) or (times.size > 1 and not isinstance(flow, MatrixFlow | None)):
        values = _jax.jax.vmap(function)(times.ravel())
    else:
        found = [function(float(time)) for time in times.flat]
        values = namespace(*found).stack(found)
    return values.reshape(times.shape + values.shape[1:])


def arrays_of(*kernels: Any) -> list[Any]:
    return [[getattr(k, kind, None) for kind in KINDS] if has_fields(k) else k for k in kernels]


def has_fields(kernel: Any) -> bool:
    return any(hasattr(kernel, kind) for kind in KINDS)


def field(kernel: Any, name: str, kind: str) -> Any:
    """A bare array stands for whichever kernel is wanted."""
    if not has_fields(kernel):
        return kernel
    if (found := getattr(kernel, kind, None)) is None:
        raise InputError(f"{name} lacks the {kind}. Ask kernel_fn for get=('nngp', 'ntk').")
    return found
