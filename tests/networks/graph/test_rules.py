"""Layers against values that are known exactly."""

import itertools

import numpy as np
import pytest
from cases import assert_agrees
from scipy import special, stats

import widelimit as wl
from widelimit import layers
from widelimit._limit.kernels import program
from widelimit._networks.base import Layer
from widelimit.layers import (
    Aggregate,
    AvgPool,
    Concatenate,
    Conv,
    ConvTranspose,
    Dense,
    Dropout,
    Flatten,
    GlobalAvgPool,
    GlobalSumPool,
    Identity,
    LayerNorm,
    Nonlinearity,
    Product,
    Residual,
    SelfAttention,
    Sequential,
    Sum,
    graph_inputs,
)

RELU = Nonlinearity("relu")
STANDARD = {"parameterization": "standard"}


def between_positions(net, x):
    """The NTK of a network that acts at each position, from one on vectors."""
    count, *positions, channels = x.shape
    kernel = wl.ntk(net, x.reshape(-1, channels)).reshape(count, np.prod(positions), count, -1)
    return kernel.transpose(0, 2, 1, 3).reshape(count, count, *positions * 2)


@pytest.mark.parametrize("positions", [(3,), (2, 3), (2, 1, 2)])
def test_kept_positions_pair_every_point_with_every_other(positions, rng, monkeypatch):
    x = rng.normal(size=(4, *positions, 2))[[0, 1, 2, 1, 3]]
    net = Sequential(Dense(4, bias_variance=0.1), RELU, Dense(1))
    expected = between_positions(net, x)
    for entries in (2**18, 200):
        monkeypatch.setattr(program, "TILE_ENTRIES", entries)
        assert_agrees(wl.ntk(net, x, keep_positions=True), expected, 1e-13)
    out = np.empty_like(expected[:2])
    assert_agrees(wl.ntk(net, x[:2], x, keep_positions=True, out=out), expected[:2], 1e-13)


def test_under_dropout_equal_rows_are_different_points(rng):
    net, x = Sequential(Dense(50), Dropout(0.75), Dense(1)), np.ones((2, 3))
    expected = [[4, 1], [1, 4]]
    assert_agrees(wl.nngp(net, x), expected, 1e-15)
    assert_agrees(wl.nngp(net, x, x.copy()), np.ones((2, 2)), 1e-15)
    fitted = wl.posterior(net, x, [1, 2])
    assert fitted.predict(x[:1]).mean == pytest.approx([3 / 5])
    for draw in (wl.sample, wl.sample_limit):
        values = draw(net, x, 4000, rng=rng)
        products = values @ values.mT
        assert (np.abs(products.mean(axis=0) - expected) < 4 * stats.sem(products)).all()
    assert (np.diff(fitted.sample(x, 5, rng=rng)) != 0).all()
    found = wl.distance(net, x, effort=0.02, rng=0)
    assert found.limit_size == pytest.approx(8**0.5) and found.upper < 0.5


@pytest.mark.parametrize("rate", [0, 0.5])
def test_a_kernel_does_not_depend_on_which_object_x2_is(rate, rng):
    net, a = Sequential(Dense(4), Dropout(rate), Dense(1)), rng.normal(size=(5, 3))
    for factor, compute in [
        (1, lambda x2: wl.nngp(net, a, x2)),
        (2, lambda x2: wl.ntk(net, a, x2, out=np.empty((5, 5)))),
        (2, lambda x2: wl.kernels(net, a, x2).ntk),
        (1, lambda x2: wl.layer_kernels(net, a, x2)[-1].nngp),
    ]:
        assert_agrees(found := compute(a), factor * a @ a.T / 3, 1e-14)
        assert all((compute(x2) == found).all() for x2 in (a[:], a.copy(), a.tolist()))
        assert_agrees(compute(None).diagonal(), found.diagonal() / (1 - rate), 1e-14)


def test_under_dropout_only_a_position_with_itself_shares_a_mask():
    net = Sequential(Dense(4), Dropout(0.5), Dense(1))
    kernel = wl.nngp(net, np.ones((2, 3, 1)), keep_positions=True)
    assert_agrees(kernel, 1 + np.einsum("ij,pq->ijpq", np.eye(2), np.eye(3)), 1e-15)


@pytest.mark.parametrize(
    ("size", "stride", "padding", "extra", "dilation"),
    [(3, 2, 0, 0, 1), (4, 2, 1, 1, 1), (2, 3, 0, 2, 2)],
)
def test_a_transposed_convolution_scatters_each_position(
    size, stride, padding, extra, dilation, rng
):
    x = rng.normal(size=(2, 4, 1))
    length = 3 * stride + (size - 1) * dilation + 1 + extra
    patches = np.zeros((2, length, size))
    for position, tap in itertools.product(range(4), range(size)):
        patches[:, position * stride + tap * dilation, tap] = x[:, position, 0]
    patches = patches[:, padding : length - padding]
    options = {"stride": stride, "padding": padding, "output_padding": extra, "dilation": dilation}
    kernel = wl.nngp(Sequential(ConvTranspose(1, (size,), **options)), x, keep_positions=True)
    assert_agrees(kernel, np.einsum("ipt,jqt->ijpq", patches, patches) / size, 1e-14)


def test_a_mean_that_leaves_out_the_padding_keeps_a_constant():
    net = Sequential(Dense(1), AvgPool(3, stride=1, padding="same", count_include_pad=False))
    np.testing.assert_allclose(wl.nngp(net, np.ones((1, 3, 4, 1)), keep_positions=True), 1)


@pytest.mark.parametrize("scale", [1, 1e-140, 1e140])
def test_aggregation_sums_over_incoming_edges(scale, rng):
    features, edges = scale * rng.normal(size=(5, 4, 2)), rng.normal(size=(5, 4, 4))
    edges[0], edges[1, :, 2] = 0, 0
    body = Sequential(Dense(4), RELU, Dense(1))
    expected = np.einsum("ipa,ijpq,jqb->ijab", edges, between_positions(body, features), edges)
    x = graph_inputs(features, edges)
    assert_agrees(wl.ntk(Sequential(body, Aggregate()), x, keep_positions=True), expected, 1e-13)
    pooled = Sequential(body, Aggregate(), GlobalSumPool())
    assert_agrees(wl.ntk(pooled, x[:2], x), expected[:2].sum(axis=(2, 3)), 1e-13)


@pytest.mark.parametrize(("nodes", "density"), [(7, 1), (30, 0.2), (30, 1)])
def test_aggregation_over_few_edges_and_over_many(nodes, density, rng):
    features, edges = rng.normal(size=(9, nodes, 2)), rng.normal(size=(9, nodes, nodes))
    edges *= rng.random(edges.shape) < density
    sums, x = edges.mT @ features, graph_inputs(features, edges)
    net = Sequential(Aggregate(), Dense(1, weight_variance=2, bias_variance=0))
    found = wl.nngp(net, x[:4], x, keep_positions=True)
    assert_agrees(found, np.einsum("iac,jbc->ijab", sums[:4], sums), 1e-13)


def test_attention_weighs_by_the_softmax_of_each_inputs_own_kernel(rng):
    x = rng.normal(size=(3, 4, 2))
    kernel = np.einsum("ipc,jqc->ijpq", x, x) / 2
    weights = special.softmax(1.5 * np.einsum("iipq->ipq", kernel), axis=-1)
    mixed = 2 * np.einsum("iap,ijpq,jbq->ijab", weights, kernel, weights)
    net = Sequential(SelfAttention(8, key_variance=1.5, value_variance=2, bias_variance=0.1))
    found = wl.kernels(net, x, keep_positions=True)
    assert_agrees(found.nngp, mixed + 0.1, 1e-14)
    assert_agrees(found.ntk, 2 * mixed + 0.1, 1e-14)


def test_branches_of_a_linear_network(rng):
    x = rng.normal(size=(3, 2))
    kernel, two = x @ x.T / 2, Dense(3, weight_variance=2)
    for merge, nngp, ntk in (
        (Sum(Dense(3), two, two), 5 * kernel, 10 * kernel),
        (Product(Dense(3), two), 2 * kernel**2, 6 * kernel**2),
        (Concatenate(Dense(1), two), 7 / 4 * kernel, 7 / 2 * kernel),
    ):
        found = wl.kernels(Sequential(merge, Dense(1)), x)
        assert_agrees([found.nngp, found.ntk], [nngp, ntk], 1e-14)


def test_the_standard_parameterization_and_frozen_layers(rng):
    x = rng.normal(size=(3, 2))
    products = x @ x.T
    for trainable, expected in (
        (True, 3 * (products + 1) + 10 * products + 1),
        ([False, True], 10 * products + 1),
        (["biases", "weights"], 3 + 10 * products),
        (False, 0 * products),
    ):
        net = wl.MLP(
            [10], activation="identity", weight_variance=[2, 3], trainable=trainable, **STANDARD
        )
        assert_agrees(wl.ntk(net, x), expected, 1e-14)


@pytest.mark.parametrize("weights", ["gaussian", "rademacher"])
@pytest.mark.parametrize(
    "activation", ["relu", wl.activation("leaky_relu", slope=0.3), "tanh", "sign"], ids=str
)
def test_a_zero_input_still_has_the_gradient_of_its_biases(activation, weights):
    """The second row's pre-activation is ±1 or N(0, 1), and the first's is exactly 0."""
    net = wl.MLP([10], activation=activation, weights=weights, **STANDARD)
    f = net.activation
    z = (
        special.ndtri((np.arange(10**5) + 0.5) / 10**5)
        if weights == "gaussian"
        else np.array([-1.0, 1])
    )
    at_zero, mean = f.derivative(np.zeros(1)).item(), f.derivative(z).mean()
    found = wl.kernels(net, [[0.0], [1.0]])
    np.testing.assert_allclose(found.ntk[0], [1 + at_zero**2, 1 + at_zero * mean], rtol=1e-7)
    np.testing.assert_allclose(found.nngp[0], 0, atol=1e-30)


def test_blank_patches_pass_no_gradient_through_relu():
    x = np.array([[0.0, 0, 2], [0, 1, 0]])[..., None]
    net = Sequential(Conv(4, (1,), **STANDARD), RELU, GlobalSumPool(), Dense(1, trainable=False))
    # Only the one active position of each input counts, with probability ½.
    assert_agrees(wl.ntk(net, x), np.array([[5, 3], [3, 2]]) / 2, 1e-14)


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ([Dense(4), RELU, Residual(Dense(4)), RELU], r"layer 4 \(Nonlinearity\).*TorchModel"),
        ([Dense(4), Sum(Identity(), RELU)], r"layer 2 \(Sum\).*correlated.*TorchModel"),
        ([Sum(*[Sequential(Dense(4), RELU)] * 2)], r"layer 1 \(Sum\).*correlated"),
        ([Dense(4), Product(Identity(), Nonlinearity("sigmoid"))], "not independent"),
        ([Product(Identity(), Dense(2))], "raw inputs"),
        ([Concatenate(Dense(4), Dense(2)), RELU], "not Gaussian"),
        ([Dropout(0.1)], r"layer 1 \(Dropout\).*raw inputs"),
        ([Dense(4), Dropout(0.1), RELU], "not Gaussian"),
        ([Dense(4), RELU, LayerNorm()], "mean 0"),
    ],
)
def test_a_network_with_no_known_limit_is_refused(parts, message):
    with pytest.raises(wl.NotCoveredError, match=message):
        wl.nngp(Sequential(*parts, Dense(1)), np.ones((1, 2)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: wl.nngp(Sequential(Conv(2, 3), Flatten()), np.ones((1, 5, 5))), r"as in \(3,\)"),
        (lambda: wl.nngp(Sequential(Aggregate(), Dense(1)), np.ones((1, 5, 2))), "graph_inputs"),
        (lambda: wl.nngp(Sequential(SelfAttention(4), GlobalAvgPool()), [[1]]), "needs images"),
        (lambda: graph_inputs(np.ones((2, 3, 1)), np.eye(2)), r"\(graphs, nodes, nodes\)"),
        (lambda: Conv(2, (3,), stride=(1, 1)), "stride must be"),
        (lambda: ConvTranspose(2, 3, output_padding=1), "numbers for both"),
        (lambda: Dropout(1), "rate must be below 1"),
        (lambda: Dense(1, trainable="bias"), "trainable must be"),
        (lambda: wl.MLP([4], trainable=[True]), "2 affine layers"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(wl.InputError, match=message):
        call()


@pytest.mark.parametrize(
    "between", [[layers.Scale(1.0)], [layers.LayerNorm(), layers.Scale(trainable=True)]]
)
def test_scaling_does_not_hide_a_law(between):
    first = layers.Dense(8, weights="rademacher")
    net = layers.Sequential(first, *between, layers.Nonlinearity("cos"), layers.Dense(1))
    with pytest.warns(wl.AccuracyWarning, match="laws"):
        wl.nngp(net, [[1.0], [2.0]])


def test_a_learned_gain_warns_where_its_term_is_approximate_and_matters():
    def net(**options):
        gain, tanh = layers.Scale(trainable=True), layers.Nonlinearity("tanh")
        hidden = [layers.Dense(10**5, **options) for _ in range(2)]
        return layers.Sequential(*hidden, gain, tanh, layers.Dense(1, **options))

    with pytest.warns(wl.AccuracyWarning, match="learned gains"):
        wl.ntk(net(), [[3.0], [-1.0]])
    assert wl.ntk(net(parameterization="standard"), [[3.0]]) > 1e4
    assert wl.nngp(net(), [[3.0]]) < 1


def test_a_norm_without_eps_leaves_a_blank_input_blank():
    first = layers.Dense(8, parameterization="standard")
    net = layers.Sequential(
        first, layers.LayerNorm(eps=0), layers.Nonlinearity("relu"), layers.Dense(1)
    )
    assert wl.kernels(net, [[0.0], [1.0]]).nngp == pytest.approx(np.array([[0, 0], [0, 0.5]]))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: layers.Dense(3, trainable=np.array([1, 0])), "trainable must be"),
        (lambda: layers.Dense(3, biases=False), "For a layer without any"),
        (lambda: layers.SelfAttention(4, heads=9), "heads"),
        (lambda: layers.ConvTranspose(4, (2,), padding=5), "crops away"),
        (lambda: layers.Sequential(layers.Conv(4, (2,)), input_channels=3), "Channels come last"),
        (Layer, "not one of the layers"),
    ],
)
def test_a_layer_that_cannot_be_meant_is_refused(make, message):
    with pytest.raises(wl.InputError, match=message):
        wl.nngp(layers.Sequential(make(), layers.Flatten(), layers.Dense(1)), np.ones((2, 3, 2)))


def test_layers_made_from_settings_print_as_they_are_called():
    net = layers.Sequential(
        layers.PositionalEmbedding(4, variance=2), layers.Residual(layers.SelfAttention(4, heads=2))
    )
    assert eval(repr(net), vars(layers)) == net


def test_input_channels_tell_features_from_graphs():
    net, features = Sequential(Aggregate(), Dense(1), input_channels=7), np.ones((2, 3, 7))
    graphs = graph_inputs(features, np.eye(3))
    np.testing.assert_allclose(wl.nngp(net, graphs, keep_positions=True), np.ones((2, 2, 3, 3)))
    with pytest.raises(wl.InputError, match="7 channel"):
        wl.nngp(net, features, keep_positions=True)


@pytest.mark.parametrize("merge", [Sum, Product])
@pytest.mark.parametrize(
    ("other", "merged"),
    [
        ([Dense(8, bias_variance=0.1), RELU, Dense(8)], 3),
        ([Dense(8, bias_variance=0.1), RELU, Dense(8, weight_variance=2)], 2),
        ([Dense(8, bias_variance=0.1), Nonlinearity("erf"), Dense(8)], 1),
        ([Dense(8, bias_variance=0.1, **STANDARD), RELU, Dense(8)], 0),
    ],
)
def test_branches_that_start_alike_share_their_tiles(merge, other, merged, rng, monkeypatch):
    x, first = rng.normal(size=(9, 4)), Sequential(Dense(8, bias_variance=0.1), RELU, Dense(8))
    a, b = wl.kernels(first, x), wl.kernels(second := Sequential(*other), x)
    programs, run = [], program.Program.run
    monkeypatch.setattr(program.Program, "run", lambda *a: programs.append(a[0]) or run(*a))
    found = wl.kernels(Sequential(merge(first, second)), x)
    assert sum(rule is None for rule, _ in programs[0]._distinct.nodes) == merged
    if merge is Sum:
        nngp, ntk = a.nngp + b.nngp, a.ntk + b.ntk
    else:
        nngp, ntk = a.nngp * b.nngp, a.ntk * b.nngp + a.nngp * b.ntk
    assert_agrees(found.nngp, nngp, 1e-13)
    assert_agrees(found.ntk, ntk, 1e-13)
