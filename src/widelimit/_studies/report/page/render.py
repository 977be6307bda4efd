"""Fills the page's templates. Pictures are embedded, so the page works offline."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jinja2

import widelimit
from widelimit._studies.report import table, verdict, wording
from widelimit._studies.report.findings import Findings
from widelimit._studies.report.page.pictures import pictures
from widelimit.plots._style import encoded


def render_page(
    report: Findings,
    *,
    source: str = "",
    notices: Sequence[str] = (),
    settings: Mapping[str, str] | None = None,
) -> str:
    own = {
        "Network": repr(report.network),
        "Seed": str(report.seed),
        "Tolerance": f"{table.tolerance(report):g}",
        "Effort": f"{report._effort:g}",
    }
    return _rendered(
        "report.html.jinja",
        report,
        source=source,
        notes=[*verdict.remarks(report), *notices],
        pictures=[(caption, encoded(draw)) for caption, draw in pictures(report)],
        sections=wording.sections(report),
        settings={**(settings or {}), **own},
        version=widelimit.__version__,
    )


def render_summary(report: Findings) -> str:
    """The page's opening and its first picture."""
    chosen = itertools.islice(pictures(report), bool(table.answers(report)))
    first = [(caption, encoded(draw)) for caption, draw in chosen]
    return _rendered("notebook.html.jinja", report, notes=verdict.remarks(report), pictures=first)


def _rendered(template: str, report: Findings, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
    )
    return environment.get_template(template).render(
        title=verdict.TITLE,
        health=verdict.health(report),
        rows=table.table(report),
        scope=verdict.scope(report),
        verdict=verdict.verdict(report),
        advice=verdict.advice(report),
        limit=verdict.about_the_limit(report),
        meaning=verdict.meaning(report),
        setting=wording.setting(report),
        **values,
    )
