"""`init_fn`, `apply_fn` and Monte Carlo kernels, against explicit formulas and the limit."""

import numpy as np
import pytest
from cases import assert_agrees
from scipy import special, stats

import widelimit as wl
import widelimit.compat as nt
from widelimit.compat import stax
from widelimit.compat.stax import Conv, Dense, Erf, FanOut, Relu, parallel, serial

KEY = np.array([0, 42], dtype=np.uint32)


def test_parameters_have_the_layout_of_stax(rng):
    init_fn, apply_fn, _ = serial(
        Dense(5, 1.5, 0.5), Relu(), Dense(2, 2.0, parameterization="standard")
    )
    shape, params = init_fn(KEY, (-1, 4))
    (w, b), nothing, (w2, no_bias) = params
    assert (shape, b.shape, nothing, no_bias) == ((-1, 2), (1, 5), (), None)
    x = rng.normal(size=(3, 4))
    assert_agrees(apply_fn(params, x), np.maximum(1.5 * x @ w / 2 + 0.5 * b, 0) @ w2, 1e-14)
    with pytest.raises(wl.InputError, match="Dense needs parameters of shapes"):
        apply_fn(params, x[:, :3])


def test_a_key_repeats_and_a_generator_advances(rng):
    def first(key):
        return Dense(1)[0](key, (1, 1))[1][0].item()

    assert first(KEY) == first(KEY.copy()) != first(KEY[::-1])
    assert first(3) == first(3) != first(4) and first(rng) != first(rng)
    for key in (None, -1, 0.5, np.zeros((2, 2), np.uint32)):
        with pytest.raises(wl.InputError, match="A key must be"):
            first(key)


def test_repeat_stacks_its_parameters(rng):
    init_fn, apply_fn, _ = stax.repeat(serial(Dense(4), stax.Sin()), 3)
    _, params = init_fn(0, (-1, 4))
    expected = x = rng.normal(size=(2, 4))
    for weights in params[0][0]:
        expected = np.sin(expected @ weights / 2)
    assert_agrees(apply_fn(params, x), expected, 1e-14)


def test_finite_networks_need_no_limit(rng):
    x, model = rng.normal(size=(2, 3)), serial(Relu(), FanOut(2), stax.FanInProd())
    assert_agrees(model[1]([(), (), ()], x), np.maximum(x, 0) ** 2, 1e-15)
    assert_agrees(stax.FanInConcat(1)[1]((), [x, 2 * x]), np.hstack([x, 2 * x]), 0)
    with pytest.raises(wl.NotCoveredError, match="not Gaussian"):
        model[2](x)


def test_dropout_keeps_its_rate_and_needs_a_key():
    apply_fn, x = stax.Dropout(0.8)[1], np.ones((100, 100))
    kept = apply_fn((), x, rng=KEY)
    assert set(kept.flat) == {0, 1.25} and abs(kept.mean() - 1) < 4 * stats.sem(kept, axis=None)
    assert (stax.Dropout(0.8, mode="test")[1]((), x) == 1).all()
    with pytest.raises(wl.InputError, match="rng=key"):
        apply_fn((), x)


def test_attention_reads_its_parameters_as_stax_does(rng):
    init_fn, apply_fn, _ = stax.GlobalSelfAttention(
        6, 3, 4, 2, W_query_std=0.7, pos_emb_type="SUM", W_pos_emb_std=0.6
    )
    x = rng.normal(size=(3, 5, 7))
    _, to_keys, to_values, to_output, _, embeddings = params = init_fn(KEY, x.shape)[1]
    keys = (x + 0.6 * embeddings)[:, None] @ to_keys / np.sqrt(7)
    heads = special.softmax(0.7 * keys @ keys.mT / 3, axis=-1) @ x[:, None] @ to_values / np.sqrt(7)
    expected = np.einsum("nhpc,cho->npo", heads, to_output.reshape(4, 2, 6)) / np.sqrt(8)
    assert_agrees(apply_fn(params, x), expected, 1e-14)


def attention(**options):
    return stax.GlobalSelfAttention(8, 200, 4, 2, W_key_std=1.4, W_value_std=0.8, **options)


BODIES = {
    "standard": [Conv(40, (2,), W_std=1.5, b_std=0.3, parameterization="standard"), Relu()],
    "branches": [
        FanOut(2),
        parallel(stax.ConvTranspose(6, (2,), padding="SAME"), serial(Dense(10), Erf())),
        stax.FanInConcat(),
        stax.Dropout(0.7),
    ],
    "graph": [Dense(8, b_std=0.5), stax.Aggregate(), stax.Gabor()],
    "embedded keys": [attention(pos_emb_type="CONCAT", n_chan_pos_emb=100, b_std=0.2)],
    "embedded values": [
        Dense(100),
        attention(pos_emb_type="SUM", val_pos_emb=True, pos_emb_decay_fn=lambda d: np.exp(-d / 4)),
    ],
}


@pytest.mark.parametrize("name", BODIES)
def test_finite_networks_tend_to_kernel_fn(name, rng):
    init_fn, apply_fn, kernel_fn = serial(*BODIES[name], stax.Flatten(), Dense(64, b_std=0.1))
    x, x2, edges = rng.normal(size=(2, 3, 2)), rng.normal(size=(1, 3, 2)), rng.random((3, 3, 3))
    options = {"pattern": (edges[:2], edges[2:])} if name == "graph" else {}
    draws = [
        nt.monte_carlo_kernel_fn(init_fn, apply_fn, rng, 1)(x, x2, **options) for _ in range(80)
    ]
    error = np.mean(draws, axis=0) - kernel_fn(x, x2, ("nngp", "ntk"), **options)
    assert (np.abs(error) < 4.5 * stats.sem(draws)).all()


def test_random_directions_are_unbiased_and_add_little_noise(rng):
    """Each estimate is compared with the exact NTK of the very network that it drew."""
    init_fn, apply_fn, _ = serial(Dense(32), Relu(), Dense(1))
    x, seen, exact, errors = rng.normal(size=(2, 3)), [], [], []

    def watched(params, inputs, **options):
        seen.append(params)
        return apply_fn(params, inputs, **options)

    for key in range(30):
        seen.clear()
        estimate = nt.monte_carlo_kernel_fn(init_fn, watched, key, 1)(x, None, "ntk")
        (w, _), _, (w2, _) = seen[0]
        hidden = np.maximum(x @ w / np.sqrt(3), 0)
        back = (hidden > 0) * w2.T
        exact.append((hidden @ hidden.T + back @ back.T * (x @ x.T / 3)) / 32)
        errors.append(estimate - exact[-1])
    assert (np.abs(np.mean(errors, axis=0)) < 4.5 * stats.sem(errors)).all()
    excess = np.square(errors) - np.var(exact, axis=0, ddof=1) / 4
    assert (excess.mean(axis=0).diagonal() < 3 * stats.sem(excess).diagonal()).all()


def test_monte_carlo_axes_and_counts(rng):
    init_fn, apply_fn, _ = Dense(2)
    x, x2 = rng.normal(size=(3, 5, 4)), rng.normal(size=(2, 5, 4))

    def estimate(count, **axes):
        return nt.monte_carlo_kernel_fn(init_fn, apply_fn, KEY, count, **axes)(x, x2, "nngp")

    full = estimate(3, trace_axes=())
    assert full.shape == (3, 2, 5, 5, 2, 2)
    assert_agrees(estimate(3, diagonal_axes=1), np.einsum("ijppcc->ijp", full) / 2, 1e-14)
    first, third = estimate([3, 1])
    assert (first == estimate(1)).all() and (third == estimate(3)).all()
