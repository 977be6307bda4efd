"""Fills the page's template. Pictures are embedded, so the page works offline."""

import base64
import contextlib
import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import jinja2
import numpy as np
from matplotlib.axes import Axes

import widelimit
from widelimit import plots
from widelimit._sampling import sample
from widelimit._studies import Report, wording
from widelimit._studies.reports import affordable_draws
from widelimit._support.errors import FloatRangeError, ResourceError
from widelimit.plots._style import BLUE, GREEN, GREY, ORANGE, VERMILION, axes, canvas

_PAIRED = 4


class Picture(NamedTuple):
    caption: str
    png: str


def render_page(
    report: Report,
    *,
    source: str,
    notices: Sequence[str],
    settings: Mapping[str, str],
    workers: int | None,
) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    return environment.get_template("report.html.jinja").render(
        source=source,
        verdict=wording.verdict(report),
        meaning=wording.MEANING,
        setting=wording.setting(report),
        sections=wording.sections(report),
        notes=[*report.notes, *notices],
        pictures=list(_pictures(report, workers)),
        settings=settings,
        version=widelimit.__version__,
    )


def _picture(caption: str, draw: Callable[[Axes], object]) -> Picture:
    figure, png = canvas(5.4, 4.2), io.BytesIO()
    draw(figure.subplots())
    figure.savefig(png, format="png", metadata={"Software": None})
    return Picture(caption, base64.b64encode(png.getvalue()).decode())


def _pictures(report: Report, workers: int | None) -> Iterator[Picture]:
    kernel, net, bound = report._kernel, report.network, report.bound
    if report.distance and report.distance.value:
        caption = "The true distance, beside what can be proven and what sampling alone measures."
        yield _picture(caption, lambda ax: _comparison(report, ax))
    caption = "The limit's kernel: the covariance of the outputs at each pair of rows."
    yield _picture(caption, lambda ax: plots.kernel_heat_map(kernel, ax))
    if bound and bound.value:
        caption = "Where the sharpest bound comes from. Widen the layer with the largest share."
        yield _picture(caption, lambda ax: plots.layer_shares(bound, ax))

    rows = np.flatnonzero(kernel.diagonal())[:_PAIRED]
    if not len(rows):
        return
    x, block = report._x[rows], kernel[np.ix_(rows, rows)]
    # If sampling is too slow or leaves the range, the notes already say so.
    with contextlib.suppress(ResourceError, FloatRangeError):
        draws = sample(net, x, affordable_draws(net, x, 20_000), rng=report.seed, workers=workers)
        caption = f"Outputs of random networks at row {rows[0] + 1}, against the limit's density."
        yield _picture(caption, lambda ax: plots.output_density(draws, block, ax))
        if len(rows) > 1:
            caption = f"Outputs at rows {', '.join(map(str, rows + 1))}, two at a time."
            yield _picture(caption, lambda ax: plots.pairs(draws[:1500], block, ax))


def _comparison(report: Report, ax: Axes) -> None:
    axes(ax, xscale="log", xlabel="Distance to the limit, $W_2$")
    if found := report.distance:
        reach = [[found.value - found.lower], [found.upper - found.value]]
        ax.errorbar([found.value], ["True distance"], xerr=reach, fmt="o", color=BLUE, capsize=5)
    sampled = report.empirical_distance
    for label, value, colour in (
        ("Sharpest bound", report.bound and report.bound.value, GREEN),
        ("Theorem 3.1", report.paper_bound and report.paper_bound.value, ORANGE),
        ("Two samples", sampled and sampled.value, VERMILION),
        ("Noise floor", sampled and sampled.noise_floor, GREY),
    ):
        if value:
            ax.plot([value], [label], "o", color=colour)
    ax.margins(0.1)
    ax.invert_yaxis()
    ax.grid(axis="x", alpha=0.3)
