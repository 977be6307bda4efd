"""Calls users' modules: what goes in, what must come out, and what is said when they fail."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import CancelledError
from typing import Any

import numpy as np
from numpy.typing import NDArray

from widelimit._support import checks
from widelimit._support.errors import FloatRangeError, InputError, ResourceError, WidelimitError
from widelimit._torch.global_state import import_torch

HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")
_TRIAL_ROWS = 8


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
        if isinstance(error, MemoryError) or "allocate memory" in str(error):
            raise ResourceError(
                f"{what} ran out of memory. Use fewer inputs, or a narrower module."
            ) from error
        raise InputError(f"{what} failed with {summary(error)}. {advice}".strip()) from error


def checked_inputs(value: Any, name: str = "x") -> NDArray[Any]:
    """A finite array of any rank. Integers stay integers, since they may be indices."""
    array = checks.finite_array(value, name)
    if array.ndim == 0 or array.size == 0:
        raise InputError(f"{name} has shape {array.shape}. Give at least one input.")
    if hasattr(type(value), "detach") and value.is_floating_point():
        return array
    given = np.asarray(value)
    return given.astype(np.int64) if given.dtype.kind in "iu" else array


def in_accepted_type(module: Any, x: NDArray[Any]) -> NDArray[Any]:
    """`x` as it is, or else in the other of float64 and int64, if only that suits `module`.

    Whole numbers may be features or token ids, and their type does not always tell which.
    """
    candidates = [x]
    if x.dtype.kind == "i":
        candidates.append(x.astype(float))
    elif (x == np.rint(x)).all() and np.abs(x).max() < 2**53:
        candidates.append(x.astype(np.int64))
    errors: list[InputError] = []
    # A few rows will do, unless the module depends on their number.
    for rows in sorted({min(_TRIAL_ROWS, len(x)), len(x)}):
        errors.clear()
        for candidate in candidates:
            try:
                with import_torch().no_grad():
                    run(module, candidate[:rows])
            except InputError as error:
                errors.append(error)
            else:
                return candidate
    # Where one type is simply the wrong one, the other's error says more.
    raise min(errors, key=lambda error: any(word in str(error) for word in ("Long", "long int")))


def run(module: Any, x: NDArray[Any]) -> Any:
    """The outputs, as a tensor of shape (inputs, outputs)."""
    torch = import_torch()
    advice = "It runs in float64, and takes x in its own layout."
    with explained(f"The module, on inputs of shape {x.shape},", advice):
        outputs = module(torch.from_numpy(x.copy()))  # A copy, since it may work in place.
    if not isinstance(outputs, torch.Tensor) or not outputs.is_floating_point():
        found = outputs.dtype if isinstance(outputs, torch.Tensor) else type(outputs).__name__
        raise InputError(
            f"The module must return one tensor of real numbers; got {found}. Wrap it in a module "
            "that picks the output."
        )
    if not outputs.numel() or (len(x) > 1 and outputs.shape[:1] != (len(x),)):
        raise InputError(
            f"The module's output has shape {tuple(outputs.shape)} for {len(x)} inputs. Its first "
            "axis must count the inputs, as with batch_first=True."
        )
    require_finite(outputs.detach().double().numpy(), "outputs")
    return outputs.double().reshape(len(x), -1)


def require_finite(values: NDArray[Any], what: str) -> None:
    if not np.isfinite(values).all():
        raise FloatRangeError(
            f"The module's {what} are NaN, or overflow float64. Scale x down, and check the "
            "initialisation and that every function is defined where it is used."
        )


def to_float64(module: Any) -> Any:
    """In place, including the tensors that a module holds without registering them."""
    kind = import_torch().Tensor
    for part in module.cpu().double().modules():
        for name, value in vars(part).items():
            if isinstance(value, kind) and value.is_floating_point():
                vars(part)[name] = value.cpu().double()
    return module


def float64_copy(module: Any) -> Any:
    """A module that acts as `module` does, and leaves it as it is."""
    from widelimit._torch.copies import CopiedModule  # It imports PyTorch.

    with explained("Copying the module"):
        return CopiedModule(module)
