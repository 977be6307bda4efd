"""`check_initialization` of modules: its numbers, its alarms, and the remedies that it prints."""

import copy
import json

import numpy as np
import pytest

import widelimit as wl

torch = pytest.importorskip("torch")
nn = torch.nn

SEEDS = [
    pytest.param([0], id="one seed"),
    pytest.param(range(1, 5), id="4 more", marks=pytest.mark.slow),
]
HE, LECUN = "variance 2/fan-in (He)", "variance 1/fan-in (LeCun)"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def mlp(depth, width=64, activation=nn.ReLU, *, before=None, after=None):
    parts = []
    for fan_in in [10] + [width] * (depth - 1):
        parts += [nn.Linear(fan_in, width), before and before(width), activation()]
        parts += [after and after()]
    return nn.Sequential(*(each for each in parts if each is not None), nn.Linear(width, 1))


def drawn(module, variance, bias=0.0, bias_deviation=0.0):
    """With weights of this variance over their fan-in."""
    for name, parameter in module.named_parameters():
        if parameter.ndim > 1:
            nn.init.normal_(parameter, 0, (variance / parameter[0].numel()) ** 0.5)
        elif "bias" in name:
            nn.init.normal_(parameter, bias, bias_deviation)
    return module


def constant(module):
    for parameter in module.parameters():
        nn.init.constant_(parameter, 0.02)
    return module


def with_head(module, factor):
    for parameter in module[-1].parameters():
        parameter.data *= factor
    return module


class Block(nn.Module):
    def __init__(self, factor):
        super().__init__()
        self.branch = nn.Sequential(nn.Linear(64, 64), nn.ReLU(inplace=True), nn.Linear(64, 64))
        with_head(drawn(self.branch, 2), factor)

    def forward(self, x):
        return x + self.branch(x)


def residual(factor, blocks=16):
    body = [Block(factor) for _ in range(blocks)]
    return nn.Sequential(nn.Linear(10, 64), *body, nn.Linear(64, 3))


class Recurrent(nn.Module):
    def __init__(self, layers=1, **options):
        super().__init__()
        self.lstm = nn.LSTM(32, 32, layers, batch_first=True, **options)

    def forward(self, x):
        return self.lstm(x)[0]


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Shifted(nn.Module):
    """Its biases start at 0 and are a matrix, as the relative positions of a Swin are."""

    def __init__(self):
        super().__init__()
        self.bias_table = nn.Parameter(torch.zeros(1, 10))

    def forward(self, x):
        return x + self.bias_table


def cnn():
    parts = []
    for fan_in in [3] + [16] * 7:
        parts += [nn.Conv2d(fan_in, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(inplace=True)]
    return nn.Sequential(*parts, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10))


def vectors():
    return torch.randn(16, 10)


def images():
    return torch.randn(8, 3, 16, 16)


def tokens():
    """All begin with one token, as BERT's do."""
    return torch.randint(3, 100, (8, 12)).index_fill(1, torch.tensor(0), 1)


def assert_always_passes(make, inputs, seeds, wrap=lambda x: x):
    for seed in seeds:
        torch.manual_seed(seed)
        module, x = make(), inputs()
        for rows in (slice(None), [0], [0, 1], [0] * 8):
            assert wl.check_initialization(module, wrap(x[rows]), rng=seed).problems == ()


def test_the_numbers_are_those_of_plain_pytorch():
    first, second, last = nn.Linear(10, 9), nn.Linear(9, 50), nn.Linear(50, 1)
    module = nn.Sequential(first, nn.ReLU(inplace=True), second, Apply(torch.tanh), last)
    x = 3 * torch.randn(3, 10, dtype=torch.float64)
    found = wl.check_initialization(drawn(module, 4).double(), x).layers
    outer = second((inner := first(x)).relu())
    for layer, values in zip(found, (inner, outer), strict=False):
        assert layer.rms == pytest.approx(values.square().mean().sqrt().item())
        assert layer.signal == pytest.approx(values.var(dim=0).mean().sqrt().item())
    assert found[0].dead == pytest.approx((inner < 0).all(dim=0).double().mean().item())
    assert found[1].saturated == pytest.approx((outer.cosh() ** 2 > 50).double().mean().item())
    # On one row with one output, the random unit vector is ±1.
    (gradient,) = torch.autograd.grad(last(outer.tanh())[0, 0], inner)
    (layer, *_) = wl.check_initialization(module, x[:1]).layers
    assert layer.name == "0 (Linear)" and layer.gradient == pytest.approx(gradient.norm().item())


def test_the_limit_is_that_of_wide_modules():
    conv, relu = wl.layers.Conv(64, 3, weight_variance=2), wl.layers.Nonlinearity("relu")
    body = conv, wl.layers.Residual(relu, conv), relu, wl.layers.GlobalAvgPool()
    net, x = wl.layers.Sequential(*body, wl.layers.Dense(64)), images()[:4, 0, :8, :8, None]
    sampled = [wl.check_initialization(wl.to_torch(net, x, rng=i), x, rng=i) for i in range(4)]
    for field in ("rms", "signal", "gradient"):
        mean = np.mean([[getattr(layer, field) for layer in each.layers] for each in sampled], 0)
        limit = [getattr(layer, field) for layer in wl.check_initialization(net, x).layers]
        assert limit == pytest.approx(mean, rel=0.3)  # Mean-field theory is rough on small images.


def test_the_module_and_the_generators_are_left_alone():
    module = with_head(mlp(3, before=nn.BatchNorm1d, after=nn.Dropout), 0)
    module(x := vectors()).sum().backward()
    module[0].requires_grad_(False), module[1].eval()
    before, state = copy.deepcopy(module), torch.get_rng_state()
    gradients = [each.grad.clone() for each in module.parameters()]
    found = wl.check_initialization(module, x, rng=1)
    assert torch.equal(state, torch.get_rng_state())
    assert all(map(torch.equal, before.state_dict().values(), module.state_dict().values()))
    assert all(map(torch.equal, gradients, (each.grad for each in module.parameters())))
    assert [m.training for m in module.modules()] == [m.training for m in before.modules()]
    assert not module[0].weight.requires_grad and not any(m._forward_hooks for m in module)
    assert found == wl.check_initialization(module, x, rng=1)


HEALTHY = {
    "README": (lambda: mlp(2), vectors),
    "He": (lambda: drawn(mlp(20), 2), vectors),
    "deep He": (lambda: drawn(mlp(50), 2), vectors),
    "critical tanh": (lambda: drawn(mlp(30, 64, nn.Tanh), 1.76, 0, 0.05**0.5), vectors),
    "zero branches": (lambda: residual(0, 8), vectors),
    "zero branches and head": (lambda: with_head(residual(0, 8), 0), vectors),
    "tiny branches": (lambda: residual(1e-5, 8), vectors),
    "muP readout": (lambda: with_head(drawn(mlp(4, 256), 2), 256**-0.5), vectors),
    "a table of biases": (lambda: nn.Sequential(Shifted(), mlp(2)), vectors),
    "constant head": (lambda: nn.Sequential(mlp(2), constant(nn.Linear(1, 3))), vectors),
    "BatchNorm CNN": (cnn, images),
    "BatchNorm MLP": (lambda: mlp(6, before=nn.BatchNorm1d), vectors),
    "LSTM": (lambda: nn.Sequential(nn.Embedding(100, 32), Recurrent(2), nn.Linear(32, 2)), tokens),
}


@pytest.mark.parametrize("seeds", SEEDS)
@pytest.mark.parametrize("name", HEALTHY)
def test_healthy_modules_pass(name, seeds):
    assert_always_passes(*HEALTHY[name], seeds)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["GPT-2", "Llama", "BERT", "ViT", "Swin", "ResNet-18"])
def test_hugging_face_models_pass(name):
    hf = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4}
    sizes |= {"intermediate_size": 64, "vocab_size": 100}
    stages = {"embedding_size": 8, "hidden_sizes": [8, 16, 32, 64], "depths": [2] * 4}
    make = {
        "GPT-2": lambda: hf.GPT2LMHeadModel(hf.GPT2Config(**sizes)),
        "Llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**sizes)),
        "BERT": lambda: hf.BertForSequenceClassification(hf.BertConfig(**sizes)),
        "ViT": lambda: hf.ViTModel(hf.ViTConfig(image_size=16, patch_size=4, **sizes)),
        "Swin": lambda: hf.SwinForImageClassification(
            hf.SwinConfig(
                image_size=16, embed_dim=8, depths=[2, 2], num_heads=[2, 2], window_size=2
            )
        ),
        "ResNet-18": lambda: hf.ResNetForImageClassification(
            hf.ResNetConfig(layer_type="basic", **stages)
        ),
    }[name]
    if name in ("ViT", "Swin", "ResNet-18"):
        assert_always_passes(make, images, range(3), lambda x: {"pixel_values": x})
    else:
        masked = lambda ids: {"input_ids": ids, "attention_mask": ids > 0}  # noqa: E731
        assert_always_passes(make, tokens, range(3), masked)


def dropped_out():
    module = drawn(mlp(20, 256, after=nn.Dropout), 1)
    module[0].weight.data *= 2**0.5
    return module


def time_first(x):
    return x.transpose(0, 1)


def on_sequences(*parts):
    return nn.Sequential(nn.Linear(10, 32), Apply(lambda x: x[:, None].repeat(1, 5, 1)), *parts)


def stacked_lstms(norm):
    return on_sequences(*(each for _ in range(8) for each in (norm(32), Recurrent())))


def detached(frozen=False):
    first = nn.Linear(10, 10).requires_grad_(not frozen)
    return nn.Sequential(first, Apply(torch.Tensor.detach), mlp(2))


def rooted(function):
    return nn.Sequential(nn.Linear(10, 10), Apply(function), mlp(2))


# For each: the module, how its first problem begins, the words of the remedy, and the remedy done.
FAULTS = {
    "default": (lambda: mlp(8), "The signal dies", HE, lambda: drawn(mlp(8), 2)),
    "default, wide": (lambda: mlp(10, 256), "The signal dies", HE, lambda: drawn(mlp(10, 256), 2)),
    "hidden by dropout": (
        lambda: mlp(10, after=lambda: nn.Dropout(0.2)),
        "The signal dies",
        HE,
        lambda: drawn(mlp(10, after=lambda: nn.Dropout(0.2)), 2),
    ),
    "vanishing": (lambda: drawn(mlp(20), 0.5), "The activations vanish", HE, HEALTHY["He"][0]),
    "exploding": (lambda: drawn(mlp(20), 8), "The activations explode", HE, HEALTHY["He"][0]),
    "overflow": (lambda: drawn(mlp(20), 1e6), "The activations overflow", HE, HEALTHY["He"][0]),
    "dead": (lambda: drawn(mlp(2), 2, bias=-3), "ReLUs are dead", HE, lambda: drawn(mlp(2), 2)),
    "chaotic": (
        lambda: drawn(mlp(50, 128, nn.Tanh), 6),
        "The gradients explode",
        LECUN,
        lambda: drawn(mlp(50, 128, nn.Tanh), 1),
    ),
    "saturated": (
        lambda: drawn(mlp(2, 64, nn.Tanh), 64),
        "The activation is saturated",
        LECUN,
        lambda: drawn(mlp(2, 64, nn.Tanh), 1),
    ),
    "sigmoid": (
        lambda: drawn(mlp(2, 64, nn.Sigmoid), 400),
        "The activation is saturated",
        f"Replace sigmoid by tanh, draw the weights with {LECUN}",
        lambda: drawn(mlp(2, 64, nn.Tanh), 1),
    ),
    "GELU": (
        lambda: mlp(30, 64, nn.GELU),
        "The signal dies",
        "put a LayerNorm before each gelu",
        lambda: drawn(mlp(30, 64, nn.GELU, before=nn.LayerNorm), 2),
    ),
    "LSTMs": (
        lambda: stacked_lstms(nn.Identity),
        "The signal dies",
        "put a LayerNorm before each recurrent layer",
        lambda: drawn(stacked_lstms(nn.LayerNorm), 2),
    ),
    "one deep LSTM": (
        lambda: on_sequences(Recurrent(8, dropout=0.2)),
        "The signal dies",
        "put a LayerNorm before each recurrent layer",
        lambda: drawn(stacked_lstms(nn.LayerNorm), 2),
    ),
    "constant": (
        lambda: constant(mlp(2, 64, nn.Tanh)),
        "All units of 0 (Linear) and 2 (Linear) are equal",
        LECUN,
        lambda: drawn(mlp(2, 64, nn.Tanh), 1),
    ),
    "residual": (
        lambda: residual(1),
        "The activations explode",
        "divide each residual branch by the root of their number",
        lambda: residual(1 / 4),
    ),
    "dropout": (
        lambda: drawn(mlp(20, 256, after=nn.Dropout), 2.5),
        "The activations explode",
        "multiply the variance after each dropout by the share that it keeps",
        dropped_out,
    ),
    "BatchNorm": (
        lambda: mlp(50, before=nn.BatchNorm1d),
        "The gradients explode",
        "Use LayerNorm in its place",
        lambda: mlp(50, before=nn.LayerNorm),
    ),
    "narrow": (
        lambda: drawn(mlp(60, 4), 2),
        "",
        "widen the layers to 120 units",
        lambda: drawn(mlp(60, 120), 2),
    ),
    "zeros": (
        lambda: drawn(mlp(2, 64, nn.Tanh), 0),
        "The weights of 0 (Linear), 2 (Linear) and 4 (Linear) are 0",
        LECUN,
        lambda: drawn(mlp(2, 64, nn.Tanh), 1),
    ),
    "detached": (detached, "No gradient reaches 0", "Remove the detach()", lambda: rooted(abs)),
    "meant to be frozen": (detached, "No gradient", "freeze it", lambda: detached(frozen=True)),
    "NaN": (
        lambda: rooted(torch.sqrt),
        "The activations overflow or are NaN, first at 2.0 (Linear)",
        "a function that is undefined",
        lambda: rooted(lambda x: x.abs().sqrt()),
    ),
    "NaN in the gradient": (
        lambda: rooted(lambda x: torch.where(x > 0, x.sqrt(), x)),
        "The gradients overflow or are NaN, first at 0 (Linear)",
        "a function that is undefined",
        lambda: rooted(lambda x: torch.where(x > 0, x.abs().sqrt(), x)),
    ),
}


@pytest.mark.parametrize("seeds", SEEDS)
@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_is_found_and_its_remedy_works(name, seeds):
    faulty, fault, remedy, repaired = FAULTS[name]
    for seed in seeds:
        torch.manual_seed(seed)
        found = wl.check_initialization(faulty(), x := vectors(), rng=seed)
        assert not found.passed and found.problems[0].startswith(fault)
        assert remedy in found.problems[0]
        json.dumps(found.to_dict(), allow_nan=False)
        assert wl.check_initialization(repaired(), x, rng=seed).problems == ()


@pytest.mark.parametrize(
    "noisy",
    [
        lambda: nn.Sequential(Apply(time_first), nn.Dropout(), Apply(time_first)),
        lambda: Recurrent(2, dropout=0.5),
        lambda: nn.TransformerEncoderLayer(32, 4, 32, dropout=0.5, batch_first=True),
    ],
    ids=["time first", "within an LSTM", "within attention"],
)
def test_no_dropout_passes_for_a_signal(noisy):
    module = on_sequences(noisy(), nn.Linear(32, 4)).double()
    x = 1 + 1e-3 * vectors().double()
    found = wl.check_initialization(module, x, rng=0).layers[-1]
    outputs = module.eval()(x).detach()
    share = outputs.var(dim=0).mean() / outputs.square().mean()
    assert found.input_share == pytest.approx(share.item(), abs=0, rel=1e-6)


def test_a_branch_that_chance_drops_is_not_stuck():
    module = nn.Sequential(nn.Linear(10, 10), Shifted(), nn.Dropout(1 - 1e-9), nn.Linear(10, 1))
    found = wl.check_initialization(module, vectors(), rng=0)
    assert found.layers[1].gradient == 0 and found.passed


def test_a_model_is_checked_in_its_own_type():
    def only_single(x):  # As the grouped products of a mixture of experts.
        assert x.element_size() == 4
        return x

    def make(width):
        return nn.Sequential(mlp(8, width), Apply(only_single))

    found = wl.check_initialization(wl.TorchModel(make, width=64, dtype="float32"), vectors())
    assert found.problems[0].startswith("The signal dies")
    with pytest.raises(wl.InputError, match="unless a TorchModel has a dtype"):
        wl.check_initialization(make(64), vectors())
    own = make(64)
    with pytest.raises(wl.InputError, match="the same module"):
        wl.check_initialization(wl.TorchModel(lambda _: own, width=1, dtype="float16"), vectors())
    assert all(each.dtype == torch.float32 for each in own.parameters())


def test_large_inputs_are_told_to_shrink():
    module, x = drawn(mlp(2, 64, nn.Tanh), 1), vectors()
    assert "Standardise the inputs" in wl.check_initialization(module, 100 * x).problems[0]
    assert wl.check_initialization(module, x).passed


def test_one_row_shows_a_dead_network_by_its_gradients():
    found = wl.check_initialization(mlp(8), vectors()[:1], rng=0)
    assert found.problems[0].startswith("The gradients vanish") and "two different" in repr(found)


def test_overflow_is_that_of_the_modules_own_type():
    module, x = drawn(mlp(2), 2), 1e5 * vectors()
    assert wl.check_initialization(module, x).passed
    assert "overflow" in wl.check_initialization(module.half(), x).problems[0]


def test_what_cannot_be_judged_is_said():
    assert "BatchNorm needs 8" in wl.check_initialization(cnn(), images()[:2]).notes[0]
    found = wl.check_initialization(drawn(mlp(2), 2), torch.zeros(4, 10))
    assert found.passed and "all 0" in found.notes[0]


class TwoHeads(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.shallow, self.deep = nn.Linear(10, 1), mlp(10, width)

    def forward(self, x, *, shift):
        return {"shallow": self.shallow(x) + shift, "deep": self.deep(x)}


@pytest.mark.parametrize("make", [TwoHeads, lambda: wl.TorchModel(TwoHeads, width=64)])
def test_only_the_chosen_output_is_judged(make):
    x = {"x": vectors(), "shift": 1.0}
    found = wl.check_initialization(make(), x, rng=0)
    assert found.passed and "do not depend on 11 layers from deep.0" in found.notes[0]
    assert not wl.check_initialization(make(), x, output="deep", rng=0).passed


def test_a_model_is_judged_by_several_modules():
    def make(width):
        return nn.Sequential(nn.LazyLinear(10), mlp(8, width))

    model, x = wl.TorchModel(make, width=64), torch.randn(100, 10)
    found = wl.check_initialization(model, x, rng=0)
    assert found.problems[0].startswith("The signal dies") and "3 modules" in found.method
    assert found == wl.check_initialization(model, x, rng=0)
    with pytest.raises(wl.InputError, match="lazy"):
        wl.check_initialization(make(8), x)


def test_modules_that_cannot_be_checked_are_refused():
    with pytest.raises(wl.NotCoveredError, match="no layer that has parameters"):
        wl.check_initialization(nn.ReLU(), vectors())
    with pytest.raises(wl.InputError, match="cannot be multiplied"):
        wl.check_initialization(mlp(2), torch.ones(4, 3))
