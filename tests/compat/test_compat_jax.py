"""stax under JAX's transformations, against the compiled engine, NumPy and finite differences."""

import pickle

import numpy as np
import pytest
from cases import assert_agrees

import widelimit as wl
import widelimit.compat as nt
from widelimit.compat import stax

jax = pytest.importorskip("jax")
jnp = jax.numpy

X, X2 = np.split(np.random.default_rng(0).normal(size=(5, 4, 2)), [3])
EDGES = np.random.default_rng(1).random((3, 4, 4)), np.random.default_rng(2).random((2, 4, 4))


@pytest.fixture(autouse=True)
def in_float64():
    with jax.enable_x64():
        yield


def cnn(w=1.3, b=0.2, slope=0.1):
    conv = stax.Conv(3, (3,), padding="SAME", W_std=w, b_std=b)
    return stax.serial(conv, stax.LeakyRelu(slope), stax.GlobalAvgPool(), stax.Dense(2, w, b))


def transformer():
    return stax.serial(
        stax.repeat(stax.serial(stax.Dense(2, 1.2, 0.1, parameterization="standard")), 2),
        stax.FanOut(2),
        stax.parallel(stax.GlobalSelfAttention(2, 2, 2, 2, pos_emb_type="SUM"), stax.Identity()),
        stax.FanInSum(),
        stax.LayerNorm(),
        stax.Gelu(approximate=True),
    )


def difference(function, at, step=1e-6):
    return (function(at + step) - function(at - step)) / (2 * step)


@pytest.mark.parametrize("make", [cnn, transformer])
def test_a_kernel_is_the_same_under_jit(make):
    kernel_fn = make()[2]
    expected, found = kernel_fn(X, X2), jax.jit(kernel_fn)(X, X2)
    assert (found.shape2, found.is_gaussian) == (expected.shape2, expected.is_gaussian)
    for name in ("nngp", "ntk", "cov1", "cov2"):
        assert_agrees(np.asarray(getattr(found, name)), getattr(expected, name), 1e-9)


def test_get_may_be_static_and_rows_may_be_mapped():
    kernel_fn = cnn()[2]
    expected = kernel_fn(X, X2, "ntk")
    by_name = jax.jit(kernel_fn, static_argnames="get")(X, X2, get=("nngp", "ntk")).ntk
    by_place = jax.jit(nt.batch(kernel_fn, 1), static_argnums=2)(X, X2, "ntk")
    by_row = jax.jit(jax.vmap(lambda row: kernel_fn(row[None], X2, "ntk")[0]))(X)
    for found in by_name, by_place, by_row:
        assert_agrees(np.asarray(found), expected, 1e-9)


@pytest.mark.parametrize(
    ("x64", "dtype"),
    [(False, "bfloat16"), (False, "float32"), (True, "float32"), (True, "float64")],
)
def test_concrete_arrays_keep_their_library_and_type(x64, dtype):
    kernel_fn = cnn()[2]
    with jax.enable_x64(x64):
        found = kernel_fn(x := jnp.asarray(X, dtype), None, "ntk")
    assert isinstance(found, jax.Array) and found.dtype == dtype
    assert (np.asarray(found) == kernel_fn(np.asarray(x, float), None, "ntk").astype(dtype)).all()


@pytest.mark.parametrize("part", ["kernel", "network"])
def test_gradients_reach_the_inputs_and_the_settings(part):
    params = cnn()[0](0, X.shape)[1]

    def total(at):
        _, apply_fn, kernel_fn = cnn(*at[:3])
        found = kernel_fn(X + at[3], X2, "ntk") if part == "kernel" else apply_fn(params, X + at[3])
        return (found**2).sum()

    at = np.array([1.3, 0.2, 0.1, 0.5])
    expected = [difference(lambda h, e=e: total(at + h * e), 0.0) for e in np.eye(4)]
    assert_agrees(np.asarray(jax.jit(jax.grad(total))(at)), np.array(expected), 1e-7)


def test_a_deviation_of_zero_has_its_gradient():
    params = _, biases = stax.Dense(1, b_std=1.0)[0](0, X.shape)[1]
    found = jax.grad(lambda b: stax.Dense(1, b_std=b)[1](params, X).mean())(0.0)
    assert found == pytest.approx(biases.item())


def test_equal_traced_batches_share_their_masks():
    kernel_fn = stax.serial(stax.Dense(1), stax.Dropout(0.5), stax.Flatten(), stax.Dense(1))[2]
    compiled = jax.jit(kernel_fn, static_argnums=2)
    for other in X.copy(), X[::-1]:
        assert_agrees(np.asarray(compiled(X, other, "nngp")), kernel_fn(X, other, "nngp"), 1e-12)


@pytest.mark.parametrize(
    ("layer", "same", "tolerance"),
    [
        (stax.Elementwise(nngp_fn=lambda c, p, q: jnp.exp(c + (p + q) / 2)), stax.Exp(), 1e-7),
        (stax.ElementwiseNumerical(jax.scipy.special.erf, 25), stax.Erf(), 1e-6),
        (stax.ElementwiseNumerical(lambda z: np.maximum(z, 0), 25), stax.Relu(), 1e-6),
    ],
)
def test_a_users_activation_with_and_without_jit(layer, same, tolerance):
    kernel_fn, exact_fn = (stax.serial(stax.Dense(1), each)[2] for each in (layer, same))
    for function in kernel_fn, jax.jit(kernel_fn, static_argnums=2):
        found = np.asarray(function(X[:, 0], X2[:, 0], "ntk"))
        assert_agrees(found, exact_fn(X[:, 0], X2[:, 0], "ntk"), tolerance)


@pytest.mark.parametrize("make_key", [jax.random.key, jax.random.PRNGKey])
def test_a_finite_network_in_jax_is_that_in_numpy(make_key):
    init_fn, apply_fn, _ = transformer()
    params = jax.jit(lambda key: init_fn(key, X.shape)[1])(make_key(3))
    expected = apply_fn(jax.tree.map(np.asarray, params), X)
    assert isinstance(expected, np.ndarray)
    assert_agrees(np.asarray(jax.jit(apply_fn)(params, X)), expected, 1e-12)
    assert jax.tree.structure(params) == jax.tree.structure(init_fn(0, X.shape)[1])


def test_dropout_under_jax_keeps_the_mean():
    apply_fn, ones = stax.Dropout(0.8)[1], jnp.ones((100, 100))
    found = jax.jit(apply_fn)((), ones, rng=jax.random.key(0))
    assert set(np.unique(found)) == {0, 1.25} and abs(found.mean() - 1) < 5 * 0.5 / 100


def test_a_kernel_is_a_pytree_and_an_input():
    body, head = stax.serial(stax.Dense(3), stax.Relu()), stax.serial(stax.Aggregate(), cnn())
    kernel = pickle.loads(pickle.dumps(body[2](X, X2)))
    found = jax.jit(head[2])(kernel, pattern=EDGES)
    expected = stax.serial(body, head)[2](X, X2, pattern=EDGES)
    assert_agrees(np.asarray(found.ntk), expected.ntk, 1e-9)
    assert_agrees(np.asarray(jax.jit(head[2])(kernel, pattern=EDGES).cov2), expected.cov2, 1e-9)


def plain(params, x):
    return jnp.tanh(x @ params["first"]) @ params["last"]


PARAMS = {"first": X[0].T, "last": X2[0]}


def jacobian(x):
    """Of `plain`, by hand, as (inputs, positions, outputs, parameters)."""
    hidden = np.tanh(x @ PARAMS["first"])
    first = np.einsum("ipc,iph,ho->ipoch", x, 1 - hidden**2, PARAMS["last"])
    last = np.einsum("iph,ok->ipohk", hidden, np.eye(2))
    return np.concatenate([each.reshape(*x.shape, -1) for each in (first, last)], axis=-1)


@pytest.mark.parametrize(
    ("options", "result", "traced"),
    [
        ({}, "jqoz->ijpq", 2),
        ({"trace_axes": (), "vmap_axes": 0}, "jqkz->ijpqok", 1),
        ({"trace_axes": 1, "diagonal_axes": -1, "vmap_axes": 0}, "jpoz->ijo", 4),
    ],
)
def test_the_empirical_kernels(options, result, traced):
    kernel_fn = nt.empirical_kernel_fn(plain, **options)
    outputs = (np.asarray(plain(PARAMS, x))[..., None] for x in (X, X2))
    nngp = np.einsum(f"ipoz,{result}", *outputs) / traced
    ntk = np.einsum(f"ipoz,{result}", jacobian(X), jacobian(X2)) / traced
    found = jax.jit(kernel_fn, static_argnums=2)(X, X2, None, PARAMS)
    assert_agrees(np.asarray(found.nngp), nngp, 1e-12)
    assert_agrees(np.asarray(found.ntk), ntk, 1e-12)
    batched = nt.batch(nt.empirical_ntk_fn(plain, **options), 2)
    assert_agrees(np.asarray(batched(X, X2, PARAMS)), ntk, 1e-12)


def test_linearize():
    moved = jax.tree.map(lambda each: each + 0.1, PARAMS)
    expected = plain(PARAMS, X) + 0.1 * jacobian(X).sum(axis=-1)
    assert_agrees(np.asarray(nt.linearize(plain, PARAMS)(moved, X)), np.asarray(expected), 1e-12)


def test_monte_carlo_kernels_tend_to_the_limit():
    init_fn, apply_fn, kernel_fn = cnn()  # With one hidden layer, they have no bias.
    counts = range(50, 1001, 50)
    sampled_fn = nt.monte_carlo_kernel_fn(init_fn, apply_fn, jax.random.key(0), counts)
    sums = [count * each for count, each in zip(counts, sampled_fn(X, X2, "ntk"), strict=True)]
    means = np.diff(sums, axis=0, prepend=0) / 50
    errors = means.std(axis=0, ddof=1) / np.sqrt(len(means))
    assert (abs(means.mean(axis=0) - kernel_fn(X, X2, "ntk")) < 5 * errors).all()


def test_monte_carlo_kernels_take_gradients():
    sampled_fn = nt.monte_carlo_kernel_fn(*cnn()[:2], jax.random.PRNGKey(0), 2)
    total = jax.jit(lambda shift: sampled_fn(X + shift, None, "nngp").sum())
    assert jax.grad(total)(0.0) == pytest.approx(float(difference(total, 0.0)), rel=1e-6)


def test_a_kernel_beyond_float32_is_refused():
    with jax.enable_x64(False), pytest.raises(wl.FloatRangeError, match="float32"):
        stax.Dense(1, W_std=1e30)[2](jnp.ones((1, 2)), None, "nngp")


@pytest.mark.parametrize(
    ("b_std", "shape", "of_row"), [(None, (-1, 2), (3,)), (0.2, (2,), (3,)), (0.2, (-1, 2), (1, 3))]
)
def test_a_dense_model_takes_one_vector(b_std, shape, of_row):
    """The shapes are those of neural-tangents, whose biases broadcast."""
    branch = stax.serial(stax.LayerNorm(), stax.Relu(), stax.Dense(3, 1.2, b_std))
    init_fn, apply_fn, _ = stax.serial(
        stax.Dense(3, 1.2, b_std),
        stax.FanOut(2),
        stax.parallel(branch, stax.Identity()),
        stax.FanInSum(),
    )
    output_shape, params = init_fn(jax.random.key(0), shape)
    assert output_shape == (*shape[:-1], 3)
    found = jax.jit(jax.vmap(apply_fn, (None, 0)))(params, X[0])
    assert found.shape == (4, *of_row)
    expected = apply_fn(init_fn(jax.random.key(0), (-1, 2))[1], X[0])
    assert_agrees(np.reshape(found, (4, 3)), np.asarray(expected), 1e-12)
    assert_agrees(np.asarray(apply_fn(params, X[0])), np.asarray(expected), 1e-12)


def test_a_model_with_positions_needs_the_batch_axis():
    with pytest.raises(wl.InputError, match="Flatten needs a batch axis"):
        stax.serial(stax.Flatten(), stax.Dense(1))[0](0, (4,))


@pytest.mark.parametrize(("a", "b"), [(0, 1), (-0.5, 2)])
def test_a_row_of_zeros_has_the_mean_slope_under_jit_too(a, b):
    dense = stax.Dense(4, b_std=0.0, parameterization="standard")
    kernel_fn, x = stax.serial(dense, stax.ABRelu(a, b), dense)[2], np.array([[0.0, 0], [1, 2]])
    found = np.asarray(jax.jit(kernel_fn, static_argnums=2)(x, None, "ntk"))
    assert found[0] == pytest.approx(1 + ((a + b) / 2) ** 2)  # From the last bias and the first.
    assert_agrees(found, kernel_fn(x, None, "ntk"), 1e-9)


def test_a_kernel_fn_keeps_no_tracer_after_its_call():
    def total(deviation):
        _, _, kernel_fn = stax.serial(stax.Dense(4, deviation), stax.Relu(), stax.Dense(1))
        return kernel_fn(np.ones((1, 2)), None, "nngp").sum()

    with jax.checking_leaks():
        assert jax.jit(total)(3.0) == pytest.approx(3.0**2 / 2)
