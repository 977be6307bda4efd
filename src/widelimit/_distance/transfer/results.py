"""The best rates, and the power law through them."""

import dataclasses
import math
from typing import Any

import numpy as np
from scipy import special

from widelimit._distance.transfer.minimum import Outcome
from widelimit._support import checks
from widelimit._support.checks import Array
from widelimit._support.errors import NotCoveredError
from widelimit._support.estimate import CONFIDENCE
from widelimit._support.results import Result, plain

_LEVEL = 0.25  # The exponents of wrong recipes are at least 1/2 from 0.
_REMEDIES = {
    "lower edge": "the loss does not clearly rise towards the least rate. Lower rates[0]",
    "upper edge": "the loss does not clearly rise towards the greatest rate. Raise rates[1]",
    "flat": "the rate makes no clear difference. Widen rates, train longer, or check that train "
    "uses its rate",
    "diverged": "every rate diverged. Lower rates, or check that train returns a finite loss",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainingRun(Result):
    width: int
    rate: float
    seed: int
    loss: float  # Infinite for NaN or an overflow.
    diverged: bool = False  # A huge loss counts too, so it depends on the other runs.


@dataclasses.dataclass(frozen=True, kw_only=True)
class BestRate(Result):
    width: int
    outcome: Outcome
    rate: float | None = None  # This and its range are None unless the outcome is "found".
    rate_range: tuple[float, float] | None = None


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class LearningRateTransfer(Result):
    """What `learning_rate_transfer` found. Every range holds at 99%.

    Attributes
    ----------
    best
        For each ``width``, its best ``rate`` and ``rate_range``. They are None unless its
        ``outcome`` is "found", and not "lower edge", "upper edge", "flat" or "diverged".
    runs
        Each has a ``width``, ``rate``, ``seed`` and ``loss``, and says whether it ``diverged``.
    seed
        The `rng` that repeats this result.
    """

    best: tuple[BestRate, ...]
    runs: tuple[TrainingRun, ...]
    seed: int

    @property
    def exponent(self) -> float | None:
        """The best rate goes as this power of the width. None if some width has no best rate."""
        return None if self._remedies() else self._power_law()[0]

    @property
    def exponent_range(self) -> tuple[float, float] | None:
        return None if self._remedies() else self._power_law()[1:]

    @property
    def transfers(self) -> bool | None:
        """True if the exponent's range lies within ±1/4, False if outside, and otherwise None."""
        least, most = self.exponent_range or (-math.inf, math.inf)
        if least > _LEVEL or most < -_LEVEL:
            return False
        return True if max(-least, most) <= _LEVEL else None

    def rate(self, width: int) -> float:
        """The best rate that the power law predicts at `width`."""
        return self._predict(width)[0]

    def rate_range(self, width: int) -> tuple[float, float]:
        """With three widths or more, it includes how far their best rates lie from a power law."""
        return self._predict(width)[1:]

    def to_dict(self) -> dict[str, Any]:
        """The verdict and the fields as plain Python values. An infinite loss becomes None."""
        names = ("transfers", "exponent", "exponent_range")
        return {name: plain(getattr(self, name)) for name in names} | super().to_dict()

    def _predict(self, width: int) -> tuple[float, float, float]:
        log_width = math.log(checks.integer(width, "width"))
        if remedies := self._remedies():
            raise NotCoveredError(" ".join(["No rate can be predicted.", *remedies]))
        rate, least, most = np.exp(self._power_law(log_width)).tolist()
        return rate, least, most

    def _power_law(self, log_width: float | None = None) -> tuple[float, float, float]:
        """The log rate at a width, or else the exponent; and the ends of its range.

        Either is a weighted sum of the log best rates, whose independent errors add in squares. The
        scatter about the line that those errors do not explain is the misfit of a power law.
        """
        design = np.array([(1, math.log(each.width)) for each in self.best])
        log_rates = np.log(np.array([each.rate for each in self.best], dtype=float))
        ends = np.log(np.array([each.rate_range for each in self.best], dtype=float))
        margins: Array = np.abs(ends - log_rates[:, None])
        squares, misfit, bend = (margins**2).mean(axis=1), 0.0, 0.0
        if spare := len(design) - 2:
            off_line = np.eye(len(design)) - design @ np.linalg.pinv(design)
            scatter = np.sum((special.ndtri((1 + CONFIDENCE) / 2) * off_line @ log_rates) ** 2)
            misfit = max(scatter - off_line.diagonal() @ squares, 0) / spare
        if misfit and log_width is not None:
            # A misfit may be a bend, which grows faster beyond the widths than a scatter would.
            line, parabola = (np.polyfit(design[:, 1], log_rates, degree) for degree in (1, 2))
            bend = np.polyval(np.polysub(parabola, line), log_width) * misfit * spare / scatter
        scales, wanted = (squares + misfit) ** -0.5, (0, 1) if log_width is None else (1, log_width)
        shares = np.array(wanted) @ np.linalg.pinv(scales[:, None] * design) * scales
        margins = np.where(shares[:, None] > 0, margins, margins[:, ::-1])
        below, above = np.sqrt(shares**2 @ (margins**2 + misfit))
        value = shares @ log_rates
        return (
            float(value),
            float(value - below + min(bend, 0)),
            float(value + above + max(bend, 0)),
        )

    def _remedies(self) -> list[str]:
        return [
            f"At width {', '.join(widths)}, {remedy}."
            for outcome, remedy in _REMEDIES.items()
            if (widths := [str(each.width) for each in self.best if each.outcome == outcome])
        ]

    def _verdict(self) -> list[str]:
        if remedies := self._remedies():
            return ["No result: not every width has a best rate.", *remedies]
        law = "It goes as width^{:.2f} ({:.2f} to {:.2f}).".format(*self._power_law())
        if self.transfers is None:
            remedy = "To decide, add a much narrower or wider width, or raise seeds."
            return [f"Undecided whether the best rate transfers. {law}".replace("-", "−"), remedy]
        verb = "transfers" if self.transfers else "does not transfer"
        return [f"The best rate {verb}. {law}".replace("-", "−")]

    def __repr__(self) -> str:
        lines = self._verdict()
        for best in self.best:
            runs = [each for each in self.runs if each.width == best.width]
            found: str = best.outcome
            if best.rate and best.rate_range:
                found = "{:.3g} ({:.3g} to {:.3g})".format(best.rate, *best.rate_range)
            diverged = sum(each.diverged for each in runs)
            lines.append(f"width {best.width}: {found}; {len(runs)} runs, {diverged} diverged")
        return "\n  ".join(lines)
