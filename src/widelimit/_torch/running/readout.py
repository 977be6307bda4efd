"""Finds the Linear layer that gives a module's outputs, and reads what it was given."""

from typing import Any, NamedTuple

from numpy.typing import NDArray

from widelimit._support.checks import Array
from widelimit._torch.reading import parameters
from widelimit._torch.running.calls import run
from widelimit._torch.running.global_state import import_torch


class Readout(NamedTuple):
    """Given the features, an output has the covariance weight_square × products + bias_square."""

    products: Array  # Of the features, between all inputs, averaged over positions if it has any.
    weight_square: float  # The mean square of the weights.
    bias_square: float


def find_readout(module: Any, x: NDArray[Any]) -> str | None:
    """The name of the Linear that gives the outputs, if its weights are centred, independent
    and used nowhere else."""
    torch = import_torch()
    linear = {n: part for n, part in module.named_modules() if isinstance(part, torch.nn.Linear)}
    outputs, seen = _watched(module, x, linear)
    if not seen:
        return None
    name, features = seen[-1]
    layer = linear[name]
    uses = sum(each is layer.weight for _, each in module.named_parameters(remove_duplicate=False))
    if uses > 1 or sum(each == name for each, _ in seen) > 1:
        return None
    if features is None or layer.weight.is_complex() or layer.weight.layout != torch.strided:
        return None
    if parameters.fault(layer.weight.detach().numpy()):
        return None
    expected = torch.nn.functional.linear(features, layer.weight, layer.bias)
    if expected.shape[0] != len(x) or expected.numel() != outputs.numel():
        return None
    return name if torch.allclose(expected.reshape(outputs.shape), outputs, 1e-12, 0) else None


def read(name: str | None, module: Any, x: NDArray[Any]) -> Readout:
    """Without the `name` of a Linear, the outputs count as the features of one more unit."""
    if name is None:
        outputs, _ = _watched(module, x, {})
        return Readout((outputs @ outputs.T).numpy(), 1 / outputs.shape[1], 0.0)
    layer = module.get_submodule(name)
    _, [(_, features)] = _watched(module, x, {name: layer})
    flat = features.reshape(len(x), -1)
    positions = flat.shape[1] // features.shape[-1]
    weights, biases = (
        0.0 if each is None else each.detach().square().mean().item()
        for each in (layer.weight, layer.bias)
    )
    return Readout((flat @ flat.T / positions).numpy(), weights, biases)


def _watched(module: Any, x: NDArray[Any], parts: dict[str, Any]) -> tuple[Any, list[Any]]:
    """The outputs, and the name and input of each call of one of the `parts`."""
    seen, names = [], {part: name for name, part in parts.items()}

    def record(part: Any, arguments: tuple[Any, ...], options: dict[str, Any], _: Any) -> None:
        features = (*arguments, *options.values())[0]
        # The tensors of a torch.func transform do not outlive it.
        is_transformed = import_torch()._C._functorch.is_functorch_wrapped_tensor(features)
        seen.append((names[part], None if is_transformed else features.detach()))

    hooks = [part.register_forward_hook(record, with_kwargs=True) for part in parts.values()]
    try:
        return run(module, x).detach(), seen
    finally:
        for hook in hooks:
            hook.remove()
