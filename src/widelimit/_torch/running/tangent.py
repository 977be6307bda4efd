"""The NTK of modules, from blocks of their gradients."""

import functools
import itertools
import math
from collections.abc import Callable

import numpy as np

from widelimit._networks.graph import costs
from widelimit._support.budget import require_time
from widelimit._support.checks import Array
from widelimit._support.memory import require_memory
from widelimit._support.parallel import Runner, spans
from widelimit._support.tasks import require_room_for_kernels, symmetric
from widelimit._torch.running import calls
from widelimit._torch.running.calls import Build, Inputs, Module, Tensor
from widelimit._torch.running.draws import REMEDY, measure_draws, stacked
from widelimit._torch.running.global_state import borrowed, import_torch, seed_generators
from widelimit._torch.running.jacobians import GradientPlan, Jacobian, plan_for

BLOCK_ENTRIES = 2**25  # In a block of gradients. Two are held.
_GROUP_ENTRIES = 2**21  # Outputs are taken together only while one input's share is this small.


def sampled_tangent_kernels(
    build: Build, x: Inputs, draws: int, stream: np.random.SeedSequence, runner: Runner
) -> Array:
    """The NTKs of the modules that `build` draws."""
    require_room_for_kernels(draws, len(x))
    build = functools.partial(calls.materialised, build, x)
    with borrowed(one_thread=True), calls.explained("Differentiating the module"):
        seed_generators(0)
        plan = plan_for(build(), x)
    require_room(plan, len(x))
    what = f"Drawing {draws:,} of these kernels"
    require_time(draws * _nanoseconds(plan, len(x)), what, REMEDY, runner)
    kernels = measure_draws(build, functools.partial(own_kernel, plan), x, draws, stream, runner)
    return stacked(kernels, draws, (len(x), len(x)))


def own_kernel(plan: GradientPlan, module: Module, x: Inputs) -> Array:
    """The NTK of `x` with itself."""
    jacobian = Jacobian(plan, module, x)
    return tangent_kernel([jacobian], jacobian)


def tangent_kernel(
    batches: list[Jacobian],
    other: Jacobian,
    by_output: bool = False,
    advance: Callable[[], None] = lambda: None,
) -> Array:
    """The NTK of the inputs of all `batches` with those of `other`, which may be the first of them.

    It is the mean over outputs, or `by_output` has a row and a column for each output of an input.
    Call it within `borrowed`. It calls `advance` after each product of two blocks.
    """
    torch, plan, sizes = import_torch(), other.plan, [len(each.x) for each in batches]
    kept = plan.outputs if by_output else 1  # The kernel's rows for each input.
    kernel = np.zeros((sum(sizes) * kept, len(other.x) * kept))
    if not plan.parameters:
        return kernel
    parts = np.split(kernel, np.cumsum(sizes[:-1], dtype=int) * kept)
    height, group = block_shape(plan, max(*sizes, len(other.x)), by_output)
    # Both are allocated once, and the second takes no memory unless it is written.
    stores = torch.empty(2, height * group * plan.parameters, dtype=torch.float64)

    def block(jacobian: Jacobian, rows: slice, outputs: slice, store: Tensor) -> Tensor:
        shape = rows.stop - rows.start, outputs.stop - outputs.start, plan.parameters
        gradients = store[: math.prod(shape)].view(shape)
        jacobian.fill(rows, outputs, gradients)
        return gradients.view(len(gradients) * kept, -1)

    pieces = itertools.product(spans(plan.outputs, group), spans(len(other.x), height))
    with calls.explained("Differentiating the module"):
        for outputs, columns in pieces:
            right = block(other, columns, outputs, stores[0])
            for batch, part in zip(batches, parts, strict=True):
                for rows in spans(len(batch.x), height):
                    if batch is other and rows.start < columns.start:
                        continue  # It is the mirror image of a block below the diagonal.
                    is_diagonal = batch is other and rows == columns
                    left = right if is_diagonal else block(batch, rows, outputs, stores[1])
                    place = part[rows.start * kept :, columns.start * kept :]
                    products = (left @ right.T).numpy() / (plan.outputs // kept)
                    place[: len(left), : len(right)] += products
                    advance()
    calls.require_finite(kernel, "gradients")
    if batches[0] is other:
        parts[0][...] = symmetric(parts[0])
    return kernel


def require_room(
    plan: GradientPlan, rows: int, columns: int | None = None, *, training: bool = False
) -> None:
    """`training` passes whole batches through the module, and solves with the kernel by output."""
    height, group = block_shape(plan, max(rows, columns or 0), training)
    passing = rows + (columns or 0) if training or plan.method == "together" else 1
    entries = (2 * height * group + 3) * plan.parameters + 2 * passing * plan.activations
    copies = 4 if training or not columns else 2  # To solve with it, mirror or transpose it.
    entries += copies * rows * (columns or rows) * (plan.outputs**2 if training else 1)
    remedy = "Use fewer inputs or outputs, or a narrower module."
    require_memory(8.0 * entries, "The module's NTK", remedy)


def _nanoseconds(plan: GradientPlan, rows: int) -> float:
    """A rough cost, on the low side: the module's own arithmetic counts only by its activations."""
    others = (rows + 1) // 2  # One triangle of the kernel is enough.
    gradients = others * math.ceil(rows / block_shape(plan, rows)[0])
    passing = rows if plan.method == "together" else 1
    cost = gradients * costs.ENTRY * (plan.parameters + passing * plan.activations)
    return plan.outputs * (cost + costs.product(rows, plan.parameters, others, variate=0))


def block_shape(plan: GradientPlan, rows: int, by_output: bool = False) -> tuple[int, int]:
    """Its inputs and outputs. Inputs come first, since blocks of them are computed repeatedly."""
    gradients = max(1, BLOCK_ENTRIES // max(1, plan.parameters))
    if by_output:
        return min(rows, max(1, gradients // plan.outputs)), plan.outputs
    height = min(rows, gradients)
    small = _GROUP_ENTRIES // (plan.parameters + plan.activations)
    return height, max(1, min(plan.outputs, gradients // height, small))
