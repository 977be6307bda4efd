"""widelimit predict"""

import dataclasses
import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from widelimit._cli import terminal
from widelimit._cli.options import KernelKind, NetworkOptions, RunOptions, TableOptions, option
from widelimit._cli.outputs import claim_input, plotting, writing
from widelimit._support.errors import InputError

Task = Literal["auto", "regression", "classification"]
_AUTO_HELP = (
    "Encode categories, impute, standardise, and tune the network, all from TRAIN. Network options "
    "that you give are kept. With --no-auto, the numeric columns and the network are taken as they "
    "are."
)
_NOISE_HELP = (
    "Default: the likeliest. Even if you give it, marginal likelihood still chooses the kernel's "
    "scale."
)
_INDUCING_HELP = "Fit the sparse approximation, through this many rows. Default: only if needed."


def predict(
    train: Annotated[str, typer.Argument(help="The table to learn from.")],
    test: Annotated[str, typer.Argument(help="The rows to predict; it may have the target.")],
    target: Annotated[str, option("COLUMN", "The column to predict: a name or a position.")],
    network: NetworkOptions,
    table: TableOptions,
    run: RunOptions,
    auto: Annotated[bool, option(None, _AUTO_HELP)] = True,
    task: Annotated[Task, option(None, "auto goes by the target's values.")] = "auto",
    kind: Annotated[KernelKind, option(None, "The kernel to predict with.")] = "nngp",
    noise_variance: Annotated[float | None, option("V", _NOISE_HELP)] = None,
    inducing: Annotated[int | None, option("N", _INDUCING_HELP, min=1)] = None,
    output: Annotated[Path | None, option("FILE", "A CSV file. Default: standard output.")] = None,
    plot: Annotated[Path | None, option("FILE", "Draw a regression to .png, .svg or .pdf.")] = None,
) -> None:
    """Regression or classification by the infinitely wide network, with uncertainty."""
    from widelimit._cli import prediction_output
    from widelimit._limit.inference.choice import ARCHITECTURE, Settings
    from widelimit._limit.inference.fitting import fit
    from widelimit._tables import read_prediction_tables, write_csv

    model = network.load(run.seed)
    claim_input(train)
    claim_input(test)
    if model.shape and table.categories is None:  # Pixels are not codes.
        table = dataclasses.replace(table, categories="")
    data = read_prediction_tables(train, test, target, task=task, encode=auto, **vars(table))
    for message in data.notices:
        terminal.notice(message)
    if plot and data.task != "regression":
        raise InputError("--plot draws a regression, and this is a classification. Leave it out.")
    try:
        net, x, x_test = model.for_limit(data.features, data.test_features)
    except InputError as error:
        if len(data.columns) == len(set(data.columns)):
            raise
        raise InputError(
            f"{error} Categories or gaps became features of their own; --no-auto adds none."
        ) from error
    kept = {"depth" if name == "hidden" else name for name in network.given}
    settings = Settings(
        classify=data.task == "classification",
        kernel=kind,
        noise_variance=noise_variance,
        inducing=inducing,
        tune=auto,
        kept=kept.union(ARCHITECTURE) if network.model else kept,
    )
    with writing(output) as stream, plotting(plot) as ax, run.start() as runner:
        fitted, choice, _ = fit(net, x, data.targets, settings, runner)
        if auto:
            prediction_output.announce_choice(choice, data)
        else:
            prediction_output.warn_if_no_bias(net, network)
        columns = prediction_output.columns(fitted, choice.inputs(x_test), settings, runner)
        if ax:
            prediction_output.draw(ax, data, columns["prediction"], columns["std_with_noise"])
        write_csv(stream, zip(data.test_rows, *columns.values(), strict=True), ["row", *columns])
    if data.test_targets is not None:
        # Standard output holds one thing: the CSV if it goes there, and otherwise the score.
        predicted = columns["prediction"][data.scored]
        score = prediction_output.score(data.task, data.test_targets, predicted)
        print(score, file=terminal.results() if output else sys.stderr)
