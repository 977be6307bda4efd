"""The signatures that scripts rely on, and the errors for what is left out."""

import inspect
import re
import sys

import numpy as np
import pytest
from cases import TESTS

import widelimit as wl
import widelimit.compat as nt
from widelimit.compat import predict, stax

LAYER = init_fn, apply_fn, kernel_fn = stax.Dense(2)
X, IMAGES = np.eye(2), np.ones((1, 3, 3, 2))


def signatures():
    found = {
        f"{module.__name__}.{name}": getattr(module, name)
        for module in (nt, stax, predict)
        for name in module.__all__
        if callable(getattr(module, name)) and name != "NtkImplementation"
    }
    found |= {
        "init_fn": init_fn,
        "apply_fn": apply_fn,
        "kernel_fn": kernel_fn,
        "monte_carlo_kernel_fn(...)": nt.monte_carlo_kernel_fn(init_fn, apply_fn, 0, 1),
        "gp_inference(...)": predict.gp_inference(X, X),
        "gradient_descent_mse(...)": predict.gradient_descent_mse(X, X),
        "gradient_descent_mse_ensemble(...)": predict.gradient_descent_mse_ensemble(
            kernel_fn, X, X
        ),
    }
    for name, function in found.items():
        parameters = inspect.signature(function).parameters.values()
        bare = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
        yield f"{name}{bare}"


def test_the_signatures_are_the_pinned_ones():
    pinned = (TESTS / "formats" / "compat.txt").read_text(encoding="utf-8").splitlines()
    assert sorted(signatures()) == pinned


def test_the_guide_names_everything():
    guide = (TESTS.parent / "docs" / "guides" / "neural-tangents.md").read_text(encoding="utf-8")
    assert {*nt.__all__, *stax.__all__, *predict.__all__} <= set(re.findall(r"\w+", guide))


@pytest.mark.parametrize(
    ("module", "name"),
    [(nt, "taylor_expand"), (nt, "empirical_ntk_vp_fn"), (stax, "ConvLocal")],
)
def test_a_name_that_is_left_out_says_so(module, name):
    assert not hasattr(module, name) and not hasattr(module, "anything")
    with pytest.raises(NotImplementedError, match=f"leaves out {name}"):
        getattr(module, name)


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda: kernel_fn(X, mask_constant=0), "mask_constant"),
        (lambda: apply_fn(init_fn(0, X.shape)[1], X, mask_constant=0), "mask_constant"),
        (lambda: kernel_fn(X, channel_axis=1), "channel_axis"),
        (lambda: kernel_fn([X, X]), "a list of inputs"),
        (lambda: kernel_fn(X).transpose(), "transpose"),
        (lambda: stax.FanOut(2)[2](X), "several outputs"),
        (lambda: stax.Dense(2, s=(1, 4)), "s="),
        (lambda: stax.Dense(2, batch_axis=1), "batch_axis"),
        (lambda: stax.Dense(2, channel_axis=1)[2](IMAGES), "channel_axis"),
        (lambda: stax.LayerNorm((1, 3))[1]((), IMAGES), "axis="),
        (lambda: stax.FanInConcat(1)[1]((), [IMAGES, IMAGES]), "axis="),
        (lambda: stax.Flatten(batch_axis_out=1), "batch_axis_out"),
        (lambda: stax.Conv(2, (3,), dimension_numbers=("NCH", "OIH", "NCH")), "dimension_numbers"),
        (lambda: stax.ConvTranspose(2, (3,), padding="CIRCULAR"), "CIRCULAR"),
        (lambda: stax.Aggregate(implementation="SPARSE"), "sparse"),
        (lambda: stax.Aggregate()[0](0, IMAGES.shape), "several axes"),
        (lambda: stax.GlobalSelfAttention(2, 2, 2, 2, linear_scaling=False), "linear_scaling"),
        (lambda: stax.serial((init_fn, print, kernel_fn)), "custom layers"),
        (lambda: nt.monte_carlo_kernel_fn(*stax.Sign()[:2], 0, 1)(X), "sign, which jumps"),
    ],
)
def test_a_feature_that_is_left_out_is_named(call, named):
    with pytest.raises(wl.NotCoveredError, match=f"leaves out .*{named}"):
        call()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: stax.serial(stax.Relu), "Call each"),
        (lambda: stax.serial([LAYER] * 3), "unpack a list"),
        (lambda: stax.serial(stax.FanOut(2), LAYER)[2](X), "gets 2 inputs"),
        (lambda: stax.serial(LAYER, stax.FanInSum())[2](X), "Put FanOut before"),
        (lambda: stax.parallel(LAYER, LAYER)[2](X), "needs 2 inputs"),
        (lambda: stax.serial(LAYER, LAYER)[1](init_fn(0, X.shape)[1][:1], X), "one entry for each"),
        (lambda: stax.repeat(stax.Dense(3), 2)[0](0, X.shape), "keeps its input's shape"),
        (lambda: stax.Conv(2, (3, 3))[2](X), "needs images"),
        (lambda: kernel_fn(kernel_fn(X), X), "already holds both"),
        (lambda: stax.Dropout(0), "probability to keep"),
        (lambda: kernel_fn(X, pattern=(X, X)), "no Aggregate"),
        (lambda: stax.serial(LAYER, stax.Aggregate())[2](IMAGES[0]), "needs pattern"),
    ],
)
def test_a_mistake_is_explained(call, message):
    with pytest.raises(wl.InputError, match=message):
        call()


@pytest.mark.parametrize(
    "call",
    [
        lambda: nt.linearize(apply_fn, ()),
        lambda: nt.empirical_ntk_fn(apply_fn)(X, None, ()),
        lambda: predict.gradient_descent(np.vdot, X, X),
    ],
)
def test_what_needs_jax_says_so(call, monkeypatch):
    monkeypatch.setitem(sys.modules, "jax", None)
    with pytest.raises(wl.NotCoveredError, match="Install jax"):
        call()


def test_axes_may_be_spelled_in_other_ways():
    def model(axis, **numbers):
        conv = stax.Conv(4, (2, 2), **numbers)
        return stax.serial([*conv], stax.LayerNorm(axis), stax.GlobalAvgPool(0, axis))[2]

    spelled = model(3, dimension_numbers=("NHWC", "HWIO", "NHWC"))
    assert spelled(IMAGES, get="ntk") == model(-1)(IMAGES, get="ntk")
