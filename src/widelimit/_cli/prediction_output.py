"""What predict shows: its choices, its columns, its score and its picture."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from widelimit._cli.options import NetworkOptions
from widelimit._cli.terminal import notice, printable
from widelimit._limit.inference import Prediction
from widelimit._limit.inference.choice import Choice, Settings
from widelimit._limit.inference.learners import Classifier, GroupedRegressor
from widelimit._limit.inference.tuning import plain_stack
from widelimit._networks import Network
from widelimit._networks.graph.rescaling import mean_variances
from widelimit._support.checks import Array
from widelimit._support.floats import is_constant
from widelimit._support.parallel import Runner
from widelimit._support.phrases import counted
from widelimit._tables import PredictionTables
from widelimit._tables.records import quoted

_NOTABLE_SCALING = 1.2  # Scales that are closer than this say nothing about the features.
_MOST_DRAWN = 50_000  # More training rows only make the picture slow and large.


def announce_choice(choice: Choice, data: PredictionTables) -> None:
    if data.task == "regression" and is_constant(data.targets):  # A single class is refused.
        notice("The target is constant, so nothing was tuned, and the deviations mean nothing.")
        return
    weights, biases = mean_variances(choice.net)
    variances = f"weight variance {weights:.3g} and bias variance {biases:.3g}"
    net = f"a mean {variances}"
    if stack := plain_stack(choice.net):
        net = f"{counted(len(stack.hidden), f'hidden {stack.activation} layer')}, with {variances}"
    notice(f"Chose {net}, by leave-one-out error on {choice.rows:,} rows.")
    if choice.scales is not None and choice.scales.max() > _NOTABLE_SCALING * choice.scales.min():
        least, most = (
            f"{choice.scales[at]:.2g} ({quoted(data.columns[at])})"
            for at in (choice.scales.argmin(), choice.scales.argmax())
        )
        notice(
            f"Scaled the features by factors from {least} to {most}. The fit can bend more along "
            "those with larger ones."
        )


def warn_if_no_bias(net: Network, flags: NetworkOptions) -> None:
    if not mean_variances(net)[1]:
        remedy = "Give it biases" if flags.model else "Add --bias-variance 1"
        notice(
            "This network has no bias, so it may fit badly while its uncertainty looks small: with "
            "ReLU it is straight along every ray from the origin, and with tanh it is odd, so "
            f"neither can follow a parabola. {remedy}."
        )


def columns(
    model: Classifier | GroupedRegressor, tests: Array, settings: Settings, runner: Runner
) -> dict[str, NDArray[Any]]:
    if isinstance(model, Classifier):
        chances = model.probabilities(tests, runner)
        return {"prediction": model.classes[chances.argmax(1)], "probability": chances.max(1)}
    (mean, deviation), noise = model.predict(tests, runner), model.noise_deviation
    if settings.noise_variance is None:
        notice(f"The noise's deviation is estimated at {noise:.3g}.")
    return {"prediction": mean, "std": deviation, "std_with_noise": np.hypot(deviation, noise)}


def score(task: str, truth: NDArray[Any], predicted: NDArray[Any]) -> str:
    rows = counted(len(truth), "test row")
    if task == "classification":
        right = int((truth == predicted).sum())
        return f"Accuracy {right / len(truth):.4f}: {right:,} of {rows}."
    # In units of the largest value, no difference or sum overflows.
    unit = float(max(abs(truth).max(), abs(predicted).max())) or 1.0
    scaled, root = truth / unit, math.sqrt(len(truth))
    error, spread = math.hypot(*(scaled - predicted / unit)), math.hypot(*(scaled - scaled.mean()))
    explained = ""
    if not is_constant(truth):
        is_short = error < 1000 * spread
        explained = f", R² {1 - (error / spread) ** 2:.4f}" if is_short else ", R² below -999,999"
    return f"RMSE {error / root * unit:.4g}{explained}, on {rows}."


def draw(ax: Any, data: PredictionTables, mean: Array, deviation: Array) -> None:
    from widelimit import plots

    observed: tuple[NDArray[Any], Array] | None = None
    positions: NDArray[Any]
    if data.lone_feature and not np.isnan(data.lone_feature[1]).all():
        known, placed = (np.flatnonzero(~np.isnan(each)) for each in data.lone_feature)
        positions, mean, deviation = data.lone_feature[1][placed], mean[placed], deviation[placed]
        step = len(known) // _MOST_DRAWN + 1
        label = data.columns[0] + (f" (one training row in {step:,} is drawn)" if step > 1 else "")
        observed = data.lone_feature[0][known[::step]], data.targets[known[::step]]
    else:
        positions, label = mean.argsort().argsort() + 1, "Test rows, in order of their prediction"
        if data.test_targets is not None:
            observed = positions[data.scored], data.test_targets
    # The band is drawn from variances, so targets whose squares leave float64 get another unit.
    peak = max(abs(mean).max(), deviation.max(), abs(observed[1]).max() if observed else 0)
    unit = 10.0 ** math.floor(math.log10(peak)) if peak > 1e100 or 1e-320 < peak < 1e-100 else 1.0
    prediction = Prediction(mean / unit, (deviation / unit) ** 2, None)
    observed = observed and (observed[0], observed[1] / unit)
    plots.posterior_band(prediction, positions, ax, observed=observed)
    target = data.target if unit == 1 else f"{data.target}, in units of {unit:.0e}"
    ax.set_xlabel(printable(label), parse_math=False)  # Column names stay text.
    ax.set_ylabel(printable(target), parse_math=False)
