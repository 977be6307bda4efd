"""From runs at several widths to the exponents, and from those to a regime.

In a sound recipe each parameter's share of the progress is the same at every width. Faults are off
by a half or more in the exponent, so a quarter divides them. See docs/methods/scaling.md.
"""

import math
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


def _with(trend: Trend, exponents: dict[Any, Exponent]) -> tuple[Any, ...]:
    return tuple(key for key, each in exponents.items() if each.trend == trend)


class Diagnosis:
    """The exponents of `runs`, which are by width with the narrowest first, and what they mean."""

    def __init__(self, anatomy: Anatomy, runs: dict[int, list[Run]]) -> None:
        self.anatomy, self.runs, self.widest = anatomy, runs, runs[max(runs)][0]
        self.shares = {n: each for n, each in self._each("shares").items() if n in anatomy.names}
        self.updates, self.activations = self._each("updates"), self._each("activations")
        self.gains = self._each("gains")
        # A readout's gain has all factors, wherever they are.
        for name, leverage in self._each("leverages").items() if anatomy.is_centred else ():
            if math.isfinite(self.gains[name, False].value):
                self.gains[name, False] = leverage.plus(-0.5)
        # Of the attention layers whose heads grow.
        heads, reaches = self._each("heads"), self._each("reaches")
        self.reaches = {n: each for n, each in reaches.items() if heads[n].value > THRESHOLD}
        self.sharp_attention = _with("grows", self.reaches)  # Scores grow once features move.

        self.trends = {name: self._trend(name) for name in anatomy.names}
        self.steep, self.stalled, self.unsure = (
            tuple(name for name, each in self.trends.items() if each == trend)
            for trend in ("grows", "vanishes", "unsure")
        )
        vanishing = _with("vanishes", self.shares)
        self.is_trivial = (anatomy.widening & self.shares.keys()).issubset(vanishing)
        if self.is_trivial:
            self.stalled = vanishing
        self.too_large, self.features = self._too_large(), self._features()

    def _each(self, field: str) -> dict[Any, Exponent]:
        """The exponent of each entry of a field that all runs have."""
        tables = [[getattr(run, field) for run in runs] for runs in self.runs.values()]
        return {
            key: fit(list(self.runs), [[table[key] for table in each] for each in tables])
            for key in tables[0][0]
            if all(key in table for each in tables for table in each)
        }

    def allowance(self, name: str) -> tuple[float, float]:
        """By how much a parameter's share, and its update, may fall in a sound recipe.

        If scores are divided by the size of a growing head, then queries and keys start with a
        gradient that is smaller by its root. SGD passes that on to the step.
        """
        is_divided = any(each.value < THRESHOLD for each in self.reaches.values())
        if name not in self.anatomy.scoring or not is_divided:
            return 0.0, 0.0
        return (1.0, 0.5) if self.widest.settings.get(name, Settings()).is_sgd else (0.5, 0.0)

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

    def _too_large(self) -> tuple[str, ...]:
        """The matrices that make activations or outputs grow before any step."""
        large = [name for name, _ in _with("grows", self.gains)]
        after = [name for name, _ in _with("grows", self.activations)]
        if not after:  # Only a readout's gain shows in no later activation.
            large = [name for name in large if name in self.anatomy.readouts]
        return tuple(dict.fromkeys(large or after[:1]))

    def _features(self) -> Exponent:
        """How far the last features move along the gradient that reaches them, for their size."""
        hidden = (self.anatomy.widening & self.trends.keys()) - set(self.anatomy.readouts)
        moving = sorted(name for name in hidden if self.trends[name] != "vanishes")
        if moving and all(any(r.leverages.values()) for each in self.runs.values() for r in each):
            movements = [
                [sum(r.shares[name] for name in moving) / sum(r.leverages.values()) for r in runs]
                for runs in self.runs.values()
            ]
            return fit(list(self.runs), movements)
        # With no readout to go by, features move if some matrix does.
        return max((self.updates[name] for name in moving), default=Exponent(-math.inf))

    @property
    def growing(self) -> tuple[str, ...]:
        names = {*self.steep, *self.too_large}
        if self.features.trend in ("level", "grows"):
            for layer in self.sharp_attention:
                names.update(self.anatomy.projections.get(layer, ()))
        return tuple(name for name in self.anatomy.names if name in names)

    @property
    def wants_seeds(self) -> bool:
        """Whether the doubt is noise: about an exponent near 0, or a parameter of fixed size."""
        doubts = [self.shares[name] for name in self.unsure if name in self.anatomy.widening]
        return bool(self.unsure) and all(abs(each.value) < THRESHOLD / 2 for each in doubts)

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
