"""widelimit predict"""

import dataclasses
import enum
import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import widelimit as wl
from widelimit._cli import automatic, terminal
from widelimit._cli.arrays import Kind
from widelimit._cli.options import NetworkOptions, RunOptions, TableOptions
from widelimit._cli.pictures import plotting
from widelimit._support.errors import InputError

if TYPE_CHECKING:
    from widelimit._tables import PredictionTables

_MOST_DRAWN = 50_000


class Task(enum.StrEnum):
    auto = "auto"
    regression = "regression"
    classification = "classification"


def predict(
    train: Annotated[str, typer.Argument(help="The table to learn from.")],
    test: Annotated[str, typer.Argument(help="The rows to predict; it may have the target.")],
    target: Annotated[str, typer.Option(help="The column to predict: a name or a position.")],
    network: NetworkOptions,
    table: TableOptions,
    run: RunOptions,
    auto: Annotated[
        bool,
        typer.Option(
            help="Encode categories, impute, standardise, and tune the network, all from TRAIN. "
            "Network options that you give are kept. With --no-auto, the numeric columns and the "
            "network are taken as they are.",
        ),
    ] = True,
    task: Annotated[Task, typer.Option(help="auto goes by the target's values.")] = Task.auto,
    kind: Annotated[Kind, typer.Option(help="The kernel to predict with.")] = Kind.nngp,
    noise_variance: Annotated[
        float | None,
        typer.Option(
            help="Default: the likeliest. Even if you give it, marginal likelihood still chooses "
            "the kernel's scale."
        ),
    ] = None,
    inducing: Annotated[
        int | None,
        typer.Option(
            help="Fit the sparse approximation, through this many rows. Default: only if needed.",
            metavar="N",
            min=1,
        ),
    ] = None,
    output: Annotated[
        Path | None, typer.Option(help="A CSV file. Default: standard output.")
    ] = None,
    plot: Annotated[
        Path | None, typer.Option(help="Draw a regression to .png, .svg or .pdf.")
    ] = None,
) -> None:
    """Regression or classification by the infinitely wide network, with uncertainty."""
    import numpy as np

    from widelimit._limit.inference import Settings, fit_classifier, fit_regressor
    from widelimit._support import checks
    from widelimit._tables import read_prediction_tables, write_csv

    if noise_variance is not None:
        checks.real(noise_variance, "--noise-variance", minimum=0)
    model = network.load(run.seed)
    terminal.refuse_overwriting(output, train, test)
    terminal.refuse_overwriting(plot, train, test)
    if model.shape and table.categories is None:  # Pixels are not codes.
        table = dataclasses.replace(table, categories="")
    data = read_prediction_tables(train, test, target, task=task.value, encode=auto, **vars(table))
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
    switched = automatic.inducing_for(len(x)) if auto and inducing is None else None
    settings = Settings(
        kernel=kind.value,
        noise_variance=noise_variance,
        inducing=switched or inducing,
        tune=auto,
        kept=automatic.kept_settings(network),
    )
    with terminal.writing(output) as stream, plotting(plot) as ax, run.start() as runner:
        fit: Any = fit_regressor if data.task == "regression" else fit_classifier
        choice, fitted = fit(net, x, data.targets, settings, runner)
        if auto:
            automatic.announce_choice(choice, data)
        else:
            _notice_if_no_bias(net, network)
        if switched:
            automatic.announce_if_sparse(fitted, len(x))
        if data.task == "regression":
            predicted, deviation = fitted.predict(choice.inputs(x_test), runner)
            with_noise = np.hypot(deviation, fitted.noise_deviation)
            columns = {"std": deviation, "std_with_noise": with_noise}
            if noise_variance is None:
                terminal.notice(
                    f"The noise's deviation is estimated at {fitted.noise_deviation:.3g}."
                )
            if ax:
                _draw(ax, data, predicted, with_noise)
        else:
            probabilities = fitted.probabilities(choice.inputs(x_test), runner)
            predicted = fitted.classes[probabilities.argmax(axis=1)]
            columns = {"probability": probabilities.max(axis=1)}
        rows = zip(data.test_rows, predicted, *columns.values(), strict=True)
        write_csv(stream, rows, ["row", "prediction", *columns])
    if data.test_targets is not None:
        # Standard output holds one thing: the CSV if it goes there, and otherwise the score.
        score = _score(data.task, data.test_targets, predicted[data.scored])
        if output:
            print(score, file=terminal.results())
        else:
            terminal.notice(score)


def _notice_if_no_bias(net: Any, network: NetworkOptions) -> None:
    from widelimit._networks.graph.rescaling import mean_variances

    if not mean_variances(net)[1]:
        remedy = "Give it biases" if network.model else "Add --bias-variance 1"
        terminal.notice(
            "This network has no bias, so it may fit badly while its uncertainty looks small: with "
            "ReLU it is straight along every ray from the origin, and with tanh it is odd, so "
            f"neither can follow a parabola. {remedy}."
        )


def _score(task: str, truth: Any, predicted: Any) -> str:
    from widelimit._support.constancy import is_constant
    from widelimit._support.phrases import counted

    rows = counted(len(truth), "test row")
    if task == "classification":
        right = int((truth == predicted).sum())
        return f"Accuracy {right / len(truth):.4f}: {right:,} of {rows}."
    # In units of the largest value, no difference or sum overflows.
    unit = float(max(abs(truth).max(), abs(predicted).max())) or 1.0
    scaled, root = truth / unit, math.sqrt(len(truth))
    error, spread = math.hypot(*(scaled - predicted / unit)), math.hypot(*(scaled - scaled.mean()))
    if is_constant(truth):
        explained = ""
    elif error < 1000 * spread:
        explained = f", R² {1 - (error / spread) ** 2:.4f}"
    else:
        explained = ", R² below -999,999"
    return f"RMSE {error / root * unit:.4g}{explained}, on {rows}."


def _draw(ax: Any, data: "PredictionTables", mean: Any, deviation: Any) -> None:
    import numpy as np

    from widelimit import plots

    observed: tuple[Any, Any] | None
    if data.lone_feature and not np.isnan(data.lone_feature[1]).all():
        known, placed = (np.flatnonzero(~np.isnan(each)) for each in data.lone_feature)
        positions, mean, deviation = data.lone_feature[1][placed], mean[placed], deviation[placed]
        step = len(known) // _MOST_DRAWN + 1
        label = data.columns[0] + f" (one training row in {step:,} is drawn)" * (step > 1)
        observed = data.lone_feature[0][known[::step]], data.targets[known[::step]]
    else:
        positions, label = mean.argsort().argsort() + 1, "Test rows, in order of their prediction"
        observed = (
            None if data.test_targets is None else (positions[data.scored], data.test_targets)
        )
    # The band is drawn from variances, so targets whose squares leave float64 get another unit.
    peak = max(abs(mean).max(), deviation.max(), abs(observed[1]).max() if observed else 0)
    unit = 10.0 ** math.floor(math.log10(peak)) if peak > 1e100 or 1e-320 < peak < 1e-100 else 1.0
    prediction = wl.Prediction(mean / unit, (deviation / unit) ** 2, None)
    observed = observed and (observed[0], observed[1] / unit)
    plots.posterior_band(prediction, positions, ax, observed=observed)
    target = data.target if unit == 1 else f"{data.target}, in units of {unit:.0e}"
    ax.set_xlabel(terminal.printable(label), parse_math=False)  # Column names stay text.
    ax.set_ylabel(terminal.printable(target), parse_math=False)
