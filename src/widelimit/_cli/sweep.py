"""widelimit sweep"""

import enum
from pathlib import Path
from typing import Annotated

import typer

import widelimit as wl
from widelimit._cli import models, outputs, terminal
from widelimit._cli.options import (
    FILE_HELP,
    Effort,
    NetworkOptions,
    RunOptions,
    TableOptions,
    numbers,
    whole_numbers,
)


class Of(enum.StrEnum):
    joint = "joint"
    outputs = "outputs"
    differences = "differences"


def sweep(
    network: NetworkOptions,
    table: TableOptions,
    run: RunOptions,
    file: Annotated[str | None, typer.Argument(help=f"{FILE_HELP} Default: 1,1,1.")] = None,
    widths: Annotated[str, typer.Option(help="Hidden widths.", metavar="N,N")] = "16,64,256,1024",
    of: Annotated[
        Of, typer.Option(help="All rows together, one output, or the difference of two.")
    ] = Of.joint,
    depths: Annotated[
        str | None, typer.Option(help="Hidden layers. Default: as in --hidden.", metavar="N,N")
    ] = None,
    p: Annotated[str, typer.Option("--p", help="Orders; 2 unless there is one row.")] = "2",
    draws: Annotated[int | None, typer.Option(help="Add a two-sample estimate.")] = None,
    effort: Effort = 1.0,
    output: Annotated[
        Path | None, typer.Option(help="JSON Lines to append to. A rerun does what is missing.")
    ] = None,
    plot: Annotated[Path | None, typer.Option(help="Draw it to a .png, .svg or .pdf.")] = None,
) -> None:
    """Distances and bounds over a grid of widths and depths, with the fitted slopes."""
    model, rows = table.read_for(
        network.load(run.seed), file, example_rows=1 + (of is Of.differences)
    )
    needs_network = of is Of.joint or depths is not None
    net, inputs = model.for_limit(rows) if needs_network else model.for_either(rows)
    models.announce_rescaling(model, net)
    if output:
        outputs.claim_output(output)
    with outputs.plotting(plot) as ax, run.start() as runner:
        found = wl.sweep(
            net,
            inputs,
            widths=whole_numbers(widths, "--widths"),
            of=of.value,
            depths=None if depths is None else whole_numbers(depths, "--depths"),
            p=numbers(p, "--p"),
            draws=draws,
            effort=effort,
            output=output and terminal.redirected(output),
            rng=run.seed,
            **vars(runner),
        )
        _show(found)
        if ax:
            from widelimit import plots

            plots.convergence(found, ax)


def _show(found: "wl.Sweep") -> None:
    from rich import box
    from rich.table import Table

    from widelimit._distance.sweeps.slopes import kind_of
    from widelimit._studies.report.wording import down, number, up

    table = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 0, 0, 1))
    is_estimate = kind_of([point.distance for point in found.points]) == "estimate"
    value = "estimate" if is_estimate else "distance"
    headings = ["depth", "p", "width", value, "lower", "upper", "relative", "bound"]
    for heading in [*headings, "sampled", "floor"] if found.settings["draws"] else headings:
        table.add_column(heading, justify="right", overflow="fold")
    for point in found.points:
        true, sampled = point.distance, point.empirical_distance
        table.add_row(
            *(f"{point.depth}", f"{point.p:g}", f"{point.width}"),
            *(number(true.value), down(true.lower), up(true.upper)),
            f"{number(100 * true.relative)}%",
            up(point.bound.value) if point.bound and point.p <= 2 else "none",
            *([number(sampled.value), number(sampled.noise_floor)] if sampled else []),
        )
    console = terminal.console()
    console.print(table, end="\n\n")
    for curve in found.curves:
        unsure = curve.slope and curve.slope.standard_error is None
        remark = " (its error needs three widths)" if unsure else ""
        console.print(f"Depth {curve.depth}, p = {curve.p:g}: {curve.rate()}{remark}")
