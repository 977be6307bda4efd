"""widelimit kernel, and widelimit sample"""

from pathlib import Path
from typing import IO, Annotated, Any

import typer

import widelimit as wl
from widelimit._cli import options, outputs, terminal
from widelimit._cli.options import FILE_HELP, NetworkOptions, RunOptions, TableOptions, option
from widelimit._support.errors import InputError
from widelimit._support.files import is_stream

_KIND_HELP = "The limit's covariance, or the NTK."
File = Annotated[str, typer.Argument(help=FILE_HELP)]
Output = Annotated[
    Path | None, option("FILE", "A .npy or .csv file. Default: CSV on standard output.")
]


def kernel(
    file: File,
    network: NetworkOptions,
    table: TableOptions,
    run: RunOptions,
    kind: Annotated[options.KernelKind, option(None, _KIND_HELP)] = "nngp",
    output: Output = None,
    resume: Annotated[
        bool, option(None, "Continue an interrupted run to a .npy file.", "--resume")
    ] = False,
) -> None:
    """The infinite-width kernel between all rows."""
    from widelimit._limit.kernels.long_run import write_kernel
    from widelimit._support.unfinished import NoMemoryMapsError

    model, binary = network.load(run.seed), _is_binary(output)
    mapped = output if output and binary and not is_stream(output) else None
    if resume and not mapped:
        raise InputError("--resume needs --output to name a regular .npy file.")
    net, inputs = model.for_limit(model.read(file, table))
    with run.start() as runner:
        if mapped:
            outputs.require_unclaimed(mapped)
            try:
                if write_kernel(net, inputs, kind, mapped, resume, runner, terminal.notice):
                    terminal.notice(f"Wrote {mapped}")
                return
            except NoMemoryMapsError as reason:  # The kernel is then computed in memory.
                terminal.notice(f"Warning: {reason}")
        with outputs.writing(output, "wb" if binary else "w") as stream:
            compute = wl.nngp if kind == "nngp" else wl.ntk
            _write(stream, compute(net, inputs, **vars(runner)), binary)


def sample(
    file: File,
    draws: Annotated[int, option("N", "How many networks to draw.")],
    network: NetworkOptions,
    table: TableOptions,
    run: RunOptions,
    limit: Annotated[bool, option(None, "Draw from the limit instead.", "--limit")] = False,
    output: Output = None,
) -> None:
    """Outputs of random finite networks, as (draws, rows, outputs)."""
    model, binary = network.load(run.seed), _is_binary(output)
    rows = model.read(file, table)
    net, inputs = model.for_limit(rows) if limit else model.for_either(rows)
    with outputs.writing(output, "wb" if binary else "w") as stream, run.start() as runner:
        draw = wl.sample_limit if limit else wl.sample
        _write(stream, draw(net, inputs, draws, rng=run.seed, **vars(runner)), binary)


def _is_binary(output: Path | None) -> bool:
    return output is not None and outputs.suffix_of(output, "--output", ".npy", ".csv") == ".npy"


def _write(stream: IO[Any], values: Any, binary: bool) -> None:
    import numpy as np

    from widelimit._tables import write_csv

    if binary:
        np.save(stream, values)
    else:
        write_csv(stream, values.reshape(len(values), -1))
