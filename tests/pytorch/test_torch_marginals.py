"""Marginal distances, widths and reports of models that are known only by sampling."""

import math

import numpy as np
import pytest

import widelimit as wl
from widelimit._torch.running.model import CheckedModel

torch = pytest.importorskip("torch")
nn = torch.nn
ROW, X = [[1.0, 0.3]], np.random.default_rng(0).normal(size=(6, 2))


def one_layer(width):
    return nn.Sequential(
        nn.Linear(2, width, bias=False), nn.ReLU(), nn.Linear(width, 1, bias=False)
    )


def normalised(width):
    return nn.Sequential(nn.Linear(2, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Linear(width, 3))


def test_a_model_agrees_with_the_network_that_it_is():
    exact = wl.marginal_distance(wl.MLP([32], weights="uniform"), ROW, effort=0.1, rng=0).relative
    state = torch.get_rng_state()
    found = wl.marginal_distance(wl.TorchModel(one_layer, width=32), ROW, effort=0.4, rng=0)
    assert abs(found.relative - exact) < 4 * found.standard_error < 0.5 * exact
    assert "own mean and variance" in found.method and torch.equal(state, torch.get_rng_state())


def test_a_models_width_holds_that_of_its_network():
    options = {"of": "outputs", "effort": 0.3, "rng": 0}
    exact = wl.required_width(wl.MLP([16], weights="uniform"), ROW, 0.003, **options).estimated
    found = wl.required_width(wl.TorchModel(one_layer, width=16), ROW, 0.003, **options)
    assert exact / 2 < found.estimated_range[0] <= exact <= found.estimated_range[1] < 2 * exact


def test_a_model_that_width_does_not_help_gets_no_width():
    model = wl.TorchModel(lambda _: one_layer(3), width=16)
    found = wl.required_width(model, ROW, 0.01, of="outputs", effort=0.15, rng=0)
    assert found.estimated is None and "hardly falls" in found.estimated_method


def test_a_last_layer_whose_weights_depend_on_each_other_is_not_resampled():
    """A random unit vector's first entry, in three dimensions, is uniform."""

    def orthogonal(width):
        layer = nn.Linear(width, 1, bias=False)
        nn.init.orthogonal_(layer.weight)
        return layer

    found = wl.marginal_distance(
        wl.TorchModel(orthogonal, width=3), [[1.0, 2, 3]], effort=0.4, rng=0
    )
    exact = math.sqrt(2 - 2 * math.sqrt(3 / math.pi))
    assert "the first output itself" in found.method
    assert abs(found.relative - exact) < 4 * found.standard_error < 0.3 * exact


def test_a_model_gets_a_report_and_a_sweep(tmp_path):
    model = wl.TorchModel(normalised, width=8)
    found = wl.report(model, X, tolerance=0.02, effort=0.03, rng=0)
    assert list(found.answers) == ["outputs", "differences"] and found.to_dict()["limit"] is None
    found.write_html(tmp_path / "page.html")
    assert "own mean and variance" in (tmp_path / "page.html").read_text(encoding="utf-8")
    options = {
        "of": "differences",
        "widths": [2, 16],
        "effort": 0.05,
        "output": tmp_path / "s.jsonl",
    }
    swept = wl.sweep(model, X, rng=0, **options)
    assert swept.points[0].distance.lower > swept.points[1].distance.upper
    assert wl.sweep(model, X, **options) == swept
    with pytest.raises(wl.NotCoveredError, match='of="outputs"'):
        wl.required_width(model, X, 0.01)


def test_a_default_module_gets_a_width_that_follows_its_biases():
    torch.manual_seed(0)
    parts = nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1)
    net = wl.from_torch(nn.Sequential(*parts), quiet=True)
    found = wl.required_width(net, X, 0.002, of="outputs", effort=0.03, rng=0)
    assert found.estimated > 64 and "shrink with the width" in found.estimated_method


def test_a_default_models_width_lies_past_the_dip_that_its_bias_makes():
    def make(width):
        parts = nn.Linear(2, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
        return nn.Sequential(*parts, nn.Linear(width, 1))

    options = {"of": "outputs", "effort": 0.15, "rng": 0}
    low, high = wl.required_width(
        wl.TorchModel(make, width=16), X / 4, 0.01, **options
    ).estimated_range
    biases = [1 / 6, 1 / 48, 1 / 48]
    net = wl.MLP([16, 16], weights="uniform", weight_variance=1 / 3, bias_variance=biases)
    assert low <= wl.required_width(net, X / 4, 0.01, **options).estimated <= high < 5 * low


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_a_module_in_single_precision_is_the_same_function(dtype):
    checked = CheckedModel(wl.TorchModel(lambda width: normalised(width).to(dtype), width=8), X)
    outputs = []
    for build in (checked.build, checked.build_in_float32):
        torch.manual_seed(0)
        outputs.append(build()(torch.tensor(X, dtype=torch.float64)))
    assert outputs[1].dtype == torch.float32
    assert outputs[1].numpy() == pytest.approx(outputs[0].numpy(), abs=1e-5)
