"""Runs a module in float64, as the function that it is in its own precision.

Calling `module.double()` can change that function. A cast that made a copy then returns its
argument, RMSNorm gets another eps, and so does `torch.finfo(x.dtype)`. So each float64 tensor here
carries its nominal type, the one that it would have in the user's module, and whatever depends on
a tensor's type is given the nominal one.

Importing this file imports PyTorch.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

_NOMINAL = "_widelimit_nominal_type"  # An attribute of tensors. It names a real type.
# PyTorch 2.3 miscounts references in dtype.to_real and to_complex, and then crashes.
_REAL = {torch.cdouble: torch.double, torch.cfloat: torch.float, torch.chalf: torch.half}
_COMPLEX = {real: kind for kind, real in _REAL.items()}
_TYPES = [each for each in vars(torch).values() if isinstance(each, torch.dtype)]
_INEXACT = {each for each in _TYPES if each.is_floating_point or each.is_complex}
_GET_TYPE = torch.Tensor.dtype.__get__
_CAST_METHODS = {
    "double": torch.float64,
    "float": torch.float32,
    "half": torch.float16,
    "bfloat16": torch.bfloat16,
    "cdouble": torch.complex128,
    "cfloat": torch.complex64,
}
CASTS = {*_CAST_METHODS, "to", "type", "type_as", "as_tensor", "asarray"}
# From one state of the generator, these draw other numbers in another precision.
_NOISE = {
    *("rand", "rand_like", "randn", "randn_like", "normal", "bernoulli", "multinomial", "poisson"),
    *("normal_", "uniform_", "bernoulli_", "exponential_", "cauchy_", "log_normal_", "geometric_"),
    *("gumbel_softmax", "_standard_gamma", "_sample_dirichlet"),
    *("fractional_max_pool2d", "fractional_max_pool3d"),
}
# These read no values, so a module that branches on them takes one branch in every draw.
_SHAPE_QUERIES = {"__get__", "__len__", "dim", "numel", "size"}


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """`value`, with `function` applied to everything in its tuples, lists and dictionaries."""
    if type(value) in (tuple, list):
        return type(value)([mapped(function, each) for each in value])
    if type(value) is dict:
        return {key: mapped(function, each) for key, each in value.items()}
    return function(value)


def tensors_in(*values: Any) -> list[torch.Tensor]:
    tensors = []
    for value in values:
        if isinstance(value, torch.Tensor):
            tensors.append(value)
        elif isinstance(value, (tuple, list, dict)):
            tensors += tensors_in(*(value.values() if isinstance(value, dict) else value))
    return tensors


def is_inexact(value: Any) -> bool:
    """Whether it is a real or complex floating-point type, or a tensor of one."""
    return getattr(value, "dtype", value) in _INEXACT


def real_type(kind: torch.dtype) -> torch.dtype:
    return _REAL.get(kind, kind)


def labelled(tensor: torch.Tensor, nominal: torch.dtype | None) -> torch.Tensor:
    if nominal in _INEXACT:
        setattr(tensor, _NOMINAL, real_type(nominal))
    return tensor


class Precision(torch.overrides.TorchFunctionMode):
    """Within it, this thread's operations work in the type `working`.

    A tensor without a nominal type, such as the input, takes that of the tensors that it meets. On
    its own it has the type `usual`.
    """

    def __init__(self, usual: torch.dtype) -> None:
        super().__init__()
        self.usual, self.working, self.device = usual, torch.float64, torch.device("cpu")
        self.twins: dict[int, torch.Tensor] = {}  # What stands in for a tensor, by its id.
        self.has_swapped = False
        # Whether it has changed an operation, or might on a branch that other values would take.
        self.is_needed = False
        self.observer: Callable[..., None] | None = None

    def working_type(self, kind: torch.dtype) -> torch.dtype:
        if kind not in _INEXACT:
            return kind
        return _COMPLEX.get(self.working, torch.cfloat) if kind.is_complex else self.working

    def nominal_type(self, tensor: torch.Tensor) -> torch.dtype:
        if not is_inexact(tensor):
            return tensor.dtype
        kind = getattr(tensor, _NOMINAL, self.usual)
        return _COMPLEX.get(kind, torch.cfloat) if tensor.is_complex() else kind

    def carried(self, tensor: torch.Tensor) -> torch.Tensor:
        """A copy of one of the module's tensors, in the working type and on the `device`."""
        return tensor.detach().to(self.device, self.working_type(tensor.dtype), copy=True)

    def own(self, value: Any) -> Any:
        """The twin of a tensor that has one, and any tensor in the working type."""
        if not isinstance(value, torch.Tensor):
            return value
        if id(value) in self.twins:
            value, self.has_swapped = self.twins[id(value)], True
        if (kind := self.working_type(value.dtype)) == value.dtype:
            return value
        self.is_needed = True
        return labelled(value.to(kind), value.dtype)

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if name in ("size", "dim") and self.is_needed and not (self.observer or self.twins):
            return function(*args, **kwargs or {})  # They can be half of a small pass's calls.
        args, kwargs = mapped(self.own, (args, kwargs or {}))
        if self.observer:
            self.observer(name, args, kwargs)
        if args and isinstance(args[0], torch.fx.Proxy):  # Its tracer calls `apply` on its value.
            if name in ("as_tensor", "asarray"):  # PyTorch would read it as a nested list.
                kind = _named_type(args, kwargs) or self.nominal_type(args[0].node.meta["value"])
                return args[0].to(kind, copy=bool(kwargs.get("copy")))
            return function(*args, **kwargs)
        result = self.apply(name, function, args, kwargs)
        if not self.is_needed:
            outputs = tensors_in(result)
            reads_values = not outputs and name not in _SHAPE_QUERIES
            # An index or a mask that follows from values, or from chance, can decide a shape.
            is_from_values = any(map(is_inexact, tensors_in(args, kwargs))) or "rand" in name
            selects = "unique" in name or (is_from_values and not all(map(is_inexact, outputs)))
            uses_type = function == _GET_TYPE or _named_type(args, kwargs)
            # PyTorch's recurrent layers read a type only to check it, and to make their zero state.
            is_harmless = sys._getframe(1).f_globals is vars(torch.nn.modules.rnn)
            has_rule = name in _RULED or (uses_type and not is_harmless)
            self.is_needed = bool(reads_values or selects or has_rule)
        return result

    def apply(self, name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """One operation, on arguments that have been through `own`."""
        if function == _GET_TYPE:
            return self.nominal_type(args[0])
        if name in CASTS and args and isinstance(args[0], torch.Tensor):
            return self._cast(name, function, args, kwargs)
        if name in _NOISE:
            return self._noise(name, function, args, kwargs)
        if name in _WITH_DEFAULTS and args and "out" not in kwargs:
            args, kwargs = _WITH_DEFAULTS[name](self.nominal_type(args[0]), *args, **kwargs)
        given = tensors_in(*args, *kwargs.values())
        nominal = _named_type(args, kwargs) if name != "view" else None  # That one reads bits.
        if nominal:
            args, kwargs = self._with_working_types(args, kwargs)
        result = function(*args, **kwargs)
        sources = [each for each in given if each.dtype in _INEXACT]
        nominal = nominal or _result_type(name, sources)
        for tensor in tensors_in(result):
            if id(tensor) not in map(id, given) and tensor.dtype in _INEXACT:
                labelled(tensor, nominal if nominal or sources else tensor.dtype)
        return self.own(result)

    def _with_working_types(self, args: Any, kwargs: dict[str, Any]) -> Any:
        def changed(each: Any) -> Any:
            return self.working_type(each) if isinstance(each, torch.dtype) else each

        return mapped(changed, (args, kwargs))

    def _cast(self, name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """It does not round, but it makes a copy wherever the user's cast does."""
        source, *others = tensors_in(args, kwargs)
        before = self.nominal_type(source)
        if name == "type":  # It takes a type, a tensor class or that class's name.
            after = torch.empty(0, dtype=before).type(*args[1:], **kwargs)
            if isinstance(after, str):
                return after
            function, args, kwargs = torch.Tensor.to, (source, after.dtype), {}
        elif name in _CAST_METHODS:
            function, args = torch.Tensor.to, (source, _CAST_METHODS[name])
        after = _named_type(args, kwargs) or (self.nominal_type(others[0]) if others else before)
        args, kwargs = self._with_working_types(args, kwargs)
        result = function(*args, **kwargs)
        if result is source:
            return source if after == before else labelled(source.clone(), after)
        return labelled(result, after)

    def _noise(self, name: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        def rounded(each: Any) -> Any:
            return each.to(self.nominal_type(each)) if isinstance(each, torch.Tensor) else each

        result = function(*mapped(rounded, args), **mapped(rounded, kwargs))
        if not name.endswith("_"):
            return self.own(result)
        with torch.no_grad():
            return tensors_in(args, kwargs)[0].copy_(result)


def _named_type(args: Any, kwargs: dict[str, Any]) -> Any:
    return next((each for each in (*args, *kwargs.values()) if isinstance(each, torch.dtype)), None)


def _result_type(name: str, sources: list[torch.Tensor]) -> torch.dtype | None:
    """By PyTorch's rules of promotion, or None if no source has a nominal type."""
    if name.endswith(("_norm", "_as", "_like")):
        sources = sources[:1]
    arrays = [each for each in sources if each.ndim] or sources
    types = {getattr(each, _NOMINAL, None) for each in arrays} - {None}
    return functools.reduce(torch.promote_types, types) if types else None


@functools.cache
def rms_norm_eps(kind: torch.dtype) -> float:
    """RMSNorm's default for inputs of this type. In half precision it depends on the version."""
    own, single = torch.finfo(kind).eps, torch.finfo(torch.float32).eps
    if own <= single:
        return float(own)
    small = torch.full((1,), 2.0**-7, dtype=kind, device="cpu")
    # The result is near 1 with float32's eps, and under 1/4 with that of a half-precision type.
    return float(single if torch.nn.functional.rms_norm(small, (1,)) > 0.5 else own)


def _rms_norm(
    kind: Any, input: Any, normalized_shape: Any, weight: Any = None, eps: Any = None
) -> Any:
    return (input, normalized_shape, weight, rms_norm_eps(kind) if eps is None else eps), {}


def _nan_to_num(kind: Any, x: Any, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    if is_inexact(kind):
        posinf = torch.finfo(kind).max if posinf is None else posinf
        neginf = torch.finfo(kind).min if neginf is None else neginf
    return (x, nan, posinf, neginf), {}


def _rank_tolerance(kind: Any, matrix: Any, *args: Any, **kwargs: Any) -> Any:
    if not args and not kwargs.keys() & {"atol", "rtol", "tol", "rcond"}:
        kwargs["rtol"] = torch.finfo(kind).eps * max(matrix.shape[-2:])
    return (matrix, *args), kwargs


# For each function whose defaults depend on its input's type: its arguments, with those filled in.
_WITH_DEFAULTS: dict[str, Callable[..., Any]] = {
    "rms_norm": _rms_norm,
    "nan_to_num": _nan_to_num,
    "nan_to_num_": _nan_to_num,
    "linalg_pinv": _rank_tolerance,
    "linalg_matrix_rank": _rank_tolerance,
}
_RULED = {*CASTS, *_NOISE, *_WITH_DEFAULTS}  # The names that `Precision.apply` has a rule for.
