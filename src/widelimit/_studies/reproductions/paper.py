"""The experiments of Basteri and Trevisan (2022): Figures 2 to 4, and Remark 3.2."""

import dataclasses
from typing import Any

from widelimit._distance.bounds import bound
from widelimit._distance.sweeps.public import Curve, slope_of, sweep
from widelimit._distance.sweeps.slopes import Slope, fit_slope
from widelimit._limit.kernels import critical_weight_variance
from widelimit._networks import MLP
from widelimit._studies.examples import INPUTS
from widelimit._support.parallel import Runner

WIDTHS = tuple(2**power for power in range(1, 13))
DEPTHS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
_DRAWS_ON_A_LINE = 100_000
_BRACKET_EFFORT = 0.1
_RELU = MLP([1])


@dataclasses.dataclass(frozen=True)
class Experiment:
    """What every reproduction is given."""

    draws: int  # Of each sample, in more than one dimension.
    seed: int
    runner: Runner


def _panels(run: Experiment, inputs: int, **grid: Any) -> list[dict[str, Any]]:
    draws = _DRAWS_ON_A_LINE if inputs == 1 else run.draws
    options: dict[str, Any] = {"effort": _BRACKET_EFFORT, "rng": run.seed, **vars(run.runner)}
    found = sweep(_RELU, INPUTS[:inputs], widths=WIDTHS, draws=draws, **grid, **options)
    return [
        {"inputs": INPUTS[:inputs], "draws": draws, "curve": curve, "slopes": _slopes(curve)}
        for curve in found.curves
    ]


def _slopes(curve: Curve) -> dict[str, Any]:
    sampled = [each.empirical_distance.value for each in curve.points if each.empirical_distance]

    def fitted(widest: int) -> Slope | None:
        kept = [pair for pair in zip(WIDTHS, sampled, strict=True) if pair[0] <= widest]
        return fit_slope(*zip(*kept, strict=True))

    return {
        "two_sample_up_to_64": fitted(64),
        "two_sample_up_to_1024": fitted(1024),
        # The name is older than `fitted_to`, which says if the value is the true distance's.
        "true_from_1024": slope_of([each for each in curve.points if each.width >= 1024]),
        "from_64": slope_of([each for each in curve.points if each.width >= 64]),
    }


def _figure(panels: list[dict[str, Any]]) -> dict[str, Any]:
    network = "ReLU, weights of variance 1/fan-in, no biases, one output"
    return {"network": network, "widths": WIDTHS, "panels": panels}


def figure2(run: Experiment) -> dict[str, Any]:
    return _figure(_panels(run, 1, depths=[1, 2, 3, 4]))


def figure3(run: Experiment) -> dict[str, Any]:
    return _figure([_panels(run, inputs)[0] for inputs in range(1, 7)])


def figure4(run: Experiment) -> dict[str, Any]:
    return _figure(_panels(run, 1, p=[1, 2, 4, 8]))


def depth(run: Experiment) -> dict[str, Any]:
    width, x, panels = 256, INPUTS[:1], []
    for activation, bias_variance in (("relu", 0.0), ("tanh", 0.05)):
        critical = critical_weight_variance(activation, bias_variance=bias_variance)
        for regime, factor in (("below", 0.5), ("at", 1.0), ("above", 1.5)):
            variances: dict[str, Any] = {
                "weight_variance": factor * critical,
                "bias_variance": bias_variance,
            }
            net = MLP([width], activation=activation, **variances)
            found = sweep(net, x, widths=[width], depths=DEPTHS, rng=run.seed, **vars(run.runner))
            nets = (dataclasses.replace(net, hidden=(width,) * each) for each in DEPTHS)
            panels.append(
                {
                    "activation": activation,
                    **variances,
                    "regime": regime,
                    "critical_weight_variance": critical,
                    "distance": [point.distance.value for point in found.points],
                    "limit_size": [point.distance.limit_size for point in found.points],
                    "bound": [point.bound and point.bound.value for point in found.points],
                    "paper_bound": [bound(each, x, method="paper").value for each in nets],
                }
            )
    return {"width": width, "inputs": x, "depths": DEPTHS, "panels": panels}
