"""What a network is decides how it is treated, not the class that built it."""

import dataclasses

import numpy as np
import pytest

import widelimit as wl
from widelimit._networks.graph import as_mlp, costs, lower
from widelimit._networks.graph.forward import forward
from widelimit._networks.graph.patterns import stacks_unrecognised
from widelimit._networks.graph.rescaling import with_width
from widelimit._networks.operation import Operation
from widelimit.layers import (
    Concatenate,
    Conv,
    Dense,
    Flatten,
    GlobalAvgPool,
    Identity,
    LayerNorm,
    Nonlinearity,
    Residual,
    Sequential,
)

RELU, TANH = Nonlinearity("relu"), Nonlinearity("tanh")
MLP = wl.MLP([16, 8], outputs=2, weight_variance=2, bias_variance=0.1)
FIRST, SECOND, LAST = (Dense(n, weight_variance=2, bias_variance=0.1) for n in (16, 8, 2))
STACK = Sequential(FIRST, Sequential(RELU, SECOND), RELU, LAST)
IMAGES = np.random.default_rng(0).normal(size=(2, 3, 2, 1))
X = IMAGES.reshape(2, -1)
RESNET = Sequential(
    Conv(8, 2), Residual(RELU, Conv(16, 1), RELU, Conv(8, 2)), RELU, GlobalAvgPool(), Dense(1)
)


@pytest.mark.parametrize(
    "call",
    [
        lambda net, x: wl.distance(net, x[:1], p=3),
        lambda net, x: wl.distance(net, x, effort=0.02, rng=0),
        lambda net, x: wl.bound(net, x, method="paper"),
        lambda net, x: wl.required_width(net, x, 0.05, rng=0),
        lambda net, x: wl.sweep(net, x[:1], widths=[8, 16], depths=[1, 3], p=[1, 2], rng=0),
        lambda net, x: wl.sample(net, x, 10, rng=0).tolist(),
        lambda net, _: wl.sup_norm_bound(net, [1, 0], [1, 1], cells=4),
    ],
)
def test_a_plain_stack_gets_what_the_mlp_gets(call):
    assert call(STACK, X) == call(Sequential(Flatten(), STACK), IMAGES) == call(MLP, X)


@pytest.mark.parametrize(
    "parts",
    [
        [FIRST, RELU, SECOND, TANH, LAST],
        [FIRST, RELU],
        [FIRST, SECOND, LAST],
        [FIRST, LayerNorm(), LAST],
        [FIRST, Residual(RELU, FIRST), RELU, LAST],
        [FIRST, RELU, Dense(1, weights="uniform")],
    ],
)
def test_near_misses_are_not_stacks(parts):
    assert as_mlp(lower(Sequential(*parts), (6,))) is None


def test_dense_layers_on_images_are_not_a_stack():
    assert as_mlp(lower(Sequential(FIRST, RELU, Flatten(), LAST), IMAGES.shape[1:])) is None


def test_rescaling_keeps_proportions_and_outputs():
    def net(width):
        block = Residual(RELU, Dense(4 * width), RELU, Dense(width))
        return Sequential(
            Dense(width), block, block, RELU, Dense(8), Residual(Dense(width), Dense(8))
        )

    assert with_width(net(8), lower(net(8), (3,)), 20) == net(20)


def test_the_sampled_width_agrees_with_the_exact_one():
    net = dataclasses.replace(MLP, hidden=[8, 8])
    exact = wl.required_width(net, X[:1], 0.02).estimated
    with stacks_unrecognised():
        found = wl.required_width(net, X[:1], 0.02, rng=0)
    assert found.estimated == pytest.approx(exact, rel=0.06)  # Seeds scatter it by about 2%.
    assert found.guaranteed is None


@pytest.mark.slow
def test_a_residual_network_at_its_required_width_meets_the_tolerance():
    width = wl.required_width(RESNET, IMAGES, 0.05, rng=0).estimated
    wide = with_width(RESNET, lower(RESNET, IMAGES.shape[1:]), width)
    found = wl.distance(wide, IMAGES, effort=0.2, rng=1)
    assert found.lower < 0.05 * found.limit_size < found.upper < 1.6 * found.lower


def test_a_residual_network_is_swept_and_resumed(tmp_path):
    options = {"widths": [8, 32], "effort": 0.05, "output": tmp_path / "runs.jsonl", "rng": 0}
    found = wl.sweep(RESNET, IMAGES, **options)
    narrow, wide = found.points
    assert 2 < narrow.distance.value / wide.distance.value < 6 and narrow.bound is None
    assert wl.sweep(RESNET, IMAGES, **options) == found
    with pytest.raises(wl.InputError, match="made with network"):
        wl.sweep(Sequential(*RESNET.layers[:-2], Flatten(), Dense(1)), IMAGES, **options)
    with pytest.raises(wl.NotCoveredError, match="can change its depth"):
        wl.sweep(RESNET, IMAGES, widths=[8], depths=[1, 2])


def test_a_sweep_never_stores_a_lack_of_memory_as_no_bound(monkeypatch, tmp_path):
    def refuse(*_):
        raise wl.ResourceError("The bound would need more memory.")

    monkeypatch.setattr("widelimit._distance.bounds.spectra.require_memory", refuse)
    with pytest.raises(wl.ResourceError):
        wl.sweep(MLP, X[:1], widths=[8], output=tmp_path / "runs.jsonl")
    assert not any(path.read_bytes() for path in tmp_path.iterdir())
    assert wl.sweep(wl.MLP([8], activation="sign"), X[:1], widths=[8]).points[0].bound is None


def test_a_missing_rule_raises():
    @dataclasses.dataclass(frozen=True)
    class Unfinished(Operation):
        def _output(self, signal):
            return signal

    net = Sequential(FIRST, Unfinished(), LAST)
    with pytest.raises(NotImplementedError, match=r"layer 2 \(Unfinished\) has no kernel rule"):
        wl.nngp(net, X)
    with pytest.raises(NotImplementedError, match="no cost"):
        costs.forward_pass(lower(net, (6,)).nodes, 2)
    with pytest.raises(NotImplementedError, match="no forward rule"):
        forward(Unfinished(), None, X)


def test_residual_blocks_nest_to_any_depth():
    block = Dense(2, weight_variance=0.5)
    for _ in range(1500):
        block = Sequential(Residual(block), Dense(2, weight_variance=0.5))
    # The variance v = 1/2 + v_inside / 2 tends to 1.
    assert wl.nngp(Sequential(Dense(2), block), [[1.0]]) == pytest.approx(1, rel=1e-12)


def test_layers_that_pass_their_input_on_do_not_hide_the_last_dense():
    assert wl.distance(Sequential(STACK, Identity(), Flatten()), X[:1]) == wl.distance(MLP, X[:1])


def test_a_plain_stack_is_tuned_over_depths_as_the_mlp_is():
    options = {"depths": [1, 3], "kernel": "ntk", "noise_variance": 0.1}
    x = np.random.default_rng(0).normal(size=(12, 2))
    stack, mlp = (wl.tune(net, x, x[:, 0], **options).to_dict() for net in (STACK, MLP))
    assert stack == mlp
    with pytest.raises(wl.InputError, match="trained alike"):
        wl.tune(wl.MLP([8], trainable=[False, True]), x, x[:, 0], **options)


def test_a_network_whose_limit_depends_on_its_width_is_not_rescaled():
    net = Sequential(Concatenate(Identity(), Sequential(FIRST, RELU)), LAST)
    with pytest.raises(wl.NotCoveredError, match="another limit"):
        wl.required_width(net, X, 0.01)


def test_widths_that_rounding_would_part_are_avoided():
    joined = Concatenate(*(Sequential(Dense(n), RELU) for n in (4, 6, 6)))
    net = Sequential(joined, Residual(Dense(16)), Dense(1))
    assert wl.required_width(net, X, 0.05, rng=0).estimated > 1
    with pytest.raises(wl.NotCoveredError, match="multiples of 2, such as 6"):
        wl.sweep(net, X, widths=[5])
    assert with_width(net, lower(net, (6,)), 6).layers[1] == Residual(Dense(24))


UNIFORM = Dense(1, weights="uniform")
OTHER_LAWS = {
    "mlp": wl.MLP([16], weights="uniform"),
    "stack": Sequential(Dense(16, weights="uniform"), RELU, UNIFORM),
    "one layer": Sequential(Dense(16), RELU, UNIFORM),
    "no hidden layer": Sequential(UNIFORM),
    "biases": Sequential(Dense(16), RELU, Dense(1, bias_variance=1, biases="rademacher")),
    "branch": Sequential(Dense(8), Residual(RELU, Dense(8, weights="uniform")), RELU, Dense(1)),
}


@pytest.mark.parametrize("net", OTHER_LAWS.values(), ids=OTHER_LAWS)
def test_other_laws_have_no_joint_distance_however_they_are_written(net):
    for ask in (
        lambda: wl.distance(net, X[:1]),
        lambda: wl.required_width(net, X, 0.1),
        lambda: wl.sweep(net, X, widths=[8]),
    ):
        with pytest.raises(wl.NotCoveredError, match=r"Gaussian weights.*marginal_distance"):
            ask()
    assert wl.marginal_distance(net, X[:1], effort=0.005, rng=0).relative > 0


def test_a_report_leaves_out_the_joint_distance_of_other_laws():
    found = wl.report(OTHER_LAWS["stack"], X[:1], effort=0.005, rng=0)
    assert list(found.answers) == ["outputs"]
    assert found.distance is found.required_width is found.bound is None
