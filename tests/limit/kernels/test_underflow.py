"""A variance that underflows gives the right kernel or an error, with any `longdouble`."""

import numpy as np
import pytest

import widelimit as wl
from widelimit.layers import Dense, LayerNorm, Sequential

X = np.array([[1.0, 2.0], [2.0, -1.5]])
SIGN = wl.MLP([8], activation="sign", bias_variance=[0, 0.1])


@pytest.fixture
def narrow(monkeypatch):
    """As on Windows and Apple silicon."""
    monkeypatch.setattr(np, "longdouble", np.float64)


@pytest.mark.parametrize(
    ("net", "scale"),
    [
        (wl.MLP([8], activation="sign"), 1e-170),
        (SIGN, 1e-170),
        (wl.MLP([8]), 1e-170),
        (wl.MLP([8], weight_variance=[1e300, 1]), 1e-160),
        (wl.MLP([8] * 3, weight_variance=[1e-200, 1e-200, 1e200, 1e200]), 1),
        (Sequential(Dense(8), LayerNorm(eps=0), Dense(1)), 1e-170),
    ],
)
def test_without_extended_precision_an_underflow_that_matters_is_an_error(narrow, net, scale):
    with pytest.raises(wl.FloatRangeError, match="underflows float64 at"):
        wl.nngp(net, scale * X)


@pytest.mark.parametrize("name", ["relu", "sign", "tanh"])
def test_without_extended_precision_a_bias_still_hides_an_underflow(narrow, name):
    net = wl.MLP([8, 8], activation=name, bias_variance=0.5)
    np.testing.assert_allclose(wl.ntk(net, 1e-170 * X), wl.ntk(net, 0 * X), rtol=1e-12)


def test_a_smooth_activation_does_not_lose_a_variance_that_returns():
    variances = {"weight_variance": [1e-200, 1e-200, 1e200, 1e200], "bias_variance": [0, 0, 0, 1]}
    with pytest.raises(wl.FloatRangeError, match="underflows float64 at layer 2"):
        wl.nngp(wl.MLP([8] * 3, activation="tanh", **variances), X)


def test_a_callers_own_traps_leave_the_refusal_as_it_is():
    with np.errstate(all="raise"), pytest.raises(wl.FloatRangeError, match="underflows"):
        wl.nngp(wl.MLP([8] * 1100), [[1.0, 2.0], [2.0, -1.5]])
