"""widelimit kernel, and widelimit sample"""

import enum
from pathlib import Path
from typing import IO, Annotated, Any

import typer

import widelimit as wl
from widelimit._cli import paths, terminal
from widelimit._cli.options import FILE_HELP, NetworkOptions, RunOptions, TableOptions
from widelimit._support.errors import InputError
from widelimit._support.files import is_stream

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
    resume: Annotated[
        bool, typer.Option("--resume", help="Continue an interrupted run to a .npy file.")
    ] = False,
) -> None:
    """The infinite-width kernel between all rows."""
    model, binary = network.load(run.seed), _is_binary(output)
    mapped = output if output and binary and not is_stream(output) else None
    if resume and not mapped:
        raise InputError("--resume needs --output to name a regular .npy file.")
    model, rows = table.read_for(model, file)
    net, inputs = model.for_limit(rows)
    if mapped and _write_mapped(net, inputs, kind, mapped, resume, run):
        return
    with terminal.writing(output, "wb" if binary else "w") as stream, run.start() as runner:
        compute = wl.nngp if kind is Kind.nngp else wl.ntk
        _write(stream, compute(net, inputs, **vars(runner)), binary)


def _write_mapped(
    net: Any, inputs: Any, kind: Kind, output: Path, resume: bool, run: RunOptions
) -> bool:
    """False if the file system has no memory maps."""
    from widelimit._limit.kernels.long_run import write_kernel
    from widelimit._support.unfinished import NoMemoryMapsError

    paths.require_unclaimed(output)
    try:
        with run.start() as runner:
            if write_kernel(net, inputs, kind.value, output, resume, runner, terminal.notice):
                terminal.notice(f"Wrote {output}")
    except NoMemoryMapsError as reason:
        terminal.notice(f"Warning: {reason}")
        return False
    return True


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
        _write(stream, draw(net, inputs, draws, rng=run.seed, **vars(runner)), binary)


def _is_binary(output: Path | None) -> bool:
    return output is not None and terminal.suffix_of(output, "--output", ".npy", ".csv") == ".npy"


def _write(stream: IO[Any], values: Any, binary: bool) -> None:
    import numpy as np

    from widelimit._tables import write_csv

    if binary:
        np.save(stream, values)
    else:
        write_csv(stream, values.reshape(len(values), -1))
