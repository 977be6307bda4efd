"""Chooses the widths at which a family of modules is sampled, and the draws at each.

Building a module costs its width squared, while the noise of its covariance falls only as the root
of its width. So many narrow modules say more about the limit than a few wide ones.
"""

import contextlib
import functools
import itertools
from typing import Any

from widelimit._finite.families.extrapolation import FITTED_WIDTHS
from widelimit._finite.families.rungs import BUDGET, Ladder, Rung
from widelimit._finite.families.saturation import beyond_saturation
from widelimit._support.budget import require_effort
from widelimit._support.errors import InputError
from widelimit._support.jackknife import BATCHES
from widelimit._torch.running import calls
from widelimit._torch.running.calls import Module
from widelimit._torch.running.global_state import import_torch
from widelimit._torch.running.model import CheckedModel

_USUAL_START = 32  # Below it, terms beyond 1/width² begin to show.
_LEAST_START = 8  # For a module whose wider versions cost too much.
_MOST_OVERRUN = 1.5  # Of its budget, by the widest.
_OPERATION = 0.04  # Nanoseconds for a floating-point operation,
_VALUE = 4.0  # for a value that a submodule passes on,
_PARAMETER = 15.0  # for drawing a parameter,
_SUBMODULE = 8e4  # and for building a submodule.
_SINGLE_PRECISION_GAIN = 3.5


def choose_ladder(
    checked: CheckedModel, effort: float, *, may_round: bool = True, with_own: bool = True
) -> Ladder:
    """Four widths that double, and `with_own` the model's too, if that can be afforded.

    They are the model's width times powers of two, so they keep to its heads and groups. Only if
    that leaves them too costly, as with a width of 1001, do they start from the usual width.
    """
    own, step = checked.model.width, checked.model.multiple_of or 1

    @functools.cache
    def priced(width: int) -> tuple[CheckedModel, float, bool] | None:
        with contextlib.suppress(InputError):  # It does not exist at that width.
            if width % step == 0:
                return (model := checked.at_width(width)), *_price(model, may_round)
        return None

    def affords(width: int) -> bool:
        found = priced(width)
        return found is not None and _MOST_OVERRUN * BUDGET.affordable(found[1]) >= BUDGET.least

    def affords_all(first: int) -> bool:
        return all(affords(first * 2**power) for power in range(FITTED_WIDTHS))

    def halves(least: int, width: int) -> int:
        """It is halved for as long as the module exists, and is at least that wide."""
        while width % 2 == 0 and width // 2 >= least and priced(width // 2):
            width //= 2
        return width

    first = halves(_USUAL_START, own) if own >= _USUAL_START else own * -(-_USUAL_START // own)
    usual = _USUAL_START + -_USUAL_START % step
    if first > 2 * usual and not affords_all(first) and affords_all(usual):
        first = usual
    while not affords_all(first):
        if (narrower := halves(max(first // 2, _LEAST_START), first)) == first:
            break
        first = narrower
    widths = [first * 2**power for power in range(FITTED_WIDTHS)]
    if not all(map(affords, widths)):  # Closer widths cost less, and some may not exist.
        multiples = (first * each for each in range(1, 2 * FITTED_WIDTHS))
        widths = list(itertools.islice(filter(priced, multiples), FITTED_WIDTHS)) or [own]
    if with_own and own not in widths:
        nearest = own
        while nearest > widths[-1] and not affords(nearest):
            nearest = nearest // 2 if nearest % 2 == 0 else 0
        # A half that is near the other widths would add little to them.
        if nearest == own or nearest >= 2 * widths[-1]:
            widths = sorted({*widths, nearest})
    plans = list(filter(None, map(priced, widths)))
    remedy = "Use fewer or smaller inputs, or fewer layers"
    require_effort(BUDGET.least_effort(plans[-1][1]), effort, "This module", remedy)
    rungs = [
        Rung(model, BUDGET.draws(cost, effort) // BATCHES * BATCHES, single)
        for model, cost, single in plans
    ]
    return beyond_saturation(Ladder(rungs, int(widths[0] == own < first)), with_own)


def _price(model: CheckedModel, may_round: bool) -> tuple[float, bool]:
    """The nanoseconds for a draw, and whether to run it in single precision."""
    building, running = nanoseconds(model)
    if may_round and not model.model.dtype and BUDGET.affordable(building + running) < BUDGET.most:
        # It may hold a part that works in float64 only, or overflow.
        with model.example(), contextlib.suppress(InputError):
            calls.run(model.build_in_float32(), model.x)
            return building + running / _SINGLE_PRECISION_GAIN, True
    return building + running, False


def nanoseconds(model: CheckedModel) -> tuple[float, float]:
    """The rough costs of building a module and of running it, counted and not timed."""
    torch, values = import_torch(), []

    def count(part: Module, arguments: Any, output: Any) -> None:
        values.append(output.numel() if isinstance(output, torch.Tensor) else 0)

    with model.example() as module, contextlib.ExitStack() as hooks:
        parts = [p for p in module.module.modules() if not isinstance(p, torch.jit.ScriptModule)]
        for part in parts:
            hooks.enter_context(part.register_forward_hook(count))
        operations = calls.operations(module, model.x)
    building = _SUBMODULE * len(parts) + _PARAMETER * sum(p.numel() for p in module.parameters())
    return building, _OPERATION * operations + _VALUE * sum(values)
