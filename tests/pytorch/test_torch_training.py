"""`trained_distance` beside PyTorch's autograd, and on what needs PyTorch."""

import copy
import json

import numpy as np
import pytest
from cases import assert_agrees, safe_learning_rate

import widelimit as wl
from widelimit._finite.sampling.stack import as_stack
from widelimit._finite.subject import subject_of
from widelimit._finite.training.descent import Descent
from widelimit._finite.training.stacks import Stacks
from widelimit._finite.training.trainer import Trainer
from widelimit._networks.graph.patterns import stacks_unrecognised
from widelimit._support.parallel import SERIAL
from widelimit._torch.running import tangent
from widelimit._torch.running.global_state import borrowed
from widelimit.layers import Conv, Dense, Dropout, GlobalAvgPool, Nonlinearity, Sequential

torch = pytest.importorskip("torch")
nn = torch.nn

DATA = np.random.default_rng(0).normal(size=(7, 8))
X, Y, TESTS = DATA[:4, :3], DATA[:4, 6:], DATA[4:, :3]


def train(net, x=X, y=Y, x_test=TESTS, **options):
    options = {"steps": 4, "effort": 0.001, "rng": 0} | options
    if "learning_rate" not in options:
        options["learning_rate"] = safe_learning_rate(net, x) / 2
    return wl.trained_distance(net, x, y, x_test, **options)


def descend(predict, parameters, descent):
    optimiser, losses = torch.optim.SGD(parameters, lr=descent.learning_rate), []
    for step in range(descent.steps + 1):
        optimiser.zero_grad()
        loss = nn.functional.mse_loss(predict(descent.x), torch.tensor(descent.y)) / 2
        losses.append(loss.item())
        if step < descent.steps:
            loss.backward()
            optimiser.step()
    return predict(descent.x_test).detach().numpy(), losses


def by_autograd(module, descent):
    """The trained outputs, the losses, the linearisation's outputs, and the NTK's change."""
    module = copy.deepcopy(module)
    trained = {name: each for name, each in module.named_parameters() if each.requires_grad}
    moves = [torch.zeros_like(each, requires_grad=True) for each in trained.values()]

    def linearised(x):
        def call(*values):
            values = dict(zip(trained, values, strict=True))
            return torch.func.functional_call(module, values, (torch.tensor(x),))

        start = tuple(each.detach() for each in trained.values())
        outputs = call(*start)
        blocks = torch.autograd.functional.jacobian(call, start)
        return outputs + sum(b.flatten(2) @ m.flatten() for b, m in zip(blocks, moves, strict=True))

    own, _ = descend(linearised, moves, descent)
    before = wl.empirical_ntk(module, descent.x)
    outputs, losses = descend(lambda x: module(torch.tensor(x)), trained.values(), descent)
    return outputs, losses, own, wl.empirical_ntk(module, descent.x) - before


def assert_matches(record, recorder, expected):
    outputs, losses, own, change = expected
    assert_agrees(record.outputs[0], outputs, 1e-11)
    assert_agrees(record.curves[0], losses, 1e-11)
    assert_agrees(record.own[0, 0], own, 1e-11)
    assert_agrees(record.drifts[0], (change**2).sum() / (recorder.reference**2).sum(), 1e-9)


@pytest.mark.parametrize("features", [3, 6], ids=["few features", "more features than rows"])
@pytest.mark.parametrize(
    "options",
    [
        {"activation": "relu", "weight_variance": [1.0, 2.0, 0.5]},
        {"activation": "tanh", "parameterization": "standard", "weights": "uniform"},
        {"activation": "softplus", "trainable": ["weights", False, "biases"]},
    ],
    ids=lambda options: options["activation"],
)
def test_numpy_takes_the_steps_of_autograd(options, features):
    from widelimit._torch.writing import FiniteNetwork

    net = wl.MLP([7, 5], outputs=2, bias_variance=0.3, **options)
    x, tests = DATA[:4, :features], DATA[4:, :features]
    trainer, descent = Trainer(subject_of(net, x, SERIAL)), Descent(x, Y, tests, 4, 0.1)
    stacks, (recorder, _) = (
        Stacks(as_stack(trainer.subject.graph), descent),
        trainer.comparison(descent),
    )
    layers = stacks.stack.draw(1, np.random.default_rng(0))

    def module(sign):
        copies = copy.deepcopy(layers)
        for each in copies[-1]:
            each *= sign
        nodes = [each for layer in copies for each in (None, layer)]
        return FiniteNetwork(trainer.subject.graph, (features,), nodes)

    expected, (_, _, mirrored, _) = (by_autograd(module(sign), descent) for sign in (1, -1))
    start = stacks.start(layers)
    record = recorder.trained(start, stacks.train(layers, recorder.ceilings(start)), signs=2)
    assert_matches(record, recorder, expected)
    assert_agrees(record.own[0, 1], mirrored, 1e-11)


def shallow(width, *middle):
    return nn.Sequential(nn.Linear(3, width), *middle, nn.Tanh(), nn.Linear(width, 2))


def normalised(width):
    return shallow(width, nn.BatchNorm1d(width, track_running_stats=False))


@pytest.mark.parametrize("entries", [tangent.BLOCK_ENTRIES, 1], ids=["one block", "many blocks"])
@pytest.mark.parametrize("make", [shallow, normalised])
def test_modules_take_the_steps_of_autograd(make, entries, monkeypatch):
    monkeypatch.setattr(tangent, "BLOCK_ENTRIES", entries)
    trainer, descent = (
        Trainer(subject_of(wl.TorchModel(make, width=5), X, SERIAL)),
        Descent(X, Y, TESTS, 4, 0.1),
    )
    recorder, _ = trainer.comparison(descent)
    with borrowed():
        torch.manual_seed(0)
        module = make(5).double()
        expected = by_autograd(module, descent)
        assert_matches(
            trainer.ensemble(descent).record(recorder, True, module, X), recorder, expected
        )


def test_a_stack_through_pytorch_agrees_with_numpy():
    net = wl.MLP([6], outputs=2, activation="erf", bias_variance=0.2)
    expected = train(net, effort=0.3)
    with stacks_unrecognised():
        found = train(net, effort=0.025)
    assert found.networks < expected.networks / 4
    assert abs(found.relative - expected.relative) < 4 * found.standard_error
    for name in ("mean", "variance", "coupling"):
        error = np.hypot(*(getattr(each, f"{name}_error") for each in (found, expected)))
        assert (abs(getattr(found, name) - getattr(expected, name)) < 4 * error).all()


@pytest.mark.parametrize(
    ("layers", "shape"),
    [
        (lambda n: (Conv(n, (2,)), Nonlinearity("erf"), Conv(2, (2,)), GlobalAvgPool()), (3, 1)),
        (lambda n: (Dense(n), Nonlinearity("erf"), Dropout(0.5), Dense(2)), (3,)),
    ],
    ids=["convolution", "dropout"],
)
def test_other_networks_approach_their_limit(layers, shape):
    data = X.reshape(-1, *shape), Y, TESTS.reshape(-1, *shape)
    narrow, wide = (train(Sequential(*layers(width)), *data) for width in (16, 256))
    assert wide.compared_with == "limit" and wide.limit_loss[-1] < 0.8 * wide.limit_loss[0]
    # The coupling falls as 1/√width, which it would not beside any other limit.
    error = np.hypot(4 * wide.coupling_error, narrow.coupling_error)
    assert abs(4 * wide.coupling - narrow.coupling) < 4 * error
    assert wide.lower < wide.coupling


def test_a_linear_model_is_its_own_linearisation():
    model = wl.TorchModel(lambda width: nn.Sequential(nn.Dropout(), nn.LazyLinear(2)), width=1)
    state, found = torch.get_rng_state(), train(model, learning_rate=0.1)
    assert torch.equal(state, torch.get_rng_state())
    assert found.compared_with == "linearisation"
    assert max(found.upper, found.coupling, found.ntk_drift) < 1e-12 < 0.1 < found.ntk_error
    assert_agrees(found.loss, found.limit_loss, 1e-12)
    assert_agrees(found.variance, found.limit_variance, 1e-12)
    assert json.dumps(train(model, learning_rate=0.1).to_dict()) == json.dumps(found.to_dict())


def with_heads(width):
    if width % 16:
        raise ValueError("the heads must divide the width")
    return shallow(width)


def test_a_model_is_lazier_when_it_is_wider_and_odd_widths_are_skipped():
    found = train(wl.TorchModel(with_heads, width=16), tolerance=1e-4, steps=2)
    assert found.coupling == pytest.approx(found.linearisation_gap)
    assert found.width.widths[0] == 16 and found.width.distances[-1] < found.relative / 2
    narrower = train(wl.TorchModel(with_heads, width=16), tolerance=10, steps=1).width
    assert narrower.upper == 16 and "width 4 was skipped" in narrower.method


def test_a_model_refuses_a_diverging_rate_and_counts_what_diverges():
    def deep_linear(width):
        return nn.Sequential(nn.Linear(3, width), nn.Linear(width, width), nn.Linear(width, 2))

    model = wl.TorchModel(deep_linear, width=2)
    rate = safe_learning_rate(model, X)
    with pytest.raises(wl.InputError, match=r"model's mean NTK diverges.*largest that will do"):
        train(model, learning_rate=4.5 * rate)
    with pytest.warns(wl.AccuracyWarning) as caught:
        found = train(model, y=2 * Y, learning_rate=3 * rate, steps=12)
    assert f"{found.diverged} of 64 networks diverged" in str(caught[0].message)
    assert "linearisations of" in str(caught[1].message)
    json.dumps(found.to_dict(), allow_nan=False)


def test_a_model_takes_token_ids():
    def make(width):
        return nn.Sequential(nn.Embedding(5, width, sparse=True), nn.Flatten(), nn.Linear(8, 1))

    model, tokens = wl.TorchModel(make, width=4), [[0, 1], [2, 3], [4, 0], [1, 1]]
    found = train(model, tokens, Y[:, 0], [[3.0, 2.0]], steps=2)
    assert found.mean.shape == (1,) and found.loss[-1] < found.loss[0]
