"""Watches a forward pass: the gain of each matrix, the size of each activation, and attention.

It sees PyTorch's functions and not its layers, so a model may be written in any way.

Importing this file imports PyTorch.
"""

import contextlib
import dataclasses
import math
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from widelimit._studies.scaling.records import Anatomy
from widelimit._torch.running.calls import backward_steps
from widelimit._torch.running.precision import tensors_in

_PRODUCTS = ("linear", "matmul", "mm", "addmm", "bmm", "baddbmm", "einsum", "conv")
_OF_VECTORS = ("matmul", "mv", "einsum")  # In other products, a vector of weights is a bias.
_SUMS = ("add", "add_", "__add__", "__radd__", "__iadd__")
_ATTENTION = "multi_head_attention_forward"
_COMPOSITES = ("lstm", "gru", "rnn_", _ATTENTION)  # Each holds several matrices.
_FACTORS = {"mul": 1, "__mul__": 1, "__rmul__": 1, "div": -1, "__truediv__": -1}  # Their powers.
_ACTIVATIONS = ("relu", "gelu", "silu", "elu", "tanh", "sigmoid", "mish", "softplus", "_norm")
_NEARBY = 4  # The products before an attention that may give its queries, keys and values.


@dataclasses.dataclass
class Product:
    """One use of a matrix of weights."""

    name: str  # Of the parameter.
    is_lookup: bool
    fan_in: float
    fan_out: float
    gain: float  # The weights' root mean square, times √fan_in and any constant factor beside it.
    layer: str | None  # The submodule that does nothing but this product.
    source: str  # The submodule whose output it reads, or else "".
    features: Tensor | None
    result: Tensor
    node: Any  # Its step of the backward pass.


class Attention(NamedTuple):
    head: int  # The size of one.
    reach: float  # The size of a score, if its query and its key were aligned.
    query: Tensor | None  # None inside nn.MultiheadAttention.
    layer: str
    products: list[Product]  # Those just before it.


def root_mean_square(values: Tensor) -> float:
    return float(values.detach().norm()) / math.sqrt(values.numel() or 1)


def _without_gradient(values: Tensor) -> Tensor:
    """Unlike detaching, it saves the same tensors for the backward pass, as checkpoints require."""
    if (view := values.view_as(values)).requires_grad:
        view.register_hook(torch.zeros_like)
    return view


class Watcher(torch.overrides.TorchFunctionMode):
    """If the anatomy says so, the readouts get one value at every width, and keep their gradient.

    With `cuts_scores`, no gradient passes through the scores of attention.
    """

    def __init__(self, module: nn.Module, anatomy: Anatomy, cuts_scores: bool = False) -> None:
        super().__init__()
        self.module, self.anatomy, self.cuts_scores = module, anatomy, cuts_scores
        self.products: list[Product] = []
        self.attentions: list[Attention] = []
        self.sizes: dict[tuple[str, str], float] = {}  # By the last matrix, and what reads them.
        # Parameters, and tensors that are computed from them alone. Each is kept to hold its id.
        self._weights = {id(each): (name, each) for name, each in module.named_parameters()}
        self._scaled: tuple[Tensor | None, float] = None, 1.0  # The last multiple of a tensor.
        self._pair: tuple[Tensor, Tensor, Any, float] | None = None  # The last product of two.
        # The last multiple of rows by a vector of weights: the result, the rows, and the vector.
        self._weighted: tuple[Tensor, Tensor, tuple[str, Tensor]] | None = None
        self._running: list[tuple[str, nn.Module]] = []
        self._returned: tuple[str, Any] = "", None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        def leave(path: str, output: Any) -> None:
            self._running.pop()
            self._returned = path, output

        with contextlib.ExitStack() as stack:
            for path, part in self.module.named_modules():
                if not isinstance(part, torch.jit.ScriptModule):
                    enter = part.register_forward_pre_hook(
                        lambda part, _, path=path: self._running.append((path, part))
                    )
                    stack.enter_context(enter)
                    stack.enter_context(
                        part.register_forward_hook(lambda _, __, y, path=path: leave(path, y))
                    )
            with self:
                yield

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        if not torch.is_grad_enabled() or not (tensors := tensors_in(args, kwargs)):
            return function(*args, **kwargs)
        weights = [self._weights[id(each)] for each in tensors if id(each) in self._weights]
        signals = [each for each in tensors if id(each) not in self._weights and each.ndim]
        if not signals:
            return self._of_weights(function(*args, **kwargs), weights)
        if name == "scaled_dot_product_attention":
            args = self._note_scaled_attention(*args, **kwargs)
        elif name == "softmax" and self._pair:
            args = self._note_softmax(*args)
        matrices = [(label, each) for label, each in weights if each.ndim > 1]
        if name in _OF_VECTORS and not matrices:
            matrices = [(label, each) for label, each in weights if each.ndim]
        has_matrices = bool(matrices) and name.startswith((*_PRODUCTS, *_COMPOSITES, "embedding"))
        if has_matrices or name.rstrip("_").endswith(_ACTIVATIONS):
            self._note_size(name, signals[0])
        result = function(*args, **kwargs)
        if has_matrices:
            return self._note_product(name, matrices, signals[0], result, args)
        if len(signals) == 1 and weights and self._is_centred(signals[0]) and name in _SUMS:
            return self._centre(result)  # The readout's bias, where it is added by hand.
        if name in ("sum", "mean") and self._weighted and self._weighted[0] is signals[0]:
            return self._note_weighted_sum(name, *self._weighted[1:], result)
        if name in _FACTORS and len(signals) == 1 and not weights and len(args) == 2:
            self._note_factor(signals[0], args, _FACTORS[name], result)
        elif _FACTORS.get(name) == 1 and len(weights) == 1 and signals[0].ndim == 2:
            self._weighted = result, signals[0], weights[0]
        elif name.startswith(_PRODUCTS) and len(signals) > 1 and result.requires_grad:
            edge = torch.autograd.graph.get_gradient_edge(result)
            self._pair = signals[-2], signals[-1], edge, kwargs.get("alpha", 1.0)
        return result

    def _of_weights(self, result: Any, weights: list[tuple[str, Tensor]]) -> Any:
        if weights and isinstance(result, Tensor):
            name, _ = max(weights, key=lambda each: each[1].numel())
            self._weights.setdefault(id(result), (name, result))
        return result

    def _note_size(self, reader: str, values: Tensor) -> None:
        if self.products and values.is_floating_point():
            # A factor just before a product counts towards its gain.
            is_factor = self._scaled[0] is values and reader.startswith(_PRODUCTS)
            size = root_mean_square(values) / (self._scaled[1] if is_factor else 1)
            self.sizes.setdefault((self.products[-1].name, reader), size)

    def _note_factor(self, signal: Tensor, args: Any, power: int, result: Tensor) -> None:
        other = args[1] if args[0] is signal else args[0]
        if isinstance(other, complex) or not (factor := abs(float(other))):
            return
        if self.products and signal is self.products[-1].result:
            self.products[-1].gain *= factor**power
            self.products[-1].result = result
        else:
            self._scaled = result, factor**power

    def _is_centred(self, values: Tensor) -> bool:
        if not self.anatomy.is_centred or not self.products:
            return False
        last = self.products[-1]
        return last.result is values and last.name in self.anatomy.readouts and not last.is_lookup

    def _centre(self, output: Tensor) -> Tensor:
        """The value is 0, unless more layers follow. They need an input in order to learn."""
        centred = output - output.detach()
        if self.products[-1].name in self.anatomy.bottlenecks:
            noise = torch.randn(output.shape, generator=torch.Generator().manual_seed(0))
            centred = centred + noise.to(output)
        self.products[-1].result = centred
        return centred

    def _note_weighted_sum(
        self, op: str, rows: Tensor, vector: tuple[str, Tensor], result: Tensor
    ) -> Any:
        """A product with a vector that is written as ``(rows * vector).mean(-1)``."""
        if result.shape[:1] != rows.shape[:1] or result.numel() != len(rows):
            return result
        result = self._note_product("mv", [vector], rows, result, ())
        self.products[-1].gain /= rows.shape[1] if op == "mean" else 1
        return result

    def _note_product(
        self, op: str, matrices: list[tuple[str, Tensor]], signal: Tensor, result: Any, args: Any
    ) -> Any:
        output, is_lookup = tensors_in(result)[0], op.startswith("embedding")
        path, part = self._running[-1] if self._running else ("", self.module)
        layer = path if path and not any(part.children()) else None
        source = self._returned[0] if self._returned[1] is signal else ""
        factor = self._scaled[1] if self._scaled[0] is signal else 1.0
        if op == _ATTENTION:
            self._note_attention_layer(args[0], args[1], args[4], matrices, path)
        for name, weight in matrices:
            # Of a product (rows × in) (in × out), whichever way it is written.
            fan_in = math.sqrt(signal.numel() * weight.numel() / (output.numel() or 1))
            if is_lookup or op.startswith((*_COMPOSITES, "linear", "conv1", "conv2", "conv3")):
                fan_in = 1 if is_lookup else weight[0].numel()
            gain = root_mean_square(weight) * math.sqrt(fan_in) * factor
            sizes = fan_in, weight.numel() / fan_in
            places = layer, source, None if is_lookup else signal, output, output.grad_fn
            self.products.append(Product(name, is_lookup, *sizes, gain, *places))
        return self._centre(result) if self._is_centred(result) else result

    def _note_attention(self, query: Tensor, key: Tensor, scale: float) -> None:
        nearby = self.products[-_NEARBY:]
        reach = scale * query.shape[-1] * root_mean_square(query) * root_mean_square(key)
        path = self._running[-1][0] if self._running else ""
        self.attentions.append(Attention(query.shape[-1], reach, query, path, nearby))

    def _note_scaled_attention(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        query, key = [*args, *(kwargs[each] for each in ("query", "key") if each in kwargs)][:2]
        self._note_attention(query, key, kwargs.get("scale") or query.shape[-1] ** -0.5)
        return (*map(_without_gradient, args[:2]), *args[2:]) if self.cuts_scores else args

    def _note_softmax(self, *args: Any) -> tuple[Any, ...]:
        assert self._pair
        (query, key, edge, alpha), self._pair = self._pair, None
        if not args or args[0].ndim < 3 or not args[0].requires_grad:
            return args
        ones = torch.ones_like(args[0])
        (slopes,) = torch.autograd.grad(args[0], edge, ones, retain_graph=True, allow_unused=True)
        if slopes is None:
            return args
        self._note_attention(query, key, alpha * float(slopes.abs().max()))
        return (_without_gradient(args[0]), *args[1:]) if self.cuts_scores else args

    def _note_attention_layer(
        self, query: Tensor, key: Tensor, heads: int, matrices: list[Any], path: str
    ) -> None:
        """nn.MultiheadAttention is one function, which always divides by the root of the head."""
        width = query.shape[-1]
        of_query, of_key = (each for _, each in [*matrices, matrices[0]][:2])
        if len(of_query) == 3 * width:
            of_query, of_key, _ = of_query.chunk(3)
        elif len(matrices) > 3:  # The output's projection comes first.
            of_query, of_key = matrices[1][1], matrices[2][1]
        sizes = root_mean_square(query @ of_query.T) * root_mean_square(key @ of_key.T)
        head = width // heads
        self.attentions.append(Attention(head, math.sqrt(head) * sizes, None, path, []))

    def matrices(self) -> dict[tuple[str, bool], Product]:
        """Their first uses, by name and whether they are looked up. A tied embedding has two."""
        found: dict[tuple[str, bool], Product] = {}
        for each in self.products:
            found.setdefault((each.name, each.is_lookup), each)
        return found

    def last_products(self, loss: Tensor, among: Collection[str]) -> set[str]:
        """Those of these matrices from which the loss is reached with no other in between."""
        names = {p.node: p.name for p in self.products if p.name in among and not p.is_lookup}
        return {names[node] for node in backward_steps(loss, names) if node in names}
