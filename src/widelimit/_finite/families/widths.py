"""Finds a width at which a family's modules exist, as its attention heads and groups may demand."""

import contextlib
import math

from widelimit._support.errors import InputError
from widelimit._torch.running.global_state import borrowed
from widelimit._torch.running.model import CheckedModel

_MOST_TRIED = 3e6  # Parameters, of a module that is built and run to see whether it exists.
# A larger one keeps to multiples of these, which attention heads and splits nearly always fit.
_USUAL_HEAD, _USUAL_GROUP = 64, 16
_MOST_DIVISOR = 4096


def buildable_width(checked: CheckedModel, least: int, *, may_have_heads: bool) -> int:
    """It rounds `least` up to a multiple of each divisor of the model's width, smallest first."""
    model = checked.model
    own, step = model.width, model.multiple_of or 1
    usual = math.gcd(own, _USUAL_HEAD if may_have_heads else _USUAL_GROUP)
    with checked.example() as module:
        parameters = sum(each.numel() for each in module.parameters())

    def exists(width: int) -> bool:
        """A large module is only laid out, which misses what its forward pass would refuse."""
        with contextlib.suppress(InputError):
            if parameters * (width / own) ** 2 <= _MOST_TRIED:
                checked.at_width(width)
                return True
            if model.multiple_of or width % usual == 0:
                with borrowed() as torch, torch.device("meta"):
                    model._made(width)
                return True
        return False

    divisors = (each for each in range(step, min(own, _MOST_DIVISOR), step) if own % each == 0)
    candidates = dict.fromkeys(least + -least % each for each in divisors)
    return next(filter(exists, candidates), least + -least % own)
