"""The pictures of a report's page, most useful first."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, NullFormatter

from widelimit import plots
from widelimit._studies.report import table, verdict
from widelimit._studies.report.findings import Answer, Findings, Illustrations, LayerEffects
from widelimit._studies.report.questions import QUESTIONS
from widelimit._support.checks import Array
from widelimit.plots._style import BLACK, BLUE, GREEN, GREY, ORANGE, PURPLE, SKY, VERMILION, axes

Picture: TypeAlias = tuple[str, Callable[[Axes], object]]  # A caption, and what draws it.

_PALETTE = BLUE, VERMILION, GREEN, PURPLE, ORANGE, SKY
# Curves often coincide, so each of the first three is thinner than the one that it may cover.
_THICKNESSES, _LATER_THICKNESS = (4.5, 2.8, 1.3), 1.8
_BEYOND = 3  # Curves are carried this many times beyond the widths at which they are known.


def _colour(question: str) -> str:
    return _PALETTE[list(QUESTIONS).index(question) % len(_PALETTE)]


def pictures(report: Findings) -> Iterator[Picture]:
    health = report.initialization
    caption = "Each layer's signal and gradient at initialisation."
    if health and not health.passed:
        yield caption, functools.partial(plots.initialization, health)
    yield from _distance_pictures(report)
    if health and health.passed and len(health.layers) > 1:
        yield caption, functools.partial(plots.initialization, health)


def _distance_pictures(report: Findings) -> Iterator[Picture]:
    subject, drawn = report._subject, report._illustrations
    found = {name: each for name, each in table.answers(report).items() if each.relative}
    if found and (width := subject.width):
        caption = (
            "Distance against width. Dots with ranges are this network. Any dotted lines carry "
            "the curves on as 1/width."
        )
        if subject.network and subject.network.is_uneven:
            caption += " The curves are for equal layers, and the dots stand at the narrowest."
        yield caption, functools.partial(_against_width, report, found, width)
    if "joint" in found and drawn and (curve := drawn.by_rows):
        caption = (
            "Distance against the number of rows. The line estimates the joint distance on random "
            "subsets, and the dot with a range is that of all rows."
        )
        yield caption, functools.partial(_against_rows, report, found, curve)
    if effects := report.layer_effects:
        caption = (
            f"{table.label(report, effects.question)}, with each hidden layer doubled in turn."
        )
        yield caption, functools.partial(_layers, report, effects)
    if drawn and len(drawn.correlation) > 1:
        yield from _kernel_pictures(drawn, report.inputs.rows_used)
    if drawn and (draws := drawn.outputs) is not None:
        rows = [str(row + 1) for row in drawn.rows]
        caption = f"Outputs of random networks at row {rows[0]}, against the limit's density."
        yield caption, lambda ax: plots.output_density(draws, drawn.kernel, ax)
        if len(rows) > 1:
            caption = f"Outputs at rows {', '.join(rows)}, two at a time."
            yield caption, lambda ax: plots.pairs(draws[:1500], drawn.kernel, ax)


def _distance_axes(ax: Axes, report: Findings, xlabel: str) -> None:
    axes(ax, xscale="log", yscale="log", xlabel=xlabel, ylabel=table.distance_heading(report))
    tolerance = table.tolerance(report)
    ax.axhline(
        tolerance,
        color=BLACK,
        linewidth=0.8,
        linestyle="--",
        label=f"tolerance, {100 * tolerance:g}%",
    )


def _finish(ax: Axes) -> None:
    """Plain numbers on both axes, and the legend below, where it covers nothing."""
    for axis, (low, high) in ((ax.xaxis, ax.get_xlim()), (ax.yaxis, ax.get_ylim())):
        axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 300 * low else (1,)))
        axis.set_minor_formatter(NullFormatter())
    ax.xaxis.set_major_formatter(
        lambda value, _: f"{value:,.0f}" if 1 <= value < 1e6 else f"{value:g}"
    )
    ax.yaxis.set_major_formatter(
        lambda value, _: f"{100 * value:.3g}%" if value <= 1 else f"{value:,.0f} ×"
    )
    ax.figure.legend(loc="outside lower center", ncols=2, fontsize="small", frameon=False)


def _with_range(ax: Axes, place: float, answer: Answer, colour: str) -> None:
    """A range that reaches 0 or infinity would stretch the axis, so it is cut at a factor of 30."""
    value, (low, high) = answer.relative, answer.relative_range
    reach = [[value - max(low, value / 30)], [min(high, 30 * value) - value]]
    ax.errorbar(
        [place], [value], yerr=np.maximum(reach, 0), fmt="o", color=colour, capsize=3, markersize=5
    )


def _against_width(report: Findings, found: dict[str, Answer], own: int, ax: Axes) -> None:
    _distance_axes(ax, report, "Width")
    ax.axvline(own, color=GREY, linewidth=0.8, label=f"this network, width {own:,}")
    thicknesses = itertools.chain(_THICKNESSES, itertools.repeat(_LATER_THICKNESS))
    for (name, answer), thickness in zip(found.items(), thicknesses, strict=False):
        colour = _colour(name)
        curve = [each for each in answer._curve if each[1]] or [(own, answer.relative)]
        ax.plot(
            *zip(*curve, strict=True),
            color=colour,
            linewidth=thickness,
            label=table.label(report, name),
        )
        # Other questions may fall more slowly, and so may outputs that grow or vanish.
        if name in ("outputs", "differences", "joint") and answer.width and not answer.exponent:
            (first, above), (last, below) = curve[0], curve[-1]
            least = max(first / _BEYOND, 1)
            ax.plot([least, first], [above * first / least, above], ":", color=colour)
            ax.plot([last, last * _BEYOND], [below, below / _BEYOND], ":", color=colour)
        _with_range(ax, own, answer, colour)
    if not any(each._curve for each in found.values()):  # One width alone spans no axis.
        ax.set_xlim(own / _BEYOND, own * _BEYOND)
    _finish(ax)


def _against_rows(
    report: Findings, found: dict[str, Answer], curve: dict[int, float], ax: Axes
) -> None:
    _distance_axes(ax, report, "Rows")
    for name in [each for each in ("outputs", "differences") if each in found]:
        ax.axhline(found[name].relative, color=_colour(name), label=table.label(report, name))
    ax.plot([*curve], [*curve.values()], ".-", color=_colour("joint"), label="These rows together")
    _with_range(ax, report.inputs.rows_used, found["joint"], _colour("joint"))
    _finish(ax)


def _layers(report: Findings, effects: LayerEffects, ax: Axes) -> None:
    axes(ax, xlabel=table.distance_heading(report), ylabel="Layer doubled")
    doubled = effects.doubled
    ax.barh(
        range(len(doubled) + 1),
        [effects.relative, *(each.relative for each in doubled)],
        xerr=[math.nan, *(each.standard_error or math.nan for each in doubled)]
        if doubled[0].standard_error
        else None,
        color=[GREY, *(BLUE if each.layers == effects.best else SKY for each in doubled)],
    )
    names = ["none", *(verdict.named(each.layers) for each in doubled)]
    ax.set_yticks(range(len(names)), names, parse_math=False)
    ax.invert_yaxis()
    ax.xaxis.set_major_formatter(lambda value, _: f"{100 * value:.3g}%")


def _kernel_pictures(drawn: Illustrations, rows: int) -> Iterator[Picture]:
    shares = drawn.spectrum[drawn.spectrum > 1e-13 * drawn.spectrum[0]]  # The rest is rounding.
    caption = "The kernel's spectrum: the share of the limit's variance in each direction."
    yield caption, functools.partial(_spectrum, shares)
    caption = "The limit's correlation between each pair of rows."
    if drawn.is_sorted:
        some = (
            f"{len(drawn.correlation)} of the rows" if len(drawn.correlation) < rows else "the rows"
        )
        caption = f"The limit's correlation between {some}, with similar ones side by side."
    yield caption, functools.partial(_correlation, drawn.correlation)


def _spectrum(shares: Array, ax: Axes) -> None:
    axes(
        ax,
        xscale="log",
        yscale="log",
        xlabel="Direction, largest first",
        ylabel="Share of the variance",
    )
    ax.plot(np.arange(1, len(shares) + 1), shares, ".-", color=BLUE, markersize=4, linewidth=1)
    ax.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if len(shares) < 300 else (1,)))
    ax.xaxis.set_major_formatter(lambda value, _: f"{value:,.0f}")
    ax.xaxis.set_minor_formatter(NullFormatter())


def _correlation(correlation: Array, ax: Axes) -> None:
    image: Any = plots.kernel_heat_map(correlation, ax).images[0]
    image.colorbar.set_label("Correlation")
