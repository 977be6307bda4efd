"""Where a module's outputs come from: the linear layers that give them, and what those read.

If a unit's weights are independent of the features that it reads, its law follows from those
features, with far less noise than its own values have. Any other output is taken as it is.

Importing this file imports PyTorch.
"""

import collections
import contextlib
from collections.abc import Collection
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from widelimit._networks.affine import Laws
from widelimit._support.checks import Array
from widelimit._torch.running import calls
from widelimit._torch.running.calls import Build, Inputs, Module
from widelimit._torch.running.global_state import borrowed, seed_generators
from widelimit._torch.running.initialisation import DrawnLaw, drawn_laws

_PRODUCTS = {"linear", "matmul", "mm"}
_ROUNDINGS = 8  # By which an output may differ from a multiple of its unit.
_RIVAL_TRIALS = 24  # Modules that must all choose a readout, if it has rivals.


# A product in a forward pass: its weight's name, or its shape if it is computed, and how many such
# came before. A count of all products would not do, since a mixture of experts skips the idle ones.
Call = tuple[str, int]


class Readout(NamedTuple):
    """A linear layer whose units, times a constant, are outputs. The deviations include that."""

    call: Call
    laws: Laws
    weight_deviation: float
    bias_deviation: float
    constant_square: float  # The mean square of a bias that is never random.
    is_tied: bool  # To an embedding. It then stands for the tokens that a row does not hold.


class Source(NamedTuple):
    """Some of the outputs: the units of one `readout`, or without one, all that have none."""

    outputs: int
    places: NDArray[np.intp]  # The positions at which the readout acts, or else the outputs.
    readout: Readout | None

    @property
    def bias_variance(self) -> float:
        return self.readout.bias_deviation**2 if self.readout else 0.0


class _Product(NamedTuple):
    features: Tensor
    weight: Tensor  # (units, terms)
    bias: Tensor | None
    result: Tensor


class _Origin(NamedTuple):
    """The parameter that a product's weight or bias is a multiple of."""

    parameter: Tensor  # In the shape of that weight or bias.
    law: DrawnLaw  # With the deviation of the multiple.


_CONSTANT = _Origin(torch.empty(0, device="cpu"), DrawnLaw("gaussian", 0.0))


class _Enough(BaseException):
    """Ends a forward pass early. The handlers of users' code let it through."""


class _Watcher(torch.overrides.TorchFunctionMode):
    """Keeps the products with a matrix that are `wanted`, or all. It may stop before the last."""

    def __init__(
        self, module: Module, wanted: Collection[Call] | None = None, stops: bool = False
    ) -> None:
        super().__init__()
        self.names = {id(each): name for name, each in module.named_parameters()}
        self.wanted, self.stops = wanted, stops
        self.counts, self.seen = collections.Counter[str](), dict[Call, _Product]()

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if name not in _PRODUCTS or len(args) < 2 or not _is_matrix(args[1]):
            return function(*args, **kwargs or {})
        whole = args[1] if args[1]._base is None else args[1]._base
        weight_name = self.names.get(id(whole)) or str(args[1].shape)
        call = weight_name, self.counts[weight_name]
        self.counts[weight_name] += 1
        is_last = self.stops and set(self.wanted or ()) - set(self.seen) == {call}
        result = None if is_last else function(*args, **kwargs or {})
        # The tensors of a torch.func transform do not outlive it.
        is_transformed = any(map(torch._C._functorch.is_functorch_wrapped_tensor, args[:2]))
        if (self.wanted is None or call in self.wanted) and not is_transformed:
            weight = args[1] if name == "linear" else args[1].T
            bias = args[2] if len(args) > 2 else (kwargs or {}).get("bias")
            self.seen[call] = _Product(args[0].detach().clone(), weight, bias, result)
        if is_last:
            raise _Enough
        return result


def _is_matrix(tensor: Any) -> bool:
    is_dense = isinstance(tensor, torch.Tensor) and tensor.layout == torch.strided
    return is_dense and tensor.ndim == 2 and tensor.is_floating_point()


def read(sources: list[Source], module: Module, x: Inputs) -> list[Tensor]:
    """For each source (inputs, positions, terms): a readout's features, or else all outputs."""
    wanted = [each.readout.call for each in sources if each.readout]
    watcher, outputs = _Watcher(module, wanted, stops=len(wanted) == len(sources)), None
    with watcher if wanted else contextlib.nullcontext(), contextlib.suppress(_Enough):
        outputs = calls.run(module, x).detach()

    def values(source: Source) -> Tensor:
        if not source.readout:
            return outputs[..., None]  # type: ignore[index]
        features = watcher.seen[source.readout.call].features
        return features.reshape(len(x), -1, features.shape[-1])

    return list(map(values, sources))


def product_terms(module: Module, x: Inputs) -> dict[str, int]:
    """For each matrix that the forward pass multiplies by, the length of its sums."""
    return {name: each.weight.shape[1] for (name, _), each in _run(module, x)[1].items()}


def covariance(sources: list[Source], module: Module, x: Inputs) -> Array:
    """Between inputs, given the features, and averaged over the outputs. Biases are left out."""
    total = np.zeros((len(x), len(x)))
    for source, values in zip(sources, read(sources, module, x), strict=True):
        chosen = values[:, source.places].cpu().double().flatten(1)
        variance = source.readout.weight_deviation**2 if source.readout else 1.0
        with np.errstate(all="ignore"):
            total += (chosen @ chosen.T).numpy() * (variance * source.outputs / len(source.places))
    calls.require_finite(total, "kernels")
    return total / sum(each.outputs for each in sources)


def bias_square(sources: list[Source]) -> float:
    """What `covariance` leaves out."""
    squares = [s.bias_variance + s.readout.constant_square if s.readout else 0.0 for s in sources]
    return float(np.average(squares, weights=[each.outputs for each in sources]))


def find_sources(build: Build, x: Inputs, *, with_tied: bool = True) -> list[Source]:
    """The sources of all outputs, from two modules.

    An output that is a multiple of a unit changes from one module to the other by the same ratio.
    """
    with borrowed(one_thread=True):
        modules, laws = drawn_laws(lambda: calls.materialised(build, x))
        (outputs, products), (other_outputs, other_products) = (_run(m, x) for m in modules)
        named = [dict(each.named_parameters()) for each in modules]
        drawn = [(named[0][name], named[1][name], law) for name, law in laws.items()]
        sources, rest = [], np.arange(outputs.shape[1])
        for call in (each for each in reversed(products) if each in other_products):
            if not len(rest):
                break
            product, other = products[call], other_products[call]
            weights = _origin(product.weight, other.weight, drawn)
            biases = _origin(product.bias, other.bias, drawn)
            if not (weights and weights.law.deviation and biases):
                continue
            results = product.result, other.result
            parameters = [weights.parameter, biases.parameter]
            units, factor = _matching_units((outputs[:, rest], other_outputs[:, rest]), results)
            is_tied = _is_tied(modules[0], x, call, product, parameters) if factor else None
            if is_tied is None or (is_tied and not with_tied):
                continue
            if not _has_rival(modules[0], call, products) or _always_runs(build, x, call, product):
                readout = _readout(call, product, (weights.law, biases.law), abs(factor), is_tied)
                positions = np.unique(units[units >= 0] // len(product.weight))
                sources.append(Source(int((units >= 0).sum()), positions, readout))
                rest = rest[units < 0]
    return [*sources, Source(len(rest), rest, None)] if len(rest) else sources


def _has_rival(module: Module, call: Call, products: dict[Call, _Product]) -> bool:
    """Whether a linear layer of its shape was idle, as the other heads of a mixture may be."""
    layers = (each for each in module.modules() if isinstance(each, torch.nn.Linear))
    shape = products[call].weight.shape
    alike = sum((each.out_features, each.in_features) == shape for each in layers)
    return alike > sum(each.weight.shape == shape for each in products.values())


def _always_runs(build: Build, x: Inputs, call: Call, product: _Product) -> bool:
    def runs(seed: int) -> bool:
        seed_generators(seed)
        watcher = _Watcher(module := calls.materialised(build, x), [call], stops=True)
        with watcher, contextlib.suppress(_Enough):
            calls.run(module, x)
        return call in watcher.seen and watcher.seen[call].features.shape == product.features.shape

    return all(map(runs, range(2, 2 + _RIVAL_TRIALS)))


def _origin(
    used: Tensor | None, again: Tensor | None, drawn: list[tuple[Tensor, Tensor, DrawnLaw]]
) -> _Origin | None:
    """Of a tensor that is `used` in one module and `again` in the other.

    `drawn` has each parameter of both, and its law. The NTK parameterisation, muP and weight
    normalisation multiply a parameter before they use it, by a factor that is not random.
    """
    if used is None or again is None:
        return _CONSTANT
    whole = used if used._base is None else used._base
    if own := next((law for first, _, law in drawn if first is whole), None):
        return _Origin(used, own)
    rounding = _ROUNDINGS * max(torch.finfo(used.dtype).eps, torch.finfo(torch.float32).eps)
    transposed = [(first.T, second.T, law) for first, second, law in drawn if first.ndim == 2]
    for first, second, law in drawn + transposed:
        if law.deviation and first.shape == used.shape == again.shape:
            factor = ((used * first).sum() / first.square().sum()).item()
            pairs = (used, factor * first), (again, factor * second)
            if factor and all(torch.allclose(a, b.to(a.dtype), rounding, 0) for a, b in pairs):
                return _Origin(first, law._replace(deviation=abs(factor) * law.deviation))
    return _CONSTANT if torch.equal(used, again) else None


def _readout(
    call: Call, product: _Product, laws: tuple[DrawnLaw, DrawnLaw], factor: float, is_tied: bool
) -> Readout:
    (weights, biases), constant = laws, 0.0
    if product.bias is not None and not biases.deviation:
        constant = factor**2 * product.bias.detach().square().mean().item()
    deviations = factor * weights.deviation, factor * biases.deviation
    return Readout(call, Laws(weights.law, biases.law), *deviations, constant, is_tied)


def _run(module: Module, x: Inputs, watcher: _Watcher | None = None) -> Any:
    """The outputs, if it gets that far, and the products. Dropout always has the same masks."""
    seed_generators(0)
    outputs = None
    with watcher or _Watcher(module) as watcher, contextlib.suppress(_Enough):
        outputs = calls.outputs_of(module, x)
    return outputs, watcher.seen


def _matching_units(
    outputs: tuple[Array, Array], results: tuple[Tensor, Tensor]
) -> tuple[NDArray[np.intp], float]:
    """For each output its entry in a row of the `results`, or -1; and their factor, or 0."""
    rows, rounding = len(outputs[0]), _ROUNDINGS * torch.finfo(results[0].dtype).eps
    if results[0].shape != results[1].shape or results[0].numel() % rows:
        return np.full(outputs[0].shape[1], -1), 0.0
    units = [each.detach().cpu().double().numpy().reshape(rows, -1) for each in results]
    mixture = 2 + np.cos(np.arange(rows))  # Any one row may be 0.

    def fitting(chosen: NDArray[np.intp]) -> tuple[NDArray[np.intp], float]:
        # By least squares, since a plain sum over the rows cancels after a BatchNorm.
        pairs = [(a, b[:, chosen]) for a, b in zip(outputs, units, strict=True)]
        factors, again = (np.sum(a * b, axis=0) / np.sum(b * b, axis=0) for a, b in pairs)
        alike = factors[np.isfinite(factors) & np.isclose(factors, again, rounding**0.5, 0)]
        factor = float(np.sort(alike)[len(alike) // 2]) if len(alike) else 0.0
        fits = np.all([np.isclose(a, factor * b, rounding, 0) for a, b in pairs], (0, 1))
        return np.where(fits, chosen, -1), factor if fits.any() else 0.0

    with np.errstate(all="ignore"):
        if units[0].shape == outputs[0].shape:  # The usual case needs no search.
            found = fitting(np.arange(units[0].shape[1]))
            if found[1] and (found[0] >= 0).all():
                return found
        wanted, ratios = (mixture @ a / (mixture @ b) for a, b in (outputs, units))
        order = np.argsort(ratios)
        middles = (ratios[order[1:]] + ratios[order[:-1]]) / 2
        return fitting(order[np.searchsorted(middles, wanted)])


def _is_tied(
    module: Module, x: Inputs, call: Call, product: _Product, parameters: list[Tensor]
) -> bool | None:
    """Whether the features depend on some units' `parameters`. None if they do on every unit's."""

    def moves_features(units: slice | int, rows: slice) -> bool:
        parts = [each.detach() for each in parameters if each.numel()]
        saved = [each.clone() for each in parts]
        for each in parts:  # The change is no mere factor, which a normalisation would undo.
            each[units] = each[units].roll(1) - each[units] / 2 if each[units].ndim else 1.0
        features = _run(module, x, _Watcher(module, [call], stops=True))[1][call].features
        for each, before in zip(parts, saved, strict=True):
            each.copy_(before)
        both = (each.reshape(len(x), -1)[rows] for each in (features, product.features))
        return not torch.allclose(*both, 1e-9, 0)

    if not moves_features(slice(None), slice(None)):
        return False
    tokens = np.arange(len(product.weight))
    if not all(len(absent := np.setdiff1d(tokens, row)) for row in x[::-1]):
        return None
    return None if moves_features(int(absent[len(absent) // 2]), slice(1)) else True
