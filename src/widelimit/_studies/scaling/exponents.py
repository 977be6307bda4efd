"""From runs at several widths to the exponents, and from those to a regime.

In a sound recipe each parameter's share of the progress is the same at every width. Faults are off
by a half or more in the exponent, so a quarter divides them. See docs/methods/scaling.md.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from widelimit._studies.scaling.records import Anatomy, Run, Settings
from widelimit._support.estimate import student_reach

Regime: TypeAlias = Literal["feature-learning", "kernel", "unstable", "trivial", "undecided"]
Trend: TypeAlias = Literal["grows", "level", "vanishes", "unsure"]

THRESHOLD = 0.25
_NEAR = 0.04  # An exponent this near to the threshold is on neither side of it.
_WIDE = 3  # The widest so many show whether a slope lasts.


class Exponent(NamedTuple):
    value: float  # Minus infinity for a quantity that is 0.
    error: float = 0.0  # The standard error from the seeds.
    wide: float = 0.0  # The slope between the widest models, less `value`.
    margin: float = 0.0  # To each end of its range.

    def plus(self, shift: float) -> "Exponent":
        return self._replace(value=self.value + shift)

    @property
    def trend(self) -> Trend:
        """Its range must rule out the nearest exponent on the other side, which is 0 or a half."""
        size, at_wide = abs(self.value), math.copysign(1, self.value) * (self.value + self.wide)
        if size > THRESHOLD + _NEAR and size - self.margin > _NEAR and at_wide > THRESHOLD:
            return "grows" if self.value > 0 else "vanishes"
        is_small = max(size + _NEAR, abs(at_wide) - self.margin / 2) < THRESHOLD
        return "level" if is_small and size + self.margin < 2 * THRESHOLD - _NEAR else "unsure"

    @property
    def rounded(self) -> float:
        """To the nearest half. The widest models count where they differ by more than noise."""
        bend = math.copysign(max(abs(self.wide) - self.error, 0), self.wide)
        return round(2 * (self.value + bend)) / 2 if math.isfinite(self.value) else 0.0


def fit(widths: list[int], values: list[list[float]]) -> Exponent:
    """The slope of the logarithms. `values` has those of each seed, for each width."""
    if not all(map(all, values)):
        return Exponent(-math.inf) if not any(values[-1]) else Exponent(0, math.inf, 0, math.inf)
    logs, x = [np.log(each) for each in values], np.log(widths)
    means, counts = np.array([each.mean() for each in logs]), np.array(list(map(len, logs)))
    freedom = int((counts - 1).sum())
    variance = sum(np.square(each - each.mean()).sum() for each in logs) / freedom
    weights = (x - x.mean()) / np.square(x - x.mean()).sum()
    slope, error = float(weights @ means), math.sqrt(variance * np.sum(weights**2 / counts))
    wide = float(np.polyfit(x[-_WIDE:], means[-_WIDE:], 1)[0]) - slope
    return Exponent(slope, error, wide, student_reach(freedom + 1) * error)


@dataclasses.dataclass(frozen=True, eq=False)
class Diagnosis:
    anatomy: Anatomy
    runs: dict[int, list[Run]]  # By width, the narrowest first.

    @property
    def widest(self) -> Run:
        return self.runs[max(self.runs)][0]

    def exponent(self, read: Callable[[Run], float]) -> Exponent:
        return fit(list(self.runs), [list(map(read, each)) for each in self.runs.values()])

    def _each(self, field: str, read: Callable[[Any], float] = float) -> dict[Any, Exponent]:
        """The exponent of each entry of a field that all runs have."""
        tables = [[getattr(run, field) for run in runs] for runs in self.runs.values()]
        return {
            key: fit(list(self.runs), [[read(table[key]) for table in each] for each in tables])
            for key in tables[0][0]
            if all(key in table for each in tables for table in each)
        }

    @functools.cached_property
    def shares(self) -> dict[str, Exponent]:
        return {
            name: each for name, each in self._each("shares").items() if name in self.anatomy.names
        }

    @functools.cached_property
    def updates(self) -> dict[str, Exponent]:
        return self._each("updates")

    @functools.cached_property
    def gains(self) -> dict[tuple[str, bool], Exponent]:
        """By name, and whether it is looked up. A readout's has all factors, wherever they are."""
        gains = self._each("matrices", lambda each: each.gain)
        for name, leverage in self._each("leverages").items() if self.anatomy.is_centred else ():
            if math.isfinite(gains[name, False].value):
                gains[name, False] = leverage.plus(-0.5)
        return gains

    @functools.cached_property
    def activations(self) -> dict[tuple[str, str], Exponent]:
        return self._each("activations")

    @functools.cached_property
    def reaches(self) -> dict[str, Exponent]:
        """Of the attention layers whose heads grow."""
        sizes = self._each("heads", lambda each: each.size)
        reaches = self._each("heads", lambda each: each.reach)
        return {layer: each for layer, each in reaches.items() if sizes[layer].value > THRESHOLD}

    def allowance(self, name: str) -> tuple[float, float]:
        """By how much a parameter's share, and its update, may fall in a sound recipe.

        If scores are divided by the size of a growing head, then queries and keys start with a
        gradient that is smaller by its root. SGD passes that on to the step.
        """
        is_divided = any(each.value < THRESHOLD for each in self.reaches.values())
        if name not in self.anatomy.scoring or not is_divided:
            return 0.0, 0.0
        return (1.0, 0.5) if self.widest.settings.get(name, Settings()).is_sgd else (0.5, 0.0)

    @functools.cached_property
    def trends(self) -> dict[str, Trend]:
        return {name: self._trend(name) for name in self.anatomy.names}

    def _trend(self, name: str) -> Trend:
        of_share, of_update = self.allowance(name)
        share, update = self.shares[name].plus(of_share), self.updates[name].plus(of_update)
        if share.trend == "level" or name in self.anatomy.readouts:
            return share.trend
        if share.value > 0:
            return share.trend if not of_share or update.trend == "grows" else "level"
        # A share can be small because the layer's effect is, though the layer itself still moves.
        gain = self.gains.get((name, False), self.gains.get((name, True), Exponent(0)))
        if gain.trend == "vanishes" and math.isfinite(gain.value) and not of_share:
            return share.trend
        if update.trend in ("level", "grows"):
            return "level"
        return "vanishes" if share.trend == update.trend == "vanishes" else "unsure"

    @functools.cached_property
    def too_large(self) -> tuple[str, ...]:
        """The matrices that make activations or outputs grow before any step."""
        large = [name for (name, _), each in self.gains.items() if each.trend == "grows"]
        after = [name for (name, _), each in self.activations.items() if each.trend == "grows"]
        if not after:  # Only a readout's gain shows in no later activation.
            large = [name for name in large if name in self.anatomy.readouts]
        return tuple(dict.fromkeys(large or after[:1]))

    @functools.cached_property
    def features(self) -> Exponent:
        """How far the last features move along the gradient that reaches them, for their size."""
        hidden = (self.anatomy.widening & self.trends.keys()) - set(self.anatomy.readouts)
        moving = sorted(name for name in hidden if self.trends[name] != "vanishes")
        if moving and all(any(r.leverages.values()) for each in self.runs.values() for r in each):
            return self.exponent(
                lambda run: sum(run.shares[name] for name in moving) / sum(run.leverages.values())
            )
        # With no readout to go by, features move if some matrix does.
        return max((self.updates[name] for name in moving), default=Exponent(-math.inf))

    @property
    def sharp_attention(self) -> list[str]:
        """Layers whose scores would grow, once the features move."""
        return [layer for layer, each in self.reaches.items() if each.trend == "grows"]

    @functools.cached_property
    def is_trivial(self) -> bool:
        shares = (each for name, each in self.shares.items() if name in self.anatomy.widening)
        return all(each.trend == "vanishes" for each in shares)

    @functools.cached_property
    def growing(self) -> tuple[str, ...]:
        names = {*self._with("grows"), *self.too_large}
        if self.features.trend in ("level", "grows"):
            for layer in self.sharp_attention:
                names.update(self.anatomy.projections.get(layer, ()))
        return tuple(name for name in self.anatomy.names if name in names)

    @property
    def stalled(self) -> tuple[str, ...]:
        if self.is_trivial:
            return tuple(name for name, each in self.shares.items() if each.trend == "vanishes")
        return self._with("vanishes")

    @property
    def unsure(self) -> tuple[str, ...]:
        return self._with("unsure")

    @property
    def wants_seeds(self) -> bool:
        """Whether the doubt is noise: about an exponent near 0, or a parameter of fixed size."""
        doubts = [self.shares[name] for name in self.unsure if name in self.anatomy.widening]
        return bool(self.unsure) and all(abs(each.value) < THRESHOLD / 2 for each in doubts)

    def _with(self, trend: Trend) -> tuple[str, ...]:
        return tuple(name for name, each in self.trends.items() if each == trend)

    @property
    def regime(self) -> Regime:
        if self.growing:
            return "unstable"
        if self.is_trivial:
            return "trivial"
        if self.unsure or self.features.trend == "unsure":
            return "undecided"
        if self.features.trend == "grows":
            return "unstable"
        return "kernel" if self.features.trend == "vanishes" else "feature-learning"

    @property
    def passed(self) -> bool:
        return self.regime in ("feature-learning", "kernel") and not self.stalled

    @property
    def is_mup(self) -> bool:
        return self.passed and self.regime == "feature-learning"
