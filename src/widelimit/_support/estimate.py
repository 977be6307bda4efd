"""One way to state a number, how far to trust it, and how it was found."""

import math
from typing import Any, Literal, NamedTuple, TypeAlias

from widelimit._support.results import Result, plain

CONFIDENCE = 0.99  # Of every range that is printed.

# Plain strings, so that JSON and pickles hold them as they are.
#   exact         A formula or a quadrature. The range is its numerical error.
#   sampled       From random networks of this very width.
#   extrapolated  Carried from other widths, or from the limit, by the rate 1/width.
#   unresolved    Sampling cannot tell it from 0, or did not converge.
Kind: TypeAlias = Literal["exact", "sampled", "extrapolated", "unresolved"]


def student_reach(batches: int, confidence: float = CONFIDENCE) -> float:
    """The standard errors from an estimate to each end of its range."""
    from scipy import special

    return float(special.stdtrit(batches - 1, (1 + confidence) / 2))


def unless_unresolved(kind: Kind, lower: float) -> Kind:
    return kind if lower > 0 or kind == "exact" else "unresolved"


class Estimate(NamedTuple):
    """A distance, which is never negative, and the ends of its range."""

    value: float
    lower: float
    upper: float
    standard_error: float  # For an exact value, its numerical error. Infinite if it has none.
    kind: Kind
    method: str = ""  # For people. No code reads it.

    @classmethod
    def exact(cls, value: float, error: float, method: str) -> "Estimate":
        return cls(
            value, max(value - error, 0.0), value + error, error, "exact", f"exact: {method}"
        )

    @classmethod
    def sampled(
        cls, value: float, error: float, batches: int, kind: Kind = "sampled"
    ) -> "Estimate":
        """With Student's range, for a standard `error` that comes from independent `batches`."""
        margin = student_reach(batches) * error
        lower = max(value - margin, 0.0)
        return cls(value, lower, value + margin, error, unless_unresolved(kind, lower))

    @classmethod
    def between(
        cls, value: float, lower: float, upper: float, kind: Kind, method: str
    ) -> "Estimate":
        """For a range that does not come from a standard error."""
        return cls(value, lower, upper, math.inf, kind, method)


class DistanceResult(Result):
    """A public distance. It has a `kind`, and a `relative_range` around its headline value."""

    def to_dict(self) -> dict[str, Any]:
        """The public fields as plain Python values. Infinity becomes None, as JSON has none."""
        stated = {name: plain(getattr(self, name)) for name in ("relative_range", "kind")}
        return super().to_dict() | stated


def stored_kind(method: str, lower: float) -> Kind:
    """Migrates a record of version 1, which has its kind only in the words of its `method`."""
    if method.startswith("exact"):
        return "exact"
    if not method.startswith("sampled"):  # The value inside a bracket.
        return "extrapolated"
    return unless_unresolved(
        "extrapolated" if "by the rate 1/width" in method else "sampled", lower
    )
