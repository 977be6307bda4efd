"""Extends a ladder with amplified modules, where signals grow beyond the widths that are built."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from widelimit._finite.families.extrapolation import FAR, FITTED_WIDTHS
from widelimit._finite.families.rungs import BUDGET, AmplifiedRung, Ladder, Rung
from widelimit._support.errors import InputError
from widelimit._support.jackknife import BATCHES

if TYPE_CHECKING:
    from widelimit._finite.families.profile import Profile

_SATURATING = 30  # A gain at which activations are near their asymptotes.
_FAR_GAIN = 1e6  # Activations and attention are then within about 0.1% of their asymptotes.
_STEEP_GAIN = 100  # Below it they change quickly, and the bridge takes shorter steps.
_SETTLED = 0.05  # A relative change of covariance that is small.
_PLAIN_POWER = 0.1  # How far the outputs' power may be from steady, at the end of the bridge.
_FADING = 0.75  # A power of 1/width, between that of tanh's bend and that of a series.
_SLOW = 0.25  # With a ratio of widths to this power, `moving` sees growth as width^(1/16).
_FURTHER = 4  # Times the widest: where slow growth is confirmed.
_BRIDGE_DRAWS = 2 * BATCHES
_MOST_SINGLE, _MOST_DOUBLE = 1e12, 1e100  # Signals whose squares stay well within each type.
STRANDED = (
    "The signals go on growing beyond the widths that can be built, as when weights keep their "
    "deviation. Larger weights do not show where that ends: the forward pass may have factors that "
    "depend on the width, or overflow in the model's dtype."
)


def beyond_saturation(ladder: Ladder, with_real: bool) -> Ladder:
    """With amplified modules, if the hidden signals go on growing beyond the real ones."""
    from widelimit._finite.families.amplifier import Amplifier  # Both import PyTorch.
    from widelimit._finite.families.profile import Activation, profile

    fitted, widest = ladder.real[ladder.start :][:FITTED_WIDTHS], ladder.real[-1]
    if len(fitted) < 2 or len(fitted[0].sources) != len(widest.sources):
        return ladder
    first, narrow = fitted[0], fitted[len(fitted) // 2 - 1]
    amplifier = Amplifier.between(first.model, widest.model, [first.sources, widest.sources])
    gain, ratio = amplifier.gain, widest.width / first.width

    @functools.cache
    def sizes(
        rung: Rung, width: int, with_outputs: bool = True, straight: frozenset = frozenset()
    ) -> "Profile":
        mimic = AmplifiedRung(rung.model, 0, False, rung, amplifier, width)
        return profile(mimic.build, rung.model.x, mimic.sources, with_outputs, straight)

    def fades(keys: frozenset) -> bool:
        """Whether these activations' bends change the outputs little, and as 1/width."""
        if not all(key.has_asymptote for key in keys):
            return False
        with contextlib.suppress(InputError):  # The module fails with their asymptotes.
            before = near.distance(sizes(first, first.width, False, keys))
            now = wide.distance(sizes(widest, widest.width, False, keys))
            return now <= min(before / ratio**_FADING, _SETTLED)
        return False

    if gain > _SATURATING:  # A signal may grow all the same, through a factor, or else shrink.
        with contextlib.suppress(InputError):
            near, wide = (sizes(each, each.width, False) for each in (first, widest))
            growing, shrinking = near.moving(wide, ratio)
            gains = [wide.hidden[key] ** 2 for key in growing]
            gains += [wide.hidden[key] ** -2 for key in shrinking if amplifier.shrinks]
            gain = min(gains, default=math.inf)
            if growing and gain > _SATURATING and not fades(frozenset(growing)):
                gain = _SATURATING  # What is left of tanh's bend falls only as 1/√width.
            if gain > _SATURATING and (slow := near.moving(wide, ratio**_SLOW)[0] - growing):
                # A term in 1/width or noise may look the same, but does not go on beyond.
                wider = Rung(widest.model.at_width(_FURTHER * widest.width), 0, False)
                if slow & wide.moving(sizes(wider, wider.width, False), _FURTHER**_SLOW)[0]:
                    return dataclasses.replace(ladder, is_stranded=True)
        if gain > _SATURATING:
            return ladder
    largest = math.inf
    with contextlib.suppress(InputError):  # It overflows.
        wide = sizes(widest, widest.width)
        if not sizes(first, widest.width).differences(wide, ratio) - amplifier.scaled:
            widths = _bridge(widest.width, gain, functools.partial(sizes, first))
            largest = _largest_if_steady(widths[-3:], [sizes(first, n) for n in widths[-3:]])
        elif all(each.knee <= first.width for each in amplifier.parameters.values()):
            # The forward pass has factors of its own. They may be just what undoes the gains.
            changing = sizes(first, first.width).differences(wide, ratio)
            may_bend = None in changing and not all(each.readout for each in first.sources)
            if not may_bend and not any(isinstance(each, Activation) for each in changing):
                return ladder
    if not largest < _MOST_DOUBLE:
        return dataclasses.replace(ladder, is_stranded=True)

    def amplified(rung: Rung, width: int, draws: int, stream: int = 0) -> Rung:
        single = rung.single and largest < _MOST_SINGLE
        return AmplifiedRung(rung.model, draws, single, rung, amplifier, width, stream=stream)

    def shared(rung: Rung) -> int:
        """The real modules and the amplified ones share the work."""
        return max(rung.draws // (2 * BATCHES) * BATCHES, BUDGET.least) if with_real else rung.draws

    real = [dataclasses.replace(each, draws=shared(each)) for each in ladder.real if with_real]
    far = [amplified(each, widths[-1], shared(each)) for each in fitted]
    draws = max(narrow.draws // (8 * BATCHES) * BATCHES, _BRIDGE_DRAWS)
    steps = widths if with_real else widths[-FITTED_WIDTHS:]  # Those give the power.
    bridge = [amplified(narrow, each, draws, stream=2) for each in steps]
    return Ladder(real, ladder.start, far, bridge)


def _bridge(start: int, gain: float, sizes: "Callable[[int], Profile]") -> list[int]:
    """The widths to mimic. They go on while the outputs change, as when a branch takes over."""
    widths = [start]
    while widths[-1] < FAR / 16:
        reached = gain * widths[-1] / start
        if reached >= _FAR_GAIN and sizes(widths[-1]).change(sizes(widths[-2])) < _SETTLED:
            break
        widths.append(widths[-1] * (4 if reached < _STEEP_GAIN else 16))
    return widths


def _largest_if_steady(widths: list[int], profiles: "list[Profile]") -> float:
    """The largest signal at the last of three widths, or infinity unless one power leads there."""
    logs = np.log([each.outputs or 1.0 for each in profiles])
    before, power = np.diff(logs) / np.diff(np.log(widths))
    is_steady = max(abs(power - before), abs(power - round(4 * power) / 4)) < _PLAIN_POWER
    return max(profiles[-1].hidden.values(), default=0.0) if is_steady else math.inf
