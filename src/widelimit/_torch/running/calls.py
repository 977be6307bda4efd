"""Calls users' modules: what goes in, what must come out, and what is said when they fail."""

import contextlib
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import CancelledError
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from widelimit._support import checks
from widelimit._support.checks import Array
from widelimit._support.errors import FloatRangeError, InputError, ResourceError, WidelimitError
from widelimit._support.memory import require_memory
from widelimit._support.parallel import checkpoint
from widelimit._torch.running.global_state import borrowed, import_torch, seed_generators

if TYPE_CHECKING:
    import torch

    from widelimit._torch.running.signature import Signature

Module: TypeAlias = "torch.nn.Module"
Tensor: TypeAlias = "torch.Tensor"
Inputs: TypeAlias = NDArray[Any]  # Floats, integers or Booleans, in the module's own layout.
Build: TypeAlias = Callable[[], Module]  # Draws a float64 module from the global generators.

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_TRIAL_ROWS = 8  # Enough for the statistics of a batch, and quick.
_WRONG_TYPE = ("Long", "long int", "Bool", "bool")  # In PyTorch's messages.
_NO_MEMORY = ("allocate memory", "out of memory")  # On the CPU, and on an accelerator.


def summary(error: BaseException) -> str:
    """The error's type and the first line of its message."""
    lines = str(error).strip().splitlines()
    return type(error).__name__ + (f": {lines[0].rstrip('.')}" if lines else "")


@contextlib.contextmanager
def explained(what: str, advice: str = "") -> Iterator[None]:
    """Turns an error in users' code into ours. The original stays as its cause."""
    try:
        yield
    except (WidelimitError, CancelledError):
        raise
    except Exception as error:
        if isinstance(error, MemoryError) or any(each in str(error) for each in _NO_MEMORY):
            raise ResourceError(
                f"{what} ran out of memory. Use fewer inputs, or a narrower module."
            ) from error
        raise InputError(f"{what} failed with {summary(error)}. {advice}".strip()) from error


@contextlib.contextmanager
def within_memory() -> Iterator[None]:
    """A parameter is registered before its values are written, so a huge one can be refused."""
    nn = import_torch().nn

    def check(module: Any, name: str, parameter: Any) -> None:
        if parameter is not None and not nn.parameter.is_lazy(parameter):
            what = f"Drawing the {name} of a {type(module).__name__}"
            require_memory(16.0 * parameter.numel(), what, "Lower the width.")

    with nn.modules.module.register_module_parameter_registration_hook(check):
        yield


def checked_device(device: Any, dtype: str) -> str:
    torch = import_torch()
    advice = 'Leave out device to run on the CPU. One without float64 needs dtype="float32".'
    with explained(f"Computing in {dtype} on the device {device!r}", advice):
        torch.ones(1, dtype=getattr(torch, dtype), device=device).cpu()
        return str(torch.device(device))


def checked_inputs(value: Any, name: str = "x") -> Inputs:
    """A finite array of any rank. Integers and Booleans stay so: they may be indices and masks."""
    array = checks.finite_array(value, name)
    if array.ndim == 0 or array.size == 0:
        raise InputError(f"{name} has shape {array.shape}. Give at least one input.")
    if hasattr(type(value), "detach") and value.is_floating_point():
        return array
    given = np.asarray(value)
    if given.dtype == bool:
        return given
    return given.astype(np.int64) if given.dtype.kind in "iu" else array


def trial_inputs(module: Module, x: Inputs) -> tuple[Inputs, Inputs]:
    """`x` in a type that suits `module`, and as few of its rows as a trial can run on.

    Whole numbers may be features, token ids or masks, and their type does not always tell which.
    A few rows will do, unless the module depends on their number.
    """
    with np.errstate(invalid="ignore"):
        others = (x.astype(kind) for kind in (float, np.int64, bool) if kind != x.dtype)
        candidates = [x, *(each for each in others if (each == x).all())]
    for rows in sorted({min(_TRIAL_ROWS, len(x)), len(x)}):
        errors = []
        for candidate in candidates:
            try:
                run(module, candidate[:rows])
                return candidate, candidate[:rows]
            except InputError as error:
                errors.append(error)
    # Where one type is simply the wrong one, the other's error says more.
    raise min(errors, key=lambda error: any(word in str(error) for word in _WRONG_TYPE))


def takes_ids(build: Build, shape: tuple[int, ...]) -> bool:
    """Whether a module takes inputs of this shape as whole numbers, and not as floats."""
    with borrowed(), contextlib.suppress(InputError):
        return trial_inputs(build(), np.zeros(shape))[0].dtype != float
    return False


def is_lazy(module: Module) -> bool:
    """Whether it has tensors that only its first call will create."""
    tensors = [*module.parameters(), *module.buffers()]
    return any(map(import_torch().nn.parameter.is_lazy, tensors))


def require_made(module: Module) -> None:
    if is_lazy(module):
        raise InputError(
            "module has lazy parameters or buffers that are not yet made. Call it once first."
        )


def has_hooks(module: Module) -> bool:
    """Its own, or those that PyTorch runs for every module."""
    everywhere = import_torch().nn.modules.module
    return any(getattr(module, each) or getattr(everywhere, f"_global{each}") for each in _HOOKS)


def materialised(build: Build, x: Inputs) -> Module:
    """A new module with all its weights. Lazy layers draw theirs when they are first called."""
    if is_lazy(module := build()):
        run(module, x)
    return module


def needs_gradients(module: Module, x: Inputs) -> bool:
    """Whether its outputs change without them, as when its forward pass takes derivatives."""

    def outputs(with_gradients: bool) -> Array:
        seed_generators(0)
        with import_torch().set_grad_enabled(with_gradients):
            return outputs_of(module, x)

    with contextlib.suppress(InputError):
        return not np.array_equal(outputs(False), outputs(True))
    return True


def run(module: Module, x: Inputs) -> Tensor:
    """The outputs, as a float64 tensor on the CPU, of shape (inputs, outputs).

    Call it with gradients enabled, unless `needs_gradients` says otherwise.
    """
    torch = import_torch()
    advice = "It takes x in its own layout, and runs in float64 unless a TorchModel has a dtype."
    with explained(f"The module, on inputs of shape {x.shape},", advice):
        outputs = module(torch.from_numpy(x.copy()))  # A copy, since it may work in place.
    if not isinstance(outputs, torch.Tensor) or not outputs.is_floating_point():
        found = outputs.dtype if isinstance(outputs, torch.Tensor) else type(outputs).__name__
        raise InputError(
            f"The module must return a tensor of real numbers; got {found}. If it returns several "
            "things, pick one with output=."
        )
    if not outputs.numel() or (len(x) > 1 and outputs.shape[:1] != (len(x),)):
        raise InputError(
            f"The module's output has shape {tuple(outputs.shape)} for {len(x)} inputs. Its first "
            "axis must count the inputs, as with batch_first=True. If it returns several tensors, "
            "pick one with output=."
        )
    outputs = outputs.cpu().double().reshape(len(x), -1)
    require_finite(outputs.detach().numpy(), "outputs")
    return outputs


def outputs_of(module: Module, x: Inputs) -> Array:
    return run(module, x).detach().numpy()


def real_size(parameter: Tensor) -> int:
    """Gradient descent moves the real and the imaginary part of a complex number separately."""
    return parameter.numel() * (2 if parameter.is_complex() else 1)


def flat_gradient(value: Tensor, parameters: list[Tensor], out: Tensor = None) -> Tensor:
    """That of one number, with all parameters in a row of real numbers."""
    checkpoint()
    torch = import_torch()
    gradients = [None] * len(parameters)
    if value.requires_grad:
        gradients = torch.autograd.grad(value, parameters, retain_graph=True, allow_unused=True)

    def flat(parameter: Tensor, gradient: Tensor) -> Tensor:
        if gradient is None:
            return torch.zeros(real_size(parameter), dtype=torch.float64)
        dense = gradient.to_dense().resolve_conj().cpu()
        return (torch.view_as_real(dense) if dense.is_complex() else dense).double().reshape(-1)

    return torch.cat(list(map(flat, parameters, gradients)), out=out)


def backward_steps(output: Tensor, ends: Collection[Any] = ()) -> set[Any]:
    """The nodes of the backward pass from `output`, which is not followed beyond `ends`."""
    pending, seen = [output.grad_fn], set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending.extend(each for each, _ in node.next_functions if node not in ends)
    return seen


def operations(module: Module, x: Inputs) -> float:
    """The floating-point operations of a forward pass, roughly."""
    from torch.utils.flop_counter import FlopCounterMode

    try:
        with FlopCounterMode(display=False) as counter:
            run(module, x)
    except InputError:  # The counter's hooks rule out derivatives within a forward pass.
        return 6.0 * len(x) * sum(map(real_size, module.parameters()))
    return float(counter.get_total_flops())


def require_finite(values: Array, what: str) -> None:
    if not np.isfinite(values).all():
        raise FloatRangeError(
            f"The module's {what} are NaN, or overflow float64. Scale x down, and check the "
            "initialisation and that every function is defined where it is used."
        )


def float64_copy(module: Module, signature: "Signature | None" = None) -> Module:
    """A module that acts as `module` does, and leaves it as it is."""
    from widelimit._torch.running.copies import Copy  # It imports PyTorch.

    with explained("Copying the module"):
        return Copy(module, signature=signature)
