"""The body of a report in words, for the terminal and the page alike."""

import decimal
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from widelimit._distance.bounds import Bound
from widelimit._networks import MLP
from widelimit._studies.report.findings import Findings
from widelimit._support import phrases
from widelimit._support.phrases import counted

_MOST_LAYERS_LISTED = 8
MOST_WIDTH = 10**6  # No one builds a wider layer, so more digits would say nothing.


class Line(NamedTuple):
    label: str
    text: str


def number(value: float, rounding: str = decimal.ROUND_HALF_EVEN) -> str:
    """Three digits. A bound is rounded outwards, so that it stays one."""
    if math.isinf(value):
        return "∞"
    rounded = float(decimal.Context(prec=3, rounding=rounding).create_decimal(f"{value:.14g}"))
    return f"{rounded:,.0f}" if 1000 <= rounded < 1e7 else f"{rounded:.3g}"


def up(value: float) -> str:
    return number(value, decimal.ROUND_CEILING)


def down(value: float) -> str:
    return number(value, decimal.ROUND_FLOOR)


def percent(relative: float, shown: Callable[[float], str] = number) -> str:
    """Beyond 100%, the outputs have nothing in common with their limit."""
    is_extreme = relative >= 1 or 0 < relative < phrases.LEAST_SHOWN
    return phrases.percent(relative) if is_extreme else f"{shown(100 * relative)}%"


def percent_range(low: float, high: float) -> str:
    if low >= 1 or high < phrases.LEAST_SHOWN:
        return percent(low if low >= 1 else high)
    if high >= 1:
        return f"{percent(low, down)} or more" if low >= phrases.LEAST_SHOWN else "no upper end"
    if low < phrases.LEAST_SHOWN:
        return f"at most {percent(high, up)}"
    return f"{percent(low, down)} to {percent(high, up)}"


def width_in_words(width: int) -> str:
    return f"{width:,}" if width <= MOST_WIDTH else "over a million"


def _span(ends: tuple[float, float]) -> str:
    return " to ".join(dict.fromkeys(map(number, ends)))


def _listed(values: tuple[float, ...], style: str) -> str:
    shown = [format(value, style) for value in values[:_MOST_LAYERS_LISTED]]
    return ", ".join([*shown, "…"] if len(values) > len(shown) else shown)


def plain_stack(report: Findings) -> MLP | None:
    network = report._subject.network
    return network.stack if network else None


def _describe(report: Findings) -> str:
    if not (net := plain_stack(report)):
        return repr(report.network)
    widths, weights, biases = (
        values[:1] if len(set(values)) == 1 else values
        for values in (net.hidden, net.weight_variances, net.bias_variances)
    )
    shape = "no hidden layer"
    if net.hidden:
        layers = counted(len(net.hidden), f"hidden {net.activation} layer")
        shape = f"{layers} of width {_listed(widths, 'd')}"
    law = "" if net.weights == "gaussian" else f"{net.weights} weights, "
    return (
        f"{shape}; {counted(net.outputs, 'output')}; {law}"
        f"weight variance {_listed(weights, '.4g')}, bias variance {_listed(biases, '.4g')}"
    )


def setting(report: Findings) -> list[Line]:
    inputs = report.inputs
    used = f"; a random {inputs.rows_used:,} used" if inputs.rows_used < inputs.rows else ""
    rows = f"{counted(inputs.rows, 'row')} of {counted(inputs.features, 'feature')}{used}"
    return [Line("Network", _describe(report)), Line("Inputs", rows)]


def sections(report: Findings) -> list[tuple[str, list[Line]]]:
    parts = (
        ("How the table was computed", _methods),
        ("All rows together (Wasserstein W₂, in the units of the outputs)", _distance),
        ("Proven upper bounds (Theorem 3.1 is that of Basteri and Trevisan)", _bounds),
        ("The limit: a centred Gaussian process", _limit),
        ("Sampling alone (the paper's estimate)", _sampling),
    )
    return [(title, lines) for title, part in parts if (lines := list(part(report)))]


def _methods(report: Findings) -> Iterator[Line]:
    for question, answer in (report.answers or {}).items():
        yield Line(question.capitalize(), answer.method)


def _distance(report: Findings) -> Iterator[Line]:
    if (found := report.distance) is None:
        return
    relative = f"{percent(found.relative)} of the limit's size"
    if found.upper - found.lower <= 1e-4 * found.value:
        yield Line("Value", f"{found.value:.5g}, or {relative}")
    else:
        yield Line("Estimate", f"{number(found.value)}, or {relative}")
        bracket = f"{down(found.lower)} to {up(found.upper)}"
        yield Line("Bracket", f"{bracket}, at {100 * found.confidence:g}% confidence")
    if found.row_range and report.inputs.rows_used > 1:
        yield Line("Single rows", f"{_span(found.row_range)}, exact")


def _bound(bound: Bound) -> str:
    text = f"{up(bound.value)} ({percent(bound.relative, up)})"
    return text if bound.informative else f"{text}: no better than the trivial {up(bound.trivial)}"


def _bounds(report: Findings) -> Iterator[Line]:
    for label, bound in (("Sharpest", report.bound), ("Theorem 3.1", report.paper_bound)):
        if bound is not None:
            yield Line(label, _bound(bound))
    if report.bound and (width := report.required_width):
        goal = f"a distance of {100 * width.tolerance:g}%"
        text = width.guaranteed_method
        if width.guaranteed:
            text = f"{goal} at a width of {width_in_words(width.guaranteed)}"
        yield Line("Guaranteed", text)


def _limit(report: Findings) -> Iterator[Line]:
    if (limit := report.limit) is None:
        return
    rows = report.inputs.rows_used
    yield Line("Size", f"{number(limit.size)}, the root mean square length of all outputs together")
    yield Line("Each output", f"standard deviation {_span(limit.deviation_range)}")
    if limit.correlation_range:
        yield Line("Two rows", f"correlation {_span(limit.correlation_range)}")
        repeats = (
            f" ({counted(limit.repeated_rows, 'repeated row')})" if limit.repeated_rows else ""
        )
        yield Line(
            "Kernel",
            f"rank {limit.rank:,} of {rows:,}{repeats}; 99% of the variance lies in "
            f"{counted(limit.leading_directions, 'direction')}",
        )


def _sampling(report: Findings) -> Iterator[Line]:
    if (sampled := report.empirical_distance) is None:
        return
    is_clear = sampled.kind != "unresolved"
    meaning = (": it stands clear" if is_clear else ": it is mostly noise") if sampled.value else ""
    yield Line(
        "Two samples",
        f"{number(sampled.value)} from {sampled.draws:,} draws, over a noise floor of "
        f"{number(sampled.noise_floor)}{meaning}",
    )
