"""Turns the operations of a trace into steps, one at a time."""

import dataclasses
import functools
import math
import numbers
from typing import Any

import numpy as np
import torch

from widelimit._networks import layers
from widelimit._support.errors import InputError
from widelimit._torch.reading import activations, norms, rectifiers, spatial
from widelimit._torch.reading.ownership import Drawn, drawn
from widelimit._torch.reading.probes import BATCH
from widelimit._torch.reading.refusals import Unsupported, refusal, require
from widelimit._torch.reading.replica import Replica
from widelimit._torch.reading.steps import Step, Value, affine, vectors
from widelimit._torch.reading.tracing import Call, Trace
from widelimit._torch.running.precision import CASTS, tensors_in

_RESHAPES = {"flatten", "view", "reshape"}
_REARRANGEMENTS = _RESHAPES | {
    *("view_as", "reshape_as", "unflatten", "squeeze", "unsqueeze", "getitem", "select", "narrow"),
    *("permute", "transpose", "t", "swapaxes", "swapdims", "movedim", "moveaxis", "getattr"),
    *("chunk", "split", "tensor_split", "unbind"),
}
_IDENTITIES = {"contiguous", "clone", "detach", "cpu", *CASTS}


class Reader:
    """Reads a trace, given the index of its input (see `Value`) and our shape for that input."""

    def __init__(self, replica: Replica, trace: Trace, index: Any, shape: tuple[int, ...]) -> None:
        self.replica, self.trace = replica, trace
        self.progress = 0  # The operations that were read before the first refusal.
        # By the id of the tensor, so that an operation in place replaces its argument's entry. A
        # refusal is kept as an entry, and raised only if the output depends on it.
        self._values: dict[int, Value | InputError] = {
            id(trace.input): Value(Step(None, (), shape, "the inputs"), index)
        }
        self._slices: dict[tuple[Step, bytes], Step] = {}

    def output(self) -> Value:
        refused = False
        for number, call in enumerate(self.trace.calls):
            results = tensors_in(call.result)
            entries = [self._values.get(id(each)) for each in tensors_in([call.args, call.kwargs])]
            found: Any = next((each for each in entries if isinstance(each, InputError)), None)
            try:
                # The comparison in one of these has been refused, since it is no layer alone.
                if call.name in rectifiers.NAMES and (not found or call.name == "where"):
                    found = rectifiers.rectify(call, self.trace.calls[:number], self._value)
                found = found or self._read(call)
            except (Unsupported, InputError) as reason:
                found, refused = refusal(call.where, reason), True
            self.progress += not refused
            for place, tensor in enumerate(results):
                self._values[id(tensor)] = found[place] if isinstance(found, list) else found
        last = self._values[id(self.trace.output)]
        if isinstance(last, InputError):
            raise last
        if last.padding:
            raise refusal("module", "it ends in padding.")
        if last.step.positions and last.index.ndim <= 2:
            flat = (math.prod(last.step.shape),)
            return last.through(last.step.then(layers.Flatten(), "the outputs", flat))
        return last

    def _value(self, tensor: Any) -> Any:
        """None for whatever does not depend on the inputs."""
        return self._values.get(id(tensor)) if isinstance(tensor, torch.Tensor) else None

    def _drawn(self, tensor: Any) -> Drawn:
        if self._value(tensor):
            raise Unsupported(
                "it multiplies two matrices that depend on the inputs, as attention does."
            )
        return drawn(self.replica, tensor)

    def _read(self, call: Call) -> Value | list[Any]:
        name = call.name
        signals = list(filter(None, map(self._value, tensors_in([call.args, call.kwargs]))))
        if any(each.padding for each in signals) and not name.startswith("conv"):
            raise Unsupported("its input was padded, which is supported only before a convolution.")
        match name:
            case "add" | "sub" | "subtract":
                return self._sum(call)
            case "mul" | "multiply" | "div" | "divide" | "truediv" | "true_divide":
                return self._product(call)
            case "cat" | "concat" | "concatenate":
                return self._concatenation(call)
        value = self._value(call.args[0]) if call.args else None
        if value and name in _IDENTITIES and call.result.is_floating_point():
            return value
        if value and name in _REARRANGEMENTS and (len(signals) == 1 or name.endswith("_as")):
            return self._rearrangement(call, value)
        if value and name in ("linear", "matmul", "mm"):
            return self._linear(call, value)
        if value and len(signals) == 1:
            return self._unary(call, value)
        raise Unsupported(f"it is not supported ({name}).")

    def _unary(self, call: Call, value: Value) -> Value:
        match call.name:
            case name if name in activations.NAMES:
                return activations.activate(call, value)
            case name if name.startswith("conv") and name.endswith(("1d", "2d", "3d")):
                weights, biases = call.bind(weight=None, bias=None)
                biases = None if biases is None else self._drawn(biases)
                return spatial.convolution(call, value, self._drawn(weights), biases)
            case "avg_pool1d" | "avg_pool2d" | "avg_pool3d":
                return spatial.average_pool(call, value)
            case "adaptive_avg_pool1d" | "adaptive_avg_pool2d" | "adaptive_avg_pool3d":
                return spatial.adaptive_pool(call, value)
            case "mean" | "sum":
                return spatial.mean_or_sum(call, value)
            case "pad":
                return spatial.pad(call, value)
            case "batch_norm":
                return norms.batch_norm(self.replica, call, value)
            case "layer_norm" | "group_norm" | "rms_norm":
                return norms.layer_norm(self.replica, call, value)
            case "neg":
                return value.through(value.step.scaled(-1, call.where))
            case "glu":
                halves = np.split(value.index, 2, call.bind(dim=-1)[0])
                first, gate = (self._part(Value(value.step, each), call.where) for each in halves)
                gate = gate.through(gate.step.then(layers.Nonlinearity("sigmoid"), call.where))
                return _merged(layers.Multiply(), first, gate, call.where)
            case name if "dropout" in name:
                rate, training = call.bind(p=0.5, training=True)
                if rate and call.kwargs.get("train", training):
                    raise Unsupported("it drops units in training mode. Call module.eval() first.")
                return value
        raise Unsupported(f"it is not supported ({call.name}).")

    def _linear(self, call: Call, value: Value) -> Value:
        if call.name == "linear":
            tensor, biases = call.bind(weight=None, bias=None)
        else:
            tensor, biases = call.bind(other=call.kwargs.get("mat2"))[0], None
        weights = self._drawn(tensor)
        require(tensor.ndim <= 2, "one matrix of weights")
        source, rows, order = vectors(value, [-1], call.where)
        weights = weights.rearranged(
            lambda w: np.atleast_2d(w if call.name == "linear" else w.T)[:, np.argsort(order)]
        )
        width = len(weights.values)
        if biases is not None:
            require(biases.numel() == width, "one bias for each unit")
            biases = self._drawn(biases).rearranged(np.ravel)
        shape = (*source.positions, width)
        step = affine(source, layers.Dense(width), shape, call.where, weights, biases)
        return Value(step, (rows[..., None] * width + np.arange(width)).reshape(call.result.shape))

    def _rearrangement(self, call: Call, value: Value) -> list[Any]:
        step = value.step
        on_vectors = step.layer is None and not step.positions
        if on_vectors and call.name in _RESHAPES and call.result.shape == value.index.shape:
            # It leaves the probe as it is, but is there for images.
            step = step.then(layers.Flatten(), call.where)
        indices = tensors_in(call.on(torch.from_numpy(value.index.copy())))
        parts: list[Any] = []
        for index in indices:
            try:
                parts.append(self._part(Value(step, index.numpy()), call.where))
            except Unsupported as reason:
                if len(indices) == 1:
                    raise
                parts.append(refusal(call.where, reason))
        return parts

    def _part(self, value: Value, where: str) -> Value:
        """Gives a step of its own to an index that holds only some of its step's entries."""
        step, count = value.step, np.count_nonzero(np.bincount(value.index.ravel()))
        if count == value.index.size == BATCH * math.prod(step.shape):
            return value
        coordinates = value.coordinates()
        kept = [np.unique(each) for each in coordinates]
        lengths = tuple(map(len, kept))
        regular = count == value.index.size == math.prod(lengths) and lengths[0] == BATCH
        if not regular or (lengths[1:-1] != step.positions and max(lengths[1:-1]) > 1):
            raise Unsupported("it selects entries other than one position, or a set of channels.")
        if lengths[-1] < step.shape[-1]:
            step = self._channels(step, kept[-1])
        if lengths[1:-1] != step.positions:
            step = spatial.pick(step, tuple(int(each[0]) for each in kept[1:-1]), where)
        ranks = [np.searchsorted(*pair) for pair in zip(kept, coordinates, strict=True)]
        return Value(step, np.ravel_multi_index(ranks, lengths))

    def _channels(self, step: Step, channels: Any) -> Step:
        """Some channels of an affine layer are a narrower layer, independent of the rest."""
        if not isinstance(step.layer, layers.Dense | layers.Conv):
            raise Unsupported("it splits channels, but not straight after Linear or a convolution.")
        assert step.weights
        narrower = dataclasses.replace(
            step,
            layer=step.layer._with_width(len(channels)),
            shape=(*step.positions, len(channels)),
            weights=step.weights.rearranged(lambda w: w[channels]),
            biases=step.biases and step.biases.rearranged(lambda b: b[channels]),
        )
        return self._slices.setdefault((step, channels.tobytes()), narrower)

    def _sum(self, call: Call) -> Value:
        other, alpha = call.bind(other=None, alpha=1)
        factors = [1, alpha if call.name == "add" else -alpha]
        terms = list(zip((call.args[0], other), factors, strict=True))
        values = [
            value.through(value.step.scaled(factor, call.where))
            for each, factor in terms
            if (value := self._value(each))
        ]
        if len(values) == 2:
            return _merged(layers.Add(), values[0], values[1], call.where)
        constant, factor = next(term for term in terms if not self._value(term[0]))
        require(call.result.shape == values[0].index.shape, "terms of one shape")
        if isinstance(constant, torch.Tensor) and constant.requires_grad:
            return self._plus_parameter(values[0], factor * constant, call.where)
        if np.any(np.asarray(constant)):
            raise Unsupported("it adds a constant that is not a parameter.")
        return values[0]  # Python's sum() begins with 0.

    def _plus_parameter(self, value: Value, tensor: Any, where: str) -> Value:
        """A bias for each channel, or an embedding for each position."""
        step, parameters = value.step, self._drawn(tensor)
        places = np.empty(value.index.size, dtype=int)
        places[value.index] = np.arange(tensor.numel()).reshape(tensor.shape)
        places = places.reshape(BATCH, -1, step.shape[-1])
        if (places == places[0, 0]).all() and tensor.numel() == step.shape[-1]:
            factor = 1.0
            while isinstance(step.layer, layers.Scale) and not (step.weights or step.biases):
                factor, step = factor * step.layer.factor, step.inputs[0]
            if isinstance(step.layer, layers.Affine) and step.weights and not step.biases:
                weights = step.weights._replace(factor=factor)
                biases = parameters.rearranged(lambda b: b.ravel()[places[0, 0]])
                return value.through(
                    affine(step.inputs[0], step.layer, step.shape, step.where, weights, biases)
                )
        elif (places == places[0]).all() and tensor.numel() == places[0].size:
            count, width = places[0].shape
            one_hot = step.then(layers.Positions(), where, (*step.positions, count))
            one_hot = one_hot.scaled(1 / math.sqrt(count), where)
            weights = parameters.rearranged(lambda w: w.ravel()[places[0].T])
            embedding = affine(one_hot, layers.Dense(width), step.shape, where, weights, None)
            return _merged(layers.Add(), value, value.through(embedding), where)
        raise Unsupported(
            "it adds a parameter that is neither a layer's only bias nor a positional embedding."
        )

    def _product(self, call: Call) -> Value:
        left, (right, rounding) = call.args[0], call.bind(other=None, rounding_mode=None)
        first, second, divides = self._value(left), self._value(right), "div" in call.name
        require(not divides or not (second or rounding), "a constant divisor, and no rounding")
        if first and second:
            for plain, gate in ((first, second), (second, first)):
                is_gate = gate.step.layer == layers.Nonlinearity("sigmoid")
                aligned = np.array_equal(plain.index, gate.index)
                if is_gate and aligned and gate.step.inputs == (plain.step,):
                    return plain.through(plain.step.then(layers.Nonlinearity("silu"), call.where))
            return _merged(layers.Multiply(), first, second, call.where)
        value, constant = (first, right) if first else (second, left)
        if isinstance(constant, torch.Tensor):
            is_trained = constant.requires_grad and self._drawn(constant).trainable
            require(not is_trained, "a factor that is not trained")
            constant = constant.detach().unique()
            constant = constant.item() if len(constant) == 1 else None
        one_number = isinstance(constant, numbers.Real) and call.result.shape == value.index.shape
        require(one_number and (constant or not divides), "one finite factor for all entries")
        factor = 1 / float(constant) if divides else float(constant)
        return value.through(value.step.scaled(factor, call.where))

    def _concatenation(self, call: Call) -> Value:
        tensors = call.args[0] if call.args else call.kwargs["tensors"]
        axis, values = call.kwargs.get("axis", call.bind(dim=0)[0]), list(map(self._value, tensors))
        require(all(values), "tensors that depend on the inputs")
        parts = [vectors(each, [axis], call.where) for each in values]
        aligned = all(np.array_equal(each.numbers, parts[0].numbers) for each in parts)
        require(aligned, "tensors that are laid out alike")

        def join(first: Step, second: Step) -> Step:
            shape = (*first.positions, first.shape[-1] + second.shape[-1])
            return Step(layers.Join(), (first, second), shape, call.where)

        step = functools.reduce(join, [each.step for each in parts])
        starts = np.cumsum([0, *(len(each.order) for each in parts)])
        order = np.concatenate(
            [each.order + start for each, start in zip(parts, starts, strict=False)]
        )
        return Value(step, np.moveaxis(parts[0].numbers[..., None] * len(order) + order, -1, axis))


def _merged(layer: Any, first: Value, second: Value, where: str) -> Value:
    alike = first.step.shape == second.step.shape and np.array_equal(first.index, second.index)
    require(alike, "two tensors of one shape and layout, without broadcasting")
    return first.through(Step(layer, (first.step, second.step), first.step.shape, where))
