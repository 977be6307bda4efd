"""The eight models of the manual's table, as they come."""

import json
import runpy

import pytest
from cases import TESTS

import widelimit as wl

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

MODELS = runpy.run_path(str(TESTS.parent / "benchmarks" / "models.py"))["models"]()
# A fixed deviation makes the variance of a sum over the width grow in proportion to it. The LSTM's
# input weights shrink with the width, like all its others.
LIMITS = {
    **dict.fromkeys(("GPT-2", "Llama", "BERT", "ViT"), ("diverges", 0.5)),
    "ResNet-18": ("gaussian", 0),
    "LSTM": ("vanishes", -0.5),
    "Tabular": ("not gaussian", 0),
    "MLP": ("gaussian", 0),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_an_ordinary_model_gets_its_limit_and_widths_that_can_be_built(name):
    model, x = MODELS[name]
    found = wl.report(model, x, tolerance=0.1, effort=0.1, rng=0)
    answer = found.answers["outputs"]
    assert (answer.limit_kind, answer.exponent) == LIMITS[name]
    assert found.initialization.passed and "differences" in found.answers
    json.dumps(found.to_dict(), allow_nan=False)
    for width in {each.width_range[1] for each in found.answers.values() if each.width}:
        if width < 300:
            assert wl.sample(wl.TorchModel(model.make, width=width), x, 1).any()


@pytest.mark.slow
def test_a_tied_gpt2_has_logits_of_the_variance_that_its_last_norm_fixes():
    model, x = MODELS["GPT-2"]
    kernel = wl.estimate_nngp(model, x, effort=0.1, rng=0)
    assert kernel.exponent == 0.5 and kernel.value.diagonal() == pytest.approx(0.02**2, rel=0.01)
    found = wl.marginal_distance(model, x, effort=0.1, rng=0)
    assert found.shape < 0.001 and found.relative < 0.01


@pytest.mark.slow
def test_berts_logits_tend_to_sums_of_the_signs_that_its_pooler_gives():
    model, x = MODELS["BERT"]
    kernel, kept = wl.estimate_nngp(model, x, effort=0.1, rng=0), 0.9  # By the dropout.
    assert kernel.exponent == 0.5
    assert kernel.value.diagonal() == pytest.approx(0.02**2 / kept, rel=0.02)
