"""Records the functions and tensor methods that a forward pass calls.

`torch.fx.symbolic_trace` patches `nn.Module` for every thread, skips the hooks of PyTorch's own
layers, and fails at any test of a shape. So fx's proxies are passed straight through the module
here, and each carries its value on a probe. Shapes are then plain numbers, and whatever depends on
the parameters alone is computed as usual.
"""

import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from widelimit._torch.reading.replica import Replica, Unsupported
from widelimit._torch.running.calls import summary
from widelimit._torch.running.precision import mapped, tensors_in

_QUERIES = {"dim", "ndimension", "numel", "is_contiguous", "is_floating_point", "is_complex"}
_QUERIES |= {"zeros_like", "new_zeros"}  # Their results do not depend on the values either.
_RESHAPES_IN_PLACE = ("squeeze_", "unsqueeze_", "transpose_", "swapaxes_", "swapdims_", "t_")
_DATA_DEPENDENT = "it turns a tensor's values into Python's, as control flow on the data does."


class Length(int):
    """A number that the module read from a tensor's shape."""


class TracedCall(NamedTuple):
    """An operation of the trace, with the probe's tensors as its arguments and result."""

    name: str  # One for all spellings: "add" stands for +, +=, torch.add and Tensor.add_.
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    where: str

    def bind(self, **defaults: Any) -> list[Any]:
        """The arguments after the first, given their names and defaults in order."""
        given = dict(zip(defaults, self.args[1:], strict=False)) | self.kwargs
        return [given.get(name, default) for name, default in defaults.items()]

    @property
    def tensors(self) -> list[Tensor]:
        return tensors_in([self.args, self.kwargs])

    def on(self, tensor: Tensor) -> Any:
        """The result with another first argument."""
        return self.function(tensor, *self.args[1:], **self.kwargs)


class Trace(NamedTuple):
    input: Tensor
    calls: list[TracedCall]
    output: Tensor


def trace(replica: Replica, probe: Tensor) -> Trace:
    tracer, x = _Tracer(replica), probe.clone()
    replica.tracing = True
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "For backward hooks")  # They find no real tensor.
            output = replica(tracer.carrying(x))
    except Unsupported as reason:
        raise replica.refusal(reason) from None
    except Exception as error:
        raise replica.refusal(f"it cannot be traced ({summary(error)}).") from error
    finally:
        replica.tracing = False
    if not isinstance(output, _Proxy):
        raise replica.refusal("its output is not one tensor that depends on its input.")
    return Trace(x, tracer.calls, output.node.meta["value"])


class _Tracer(fx.proxy.GraphAppendingTracer):
    def __init__(self, replica: Replica) -> None:
        super().__init__(fx.Graph())
        self.replica = replica
        self.calls: list[TracedCall] = []

    def carrying(self, value: Any) -> Any:
        """`value`, with a proxy for each tensor. Its node serves only to hold that tensor."""
        if isinstance(value, tuple | list):
            return tuple(map(self.carrying, value))
        if not isinstance(value, Tensor):
            return value
        node = self.graph.placeholder("x")
        node.meta["value"] = value
        return _Proxy(node, self)

    def create_proxy(
        self, kind: str, target: Any, args: Any, kwargs: Any, *_: Any, **__: Any
    ) -> Any:
        with torch._C.DisableTorchFunction():  # `Precision` must not see our own operations.
            return self._recorded(target, args, kwargs)

    def _recorded(self, target: Any, args: Any, kwargs: Any) -> Any:
        """The result of a function, or of the method of that name."""
        precision = self.replica.precision

        def value_of(each: Any) -> Any:
            return each.node.meta["value"] if isinstance(each, _Proxy) else precision.own(each)

        if not args and "input" in kwargs:
            kwargs = dict(kwargs)
            args = (kwargs.pop("input"),)
        values, options = mapped(value_of, (tuple(args), dict(kwargs)))
        spelling = target if isinstance(target, str) else target.__name__
        function = getattr(Tensor, target) if isinstance(target, str) else target
        name = spelling.strip("_")
        if target in _RESHAPES_IN_PLACE:
            # Earlier calls keep their tensors, whose shapes must not change.
            args[0].node = self._recorded(name, args, kwargs).node
            return args[0]
        # The trace keeps every gradient, so that a module which stops some differs from it.
        if name == "detach":
            result = values[0]
        else:
            with torch.enable_grad():
                result = precision.apply(spelling, function, values, options)
        if name == "size":
            return Length(result) if isinstance(result, int) else torch.Size(map(Length, result))
        if name in _QUERIES or isinstance(result, str):  # x.type() is a name.
            return result
        if not tensors_in(result):
            raise Unsupported(_DATA_DEPENDENT)
        where = self.replica.where(name)
        self.calls.append(TracedCall(name, function, values, options, result, where))
        return self.carrying(result)


class _Proxy(fx.Proxy):
    __array_ufunc__ = None  # Otherwise np.sqrt(2) * x would read x as a sequence.

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if name in ("shape", "data"):
            return self._method("size" if name == "shape" else "detach")
        found = getattr(self.node.meta["value"], name)
        if isinstance(found, Tensor):
            return self.tracer.create_proxy("call_function", getattr, (self, name), {})
        return functools.partial(self._method, name) if callable(found) else found

    def _method(self, name: str, /, *args: Any, **kwargs: Any) -> Any:
        return self.tracer.create_proxy("call_method", name, (self, *args), kwargs)

    def __len__(self) -> int:
        return len(self.node.meta["value"])

    def __iter__(self) -> Any:
        return iter(self._method("unbind"))

    def __bool__(self) -> Any:
        raise Unsupported(_DATA_DEPENDENT)

    __int__ = __float__ = __index__ = __bool__

    def __setitem__(self, *_: Any) -> None:
        raise Unsupported("it assigns to a part of a tensor.")

    # fx would make a new tensor for each of these, and leave the old one's other names unchanged.
    __iadd__ = functools.partialmethod(_method, "add_")
    __isub__ = functools.partialmethod(_method, "sub_")
    __imul__ = functools.partialmethod(_method, "mul_")
    __itruediv__ = functools.partialmethod(_method, "div_")
