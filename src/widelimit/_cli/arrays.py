"""widelimit kernel, and widelimit sample"""

import contextlib
import enum
import sys
from pathlib import Path
from typing import IO, Annotated, Any

import typer

import widelimit as wl
from widelimit._cli import terminal
from widelimit._cli.options import FILE_HELP, NetworkOptions, RunOptions, TableOptions

File = Annotated[str, typer.Argument(help=FILE_HELP)]
Output = Annotated[
    Path | None, typer.Option(help="A .npy or .csv file. Default: CSV on standard output.")
]


class Kind(enum.StrEnum):
    nngp = "nngp"
    ntk = "ntk"


def kernel(
    file: File,
    network: NetworkOptions,
    table: TableOptions,
    run: RunOptions,
    kind: Annotated[Kind, typer.Option(help="The limit's covariance, or the NTK.")] = Kind.nngp,
    output: Output = None,
) -> None:
    """The infinite-width kernel between all rows."""
    model, binary = network.load(run.seed), _is_binary(output)
    model, rows = table.read_for(model, file)
    net, inputs = model.for_limit(rows)
    with terminal.writing(output, "wb" if binary else "w") as stream, run.start() as runner:
        compute = wl.nngp if kind is Kind.nngp else wl.ntk
        _write(stream, compute(net, inputs, **vars(runner)), binary)


def sample(
    file: File,
    draws: Annotated[int, typer.Option(help="How many networks to draw.")],
    network: NetworkOptions,
    table: TableOptions,
    run: RunOptions,
    limit: Annotated[bool, typer.Option("--limit", help="Draw from the limit instead.")] = False,
    output: Output = None,
) -> None:
    """Outputs of random finite networks, as (draws, rows, outputs)."""
    model, binary = network.load(run.seed), _is_binary(output)
    model, rows = table.read_for(model, file)
    net, inputs = model.for_limit(rows) if limit else model.for_sampling(rows)
    with terminal.writing(output, "wb" if binary else "w") as stream, run.start() as runner:
        draw = wl.sample_limit if limit else wl.sample
        with contextlib.redirect_stdout(sys.stderr):  # A user's module may print.
            values = draw(net, inputs, draws, rng=run.seed, **vars(runner))
        _write(stream, values, binary)


def _is_binary(output: Path | None) -> bool:
    return output is not None and terminal.suffix_of(output, "--output", ".npy", ".csv") == ".npy"


def _write(stream: IO[Any], values: Any, binary: bool) -> None:
    import numpy as np

    from widelimit._tables import write_csv

    if binary:
        np.save(stream, values)
    else:
        write_csv(stream, values.reshape(len(values), -1))
