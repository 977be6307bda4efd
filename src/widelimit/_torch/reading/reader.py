"""Turns the operations of a trace into steps, one at a time."""

import dataclasses
import functools
import math
import numbers
from typing import Any

import numpy as np
import torch
from torch import Tensor

from widelimit._networks import layers
from widelimit._support.errors import InputError
from widelimit._torch.reading import activations, norms, spatial
from widelimit._torch.reading.inputs import Layout
from widelimit._torch.reading.ownership import Parameters, parameters_in
from widelimit._torch.reading.replica import Replica, Unsupported, refusal, require
from widelimit._torch.reading.steps import BATCH, Index, TracedStep, View, affine, vectors
from widelimit._torch.reading.tracing import Trace, TracedCall
from widelimit._torch.running.precision import CASTS, tensors_in

_RESHAPES = {"flatten", "view", "reshape"}
_REARRANGEMENTS = _RESHAPES | {
    *("view_as", "reshape_as", "unflatten", "squeeze", "unsqueeze", "getitem", "select", "narrow"),
    *("permute", "transpose", "t", "swapaxes", "swapdims", "movedim", "moveaxis", "getattr"),
    *("chunk", "split", "tensor_split", "unbind"),
}
_IDENTITIES = {"contiguous", "clone", "detach", "cpu", *CASTS}


class Reader:
    """Reads a trace, supposing that its input has a certain `layout`."""

    def __init__(self, replica: Replica, trace: Trace, layout: Layout) -> None:
        self.replica, self.trace, self.layout = replica, trace, layout
        self.progress = 0  # The operations that were read before the first refusal.
        # By the id of the tensor, so that an operation in place replaces its argument's entry. A
        # refusal is kept as an entry, and raised only if the output depends on it.
        self._views: dict[int, View | InputError] = {id(trace.input): layout.of_probe()}
        self._slices: dict[tuple[TracedStep, bytes], TracedStep] = {}

    def output(self) -> View:
        refused = False
        for number, call in enumerate(self.trace.calls):
            entries = [self._views.get(id(each)) for each in call.tensors]
            entry: Any = next((each for each in entries if isinstance(each, InputError)), None)
            try:
                # The comparison in one of these has been refused, since it is no layer alone.
                if call.name in activations.RECTIFIERS and (not entry or call.name == "where"):
                    entry = activations.rectify(call, self.trace.calls[:number], self._view)
                entry = entry or self._read(call)
            except (Unsupported, InputError) as reason:
                entry, refused = refusal(call.where, reason), True
            self.progress += 0 if refused else 1
            for place, tensor in enumerate(tensors_in(call.result)):
                self._views[id(tensor)] = entry[place] if isinstance(entry, list) else entry
        last = self._views[id(self.trace.output)]
        if isinstance(last, InputError):
            raise last
        if last.padding:
            raise refusal("module", "it ends in padding.")
        if last.step.positions and last.index.ndim <= 2:
            flat = (math.prod(last.step.shape),)
            return last.through(last.step.then(layers.Flatten(), "the outputs", flat))
        return last

    def _view(self, tensor: Any) -> Any:
        """None for whatever does not depend on the inputs."""
        return self._views.get(id(tensor)) if isinstance(tensor, Tensor) else None

    def _parameters(self, tensor: Tensor) -> Parameters:
        if self._view(tensor):
            raise Unsupported(
                "it multiplies two matrices that depend on the inputs, as attention does."
            )
        return parameters_in(self.replica, tensor)

    def _read(self, call: TracedCall) -> View | list[Any]:
        name = call.name
        signals = list(filter(None, map(self._view, call.tensors)))
        if any(each.padding for each in signals) and not name.startswith("conv"):
            raise Unsupported("its input was padded, which is supported only before a convolution.")
        match name:
            case "add" | "sub" | "subtract":
                return self._sum(call)
            case "mul" | "multiply" | "div" | "divide" | "truediv" | "true_divide":
                return self._product(call)
            case "cat" | "concat" | "concatenate":
                return self._concatenation(call)
        view = self._view(call.args[0]) if call.args else None
        if view and name in _IDENTITIES and call.result.is_floating_point():
            return view
        if view and name in _REARRANGEMENTS and (len(signals) == 1 or name.endswith("_as")):
            return self._rearrangement(call, view)
        if view and name in ("linear", "matmul", "mm"):
            return self._linear(call, view)
        if view and len(signals) == 1:
            return self._unary(call, view)
        raise Unsupported(f"it is not supported ({name}).")

    def _unary(self, call: TracedCall, view: View) -> View:
        match call.name:
            case name if name in activations.NAMES:
                return activations.activate(call, view)
            case name if name.startswith("conv") and name.endswith(("1d", "2d", "3d")):
                weights, biases = call.bind(weight=None, bias=None)
                biases = None if biases is None else self._parameters(biases)
                return spatial.convolution(call, view, self._parameters(weights), biases)
            case "avg_pool1d" | "avg_pool2d" | "avg_pool3d":
                return spatial.average_pool(call, view)
            case "adaptive_avg_pool1d" | "adaptive_avg_pool2d" | "adaptive_avg_pool3d":
                return spatial.adaptive_pool(call, view)
            case "mean" | "sum":
                return spatial.mean_or_sum(call, view)
            case "pad":
                return spatial.pad(call, view)
            case "batch_norm":
                return norms.batch_norm(self.replica, call, view)
            case "layer_norm" | "group_norm" | "rms_norm":
                return norms.layer_norm(self.replica, call, view)
            case "neg":
                return view.scaled(-1, call.where)
            case "glu":
                halves = np.split(view.index, 2, call.bind(dim=-1)[0])
                first, gate = (self._part(View(view.step, each), call.where) for each in halves)
                gate = gate.through(gate.step.then(layers.Nonlinearity("sigmoid"), call.where))
                return _merged(layers.Multiply(), first, gate, call.where)
            case name if "dropout" in name:
                rate, training = call.bind(p=0.5, training=True)
                if rate and call.kwargs.get("train", training):
                    raise Unsupported("it drops units in training mode. Call module.eval() first.")
                return view
        raise Unsupported(f"it is not supported ({call.name}).")

    def _linear(self, call: TracedCall, view: View) -> View:
        if call.name == "linear":
            tensor, biases = call.bind(weight=None, bias=None)
        else:
            tensor, biases = call.bind(other=call.kwargs.get("mat2"))[0], None
        weights = self._parameters(tensor)
        require(tensor.ndim <= 2, "one matrix of weights")
        source, rows, order = vectors(view, [-1], call.where)
        weights = weights.rearranged(
            lambda w: np.atleast_2d(w if call.name == "linear" else w.T)[:, np.argsort(order)]
        )
        width = len(weights.values)
        if biases is not None:
            require(biases.numel() == width, "one bias for each unit")
            biases = self._parameters(biases).rearranged(np.ravel)
        shape = (*source.positions, width)
        step = affine(source, layers.Dense(width), shape, call.where, weights, biases)
        return View(step, (rows[..., None] * width + np.arange(width)).reshape(call.result.shape))

    def _rearrangement(self, call: TracedCall, view: View) -> list[Any]:
        step = view.step
        on_vectors = step.layer is None and not step.positions
        if on_vectors and call.name in _RESHAPES and call.result.shape == view.index.shape:
            # It leaves the probe as it is, but is there for images.
            step = step.then(layers.Flatten(), call.where)
        indices = tensors_in(call.on(torch.from_numpy(view.index.copy())))
        parts: list[Any] = []
        for index in indices:
            try:
                parts.append(self._part(View(step, index.numpy()), call.where))
            except Unsupported as reason:
                if len(indices) == 1:
                    raise
                parts.append(refusal(call.where, reason))
        return parts

    def _part(self, view: View, where: str) -> View:
        """Gives a step of its own to an index that holds only some of its step's entries."""
        step, count = view.step, np.count_nonzero(np.bincount(view.index.ravel()))
        if count == view.index.size == BATCH * math.prod(step.shape):
            return view
        coordinates = view.coordinates()
        kept = [np.unique(each) for each in coordinates]
        lengths = tuple(map(len, kept))
        regular = count == view.index.size == math.prod(lengths) and lengths[0] == BATCH
        if not regular or (lengths[1:-1] != step.positions and max(lengths[1:-1]) > 1):
            raise Unsupported("it selects entries other than one position, or a set of channels.")
        if lengths[-1] < step.shape[-1]:
            step = self._channels(step, kept[-1])
        if lengths[1:-1] != step.positions:
            step = spatial.pick(step, tuple(int(each[0]) for each in kept[1:-1]), where)
        ranks = [np.searchsorted(*pair) for pair in zip(kept, coordinates, strict=True)]
        return View(step, np.ravel_multi_index(ranks, lengths))

    def _channels(self, step: TracedStep, channels: Index) -> TracedStep:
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

    def _sum(self, call: TracedCall) -> View:
        other, alpha = call.bind(other=None, alpha=1)
        terms = [(call.args[0], 1), (other, alpha if call.name == "add" else -alpha)]
        views = [each.scaled(c, call.where) for x, c in terms if (each := self._view(x))]
        if len(views) == 2:
            return _merged(layers.Add(), views[0], views[1], call.where)
        constant, factor = next(term for term in terms if not self._view(term[0]))
        require(call.result.shape == views[0].index.shape, "terms of one shape")
        if isinstance(constant, Tensor) and constant.requires_grad:
            return self._plus_parameter(views[0], factor * constant, call.where)
        if np.any(np.asarray(constant)):
            raise Unsupported("it adds a constant that is not a parameter.")
        return views[0]  # Python's sum() begins with 0.

    def _plus_parameter(self, view: View, tensor: Tensor, where: str) -> View:
        """A bias for each channel, or an embedding for each position."""
        step, parameters = view.step, self._parameters(tensor)
        places: Index = np.empty(view.index.size, dtype=int)
        places[view.index] = np.arange(tensor.numel()).reshape(tensor.shape)
        places = places.reshape(BATCH, -1, step.shape[-1])
        if (places == places[0, 0]).all() and tensor.numel() == step.shape[-1]:
            factor = 1.0
            while isinstance(step.layer, layers.Scale) and not step.parameters:
                factor, step = factor * step.layer.factor, step.inputs[0]
            if step.is_affine and step.weights and not step.biases:
                weights = step.weights._replace(factor=factor)
                biases = parameters.rearranged(lambda b: b.ravel()[places[0, 0]])
                step = affine(step.inputs[0], step.layer, step.shape, step.where, weights, biases)
                return view.through(step)
        elif (places == places[0]).all() and tensor.numel() == places[0].size:
            count, width = places[0].shape
            one_hot = step.then(layers.Positions(), where, (*step.positions, count))
            one_hot = one_hot.scaled(1 / math.sqrt(count), where)
            weights = parameters.rearranged(lambda w: w.ravel()[places[0].T])
            embedding = affine(one_hot, layers.Dense(width), step.shape, where, weights, None)
            return _merged(layers.Add(), view, view.through(embedding), where)
        raise Unsupported(
            "it adds a parameter that is neither a layer's only bias nor a positional embedding."
        )

    def _product(self, call: TracedCall) -> View:
        left, (right, rounding) = call.args[0], call.bind(other=None, rounding_mode=None)
        first, second, divides = self._view(left), self._view(right), "div" in call.name
        require(not divides or not (second or rounding), "a constant divisor, and no rounding")
        if first and second:
            for plain, gate in ((first, second), (second, first)):
                is_gate = gate.step.layer == layers.Nonlinearity("sigmoid")
                aligned = np.array_equal(plain.index, gate.index)
                if is_gate and aligned and gate.step.inputs == (plain.step,):
                    return plain.through(plain.step.then(layers.Nonlinearity("silu"), call.where))
            return _merged(layers.Multiply(), first, second, call.where)
        view, constant = (first, right) if first else (second, left)
        if isinstance(constant, Tensor):
            is_trained = constant.requires_grad and self._parameters(constant).trainable
            require(not is_trained, "a factor that is not trained")
            constant = constant.detach().unique()
            constant = constant.item() if len(constant) == 1 else None
        one_number = isinstance(constant, numbers.Real) and call.result.shape == view.index.shape
        require(one_number and (constant or not divides), "one finite factor for all entries")
        return view.scaled(1 / float(constant) if divides else float(constant), call.where)

    def _concatenation(self, call: TracedCall) -> View:
        tensors = call.args[0] if call.args else call.kwargs["tensors"]
        axis, views = call.kwargs.get("axis", call.bind(dim=0)[0]), list(map(self._view, tensors))
        require(all(views), "tensors that depend on the inputs")
        parts = [vectors(each, [axis], call.where) for each in views]
        aligned = all(np.array_equal(each.numbers, parts[0].numbers) for each in parts)
        require(aligned, "tensors that are laid out alike")

        def join(first: TracedStep, second: TracedStep) -> TracedStep:
            shape = (*first.positions, first.shape[-1] + second.shape[-1])
            return TracedStep(layers.Join(), (first, second), shape, call.where)

        step = functools.reduce(join, [each.step for each in parts])
        order = parts[0].order
        for part in parts[1:]:
            order = np.append(order, len(order) + part.order)
        return View(step, np.moveaxis(parts[0].numbers[..., None] * len(order) + order, -1, axis))


def _merged(layer: layers.Layer, first: View, second: View, where: str) -> View:
    alike = first.step.shape == second.step.shape and np.array_equal(first.index, second.index)
    require(alike, "two tensors of one shape and layout, without broadcasting")
    return first.through(TracedStep(layer, (first.step, second.step), first.step.shape, where))
