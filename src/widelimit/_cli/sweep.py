"""widelimit sweep"""

from pathlib import Path
from typing import Annotated, Literal

import typer

import widelimit as wl
from widelimit._cli import options, outputs, terminal
from widelimit._cli.options import FILE_HELP, NetworkOptions, RunOptions, TableOptions, option

Of = Literal["joint", "outputs", "differences"]


def sweep(
    network: NetworkOptions,
    table: TableOptions,
    run: RunOptions,
    file: Annotated[str | None, typer.Argument(help=f"{FILE_HELP} Default: 1,1,1.")] = None,
    widths: Annotated[str, option("N,N", "Hidden widths.")] = "16,64,256,1024",
    of: Annotated[
        Of, option(None, "All rows together, one output, or the difference of two.")
    ] = "joint",
    depths: Annotated[str | None, option("N,N", "Hidden layers. Default: as in --hidden.")] = None,
    p: Annotated[str, option("P,P", "Orders; 2 unless there is one row.", "--p")] = "2",
    draws: Annotated[int | None, option("N", "Add a two-sample estimate.")] = None,
    effort: options.Effort = 1.0,
    output: Annotated[
        Path | None, option("FILE", "JSON Lines to append to. A rerun does what is missing.")
    ] = None,
    plot: Annotated[Path | None, option("FILE", "Draw it to a .png, .svg or .pdf.")] = None,
) -> None:
    """Distances and bounds over a grid of widths and depths, with the fitted slopes."""
    model = network.load(run.seed)
    rows = model.read(file, table, example_rows=2 if of == "differences" else 1)
    needs_network = of == "joint" or depths is not None
    net, inputs = model.for_limit(rows) if needs_network else model.for_either(rows)
    model.announce_rescaling(net)
    if output:
        outputs.claim_output(output)
    with outputs.plotting(plot) as ax, run.start() as runner:
        found = wl.sweep(
            net,
            inputs,
            widths=options.whole_numbers(widths, "--widths"),
            of=of,
            depths=None if depths is None else options.whole_numbers(depths, "--depths"),
            p=options.numbers(p, "--p"),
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
