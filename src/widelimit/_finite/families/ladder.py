"""Chooses the widths at which a family of modules is sampled, and the draws at each.

Building a module costs its width squared, while the noise of its covariance falls only as the root
of its width. So many narrow modules say more about the limit than a few wide ones.
"""

import contextlib
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Generator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from widelimit._finite.families.extrapolation import FAR, FITTED_WIDTHS, BridgedSeries, Series
from widelimit._support.budget import Budget, require_effort
from widelimit._support.checks import Array
from widelimit._support.errors import InputError
from widelimit._support.jackknife import BATCHES
from widelimit._support.parallel import Runner
from widelimit._torch.running import calls
from widelimit._torch.running.calls import Build, Inputs, Module
from widelimit._torch.running.draws import Outcome, measure_draws
from widelimit._torch.running.global_state import import_torch
from widelimit._torch.running.model import CheckedModel

if TYPE_CHECKING:
    from widelimit._finite.families.amplifier import Amplifier, Profile
    from widelimit._torch.running.readout import Source

# For each width.
BUDGET = Budget(nanoseconds=3.8e9, least=4 * BATCHES, most=4000)
_USUAL_START = 32  # Below it, terms beyond 1/width² begin to show.
_LEAST_START = 8  # For a module whose wider versions cost too much.
_MOST_OVERRUN = 1.5  # Of its budget, by the widest.
_FAR_GAIN = 1e6  # Activations and attention are then within about 0.1% of their asymptotes.
_STEEP_GAIN = 100  # Below it they change quickly, and the bridge takes shorter steps.
_PLAIN_POWER = 0.1  # How far the outputs' power may be from steady, at the end of the bridge.
_BRIDGE_DRAWS = 2 * BATCHES
_MOST_SINGLE, _MOST_DOUBLE = 1e12, 1e100  # Signals whose squares stay well within each type.
_OPERATION = 0.04  # Nanoseconds for a floating-point operation,
_VALUE = 4.0  # for a value that a submodule passes on,
_PARAMETER = 15.0  # for drawing a parameter,
_SUBMODULE = 8e4  # and for building a submodule.
_SINGLE_PRECISION_GAIN = 3.5
STRANDED = (
    "The weights keep their deviation, so the signals go on growing beyond the widths that can be "
    "built. Larger weights do not show where that ends, as when the forward pass has factors that "
    "depend on the width, or overflows in the model's dtype."
)


@dataclasses.dataclass(frozen=True, eq=False)
class Rung:
    """The modules of one width."""

    model: CheckedModel
    draws: int
    single: bool  # Whether they run in float32.
    stream: int = dataclasses.field(default=0, kw_only=True)

    @property
    def width(self) -> int:
        return self.model.model.width

    @property
    def rounding(self) -> float:
        kind = "float32" if self.single else self.model.model.dtype or "float64"
        return float(import_torch().finfo(getattr(import_torch(), str(kind))).eps)

    @functools.cached_property
    def sources(self) -> "list[Source]":
        from widelimit._torch.running.readout import find_sources  # It imports PyTorch.

        return find_sources(self.model.build, self.model.x)

    @property
    def build(self) -> Build:
        return self.model.build_in_float32 if self.single else self.model.build

    def measure(
        self, read: Callable[[Module, Inputs], Outcome], seed: int, runner: Runner
    ) -> Generator[Outcome]:
        """Rungs that build one width share their draws, and with them most of their noise."""
        stream = np.random.SeedSequence([seed, self.model.model.width, self.stream])
        return measure_draws(self.build, read, self.model.x, self.draws, stream, runner)


@dataclasses.dataclass(frozen=True, eq=False)
class AmplifiedRung(Rung):
    """Those of a `plain` rung, with weights so large that they mimic a greater width."""

    plain: Rung
    amplifier: "Amplifier"
    mimicked: int

    @property
    def width(self) -> int:
        return self.mimicked

    @functools.cached_property
    def sources(self) -> "list[Source]":
        return self.amplifier.sources(self.plain.sources, self.mimicked / self.plain.width)

    @property
    def build(self) -> Build:
        ratio = self.mimicked / self.plain.width
        return functools.partial(self.amplifier.module, super().build, self.model.x, ratio)


@dataclasses.dataclass(frozen=True, eq=False)
class Ladder:
    """`far` and `bridge` are empty unless hidden weights keep a small deviation as they widen."""

    real: list[Rung]  # The narrowest first.
    start: int  # The first that the series in 1/width goes through.
    far: Sequence[Rung] = ()  # Of several widths, which all mimic one vast width.
    bridge: Sequence[Rung] = ()  # Of one width, which mimic those from the widest real one to that.
    is_stranded: bool = False  # Whether they should not be empty, but no module could mimic.

    @property
    def rungs(self) -> list[Rung]:
        return [*self.real, *self.far, *self.bridge]

    @property
    def widths(self) -> Array:
        return np.array([each.width for each in self.rungs], float)

    def series(self, replicates: Array) -> Series:
        """From the `replicates` at all the `rungs`."""
        cuts = np.cumsum([len(self.real), len(self.far)])
        (widths, _, between), (real, far, bridge) = (
            np.split(each, cuts) for each in (self.widths, replicates)
        )
        near = Series(widths, real, self.start, may_settle=not (self.far or self.is_stranded))
        if not self.far:
            return near
        built = np.array([each.model.model.width for each in self.far], float)
        return BridgedSeries(built, far, 0, True, near, Series(between, bridge, 0, False))

    def __str__(self) -> str:
        built = sorted({each.model.model.width for each in self.rungs})
        chosen = self.rungs[0].model.model.dtype
        kind = "float32" if any(each.single for each in self.rungs) else chosen
        text = f"{sum(each.draws for each in self.rungs):,} modules of widths "
        text += ", ".join(f"{each:,}" for each in built) + (f" in {kind}" if kind else "")
        return text + (", with larger weights to mimic wider ones" if self.far else "")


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
    return _beyond_saturation(Ladder(rungs, int(widths[0] == own < first)), with_own)


def _beyond_saturation(ladder: Ladder, with_real: bool) -> Ladder:
    """With amplified modules, if the hidden signals go on growing beyond the real ones."""
    from widelimit._finite.families.amplifier import Amplifier  # It imports PyTorch.

    fitted, widest = ladder.real[ladder.start :][:FITTED_WIDTHS], ladder.real[-1]
    if len(fitted) < 2 or len(fitted[0].sources) != len(widest.sources):
        return ladder
    narrow, sources = fitted[len(fitted) // 2 - 1], [fitted[0].sources, widest.sources]
    if not (amplifier := Amplifier.between(fitted[0].model, widest.model, sources)):
        return ladder
    ratios = [1]
    while amplifier.gain * ratios[-1] < _FAR_GAIN and widest.width * ratios[-1] < FAR / 16:
        ratios.append(ratios[-1] * (4 if amplifier.gain * ratios[-1] < _STEEP_GAIN else 16))
    widths = [widest.width * each for each in ratios]

    def profile(rung: Rung, width: int) -> "Profile":
        return amplifier.profile(rung.model, rung.sources, width / rung.width)

    first, largest = fitted[0], math.inf
    with contextlib.suppress(InputError):  # It overflows.
        wide, ratio = profile(widest, widest.width), widest.width / first.width
        if not profile(first, widest.width).differences(wide, ratio):
            largest = _largest_if_steady(widths[-3:], [profile(first, n) for n in widths[-3:]])
        else:
            # The forward pass has factors of its own. They may be just what undoes the gains.
            changing = profile(first, first.width).differences(wide, ratio)
            may_bend = None in changing and not all(each.readout for each in first.sources)
            if not may_bend and not any(isinstance(each, int) for each in changing):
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


def _largest_if_steady(widths: list[int], profiles: "list[Profile]") -> float:
    """The largest signal at the last of three widths, or infinity unless one power leads there."""
    logs = np.log([each.outputs or 1.0 for each in profiles])
    before, power = np.diff(logs) / np.diff(np.log(widths))
    is_steady = max(abs(power - before), abs(power - round(4 * power) / 4)) < _PLAIN_POWER
    return max(profiles[-1].hidden.values(), default=0.0) if is_steady else math.inf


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
