"""Finds a model's readouts and its attention, from a few passes at two widths.

Importing this file imports PyTorch.
"""

import dataclasses
import math
import statistics
from collections.abc import Callable, Iterable

from widelimit._studies.scaling.records import Anatomy
from widelimit._studies.scaling.runs import Trainer, query_layer, started
from widelimit._studies.scaling.watching import root_mean_square
from widelimit._support.errors import InputError
from widelimit._torch.running.calls import backward_steps

_ROUNDING = 1e-6  # Of the usual gradient. A smaller one is 0 but for rounding, perhaps in float32.
_SMALL_GAIN = -0.75  # A readout's power of the width. That of muP is -1/2.


def anatomy_of(trainer: Callable[[int, Anatomy], Trainer], widths: tuple[int, int]) -> Anatomy:
    """`trainer` makes a new one at a width."""
    found = Anatomy()
    try:
        (first := trainer(widths[0], found)).gradients(0, first.watcher())
    except InputError:  # If this is not for want of the rules, it fails again.
        found = Anatomy(needs_rules=True)
    found = _with_readouts(found, *(trainer(each, found) for each in widths))
    # Some losses have no gradient, or no value, where the outputs are 0.
    centred = dataclasses.replace(found, is_centred=True)
    if _trains_readouts(trainer(widths[0], centred)):
        found = centred
    return _with_attention(found, trainer(widths[0], found))


def _trains_readouts(trainer: Trainer) -> bool:
    try:
        gradients = trainer.observe(0)[1]
    except InputError:
        return False
    return any(gradients[name].any() for name in trainer.anatomy.readouts if name in gradients)


def require_same_names(names: Iterable[str], trainer: Trainer) -> None:
    if odd := sorted(set(names) ^ trainer.parameters.keys()):
        raise InputError(
            f"The module's parameters change with the width: {odd[0]!r} is at some widths and not "
            f"at others, as {trainer.width:,} shows. make must keep its layers, and resize them."
        )


def _with_readouts(found: Anatomy, narrow: Trainer, wide: Trainer) -> Anatomy:
    """A readout takes a number of features that grows to one that does not.

    It comes last, or before layers of a fixed size only.
    """
    require_same_names(narrow.parameters, wide)
    growth = math.log(wide.width / narrow.width)

    def power(before: float, after: float) -> float:
        return math.log(after / before) / growth if before and after else 0.0

    sizes = {n: power(p.numel(), wide.parameters[n].numel()) for n, p in narrow.parameters.items()}
    if not (widening := frozenset(name for name, each in sizes.items() if each > 0)):
        raise InputError(
            f"make gives parameters of the same sizes at the widths {narrow.width:,} and "
            f"{wide.width:,}. It must use its argument."
        )
    watchers = narrow.watcher(), wide.watcher()
    loss = narrow.loss(0, watchers[0])
    if any(node.name() == "CheckpointFunctionBackward" for node in backward_steps(loss)):
        raise InputError(
            "Reentrant activation checkpointing hides the layers inside it. Pass use_reentrant="
            "False to checkpoint, or turn it off for this check."
        )
    last = watchers[0].last_products(loss, widening)
    wide.loss(0, watchers[1])
    before, after = (each.matrices() for each in watchers)
    readouts = {}  # With the power of the width in their gains.
    for name in sorted(last):
        a, b = before[name, False], after[name, False]
        if b.fan_in > a.fan_in and math.isclose(b.fan_out, a.fan_out):
            readouts[name] = power(a.gain, b.gain)
    return dataclasses.replace(
        found,
        widening=widening,
        square=frozenset(n for n in widening if sizes[n] > 1.5 and wide.parameters[n].ndim > 1),
        readouts=tuple(readouts),
        small_readouts=tuple(name for name, gain in readouts.items() if gain < _SMALL_GAIN),
        bottlenecks=frozenset(readouts) - watchers[0].last_products(loss, narrow.parameters),
    )


def _with_attention(found: Anatomy, trainer: Trainer) -> Anatomy:
    """It also leaves out what has no true gradient, such as a bias before BatchNorm."""
    sizes = {name: root_mean_square(each) for name, each in started(trainer)[2].items()}
    least = _ROUNDING * statistics.median([*filter(None, sizes.values())] or [0])
    frozen = tuple(name for name, each in trainer.parameters.items() if not each.requires_grad)
    names = tuple(n for n in trainer.parameters if sizes.get(n, 0) > least or n in frozen)
    if not set(names) - set(frozen):
        raise InputError("The loss has the gradient 0 in every parameter, so nothing would train.")
    trainer.loss(0, watcher := trainer.watcher())
    queries = {each.layer: query_layer(each) for each in watcher.attentions}
    scoring: frozenset[str] = frozenset()
    if queries:
        left = trainer.gradients(0, trainer.watcher(cuts_scores=True))
        scoring = frozenset(n for n in sizes if n not in left or not left[n].any()) & set(names)
    projections = {}
    for each in watcher.attentions:
        near = [product.name for product in each.products]
        inside = [n for n in names if n.startswith(f"{each.layer}.") and n in found.square]
        projections[each.layer] = tuple(
            [n for n in near if n in scoring] or near[-1:] or inside[:1]
        )
    return dataclasses.replace(
        found,
        names=names,
        sizes={name: each.numel() for name, each in trainer.parameters.items()},
        frozen=frozen,
        scoring=scoring,
        queries=queries,
        projections=projections,
    )
