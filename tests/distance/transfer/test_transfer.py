"""Best rates and their ranges, on curves whose minimum is known."""

import functools
import json
import math
import pickle
import pickletools
import random

import loss_curves
import numpy as np
import pytest
from loss_curves import SHAPES, best_rate
from scipy import stats

import widelimit as wl
from widelimit._distance.transfer.minimum import LossCurve

GRID = {"widths": [64, 128, 256], "rates": (1e-4, 1), "rng": 0}


def transfer(grid=None, **curve):
    train = functools.partial(loss_curves.train, **curve)
    return wl.learning_rate_transfer(train, **GRID | (grid or {}))


def holds(ends, value):
    return ends[0] <= value <= ends[1]


@pytest.fixture(scope="module")
def moving():
    return transfer(shape="cliff")


@pytest.mark.slow
@pytest.mark.parametrize(
    "curve",
    [
        *({"shape": shape} for shape in SHAPES),
        *({"shape": shape, "noise": 0} for shape in ("lopsided", "cliff", "ledge")),
        {"noise": 0.1},
        {"noise": 0.005, "shift": 0.2},
    ],
    ids=str,
)
def test_ranges_cover_the_truth(curve):
    rates, exponents, predictions = [], [], []
    for seed in range(12):
        factor = 0.01 * math.exp(np.random.default_rng(seed).uniform(-1, 1))
        found = transfer({"rng": seed}, factor=factor, **curve)
        rates += [holds(each.rate_range, best_rate(each.width, factor)) for each in found.best]
        exponents.append(holds(found.exponent_range, -1))
        predictions.append(holds(found.rate_range(1024), best_rate(1024, factor)))
        assert len(found.runs) <= 3 * 25
    for hits in (rates, exponents, predictions):
        assert hits.count(False) <= stats.binom.ppf(0.99, len(hits), 0.01)


def test_a_moving_rate(moving):
    assert moving.transfers is False and holds(moving.exponent_range, -1)
    assert holds(moving.rate_range(1024), best_rate(1024))
    assert moving.rate(1024) / moving.rate(512) == pytest.approx(2**moving.exponent)
    assert repr(moving).startswith("The best rate does not transfer.")
    assert all(run.diverged == (run.rate > best_rate(run.width)) for run in moving.runs)


def test_runs_are_few_share_their_seeds_and_lie_near_the_best(moving):
    for width in GRID["widths"]:
        runs = [run for run in moving.runs if run.width == width]
        assert 15 <= len(runs) <= 25 and len({run.seed for run in runs}) == 3
        assert np.median([abs(math.log(run.rate / best_rate(width))) for run in runs]) < 1


@pytest.mark.parametrize("remedy", [{"widths": [16, 64, 256, 1024]}, {"seeds": 12}])
def test_the_remedies_for_no_verdict_bring_one(remedy):
    curve = {"shape": "lopsided", "exponent": 0}
    undecided = transfer(**curve)
    assert undecided.transfers is None and "wider width, or raise seeds" in repr(undecided)
    assert transfer(remedy, **curve).transfers is True


@pytest.mark.parametrize("seeds", [1, 3])
def test_a_deterministic_training_spends_its_runs_on_rates(seeds):
    found = transfer({"seeds": seeds}, shape="lopsided", noise=0, exponent=0)
    assert found.transfers is True
    assert len(found.runs) - len({(run.width, run.rate) for run in found.runs}) <= 3 * 3
    assert all(
        0.007 < each.rate_range[0] < 0.01 < each.rate_range[1] < 0.014 for each in found.best
    )


def test_a_training_that_seeds_itself_is_not_taken_for_exact():
    def train(width, rate):
        np.random.seed(width)  # noqa: NPY002
        return loss_curves.train(width, rate, noise=0.03)

    for best in wl.learning_rate_transfer(train, **GRID).best:
        assert holds(best.rate_range, best_rate(best.width))
        assert best.rate_range[1] > 1.5 * best.rate_range[0]


def test_the_range_includes_the_misfit_of_a_power_law():
    def train(width, rate):
        return 1 + math.log(rate * (width + 128)) ** 2

    bent = wl.learning_rate_transfer(train, **GRID)
    assert holds(bent.rate_range(1024), 1 / (1024 + 128))
    two = wl.learning_rate_transfer(train, **GRID | {"widths": [64, 256]})
    assert not holds(two.rate_range(1024), 1 / (1024 + 128))


def test_gradient_descent_on_a_quadratic():
    """With curvatures from 1 to the width, the best rate tends to 2 / (1 + width)."""

    def train(width, rate):
        curvatures = np.linspace(1, width, width)
        weights = np.ones(width)
        for _ in range(2000):
            weights -= rate * curvatures * weights
        return weights @ weights

    found = wl.learning_rate_transfer(train, widths=[32, 64, 128], rates=(1e-4, 1), rng=0)
    assert all(holds(each.rate_range, 2 / (1 + each.width)) for each in found.best)
    assert holds(found.rate_range(512), 2 / 513) and found.exponent == pytest.approx(-1, abs=0.1)


@pytest.mark.parametrize(
    "blow_up", [lambda: math.inf, lambda: -math.inf, lambda: 1e30, lambda: math.exp(1000)]
)
def test_every_way_to_diverge_is_the_same_result(blow_up, moving):
    def train(width, rate):
        loss = loss_curves.train(width, rate, shape="cliff")
        return blow_up() if math.isnan(loss) else loss

    found = wl.learning_rate_transfer(train, **GRID | {"widths": [64, 128]})
    assert found.best == moving.best[:2]
    assert [run.diverged for run in found.runs] == [
        run.diverged for run in moving.runs if run.width < 256
    ]


def test_losses_may_be_negative():
    found = wl.learning_rate_transfer(lambda *at: loss_curves.train(*at) - 5, **GRID)
    assert all(holds(each.rate_range, best_rate(each.width)) for each in found.best)


@pytest.mark.parametrize(
    ("shape", "rates", "outcome", "advice"),
    [
        ("smooth", (0.05, 1), "lower edge", r"Lower rates\[0\]"),
        ("smooth", (1e-5, 2e-3), "upper edge", r"Raise rates\[1\]"),
        ("smooth", (0.009, 0.02), "flat", "Widen rates"),
        ("cliff", (0.1, 1), "diverged", "Lower rates"),
    ],
)
def test_no_result_says_what_to_change(shape, rates, outcome, advice):
    found = transfer({"rates": rates, "widths": [100, 128]}, shape=shape)
    assert [each.outcome for each in found.best] == [outcome] * 2
    assert found.exponent is found.exponent_range is found.transfers is found.best[0].rate is None
    assert repr(found).startswith("No result") and json.dumps(found.to_dict(), allow_nan=False)
    with pytest.raises(wl.NotCoveredError, match=f"At width 100, 128, .*{advice}"):
        found.rate(1024)


@pytest.mark.parametrize("seeds", [1, 3])
@pytest.mark.parametrize("loss", [lambda: 0, lambda: 2.3, lambda: random.gauss(2, 0.1)])
def test_a_training_that_ignores_its_rate_has_no_best_one(loss, seeds):
    found = wl.learning_rate_transfer(lambda *_: loss(), **GRID, seeds=seeds)
    assert "found" not in {each.outcome for each in found.best}


def test_json_and_pickles(moving):
    stored = json.loads(json.dumps(moving.to_dict(), allow_nan=False))
    assert stored["transfers"] is False and stored["exponent_range"] == list(moving.exponent_range)
    assert stored["runs"][-1]["loss"] is None and stored["runs"][-1]["diverged"]
    pickled = pickle.dumps(moving)
    assert pickle.loads(pickled) == moving
    names = {str(argument) for _, argument, _ in pickletools.genops(pickled)}
    assert {name for name in names if name.startswith(("widelimit", "numpy"))} == {
        "widelimit.stored"
    }


def test_a_failure_names_the_run_and_restores_the_generators():
    before = random.getstate(), pickle.dumps(np.random.get_state())  # noqa: NPY002
    with pytest.raises(wl.InputError, match=r"width 64 and rate 0\.0001, with KeyError") as raised:
        wl.learning_rate_transfer(lambda width, rate: {}[width], **GRID)
    assert isinstance(raised.value.__cause__, KeyError)
    assert before == (random.getstate(), pickle.dumps(np.random.get_state()))  # noqa: NPY002


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"train": 3}, "train must be a function"),
        ({"train": lambda *_: None}, r"train\(64, 0.0001\) returned None"),
        ({"train": lambda *_: np.ones(2)}, "must return one loss"),
        ({"widths": [64, 64]}, "two different"),
        ({"widths": 64}, "two different"),
        ({"widths": [0, 64]}, "widths must be a whole number"),
        ({"rates": (1, 1e-4)}, "the least and the greatest"),
        ({"rates": (0, 1)}, "positive"),
        ({"rates": [1e-3, 1e-2, 1e-1]}, "the least and the greatest"),
        ({"seeds": 0}, "seeds must be"),
        ({"workers": 0}, "workers must be"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(wl.InputError, match=message):
        wl.learning_rate_transfer(**{"train": loss_curves.train} | GRID | arguments)


def test_a_floor_of_equal_losses_bounds_the_range():
    """The loss is 0 within half a decade of 1 / width, as an error rate may be."""

    def train(width, rate):
        return max(0, abs(math.log10(rate * width)) - 0.5)

    found = wl.learning_rate_transfer(train, widths=[16, 4096], rates=(1e-6, 10), rng=0)
    assert found.transfers is False
    for best in found.best:
        least, most = best.rate_range
        assert 0.1 < least * best.width < 1 < most * best.width < 10
        assert train(best.width, best.rate) == 0


def test_a_valley_between_two_powers_of_ten_is_not_lost_beside_a_plateau():
    def train(width, rate):
        slow = max(3.0, 3.0 - 0.5 * math.log(rate / 5e-4))
        return slow - math.exp(-4 * math.log(rate / 3e-3) ** 2) - 0.003 * math.log(rate)

    found = wl.learning_rate_transfer(train, widths=[64, 256], rates=(1e-4, 1), rng=0)
    assert all(holds(best.rate_range, 3e-3) for best in found.best)


@pytest.mark.parametrize(("seeds", "outcome"), [(1, "upper edge"), (16, "found")])
def test_repeats_make_a_small_rise_clear(seeds, outcome):
    """Beyond the minimum, the loss levels off three deviations of one run's noise above it."""
    rates = np.geomspace(1e-4, 1, 9)
    means = np.array([3, 2, 1.3, 1, 1.15, 1.15, 1.15, 1.15, 1.15])
    table = means * np.exp(0.047 * np.random.default_rng(0).standard_normal((seeds, len(rates))))
    losses = {(rates[at], repeat): loss for (repeat, at), loss in np.ndenumerate(table)}
    assert LossCurve.of(losses).outcome() == outcome
