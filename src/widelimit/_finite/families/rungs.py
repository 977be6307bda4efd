"""The modules that are sampled at each width of a family, and the series that they make."""

import dataclasses
import functools
from collections.abc import Callable, Generator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from widelimit._finite.families.extrapolation import BridgedSeries, Series
from widelimit._support.budget import Budget
from widelimit._support.checks import Array
from widelimit._support.jackknife import BATCHES
from widelimit._support.parallel import Runner
from widelimit._torch.running.calls import Build, Inputs, Module
from widelimit._torch.running.draws import Outcome, measure_draws
from widelimit._torch.running.global_state import import_torch
from widelimit._torch.running.model import CheckedModel

if TYPE_CHECKING:
    from widelimit._finite.families.amplifier import Amplifier
    from widelimit._torch.running.readout import Source

# For each width.
BUDGET = Budget(nanoseconds=3.8e9, least=4 * BATCHES, most=4000)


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
        return self.amplifier.sources(self.plain.sources, self.plain.width, self.mimicked)

    @property
    def build(self) -> Build:
        widths = self.plain.width, self.mimicked
        return functools.partial(self.amplifier.module, super().build, self.model.x, *widths)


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
