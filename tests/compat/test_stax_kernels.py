"""`kernel_fn` against values from neural-tangents, and the network behind it."""

import gc
import pickle
import weakref

import numpy as np
import pytest
from cases import assert_agrees, reference_cases
from scipy import stats

import widelimit as wl
import widelimit.compat as nt
from widelimit import layers
from widelimit.compat import _limits, stax
from widelimit.compat.stax import Conv, Dense, FanInSum, FanOut, Identity, Relu, parallel, serial

MLP = serial(Dense(16, 1.5, 0.5), Relu(), Dense(2, 1.5, 0.5))


@pytest.mark.parametrize("case", reference_cases("stax") + reference_cases("stax_zeros"))
def test_reference_models(case):
    _, _, kernel_fn = eval(case["model"], dict(vars(stax)))
    for block, x2, edges in (("square", None, "pattern1"), ("cross", case["x2"], "pattern2")):
        options = {"pattern": (case["pattern1"], case[edges])} if edges in case else {}
        found = kernel_fn(case["x1"], x2, **options)
        assert_agrees(found.nngp, case[block]["nngp"], 1e-7)
        assert_agrees(found.ntk, case[block]["ntk"], 1e-6)


@pytest.mark.parametrize("case", reference_cases("stax_outputs"))
def test_reference_outputs(case):
    _, apply_fn, _ = eval(case["model"], dict(vars(stax)))
    params = [None if each is None else np.array(each) for each in case["params"]]
    assert_agrees(apply_fn(params, case["x"]), case["outputs"], 1e-13)


def test_a_singular_covariance_of_positions_needs_no_cholesky_factor():
    init_fn, apply_fn, _ = stax.GlobalSelfAttention(
        1, 1, 1, 1, pos_emb_type="SUM", val_pos_emb=True, pos_emb_decay_fn=np.ones_like
    )
    outputs = apply_fn(init_fn(0, (1, 4, 1))[1], np.zeros((1, 4, 1))).ravel()
    assert outputs[0] != 0 and outputs == pytest.approx(outputs[0])


def test_only_compat_takes_the_mean_slope_at_zero():
    """At x = 0 only the biases have gradients: the last one's 1, and the slope for each layer."""
    dense = Dense(32, 1.0, 0.0, parameterization="standard")
    init_fn, apply_fn, kernel_fn = serial(dense, Relu(), dense, Relu(), dense)
    x, expected = np.zeros((1, 2)), 1 + 1 / 4 + 1 / 16
    assert kernel_fn(x, None, "ntk").item() == pytest.approx(expected)
    assert wl.ntk(kernel_fn.network, x).item() == pytest.approx(1)
    sampled = [
        nt.monte_carlo_kernel_fn(init_fn, apply_fn, key, 4)(x, None, "ntk").item()
        for key in range(20)
    ]
    assert abs(np.mean(sampled) - expected) < 4 * stats.sem(sampled) < 0.1


def test_get_selects_fields_in_any_case_and_order(rng):
    x, x2, kernel_fn = rng.normal(size=(3, 4)), rng.normal(size=(2, 4)), MLP[2]
    whole = kernel_fn(x, x2)
    assert isinstance(whole, nt.Kernel) and kernel_fn(x).cov2 is None
    assert (whole.shape1, whole.shape2, whole.x1_is_x2) == ((3, 2), (2, 2), False)
    assert_agrees(whole.cov1, kernel_fn(x, None, "NNGP").diagonal(), 1e-14)
    assert_agrees(kernel_fn(x, x2, diagonal_batch=False).cov2, kernel_fn(x2).nngp, 1e-14)
    ntk, nngp = both = pickle.loads(pickle.dumps(kernel_fn(x, x2, get=("NTK", "nngp"))))
    assert both._fields == ("ntk", "nngp") and both.ntk is ntk
    assert (ntk == whole.ntk).all() and (nngp == whole.nngp).all()
    assert pickle.loads(pickle.dumps(whole)).replace(ntk=None).asdict()["ntk"] is None
    for get in ((), ("ntk", "NTK"), "tangent"):
        with pytest.raises(wl.InputError, match="get"):
            kernel_fn(x, x2, get)


def test_positions_come_in_pairs(rng):
    x, x2 = rng.normal(size=(3, 4, 5, 2)), rng.normal(size=(2, 4, 5, 2))
    kernel_fn = Conv(8, (1, 1))[2]
    expected = np.einsum("ipqc,jrsc->ijprqs", x, x2) / 2
    assert_agrees(kernel_fn(x, x2, "nngp"), expected, 1e-14)
    assert_agrees(kernel_fn(x, x2, "cov2"), np.einsum("ipqc,irsc->iprqs", x2, x2) / 2, 1e-14)
    diagonal = kernel_fn(x, x2, diagonal_spatial=True)
    assert_agrees(diagonal.ntk, np.einsum("ijppqq->ijpq", expected), 1e-14)
    assert_agrees(diagonal.cov1, np.mean(x * x, axis=-1), 1e-14)


def test_equal_batches_share_their_dropout_masks(rng):
    x = rng.normal(size=(3, 4))
    kernel_fn = serial(Dense(8), stax.Dropout(0.25), Dense(1))[2]
    expected = x @ x.T / 4 * (1 + 3 * np.eye(3))
    assert_agrees(kernel_fn(x, x.copy(), "nngp"), expected, 1e-14)
    assert_agrees(kernel_fn(x[:2], x, "nngp"), x[:2] @ x.T / 4, 1e-14)


def test_a_plain_stack_has_the_distance_of_an_mlp():
    net = wl.MLP([16], outputs=2, weight_variance=2.25, bias_variance=0.25)
    network = nt.batch(MLP[2], batch_size=2, device_count=0, store_on_device=False).network
    assert wl.distance(network, [[1.0, 2.0]]) == wl.distance(net, [[1.0, 2.0]])


def test_branches_become_public_layers():
    model = serial(Dense(4), FanOut(2), parallel(serial(Relu(), Dense(4)), Identity()), FanInSum())
    dense = layers.Dense(4, trainable="weights")
    branch = layers.Sequential(layers.Nonlinearity("relu"), dense)
    assert model[2].network == layers.Sequential(dense, layers.Sum(branch, layers.Identity()))


def test_branches_that_overlap_share_their_weights(rng):
    """Dense(a + b) + Dense(a·b), whose sum and product read the same a and b."""
    merges = parallel(serial(FanInSum(), Dense(4)), serial(stax.FanInProd(), Dense(4)))
    init_fn, _, kernel_fn = serial(
        FanOut(2), parallel(Dense(4), Dense(4)), FanOut(2), merges, FanInSum()
    )
    x = rng.normal(size=(3, 5))
    gram = x @ x.T / 5
    assert_agrees(kernel_fn(x, None, "nngp"), 2 * gram + gram**2, 1e-14)
    assert repr(kernel_fn.network).count("Dense") == 4 and init_fn(0, x.shape)[0] == (3, 4)


def test_a_model_pickles_with_its_embeddings(rng):
    attention = stax.GlobalSelfAttention(
        4, 3, 2, 2, pos_emb_type="CONCAT", pos_emb_decay_fn=np.logical_not
    )
    kernel_fn, x = serial(Dense(4), attention, stax.Flatten())[2], rng.normal(size=(2, 5, 3))
    assert pickle.loads(pickle.dumps(kernel_fn.network)) == kernel_fn.network
    assert (pickle.loads(pickle.dumps(kernel_fn))(x).ntk == wl.ntk(kernel_fn.network, x)).all()


@pytest.mark.parametrize("options", [{}, {"diagonal_batch": False}, {"diagonal_spatial": True}])
@pytest.mark.parametrize("is_square", [True, False])
def test_a_kernel_can_be_continued(options, is_square, rng):
    x = rng.normal(size=(3, 3, 2, 2))
    x2 = None if is_square else x[::-1] + 1
    body = stax.serial(stax.Dense(3, 1.2, 0.1), stax.Relu(), stax.Conv(2, (2, 1)))
    pool = stax.Identity() if options.get("diagonal_spatial") else stax.AvgPool((1, 2))
    head = stax.serial(stax.Erf(), stax.Dropout(0.8), stax.Conv(2, (2, 2), padding="SAME"), pool)
    found = head[2](body[2](x, x2, **options))
    for name, expected in stax.serial(body, head)[2](x, x2, **options).asdict().items():
        if isinstance(expected, np.ndarray):
            np.testing.assert_allclose(getattr(found, name), expected, rtol=1e-9, strict=True)
        else:
            assert getattr(found, name) == expected


def test_one_kernel_fn_answers_each_call_as_a_new_one_would(rng):
    def make():
        return serial(Conv(4, (2,), parameterization="standard"), Relu(), Dense(1, 1.5, 0.5))[2]

    calls = [
        (rng.normal(size=shape), get, options)
        for shape in [(3, 4, 2), (3, 5, 2), (3, 4, 3), (2, 4, 2)]
        for options in [{}, {"diagonal_spatial": True}, {"diagonal_batch": False}]
        for get in ["nngp", "ntk", "cov1", "shape1"]
    ]
    kernel_fn = make()
    for x, get, options in calls + calls[::-1]:
        expected = make()(x, None, get, **options)
        np.testing.assert_array_equal(kernel_fn(x, None, get, **options), expected, strict=True)


def test_a_kernel_fn_keeps_its_program_and_takes_it_along_when_it_goes(monkeypatch):
    built, build = [], _limits.build_program

    def noting(*arguments):
        built.append(weakref.ref(program := build(*arguments)))
        return program

    monkeypatch.setattr(_limits, "build_program", noting)
    kernel_fn = serial(Dense(4), Relu(), Dense(1))[2]
    first, second = (kernel_fn(scale * np.eye(2), None, "ntk") for scale in (1, 2))
    assert_agrees(second, 4 * first, 1e-14)
    assert len(built) == 1
    del kernel_fn
    gc.collect()
    assert built[0]() is None
