"""The NTK of one given module: its arguments, its choice of outputs, and its time."""

import functools
import logging
import math
import time
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from widelimit._networks.graph import costs
from widelimit._support import checks
from widelimit._support.budget import require_time
from widelimit._support.checks import Array
from widelimit._support.errors import InputError
from widelimit._support.parallel import SERIAL
from widelimit._support.phrases import counted
from widelimit._support.progress import duration, progress_bar
from widelimit._support.streams import Seed, root_stream
from widelimit._torch.running import calls, tangent
from widelimit._torch.running.global_state import borrowed, import_torch
from widelimit._torch.running.jacobians import Jacobian, plan_for
from widelimit._torch.running.signature import Output, Signature, checked_output, read_arguments

_TRIAL_NANOSECONDS = 1e8  # A trial this long outweighs the interpreter's share of a block.
_FEW_GRADIENTS = 16  # A trial would add much to so little work.
_LONG_SECONDS = 10  # Work that takes longer is announced.
_ADVISED_OUTPUTS = 100  # The error of their mean is a tenth of the spread between outputs.


def empirical_ntk(
    module: Any,
    x: Any,
    x2: Any = None,
    *,
    output: Output = None,
    outputs: ArrayLike | slice | None = None,
    rng: Seed = None,
    progress: bool = False,
) -> Array:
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

    Each output of each input takes a backward pass. A few are timed first: the logger "widelimit"
    announces work of over ten seconds, and a `ResourceError` refuses work of over four hours.

    Parameters
    ----------
    module
        Its output has the inputs on its first axis.
    x, x2
        Inputs in the module's own layout: one array, a tuple of positional arguments or a mapping
        of keywords. Without `x2`, the kernel is that of `x` with itself.
    output
        Picks a tensor from what the module returns, as for `TorchModel`.
    outputs
        The outputs to average over, among those of one input, flattened: indices, a slice, or a
        number of them to take at random, which gives an unbiased estimate. By default all.
    rng
        A seed or a NumPy generator, for that random choice.
    progress
        Whether to show a progress bar on standard error.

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
    calls.require_made(module)
    from widelimit._torch.running.fidelity import require_faithful_copy  # It imports PyTorch.

    copy_for = functools.partial(calls.float64_copy, module)
    signature, rows = read_arguments(x, checked_output(output), copy_for)
    batches = [rows] if x2 is None else [rows, signature.pack(x2, "x2")]
    with borrowed():  # Trials use up random numbers and may change buffers, so they get a copy.
        trial = copy_for(signature)
        accepted = [calls.trial_inputs(trial, each) for each in batches]
        longer, few = max(accepted, key=lambda each: len(each[0]))
        batches = [each for each, _ in accepted]
        if outputs is not None:
            signature = _choosing(signature, outputs, calls.run(trial, few).shape[1], rng)
            trial = copy_for(signature)
        with calls.explained("Differentiating the module"):
            plan = plan_for(trial, longer)
        del trial
        require_faithful_copy(module, few, signature)
    tangent.require_room(plan, *map(len, batches))
    with borrowed():
        copy = copy_for(signature)
        jacobians = [Jacobian(plan, copy, each) for each in batches]
        with calls.explained("Differentiating the module"):
            products = _planned_products(jacobians[0], jacobians[-1])
        with progress_bar("Gradients", products, progress) as advance:
            return tangent.tangent_kernel(jacobians[-1:], jacobians[0], advance=advance).T.copy()


def _choosing(signature: Signature, outputs: Any, count: int, rng: Seed) -> Signature:
    """One that gives only these of the `count` outputs."""
    if not isinstance(outputs, slice) and not np.ndim(outputs):
        size = min(checks.integer(outputs, "outputs"), count)
        outputs = np.random.default_rng(root_stream(rng)).choice(count, size, replace=False)
    try:
        chosen = np.arange(count)[outputs if isinstance(outputs, slice) else np.asarray(outputs)]
    except (IndexError, TypeError, ValueError):
        chosen = np.arange(0)
    if not chosen.size:
        raise InputError(
            f"outputs must choose at least one of the module's {count:,} outputs, by indices from "
            f"0, a slice, or a number to take at random; got {outputs!r}."
        )
    places = import_torch().from_numpy(chosen.flatten())
    return signature._replace(
        output=lambda result: signature.pick(result).reshape(-1, count)[:, places]
    )


def _planned_products(first: Jacobian, second: Jacobian) -> int:
    """How many products of blocks the kernel takes. It announces a long time, or refuses it."""
    plan, rows, others = first.plan, len(first.x), len(second.x)
    height, group = tangent.block_shape(plan, max(rows, others))
    blocks = math.ceil(rows / height)
    if first is second:  # One triangle of blocks is enough.
        pairs, gradients = blocks * (blocks + 1) // 2, rows * (blocks + 1) / 2
    else:
        pairs, gradients = blocks * math.ceil(others / height), rows + others * blocks
    if plan.parameters and gradients * plan.outputs > _FEW_GRADIENTS:
        cost = gradients * _gradient_nanoseconds(first, min(height, rows), group)
        cost += pairs * costs.product(min(height, rows), plan.parameters, min(height, others), 0)
        remedy = "Fewer inputs would be quicker."
        if plan.outputs > _ADVISED_OUTPUTS:
            remedy = (
                f"With outputs={_ADVISED_OUTPUTS}, which averages over so many at random, it takes "
                f"about {duration(cost * _ADVISED_OUTPUTS / 1e9)}."
            )
        what = f"This kernel, over {counted(plan.outputs, 'output')},"
        require_time(cost * plan.outputs, what, remedy, SERIAL)
        if (seconds := cost * plan.outputs / 1e9) > _LONG_SECONDS:
            message = f"{what} will take about {duration(seconds)}. {remedy}"
            logging.getLogger("widelimit").warning(message)
    return pairs * math.ceil(plan.outputs / group)


def _gradient_nanoseconds(jacobian: Jacobian, height: int, group: int) -> float:
    """The time for one, in ever larger parts of a block. No result depends on it."""
    torch, count = import_torch(), 1
    while True:
        outputs = min(count, group)
        rows = min(count // outputs, height)
        block = torch.zeros(rows, outputs, jacobian.plan.parameters, dtype=torch.float64)
        start = time.perf_counter_ns()
        jacobian.fill(slice(0, rows), slice(0, outputs), block)
        block.flatten(1) @ block[0].flatten()  # A product of few rows costs what reading them does.
        spent = time.perf_counter_ns() - start
        if spent > _TRIAL_NANOSECONDS or rows * outputs == height * group:
            return spent / (rows * outputs)
        count *= 4
