"""The limit of models that are known only by sampling: kernels, distances, widths and reports."""

import functools
import json
import math
import re
import shutil

import numpy as np
import pytest
from cases import TESTS
from scipy import stats

import widelimit as wl
from widelimit._torch.running.model import CheckedModel

torch = pytest.importorskip("torch")
nn = torch.nn

from families import (  # noqa: E402
    Opaque,
    X,
    default_outputs,
    default_variances,
    he,
    mlp,
    opaque,
    sorted_distance,
)

QUICK = {"effort": 0.1, "rng": 0}


def normalised(width):
    return nn.Sequential(
        nn.Linear(10, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Linear(width, 3)
    )


def bottleneck(width):
    """Given its three hidden units, its output is a normal whose variance is χ² with 3 degrees."""
    module = nn.Sequential(
        *(nn.Linear(*each, bias=False) for each in ((10, 3), (3, width), (width, 1)))
    )
    for layer in module:
        nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")
    return module


def within(found, expected, errors=4):
    assert (np.abs(found.value - expected) <= errors * found.standard_error).all()


def test_the_sampled_limit_is_the_exact_one():
    state = torch.get_rng_state()
    found = wl.marginal_distance(wl.TorchModel(opaque, width=64), X, **QUICK)
    exact = wl.marginal_distance(wl.TorchModel(mlp, width=64), X, **QUICK)
    assert "modules of widths" in found.method and torch.equal(state, torch.get_rng_state())
    assert abs(found.relative - exact.relative) < 4 * found.standard_error < 0.25 * exact.relative
    assert (
        found.shape_range[0] < exact.shape_range[1] and exact.shape_range[0] < found.shape_range[1]
    )
    assert (found.limit_kind, found.exponent) == ("gaussian", 0)


def test_the_kernel_with_batch_norm_is_the_arc_cosine_kernel_of_the_centred_rows():
    def make(width):
        module = normalised(width)
        nn.init.normal_(module[0].weight)
        return module

    found = wl.estimate_nngp(wl.TorchModel(make, width=64), X, **QUICK)
    units = torch.randn(10, 10**6, generator=torch.Generator().manual_seed(0)).double()
    features = nn.functional.batch_norm(torch.tensor(X) @ units, None, None, training=True).relu()
    within(found, (features @ features.T).numpy() / 10**6 / 3)
    assert found.exponent == 0 and found.standard_error.max() < 0.02 * found.value.max()
    json.dumps(found.to_dict(), allow_nan=False)


@pytest.mark.parametrize(("power", "kind"), [(-0.5, "vanishes"), (1, "diverges")])
def test_a_sampled_power_of_the_width_is_divided_out(power, kind):
    model, net = (
        wl.TorchModel(lambda n: Opaque(he(n), n**power), width=64),
        wl.MLP([64] * 2, weight_variance=2),
    )
    kernel = wl.estimate_nngp(model, X, **QUICK)
    within(kernel, wl.nngp(net, X))
    found, exact = wl.marginal_distance(model, X, **QUICK), wl.marginal_distance(net, X).relative
    assert (kernel.exponent, found.exponent, found.limit_kind) == (power, power, kind)
    assert found.relative_range[0] < exact < found.relative_range[1] < 3 * exact


def test_a_kernel_that_has_not_settled_comes_with_a_warning():
    model = wl.TorchModel(lambda n: Opaque(he(n), math.log(n)), width=64)
    with pytest.warns(wl.AccuracyWarning, match="still changing"):
        wl.estimate_nngp(model, X, **QUICK)
    found = wl.marginal_distance(model, X, **QUICK)
    assert found.kind == "unresolved" and found.limit_kind != "gaussian"
    assert wl.required_width(model, X, 0.01, of="outputs", **QUICK).estimated is None


def test_a_narrow_layer_leaves_a_floor_and_gets_no_width():
    found = wl.report(wl.TorchModel(bottleneck, width=32), X[:1], **QUICK)
    answer, floor = found.answers["outputs"], wl.distance(wl.MLP([3], activation="identity"), X[:1])
    assert answer.limit_kind == "not gaussian" and answer.width is None
    assert answer.floor == pytest.approx(floor.relative, rel=0.25)
    assert "levels off" in repr(found) and "needs a width" not in repr(found)


def test_a_model_that_exists_at_one_width_only_has_a_shape_and_no_limit():
    model = wl.TorchModel(lambda n: {64: opaque}[n](n), width=64)
    found = wl.marginal_distance(model, X, **QUICK)
    assert (found.limit_kind, found.kind) == ("undecided", "unresolved") and found.shape > 0
    assert json.dumps(found.to_dict(), allow_nan=False) and found.relative_range[1] == math.inf
    with pytest.raises(wl.NotCoveredError, match="several widths"):
        wl.estimate_nngp(model, X)


class Heads(nn.Module):
    def __init__(self, width, order):
        super().__init__()
        self.body, self.order = nn.Linear(10, width), order
        self.mean, self.sign = nn.Linear(width, 3), nn.Linear(width, 1, bias=False)

    def forward(self, x):
        features = self.body(x).relu()
        return torch.cat([self.mean(features), self.sign(features).sign()][:: self.order], 1)


@pytest.mark.parametrize("order", [1, -1])
def test_all_outputs_count_in_any_order(order):
    """One output of four is a random sign, and the others are all but Gaussian."""
    model = wl.TorchModel(functools.partial(Heads, order=order), width=64)
    low, high = wl.marginal_distance(model, X, **QUICK).shape_range
    assert low - 0.01 < math.sqrt((2 - 2 * math.sqrt(2 / math.pi)) / 4) < high < low + 0.05


def test_a_last_layer_whose_weights_depend_on_each_other_is_not_resampled():
    """A random unit vector's first entry, in three dimensions, is uniform."""

    def orthogonal(_):
        layer = nn.Linear(3, 1, bias=False)
        nn.init.orthogonal_(layer.weight)
        return layer

    found = wl.marginal_distance(
        wl.TorchModel(orthogonal, width=32), [[1.0, 2, 3]], effort=0.3, rng=0
    )
    low, high = found.shape_range
    assert "the outputs themselves" in found.method and found.limit_kind == "not gaussian"
    assert low < math.sqrt(2 - 2 * math.sqrt(3 / math.pi)) < high < 1.6 * low


class Multiplied(nn.Module):
    """It multiplies its parameters before it uses them, as in the NTK parameterisation."""

    def __init__(self, width):
        super().__init__()
        self.body = he(width)[:-1]
        self.weight, self.bias = nn.Parameter(torch.randn(width, 2)), nn.Parameter(torch.randn(2))

    def forward(self, x):
        weight = self.weight.T * (2 / len(self.weight)) ** 0.5
        return nn.functional.linear(self.body(torch.maximum(x, x - 1)), weight, 0.5 * self.bias)


def test_a_last_layer_may_multiply_its_parameters():
    model = wl.TorchModel(Multiplied, width=32)
    net = wl.MLP([32, 32], weight_variance=2, bias_variance=[0, 0, 0.25])
    found = wl.marginal_distance(model, X, effort=0.05, rng=0)
    assert "last layer's input" in found.method
    assert found.shape_range[0] < wl.marginal_distance(net, X).shape < found.shape_range[1]
    within(wl.estimate_nngp(model, X, effort=0.05, rng=0), wl.nngp(net, X))


def test_a_last_layer_that_is_divided_by_its_own_norm_is_not_resampled():
    def make(width):
        return nn.Sequential(he(width)[:-1], nn.utils.spectral_norm(nn.Linear(width, 1)))

    found = wl.marginal_distance(wl.TorchModel(make, width=32), X, effort=0.01, rng=0)
    assert "the outputs themselves" in found.method


def test_a_small_mean_that_stays_is_not_taken_for_one_that_grows():
    """The output is a normal of variance 1 / width around 0.05, and so is always its own limit."""

    class Offset(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.values = nn.Parameter(torch.randn(width))

        def forward(self, x):
            return self.values.mean() * torch.ones_like(x[:, :1]) + 0.05

    found = wl.required_width(wl.TorchModel(Offset, width=32), X[:1], 0.5, of="outputs", **QUICK)
    assert found.estimated_range[1] <= 64


def test_an_odd_width_does_not_force_wide_modules_on_the_sampler():
    found = wl.estimate_nngp(wl.TorchModel(opaque, width=1001), X, effort=0.03, rng=0)
    assert "widths 32, 64, 128, 256" in found.method
    within(found, wl.nngp(wl.TorchModel(mlp, width=64), X))


def test_rounding_in_constant_features_is_not_taken_for_the_limit():
    """On equal rows BatchNorm gives 0, which leaves the last layer's uniform bias."""
    model = wl.TorchModel(normalised, width=32)
    found = wl.marginal_distance(model, np.zeros((6, 10)), effort=0.03, rng=0)
    assert found.relative == pytest.approx(math.sqrt(2 - 2 * math.sqrt(3 / math.pi)), rel=0.03)
    assert found.exponent == -0.5


def test_a_last_layer_of_zeros_is_not_said_to_be_wide_enough():
    def make(width):
        module = he(width)
        nn.init.zeros_(module[-1].weight)
        return module

    text = repr(wl.report(wl.TorchModel(make, width=16), X, effort=0.02, rng=0))
    assert "do not vary between draws" in text and "nearly agree" not in text


def test_the_narrowest_sample_is_not_given_as_the_width_that_is_needed():
    model = wl.TorchModel(lambda n: Opaque(he(n)), width=32)
    text = repr(wl.report(model, X, tolerance=0.5, effort=0.02, rng=0))
    assert "needs a width of at most 32." in text and "32 (1 to 32)" not in text


class Tied(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.embedding = nn.Embedding(50, width)

    def forward(self, ids):
        return self.embedding(ids) @ self.embedding.weight.T


def test_a_tied_readout_is_measured_at_the_tokens_that_a_row_does_not_hold():
    """The logit of another token is the product of two independent normal vectors."""
    model, ids = wl.TorchModel(Tied, width=32), np.array([[1, 2], [3, 1]])
    found = wl.marginal_distance(model, ids, **QUICK)
    exact = wl.distance(wl.MLP([32], activation="identity"), [[1.0]]).relative
    assert found.shape_range[0] < exact < found.shape_range[1] < 1.5 * exact
    assert (found.limit_kind, found.exponent) == ("diverges", 0.5) and "tied" in found.method
    within(wl.estimate_nngp(model, ids, **QUICK), np.eye(2))


def test_weights_that_the_features_also_use_are_not_taken_for_independent():
    def shared(width):
        inner = nn.Linear(width, width)
        return nn.Sequential(nn.Linear(10, width), inner, nn.Tanh(), inner)

    found = wl.marginal_distance(wl.TorchModel(shared, width=8), X, effort=0.01, rng=0)
    assert "the outputs themselves" in found.method


class Grouped(nn.Module):
    """It is built at any width, but runs only at the multiples of 8."""

    def __init__(self, width):
        super().__init__()
        self.module = he(width)

    def forward(self, x):
        return self.module[1:](self.module[0](x).unflatten(1, (8, -1)).flip(1).flatten(1))


@pytest.mark.parametrize("step", [None, 16])
def test_a_recommended_width_can_be_built_and_meets_its_tolerance(step):
    model = wl.TorchModel(Grouped, width=64, multiple_of=step)
    found = wl.required_width(model, X, 0.03, of="outputs", **QUICK)
    low, high = found.estimated_range
    assert found.estimated % (step or 8) == high % (step or 8) == 0
    assert low <= wl.required_width(wl.MLP([64] * 2), X, 0.03, of="outputs").estimated <= high


def test_more_effort_resolves_a_width_as_the_advice_says():
    model = wl.TorchModel(lambda n: Opaque(he(n)), width=64)
    first, second = (
        wl.required_width(model, X, 0.003, of="outputs", effort=e, rng=0) for e in (0.01, 0.6)
    )
    assert first.estimated is None and "Raise effort" in first.estimated_method
    exact = wl.required_width(wl.MLP([64] * 2), X, 0.003, of="outputs").estimated
    assert second.estimated_range[0] <= exact <= second.estimated_range[1]


def test_a_model_gets_a_report_and_a_sweep(tmp_path):
    model = wl.TorchModel(normalised, width=8)
    found = wl.report(model, X, tolerance=0.02, effort=0.03, rng=0)
    assert list(found.answers) == ["outputs", "differences"] and found.to_dict()["limit"] is None
    alone = wl.marginal_distance(model, X, of="differences", effort=0.03, rng=0)
    assert found.answers["differences"].relative == alone.relative
    found.write_html(tmp_path / "page.html")
    assert "Shape alone" in (tmp_path / "page.html").read_text(encoding="utf-8")
    options = {
        "of": "differences",
        "widths": [2, 16],
        "effort": 0.03,
        "output": tmp_path / "s.jsonl",
    }
    swept = wl.sweep(model, X, rng=0, **options)
    assert swept.points[0].distance.value > swept.points[1].distance.value
    assert wl.sweep(model, X, **options) == swept


def test_a_journal_of_version_1_opens_whole_and_goes_on_with_the_shape(tmp_path, caplog):
    def normalised(width):
        return nn.Sequential(
            nn.Linear(2, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Linear(width, 3)
        )

    sample = TESTS / "formats" / "sweep-1-model.jsonl"
    model, x = wl.TorchModel(normalised, width=8), [[1.0, 2], [0, -1], [3, 1]]
    options = {"of": "outputs", "effort": 0.05, "output": shutil.copy(sample, tmp_path)}
    old, new = (each.distance for each in wl.sweep(model, x, widths=[8, 16], **options).points)
    assert old.value == json.loads(sample.read_text())["distance"]["value"]
    assert "own mean and variance" in new.method and "start a new file" in caplog.text


def test_a_report_shows_both_distances_and_recommends_the_upper_end():
    found = wl.report(wl.TorchModel(mlp, width=64), X, effort=0.05, rng=0)
    text, high = repr(found), found.answers["outputs"].width_range[1]
    assert re.search(r"Distance from the limit +Shape alone", text) and "biases shrink" in text
    assert f"needs a width of {high:,} (extrapolated" in text


def test_a_dead_model_is_told_so_first_and_gets_no_absurd_number():
    found = wl.report(
        wl.TorchModel(functools.partial(mlp, depth=10), width=64), X, effort=0.03, rng=0
    )
    text = repr(found)
    assert (
        text.startswith("The initialisation is not healthy")
        and found.answers["outputs"].relative > 10
    )
    assert not re.search(r"\d,\d{3},\d{3}|e[+-]\d|(?<!over )(?<![\d.])\d{3,}%", text)


def test_a_default_module_gets_a_width_that_follows_its_biases():
    torch.manual_seed(0)
    net = wl.from_torch(mlp(64), quiet=True)
    found = wl.required_width(net, X, 0.002, of="outputs", effort=0.03, rng=0)
    assert found.estimated > 64 and "shrink with the width" in found.estimated_method


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_a_module_in_single_precision_is_the_same_function(dtype):
    checked = CheckedModel(wl.TorchModel(lambda width: normalised(width).to(dtype), width=8), X)
    outputs = []
    for build in (checked.build, checked.build_in_float32):
        torch.manual_seed(0)
        outputs.append(build()(torch.tensor(X, dtype=torch.float64)))
    assert outputs[1].dtype == torch.float32
    assert outputs[1].numpy() == pytest.approx(outputs[0].numpy(), abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("make", [mlp, opaque])
def test_ranges_cover_and_widths_serve_over_twenty_seeds(make):
    """Against plain PyTorch. At 99%, more misses than are allowed have a chance under 0.1%."""
    variances, model, tolerance = default_variances(X), wl.TorchModel(make, width=32), 0.4

    @functools.cache
    def plain(width):
        return sorted_distance(default_outputs(width, X, 30_000, seed=width), variances)

    (truth, error), misses, too_narrow = plain(32), 0, 0
    for seed in range(20):
        answer = wl.report(model, X, tolerance=tolerance, effort=0.03, rng=seed).answers["outputs"]
        low, high = answer.relative_range
        misses += not low - 3 * error <= truth <= high + 3 * error
        there, noise = plain(answer.width_range[1])
        too_narrow += there - 3 * noise > tolerance
        assert high - low < 0.5 * truth and there > tolerance / 2
    assert max(misses, too_narrow) <= stats.binom.ppf(0.999, 20, 0.01)
