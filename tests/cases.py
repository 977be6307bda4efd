"""Reference cases and public tables, for all tests."""

import json
from pathlib import Path

import numpy as np
import pytest

import widelimit as wl
from widelimit._finite.subject import subject_of
from widelimit._finite.training.descent import safe_rate
from widelimit._finite.training.trainer import Trainer
from widelimit._support.parallel import SERIAL

TESTS = Path(__file__).parent


def reference_cases(name, *kinds):
    """The cases of tests/reference/<name>.json as pytest parameters, optionally of some kinds."""
    cases = json.loads((TESTS / "reference" / f"{name}.json").read_text())
    return [
        pytest.param(case, id=case["id"]) for case in cases if not kinds or case["kind"] in kinds
    ]


def reference_mlp(case):
    return wl.MLP(
        case.get("hidden_widths") or [64] * case["hidden_layers"],
        outputs=case.get("outputs", 1),
        activation=wl.activation(case["activation"], **case.get("activation_params", {})),
        weight_variance=case["weight_variance"],
        bias_variance=case["bias_variance"],
    )


def assert_agrees(actual, expected, rtol):
    """One bound for the whole array, relative to its largest entry."""
    expected = np.asarray(expected, dtype=float)
    assert np.shape(actual) == expected.shape
    np.testing.assert_allclose(actual, expected, rtol=0, atol=rtol * np.abs(expected).max())


def public_table(name):
    """A table from the folder beside the checkout; the test skips without it."""
    path = TESTS.parent.parent / "shared" / "tables" / name
    if not path.exists():
        pytest.skip(f"the public table {name} is not here")
    return path


def safe_learning_rate(net, x):
    subject, _ = subject_of(net, x, SERIAL).with_tests(x)
    return safe_rate(Trainer(subject).sharpness)


def cancelling_stretches(summing, rng):
    """A network whose kernel is 0 on the batches, which hold long stretches of three values.

    Their roundings all point one way, and a normalisation would magnify what they leave.
    """
    layers, x = wl.layers, rng.integers(-999, 999, (40, 3, 3)) / 1024
    x[:, 2] -= x.sum(axis=1)
    x = np.repeat(x, 50, axis=1)
    if summing == "graph":
        x = layers.graph_inputs(x, np.full((40, 150, 150), 1 / 150))
    body = {
        "window": [layers.AvgPool((150,)), layers.Flatten()],
        "all": [layers.GlobalAvgPool()],
        "graph": [layers.Aggregate(), layers.Flatten()],
    }[summing]
    dense = layers.Dense(8, weight_variance=1.3, bias_variance=0)
    return layers.Sequential(dense, *body, layers.LayerNorm(), dense), np.split(x, 20)
