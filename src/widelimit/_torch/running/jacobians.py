"""Three ways to the gradients of a module's outputs, and the choice among them.

Each is a `Jacobian`. It fills an array (inputs, outputs, parameters) for a range of each.
"""

import contextlib
import functools
import importlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from widelimit._limit.kernels import distinct_rows
from widelimit._support.errors import InputError
from widelimit._support.parallel import checkpoint, spans
from widelimit._torch.running.calls import (
    HOOKS,
    LOST_GRADIENTS,
    flat_gradient,
    graph_nodes,
    real_size,
    require_finite,
    run,
)
from widelimit._torch.running.global_state import import_torch

Jacobian: TypeAlias = Callable[[slice, slice, Any], None]

_VECTORISED_ENTRIES = 2**21  # In the gradients and activations of one call of vmap.


class Plan(NamedTuple):
    """How to differentiate a module. It holds for other draws of the same architecture."""

    method: str  # A key of `_METHODS`.
    outputs: int
    parameters: int  # That require a gradient.
    activations: int  # The entries that a backward pass keeps for one input.

    def jacobian(self, module: Any, x: NDArray[Any]) -> Jacobian:
        return _METHODS[self.method](module, x, self)


def plan_for(module: Any, x: NDArray[Any]) -> Plan:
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
    size = sum(map(real_size, trained(module).values()))
    plan = Plan("together", outputs.shape[1], size, activations // len(few))
    normalises = any(
        isinstance(part, torch.nn.modules.batchnorm._BatchNorm)
        and (part.training or part.running_mean is None)
        for part in module.modules()
    )
    if not size or normalises or few is x or not torch.equal(state, torch.get_rng_state()):
        return plan
    # Irregular weights, so that no effect of one input on another cancels.
    weights = torch.cos(torch.arange(outputs.numel()).double()).reshape(outputs.shape)
    whole = _gradient(module, (weights * outputs).sum())
    try:
        alone = (weights[i] * run(module, few[i : i + 1])[0] for i in range(len(few)))
        if not _agree(sum(_gradient(module, each.sum()) for each in alone), whole):
            return plan
    except InputError:
        return plan
    if _reaches_outside(module):
        return plan._replace(method="singly")
    trials = torch.empty(2, len(few), 1, size, dtype=torch.float64)
    _singly(module, few, plan)(slice(0, len(few)), slice(0, 1), trials[0])
    try:
        _vectorised(module, few, plan)(slice(0, len(few)), slice(0, 1), trials[1])
    except Exception:  # vmap refuses branches on values and many operations, in as many ways.
        return plan._replace(method="singly")
    return plan._replace(method="vectorised" if _agree(*trials) else "singly")


def _reaches_outside(module: Any) -> bool:
    """Whether it has hooks or closures. They could keep vmap's tensors, or miss its parameters."""
    everywhere = import_torch().nn.modules.module
    return bool(
        getattr(module, "refers_back", False)
        or any(each._backward_hooks for each in module.parameters())
        or any(
            getattr(part, hooks) or getattr(everywhere, f"_global{hooks}")
            for part in module.modules()
            for hooks in HOOKS
        )
        or any("forward" in vars(part) for part in module.modules())
    )


def trained(module: Any) -> dict[str, Any]:
    return {name: each for name, each in module.named_parameters() if each.requires_grad}


def _measured(module: Any, x: NDArray[Any]) -> tuple[Any, int]:
    """The outputs, and the number of entries other than parameters that their graph keeps."""
    outputs, torch = run(module, x), import_torch()

    def storages(tensors: Any) -> list[tuple[int, int]]:
        dense = (each for each in tensors if getattr(each, "layout", None) == torch.strided)
        return [(each.untyped_storage().data_ptr(), each.numel()) for each in dense]

    parameters, entries = dict(storages(module.parameters())), x.size
    # Hooks on saved tensors would be simpler, but torch.func refuses to run under them.
    for node in graph_nodes(outputs):
        if _is_stale(node):
            raise InputError(LOST_GRADIENTS)
        for name in dir(node):
            if name.startswith("_saved_") or name == "saved_tensors":
                with contextlib.suppress(RuntimeError):  # It was freed, or changed in place.
                    saved = getattr(node, name)
                    found = storages(saved if isinstance(saved, tuple) else [saved])
                    entries += sum(size for place, size in found if place not in parameters)
    return outputs, entries


def _is_stale(node: Any) -> bool:
    """Whether the backward pass ends here in a parameter as it was before it went to float64."""
    torch, leaf = import_torch(), getattr(node, "variable", None)
    if leaf is None or leaf.layout != torch.strided or not leaf.requires_grad:
        return False
    return node is not torch.autograd.graph.get_gradient_edge(leaf).node


def _agree(first: Any, second: Any) -> bool:
    return bool((first - second).abs().max() <= 1e-10 * second.abs().max())


def _gradient(module: Any, value: Any, out: Any = None) -> Any:
    return flat_gradient(value, list(trained(module).values()), out)


def _fill_row(module: Any, values: Any, out: Any) -> None:
    for index in range(len(values)):
        _gradient(module, values[index], out[index])


def _together(module: Any, x: NDArray[Any], plan: Plan) -> Jacobian:
    """One forward pass of all inputs, and a backward pass through all of it for each number."""
    values = run(module, x)

    def fill(rows: slice, outputs: slice, out: Any) -> None:
        for row in range(rows.start, rows.stop):
            _fill_row(module, values[row, outputs], out[row - rows.start])

    return fill


def _singly(module: Any, x: NDArray[Any], plan: Plan) -> Jacobian:
    def fill(rows: slice, outputs: slice, out: Any) -> None:
        for row in range(rows.start, rows.stop):
            _fill_row(module, run(module, x[row : row + 1])[0, outputs], out[row - rows.start])

    return fill


def _vectorised(module: Any, x: NDArray[Any], plan: Plan) -> Jacobian:
    torch = import_torch()
    # PyTorch 2.3 may import this inside vmap, where the import fails and cannot be repeated.
    importlib.import_module("torch._dynamo")
    parameters = {name: each.detach() for name, each in trained(module).items()}
    sizes = [each.numel() for each in parameters.values()]

    def chosen(outputs: slice, parameters: dict[str, Any], row: Any) -> Any:
        values = torch.func.functional_call(module, parameters, (row[None].clone(),))
        return values.reshape(-1)[outputs], values

    def fill(rows: slice, outputs: slice, out: Any) -> None:
        one_row = torch.func.jacrev(functools.partial(chosen, outputs), has_aux=True)
        entries = out.shape[1] * (plan.parameters + plan.activations)
        for span in spans(len(out), max(1, _VECTORISED_ENTRIES // entries)):
            checkpoint()
            with _without_speed_warnings():
                batch = torch.tensor(x[rows][span])
                found, values = torch.func.vmap(one_row, in_dims=(None, 0))(parameters, batch)
            require_finite(values.detach().numpy(), "outputs")
            for part, name in zip(out[span].split(sizes, dim=2), parameters, strict=True):
                part.view(found[name].shape).copy_(found[name].detach())

    return fill


@contextlib.contextmanager
def _without_speed_warnings() -> Iterator[None]:
    """vmap warns where it loops over an operation, which is what we would otherwise do."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is a performance drop")
        yield


_METHODS = {"together": _together, "singly": _singly, "vectorised": _vectorised}
