"""widelimit report"""

import contextlib
import shlex
from pathlib import Path
from typing import Annotated

import typer

import widelimit as wl
from widelimit._cli import options, outputs, terminal
from widelimit._cli.options import FILE_HELP, NetworkOptions, RunOptions, TableOptions, option

_EXAMPLE_ROWS = 4


def report(
    context: typer.Context,
    network: NetworkOptions,
    table: TableOptions,
    run: RunOptions,
    file: Annotated[str | None, typer.Argument(help=f"{FILE_HELP} Default: an example.")] = None,
    target: Annotated[
        str | None, option("COLUMN", "Add the distances after training and conditioning on it.")
    ] = None,
    output: Annotated[Path | None, option("FILE", "Also write a page, report.html.")] = None,
    json: Annotated[bool, option(None, "Print JSON, not words.", "--json")] = False,
    tolerance: Annotated[float, option("X", "The relative distance to plan for.")] = 0.01,
    effort: options.Effort = 1.0,
) -> None:
    """How far is this network from its Gaussian limit, and how wide must it be?"""
    model = network.load(run.seed)
    if output:
        outputs.suffix_of(output, "--output", ".html", ".htm")
    if target is None:
        inputs, y = model.read(file, table, _EXAMPLE_ROWS), None
    else:
        inputs, y = model.read_with_target(file, table, target)
    net, x = model.for_either(inputs)
    model.announce_rescaling(net)
    source = {None: "the built-in example", "-": "standard input"}.get(file) or Path(str(file)).name
    page = outputs.writing(output) if output else contextlib.nullcontext()
    with page as stream, run.start() as runner:
        found = wl.report(
            net, x, target=y, tolerance=tolerance, effort=effort, rng=run.seed, **vars(runner)
        )
        if json:
            print(terminal.as_json(found.to_dict()), file=terminal.results())
        else:
            _show(found, source if file is None else None)
        if stream:
            from widelimit._studies.report.page import render_page

            settings = {
                "Command": shlex.join(["widelimit", *context.obj]),
                "Columns": ", ".join(inputs.columns),
                "Standardised": "yes" if table.standardize else "no",
            }
            html = render_page(found, source=source, notices=inputs.notices, settings=settings)
            stream.write(html.encode(errors="backslashreplace").decode())  # For odd file names.


def _show(found: "wl.Report", example: str | None) -> None:
    from rich.padding import Padding
    from rich.table import Table

    from widelimit._studies.report import table, verdict, wording

    console = terminal.console()

    def show(lines: list[wording.Line]) -> None:
        grid = Table.grid(padding=(0, 2))
        grid.add_column(style="cyan", width=11)
        grid.add_column(overflow="fold")
        for line in lines:
            grid.add_row(*line)
        console.print(Padding.indent(grid, 2))

    if health := verdict.health(found):
        console.print(health[0], style="bold red")
        console.print("\n".join(health[1:]), end="\n\n")
    console.print(verdict.TITLE, style="bold")
    answers, (headings, *rows) = Table.grid(padding=(0, 2)), table.table(found)
    for style in ["cyan", *[""] * (len(headings) - 1)]:
        answers.add_column(style=style, overflow="fold")
    answers.add_row(*headings, style="dim")
    for row in rows:
        answers.add_row(*row)
    console.print(Padding.indent(answers, 2))
    console.print(verdict.scope(found), end="\n\n")
    console.print(verdict.verdict(found), style="bold")
    for text in filter(None, [verdict.advice(found), verdict.about_the_limit(found)]):
        console.print(text)
    console.print(verdict.meaning(found), style="dim", end="\n\n")
    network, inputs = wording.setting(found)
    show([network, inputs._replace(text=f"{inputs.text}, from {example}") if example else inputs])
    for title, lines in wording.sections(found):
        console.print(f"\n{title}", style="bold")
        show(lines)
    for note in verdict.remarks(found):
        console.print(f"\n{note}")
