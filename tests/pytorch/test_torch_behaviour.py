"""Modules that do more than their layers say, and those that `from_torch` must refuse."""

import copy
import threading

import numpy as np
import pytest
from pytorch.test_torch_tracing import Net, convert

import widelimit as wl

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional

pytestmark = [
    pytest.mark.filterwarnings("ignore:With these laws"),
    pytest.mark.filterwarnings("ignore:.*weight_norm.* is deprecated"),
]


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    torch.set_num_threads(1)


def chain():
    return nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8))


def with_global_hook(module):
    def hook(layer, _, output):
        return 3 * output if isinstance(layer, nn.ReLU) else None

    return nn.modules.module.register_module_forward_hook(hook)


def with_replaced_forward(module):
    old = module[2].forward
    module[2].forward = lambda x: old(3 * x)


def with_hook_in_place(module):
    def hook(layer, _, output):
        output.mul_(3)

    module[0].register_forward_hook(hook)


@pytest.mark.parametrize(
    "triple",
    [
        lambda module: module[1].register_forward_hook(lambda _, __, output: 3 * output),
        lambda module: module[2].register_forward_pre_hook(lambda _, inputs: 3 * inputs[0]),
        lambda module: module.register_forward_hook(lambda _, __, output: 3 * output),
        with_global_hook,
        with_replaced_forward,
        with_hook_in_place,
    ],
)
def test_hooks_and_replaced_methods_are_followed(triple):
    module, x = chain(), torch.randn(3, 8)
    for layer in module[::2]:
        nn.init.normal_(layer.weight)
        nn.init.zeros_(layer.bias)
    plain, handle = wl.nngp(convert(module), x), triple(module)
    try:
        np.testing.assert_allclose(wl.nngp(convert(module), x), 9 * plain, rtol=1e-3)
    finally:
        if handle:
            handle.remove()


def test_a_global_hook_acts_only_on_the_users_modules():
    model, x = wl.TorchModel(lambda width: nn.Linear(3, width), width=1), np.eye(3)[:1]
    plain = wl.sample(model, x, 2, rng=0)
    with nn.modules.module.register_module_forward_hook(lambda _, __, output: 2 * output):
        np.testing.assert_allclose(wl.sample(model, x, 2, rng=0), 2 * plain)
        np.testing.assert_allclose(wl.empirical_ntk(nn.Linear(3, 1, bias=False), x), [[4]])


def test_weights_that_were_computed_before_the_call_are_not_taken_for_frozen():
    module = Net(lambda m, x: m.c(x @ m.doubled.t()))
    module.doubled = 2 * module.a.weight
    with pytest.raises(wl.NotCoveredError, match="not free"):
        convert(module)


def test_a_replaced_conv_forward_is_followed():
    module = nn.Conv2d(3, 16, 3)
    module._conv_forward = lambda x, weight, bias: F.conv2d(x, weight, bias, stride=2)
    assert convert(module).layers[0].stride == (2, 2)


def test_a_hook_that_only_watches_changes_nothing():
    module, seen = chain(), []
    plain = convert(module)
    module[0].register_forward_hook(lambda _, __, output: seen.append(output.mean().item()))
    module.lock = threading.Lock()
    assert convert(module) == plain


def changed(change):
    module = chain()
    change(module)
    return module


def tied(weight):
    return changed(lambda m: setattr(m[2], "weight", nn.Parameter(weight(m[0].weight))))


def through_a_view(m, x):
    h = m.a(x)
    h.view(-1, 4, 4).mul_(2)
    return m.c(h)


def under_no_grad(m, x):
    with torch.no_grad():
        h = m.a(x)
    return m.c(h)


def trained_batch_norm():
    module = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8))
    module(torch.randn(5, 4))
    return module.eval()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: changed(lambda m: nn.utils.weight_norm(m[2])), r"module\[2\].*not free"),
        (lambda: changed(lambda m: nn.utils.spectral_norm(m[2])), r"module\[2\].*not free"),
        (lambda: changed(lambda m: nn.utils.parametrizations.weight_norm(m[2])), "not free"),
        (lambda: changed(lambda m: nn.utils.parametrizations.spectral_norm(m[2])), "not free"),
        (lambda: tied(lambda w: w.t()), r"equal those of module\[0\]"),
        (lambda: tied(lambda w: w.t().clone()), r"equal those of module\[0\]"),
        (
            lambda: Net(lambda m, x: F.linear(m.a(x).relu(), m.a.weight.t())),
            "equal those of module.a",
        ),
        (
            lambda: Net(lambda m, x: F.linear(m.b(m.a(x)), m.b.weight[:3])),
            "equal those of module.b",
        ),
        (lambda: Net(lambda m, x: F.linear(m.b(m.a(x)), m.b.weight.detach()[3:9])), "equal those"),
        (lambda: Net(lambda m, x: m.b(m.b(m.a(x)).relu())), "each used once"),
        (lambda: Net(lambda m, x: m.c(m.a(x).detach())), "gradients"),
        (lambda: Net(under_no_grad), "gradients"),
        (lambda: changed(lambda m: m[0].weight.register_hook(lambda g: 2 * g)), "gradients"),
        (
            lambda: changed(
                lambda m: m[2].register_full_backward_hook(lambda _, g, __: (2 * g[0],))
            ),
            "gradients",
        ),
        (lambda: Net(through_a_view), "outputs differ"),
        (lambda: Net(lambda m, x: m.a(x) * (1 + torch.rand(()))), "outputs differ"),
        (lambda: Net(lambda m, x: m.a(x) if x.sum() > 0 else -m.a(x)), "control flow"),
        (
            lambda: Net(lambda m, x: ((h := m.a(x).relu()) + m.b(h)).relu()),
            r"relu in module \(Net\).*not Gaussian",
        ),
        (lambda: Net(lambda m, x: (h := m.a(x)) + h.tanh()), "correlated"),
        (lambda: Net(lambda m, x: m.a(x).softmax(-1)), r"not supported \(softmax\)"),
        (lambda: Net(lambda m, x: m.a(x) + 1), "adds a constant"),
        (lambda: Net(lambda m, x: (h := m.a(x)) - h.mean(0)), "reduces over inputs"),
        (
            lambda: Net(
                lambda m, x: m.b(m.a(x)), b=nn.TransformerEncoderLayer(16, 2, 8, batch_first=True)
            ),
            r"module.b.self_attn",
        ),
        (
            lambda: Net(lambda m, x: m.b(m.a(x))[0], b=nn.LSTM(16, 4, batch_first=True)),
            r"module.b \(LSTM\)",
        ),
        (lambda: nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8)), r"module\[1\].*eval\(\)"),
        (trained_batch_norm, "fresh running statistics"),
        (lambda: nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 1)), "example="),
        (lambda: nn.Conv1d(2, 8, 3, padding=1, padding_mode="reflect"), "zeros or circular"),
    ],
)
def test_refusals_give_the_position_and_name_torch_model(build, message):
    module = build()
    state, random = copy.deepcopy(module.state_dict()), torch.get_rng_state()
    with pytest.raises(wl.NotCoveredError, match=message) as refusal:
        convert(module)
    assert "module" in str(refusal.value).split(":")[0]
    assert "TorchModel" in str(refusal.value)
    assert all(torch.equal(state[name], value) for name, value in module.state_dict().items())
    assert torch.equal(random, torch.get_rng_state())


def test_the_module_is_left_as_it_was():
    module = Net(lambda m, x: m.c(m.a(x)))
    with torch.inference_mode():
        convert(module)
    assert all(p.grad is None and p.dtype == torch.float32 for p in module.parameters())
    assert not any(each._forward_hooks or each._forward_pre_hooks for each in module.modules())


def test_deep_nesting():
    plain = wrapped = nn.Linear(3, 3)
    for _ in range(500):
        plain = nn.Sequential(plain, nn.Identity())
        wrapped = Net(lambda m, x: m.a(x), a=wrapped, b=None, c=None)
    assert convert(plain).hidden == ()
    with pytest.raises(wl.InputError, match="nested too deeply"):
        convert(wrapped)
