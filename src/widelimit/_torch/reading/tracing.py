"""Records a forward pass as a torch.fx graph of functions and tensor methods.

`torch.fx.symbolic_trace` patches `nn.Module` for every thread, skips the hooks of PyTorch's own
layers, and fails at any test of a shape. So fx's proxies are passed straight through the module
here, and each carries its value on a probe. Shapes are then plain numbers, and whatever depends on
the parameters alone is computed as usual.
"""

import functools
import operator
import warnings
from typing import Any, NamedTuple

import torch
from torch import fx

from widelimit._torch.reading.refusals import Unsupported, refusal, summary
from widelimit._torch.reading.replica import Replica
from widelimit._torch.running.precision import mapped, tensors_in

_QUERIES = {"dim", "ndimension", "numel", "is_contiguous", "is_floating_point", "is_complex"}
_QUERIES |= {"zeros_like", "new_zeros"}  # Their results do not depend on the values either.
_RESHAPES_IN_PLACE = ("squeeze_", "unsqueeze_", "transpose_", "swapaxes_", "swapdims_", "t_")
_DATA_DEPENDENT = "it turns a tensor's values into Python's, as control flow on the data does."


class Length(int):
    """A number that the module read from a tensor's shape."""


class Call(NamedTuple):
    """An operation of the trace, with the probe's tensors as its arguments and result."""

    name: str  # One for all spellings: "add" stands for +, +=, torch.add and Tensor.add_.
    target: Any  # A function, or the name of a method.
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    where: str

    def bind(self, **defaults: Any) -> list[Any]:
        """The arguments after the first, given their names and defaults in order."""
        given = dict(zip(defaults, self.args[1:], strict=False)) | self.kwargs
        return [given.get(name, default) for name, default in defaults.items()]

    def on(self, tensor: Any) -> Any:
        """The result with another first argument."""
        return _function(self.target)(tensor, *self.args[1:], **self.kwargs)


class Trace(NamedTuple):
    input: Any
    calls: list[Call]
    output: Any


def trace(replica: Replica, probe: Any) -> Trace:
    tracer, x = _Tracer(replica), probe.clone()
    replica.tracing = True
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "For backward hooks")  # They find no real tensor.
            output = replica(tracer.carrying(tracer.graph.placeholder("x"), x))
    except Unsupported as reason:
        raise refusal(replica.where(), reason) from None
    except Exception as error:
        raise refusal(replica.where(), f"it cannot be traced ({summary(error)}).") from error
    finally:
        replica.tracing = False
    if not isinstance(output, _Proxy):
        raise refusal(replica.where(), "its output is not one tensor that depends on its input.")
    calls = [node.meta["call"] for node in tracer.graph.nodes if "call" in node.meta]
    return Trace(x, calls, output.node.meta["value"])


def _function(target: Any) -> Any:
    return getattr(torch.Tensor, target) if isinstance(target, str) else target


class _Tracer(fx.proxy.GraphAppendingTracer):
    def __init__(self, replica: Replica) -> None:
        super().__init__(fx.Graph())
        self.replica = replica

    def carrying(self, node: Any, value: Any) -> Any:
        node.meta["value"] = value
        if isinstance(value, tuple | list):
            parts = (
                self.graph.call_function(operator.getitem, (node, i)) for i in range(len(value))
            )
            return tuple(map(self.carrying, parts, value))
        return _Proxy(node, self) if isinstance(value, torch.Tensor) else value

    def create_proxy(
        self, kind: str, target: Any, args: Any, kwargs: Any, *_: Any, **__: Any
    ) -> Any:
        with self.replica.precision.paused():
            return self._recorded(kind, target, args, kwargs)

    def _recorded(self, kind: str, target: Any, args: Any, kwargs: Any) -> Any:
        precision = self.replica.precision

        def value_of(each: Any) -> Any:
            return each.node.meta["value"] if isinstance(each, _Proxy) else precision.own(each)

        if not args and "input" in kwargs:
            kwargs = dict(kwargs)
            args = (kwargs.pop("input"),)
        values, options = mapped(value_of, (tuple(args), dict(kwargs)))
        spelling = target if isinstance(target, str) else target.__name__
        name, function = spelling.strip("_"), _function(target)
        if target in _RESHAPES_IN_PLACE:
            # Earlier calls keep their tensors, whose shapes must not change.
            args[0].node = self.create_proxy(kind, name, args, kwargs).node
            return args[0]
        # The trace keeps every gradient, so that a module which stops some differs from it.
        with torch.enable_grad():
            result = (
                values[0]
                if name == "detach"
                else precision.apply(spelling, function, values, options)
            )
        if name == "size":
            return Length(result) if isinstance(result, int) else torch.Size(map(Length, result))
        if name in _QUERIES or isinstance(result, str):  # x.type() is a name.
            return result
        if not tensors_in(result):
            raise Unsupported(_DATA_DEPENDENT)
        edges = mapped(lambda each: getattr(each, "node", each), (tuple(args), dict(kwargs)))
        node = self.graph.create_node(kind, target, *edges, name="step")
        node.meta["call"] = Call(name, target, values, options, result, self.replica.where(name))
        return self.carrying(node, result)


class _Proxy(fx.Proxy):
    __array_ufunc__ = None  # Otherwise np.sqrt(2) * x would read x as a sequence.

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if name in ("shape", "data"):
            return self._method("size" if name == "shape" else "detach")
        found = getattr(self.node.meta["value"], name)
        if isinstance(found, torch.Tensor):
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
