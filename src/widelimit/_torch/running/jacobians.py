"""The gradients of a module's outputs, and the choice among three ways to compute them."""

import contextlib
import importlib
import warnings
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

import numpy as np

from widelimit._limit.kernels import distinct_rows
from widelimit._support.errors import InputError
from widelimit._support.parallel import checkpoint, spans
from widelimit._torch.running import calls
from widelimit._torch.running.calls import Inputs, Module, Tensor, run
from widelimit._torch.running.global_state import import_torch

_VECTORISED_ENTRIES = 2**21  # In the gradients and activations of one call of vmap.
_ROUNDING = 1e-10  # Two ways to one gradient may differ by this share of its largest entry.
_SINGLE_ROUNDING = 1e-5  # The same in float32. In half precision, inputs are taken together.


class GradientPlan(NamedTuple):
    """How to differentiate a module. It holds for other draws of the same architecture."""

    # together    One forward pass of all inputs, and a backward pass through it for each number.
    # singly      A forward pass for each input.
    # vectorised  The same for many inputs at once, through vmap.
    method: Literal["together", "singly", "vectorised"]
    outputs: int
    parameters: int  # That require a gradient.
    activations: int  # The entries that a backward pass keeps for one input.


class Jacobian:
    """The gradients on one batch `x`. If the module is random, its masks are drawn at once."""

    def __init__(self, plan: GradientPlan, module: Module, x: Inputs) -> None:
        self.plan, self.module, self.x = plan, module, x
        self._values = self._run(x) if plan.method == "together" else None

    def _run(self, x: Inputs) -> Tensor:
        """Other rows than those of the plan's trial may take another branch."""
        values = run(self.module, x)
        if hasattr(self.module, "dead_ends"):
            for node in calls.backward_steps(values):
                _require_live(node, self.module)
        return values

    def fill(self, rows: slice, outputs: slice, out: Tensor) -> None:
        """Writes one block to `out`, which has the shape (rows, outputs, parameters)."""
        if self.plan.method == "vectorised":
            return self._fill_by_vmap(self.x[rows], outputs, out)
        batch = self._values
        for place, row in enumerate(range(rows.start, rows.stop)):
            values = self._run(self.x[row : row + 1])[0] if batch is None else batch[row]
            for index in range(out.shape[1]):
                _gradient(self.module, values[outputs.start + index], out[place, index])

    def _fill_by_vmap(self, x: Inputs, outputs: slice, out: Tensor) -> None:
        torch = import_torch()
        # PyTorch 2.3 may import this inside vmap, where the import fails and cannot be repeated.
        importlib.import_module("torch._dynamo")
        parameters = {name: each.detach() for name, each in trained_parameters(self.module).items()}
        sizes = [each.numel() for each in parameters.values()]

        def chosen(parameters: dict[str, Tensor], row: Tensor) -> tuple[Tensor, Tensor]:
            values = torch.func.functional_call(self.module, parameters, (row[None].clone(),))
            return values.reshape(-1)[outputs], values

        differentiate = torch.func.vmap(torch.func.jacrev(chosen, has_aux=True), in_dims=(None, 0))
        entries = out.shape[1] * (self.plan.parameters + self.plan.activations)
        for span in spans(len(x), max(1, _VECTORISED_ENTRIES // entries)):
            checkpoint()
            with warnings.catch_warnings():
                # vmap warns where it loops over an operation, which we would otherwise do.
                warnings.filterwarnings("ignore", "There is a performance drop")
                gradients, values = differentiate(parameters, torch.tensor(x[span]))
            calls.require_finite(values.detach().cpu().double().numpy(), "outputs")
            for part, name in zip(out[span].split(sizes, dim=2), parameters, strict=True):
                part.view(gradients[name].shape).copy_(gradients[name].detach())


def plan_for(module: Module, x: Inputs) -> GradientPlan:
    """The quickest method that gives the gradients of `module(x)`, judged on a few inputs.

    Inputs can be taken singly unless they interact, as in BatchNorm, or the module is random.
    """
    torch = import_torch()
    few = np.concatenate([distinct_rows(x)[0][:2], x[1:][-1:]])
    state = torch.get_rng_state()
    try:
        outputs, activations = _measured(module, few)
    except InputError:  # It needs all its rows, as when they are the nodes of one graph.
        few = x
        outputs, activations = _measured(module, x)
    size = sum(map(calls.real_size, trained_parameters(module).values()))
    together = GradientPlan("together", outputs.shape[1], size, activations // len(few))
    singly, vectorised = together._replace(method="singly"), together._replace(method="vectorised")
    normalises = any(
        isinstance(part, torch.nn.modules.batchnorm._BatchNorm)
        and (part.training or part.running_mean is None)
        for part in module.modules()
    )
    if not size or normalises or few is x or not torch.equal(state, torch.get_rng_state()):
        return together
    # Irregular weights, so that no effect of one input on another cancels.
    weights = torch.cos(torch.arange(outputs.numel()).double()).reshape(outputs.shape)
    whole = _gradient(module, (weights * outputs).sum())
    types = {each.dtype for each in trained_parameters(module).values()}
    rounding = _ROUNDING if types <= {torch.double, torch.cdouble} else _SINGLE_ROUNDING
    try:
        alone = (weights[i] * run(module, few[i : i + 1])[0] for i in range(len(few)))
        if not _agree(sum(_gradient(module, each.sum()) for each in alone), whole, rounding):
            return together
    except InputError:
        return together
    if _reaches_outside(module):
        return singly
    trials = torch.empty(2, len(few), 1, size, dtype=torch.float64)
    Jacobian(singly, module, few).fill(slice(0, len(few)), slice(0, 1), trials[0])
    try:
        Jacobian(vectorised, module, few).fill(slice(0, len(few)), slice(0, 1), trials[1])
    except Exception:  # vmap refuses branches on values and many operations, in as many ways.
        return singly
    return vectorised if _agree(trials[0], trials[1], rounding) else singly


def _reaches_outside(module: Module) -> bool:
    """Whether it has hooks or closures. They could keep vmap's tensors, or miss its parameters."""
    return (
        getattr(module, "refers_back", False)
        or any(each._backward_hooks for each in module.parameters())
        or any(calls.has_hooks(part) or "forward" in vars(part) for part in module.modules())
    )


def trained_parameters(module: Module) -> dict[str, Tensor]:
    return {name: each for name, each in module.named_parameters() if each.requires_grad}


def _measured(module: Module, x: Inputs) -> tuple[Tensor, int]:
    """The outputs, and the number of entries other than parameters that their graph keeps."""
    outputs, torch = run(module, x), import_torch()

    def storages(tensors: Iterable[Tensor]) -> list[tuple[int, int]]:
        dense = (each for each in tensors if getattr(each, "layout", None) == torch.strided)
        return [(each.untyped_storage().data_ptr(), each.numel()) for each in dense]

    parameters, entries = dict(storages(module.parameters())), x.size
    # Hooks on saved tensors would be simpler, but torch.func refuses to run under them.
    for node in calls.backward_steps(outputs):
        _require_live(node, module)
        for name in dir(node):
            if name.startswith("_saved_") or name == "saved_tensors":
                with contextlib.suppress(RuntimeError):  # It was freed, or changed in place.
                    saved = getattr(node, name)
                    found = storages(saved if isinstance(saved, tuple) else [saved])
                    entries += sum(size for place, size in found if place not in parameters)
    return outputs, entries


def _require_live(node: Any, module: Module) -> None:
    """No gradient may end outside a copy, or in a parameter as it was before it went to float64."""
    if (leaf := getattr(node, "variable", None)) is None or not leaf.requires_grad:
        return
    torch = import_torch()
    is_dense = leaf.layout == torch.strided
    is_stale = is_dense and node is not torch.autograd.graph.get_gradient_edge(leaf).node
    if is_stale or leaf in getattr(module, "dead_ends", ()):
        raise InputError(
            "The module's gradients cannot be followed in a copy. It uses a tensor that was "
            "computed from its parameters before the call, or a closure hands them to compiled "
            "code or a custom autograd.Function. Read them from self in forward."
        )


def _agree(first: Tensor, second: Tensor, rounding: float) -> bool:
    return bool((first - second).abs().max() <= rounding * second.abs().max())


def _gradient(module: Module, value: Tensor, out: Tensor = None) -> Tensor:
    return calls.flat_gradient(value, list(trained_parameters(module).values()), out)
