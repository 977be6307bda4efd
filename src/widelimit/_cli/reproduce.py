"""widelimit reproduce"""

from pathlib import Path
from typing import Annotated

import typer

from widelimit._cli import outputs, terminal
from widelimit._cli.options import RunOptions, option
from widelimit._support.errors import InputError

_NAMES = (
    "figure2, figure3, figure4, depth, transport, stable, pairs, linear-neuron, arccosine, "
    "functions"
)


def reproduce(
    run: RunOptions,
    names: Annotated[list[str] | None, typer.Argument(help=f"{_NAMES}. Default: all.")] = None,
    output: Annotated[Path, option("FOLDER", "The folder to write to.")] = Path("figures"),
    draws: Annotated[int, option("N", "The samples' size, for figure3 alone.")] = 3000,
) -> None:
    """The figures of Basteri and Trevisan (2022) and of Bernstein's lecture, with their numbers."""
    from widelimit._distance.transport import require_solvable
    from widelimit._studies.reproductions import FIGURES, Experiment
    from widelimit._support import checks
    from widelimit._support.results import SCHEMA, plain

    chosen = [checks.one_of(name, "figure", FIGURES) for name in dict.fromkeys(names or FIGURES)]
    draws = checks.integer(draws, "--draws")
    require_solvable(draws, draws, 2, 2, "Lower --draws.")
    try:
        output.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot make the folder {output}: {error.strerror}.") from error
    with run.start() as runner:
        for name in chosen:
            with (
                outputs.writing(output / f"{name}.json") as text,
                outputs.writing(output / f"{name}.png", "wb") as picture,
            ):
                figure, numbers = FIGURES[name](Experiment(draws, run.seed, runner))
                figure.savefig(picture, format="png")
                heading = {"schema": SCHEMA, "figure": name, "seed": run.seed}
                print(terminal.as_json(heading | plain(numbers)), file=text)
