"""Activations and rows for the tests that every implementation of the kernels shares."""

import numpy as np

import widelimit as wl
from widelimit._networks.activations import BUILT_IN, unlisted

PARAMETERS = {
    "leaky_relu": {"slope": 0.2},
    "elu": {"alpha": 1.6},
    "hardtanh": {"low": -0.4, "high": 1.3},
    "erf": {"a": 1.2, "b": -0.7, "c": 0.3},
    "sin": {"a": 1.2, "b": 0.7, "c": 0.3},
    "cos": {"a": 1.2, "b": 0.7, "c": 0.3},
    "exp": {"a": 0.5, "b": 0.4},
    "gaussian": {"a": 1.2, "b": -0.3},
    "rbf": {"gamma": 0.4},
}
EVERY_ACTIVATION = [
    *(wl.activation(name) for name in BUILT_IN if name != "exp"),
    *(wl.activation(name, **values) for name, values in PARAMETERS.items()),
    wl.activation("hardtanh", low=0, high=6),
    unlisted.TwoSlopes(-0.3, 1.4),
    unlisted.Polynomial((0.2, 1, -0.3, 0.1)),
    unlisted.HermiteSeries((0, 0, 1)),
    unlisted.RectifiedMonomial(0),
    unlisted.RectifiedMonomial(3),
    unlisted.Gabor(),
]


def awkward_rows():
    """Two in general position; then one equal, one parallel and one opposite; and two of zeros."""
    a, b = np.random.default_rng(0).normal(size=(2, 4))
    return np.array([a, b, a, a / 4, -a, 0 * a, 0 * a])
