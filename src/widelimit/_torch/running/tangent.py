"""The NTK of modules, from blocks of their gradients."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from widelimit._networks.graph import costs
from widelimit._support.budget import require_time
from widelimit._support.checks import Array
from widelimit._support.errors import InputError
from widelimit._support.memory import require_memory
from widelimit._support.parallel import SERIAL, Runner, spans
from widelimit._support.tasks import require_room_for_kernels, symmetric
from widelimit._torch.running import calls
from widelimit._torch.running.draws import REMEDY, measure_draws, stacked
from widelimit._torch.running.global_state import borrowed, import_torch, seed_generators
from widelimit._torch.running.jacobians import Plan, plan_for

BLOCK_ENTRIES = 2**25  # In a block of gradients. Two are held.
_GROUP_ENTRIES = 2**21  # Outputs are taken together only while one input's share is this small.


def empirical_ntk(module: Any, x: ArrayLike, x2: ArrayLike | None = None) -> Array:
    """The NTK of one `nn.Module`, trained or not: the mean over outputs f of ∇f(x) · ∇f(x′).

    Gradients are taken in the parameters that have ``requires_grad``, and a complex one counts as
    two real ones. The work is done on a float64 copy, so the module stays as it is. On a few
    inputs, the copy must give the outputs and gradients that the module gives in its own precision.
    Gradients are held in two blocks of 270 MB at most, or of one input's gradient if that is
    larger.

    The module runs in the mode that it is in. If inputs interact, as in BatchNorm in training mode,
    `x` is one batch and `x2` another, and gradients pass through the batch's statistics. Dropout
    draws one mask for each batch from PyTorch's generator, whose state is then put back. In both
    cases each gradient costs a backward pass of the whole batch, which must fit in memory.

    Parameters
    ----------
    module
        It takes one tensor and returns one, each with the inputs on its first axis.
    x, x2
        Inputs in the module's own layout. Without `x2`, the kernel is that of `x` with itself.

    Returns
    -------
    Shape (inputs in x, inputs in x2).
    """
    nn = import_torch().nn
    if not isinstance(module, nn.Module):
        raise InputError(
            f"module must be a torch.nn.Module; got a {type(module).__name__}. Draw one from a "
            "network with to_torch, or use sample_kernels for the NTKs of many."
        )
    if calls.is_lazy(module):
        raise InputError(
            "module has lazy parameters or buffers that are not yet made. Call it once first."
        )
    from widelimit._torch.running.fidelity import require_faithful_copy  # It imports PyTorch.

    batches = [calls.checked_inputs(x)]
    if x2 is not None:
        batches.append(calls.checked_inputs(x2, "x2"))
    with borrowed():  # Trials use up random numbers and may change buffers, so they get a copy.
        trial = calls.float64_copy(module)
        batches = [calls.in_accepted_type(trial, each) for each in batches]
        with calls.explained("Differentiating the module"):
            plan = plan_for(trial, max(batches, key=len))
        del trial
        require_faithful_copy(module, max(batches, key=len))
    sizes = [len(each) for each in batches]
    require_room(plan, *sizes)
    require_time(nanoseconds(plan, *sizes), "This kernel", "Use fewer inputs or outputs.", SERIAL)
    with borrowed():
        return tangent_kernel(plan, calls.float64_copy(module), *batches)


def sampled_tangent_kernels(
    build: Callable[[], Any],
    x: NDArray[Any],
    draws: int,
    stream: np.random.SeedSequence,
    runner: Runner,
) -> Array:
    """The NTKs of float64 modules that `build` draws from the global generators."""
    require_room_for_kernels(draws, len(x))
    with borrowed(one_thread=True), calls.explained("Differentiating the module"):
        build, module = materialising(build, x)
        plan = plan_for(module, x)
        del module
    require_room(plan, len(x))
    what = f"Drawing {draws:,} of these kernels"
    require_time(draws * nanoseconds(plan, len(x)), what, REMEDY, runner)
    found = measure_draws(build, functools.partial(tangent_kernel, plan), x, draws, stream, runner)
    return stacked(found, draws, (len(x), len(x)))


def materialising(build: Callable[[], Any], x: NDArray[Any]) -> tuple[Callable[[], Any], Any]:
    """A `build` whose modules have all their weights, and one such module, from a fixed seed."""
    seed_generators(0)
    if calls.is_lazy(module := build()):
        build = functools.partial(_materialised, build, x)
        module = build()
    return build, module


def _materialised(build: Callable[[], Any], x: NDArray[Any]) -> Any:
    """Lazy layers draw their weights when they are first called."""
    module = build()
    calls.run(module, x)
    return module


def tangent_kernel(
    plan: Plan, module: Any, x: NDArray[Any], x2: NDArray[Any] | None = None
) -> Array:
    """That of a float64 module, whose buffers may change. Call it within `borrowed`."""
    torch, columns = import_torch(), len(x if x2 is None else x2)
    kernel = np.zeros((len(x), columns))
    if not plan.parameters:
        return kernel
    height, group = _block_shape(plan, max(kernel.shape))
    # Both are allocated once, and the second takes no memory unless it is written.
    stores = torch.empty(2, height * group * plan.parameters, dtype=torch.float64)

    def block(side: int, rows: slice, outputs: slice) -> Any:
        shape = rows.stop - rows.start, outputs.stop - outputs.start, plan.parameters
        gradients = stores[side, : math.prod(shape)].view(shape)
        jacobians[side](rows, outputs, gradients)
        return gradients.flatten(1)

    with calls.explained("Differentiating the module"):
        first = plan.jacobian(module, x)
        jacobians = first, first if x2 is None else plan.jacobian(module, x2)
        for outputs in spans(plan.outputs, group):
            for rows in spans(len(x), height):
                left = block(0, rows, outputs)
                for others in spans(rows.stop if x2 is None else columns, height):
                    right = left if x2 is None and others == rows else block(1, others, outputs)
                    kernel[rows, others] += (left @ right.T / plan.outputs).numpy()
    calls.require_finite(kernel, "gradients")
    return symmetric(kernel) if x2 is None else kernel


def require_room(plan: Plan, rows: int, columns: int | None = None) -> None:
    height, group = _block_shape(plan, max(rows, columns or 0))
    passing = rows + (columns or 0) if plan.method == "together" else 1
    entries = (2 * height * group + 3) * plan.parameters + 2 * passing * plan.activations
    entries += rows * (columns or 4 * rows)  # Mirroring a triangle takes copies.
    require_memory(8.0 * entries, "The module's NTK", "Use fewer inputs, or a narrower module.")


def nanoseconds(plan: Plan, rows: int, columns: int | None = None) -> float:
    """A rough cost, on the low side: the module's own arithmetic counts only by its activations."""
    height, _ = _block_shape(plan, max(rows, columns or 0))
    others = columns or (rows + 1) // 2
    gradients = others * math.ceil(rows / height)
    passing = rows if plan.method == "together" else 1
    cost = gradients * costs.ENTRY * (plan.parameters + passing * plan.activations)
    return plan.outputs * (cost + costs.product(rows, plan.parameters, others, variate=0))


def _block_shape(plan: Plan, rows: int) -> tuple[int, int]:
    """Its inputs and outputs. Inputs come first, since blocks of them are computed repeatedly."""
    gradients = max(1, BLOCK_ENTRIES // max(1, plan.parameters))
    height = min(rows, gradients)
    small = _GROUP_ENTRIES // (plan.parameters + plan.activations)
    return height, max(1, min(plan.outputs, gradients // height, small))
