"""`check_scaling`, on recipes whose exponents are known from theory and on planted faults."""

import functools
import json
import math
import pickle

import pytest

import widelimit as wl

torch = pytest.importorskip("torch")
nn = torch.nn

from recipes import (  # noqa: E402
    CNN,
    FAULTS,
    GROWING_HEADS,
    LSTM,
    MAKE,
    MLP,
    OPTIMIZER,
    REGIMES,
    ROLES,
    SPREADING_FAULTS,
    Transformer,
    adam,
    batches_for,
    cross_entropy,
    frozen,
    planted,
    recipe,
    with_mup,
)

slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def check(make, optimizer, architecture=MLP, **options):
    options = {"loss": cross_entropy, "optimizer": optimizer, "rng": 0} | options
    return wl.check_scaling(wl.TorchModel(make, width=64), batches_for(architecture), **options)


def check_corrected(found, architecture=MLP, **options):
    """With other seeds, through the public method alone."""
    optimizers = {}

    def make(width):
        module, optimizers[width] = found.corrected(width)
        return module

    return check(make, lambda module, width: optimizers[width], architecture, rng=1, **options)


@pytest.mark.parametrize("is_adam", [False, True])
@pytest.mark.parametrize("kind", ROLES)
@pytest.mark.parametrize("architecture", [MLP, slow(CNN), slow(LSTM), slow(Transformer)])
def test_each_recipe_gets_its_regime(architecture, kind, is_adam):
    found = check(*recipe(architecture, kind, is_adam), architecture, widths=[32, 64, 128])
    assert (found.regime, found.passed) == (REGIMES[kind], kind != "standard")
    assert found.ntk_applies == (kind == "ntk" and not is_adam)
    assert (found.advice is None) == (REGIMES[kind] == "feature-learning")


@pytest.mark.parametrize(("is_adam", "expected"), [(False, (0, 1, 1)), (True, (0.5, 1.5, 1))])
def test_the_standard_recipe_has_the_exponents_of_the_theory(is_adam, expected):
    """A share is the gradient's squared norm under SGD, and the sum of its sizes under Adam."""
    found = check(*recipe(MLP, "standard", is_adam))
    for layer, exponent in zip("024", expected, strict=True):
        name = f"inner.{layer}.weight"
        assert abs(found.exponents[name] - exponent) < 4 * found.errors[name] < 0.5


def test_a_share_is_the_fall_of_the_loss_to_first_order():
    def make(width):
        module = nn.Sequential(nn.Linear(8, width, bias=False), nn.Tanh())
        nn.init.constant_(module[0].weight, 0.01)
        return module

    def loss(module, batch):
        return module(batch[0]).sum()

    found = check(make, lambda m, _: torch.optim.SGD(m.parameters(), 0.5), loss=loss, steps=1)
    loss(module := make(32), batches_for(MLP)[0]).backward()
    expected = 0.5 * module[0].weight.grad.square().sum().item()
    assert found.shares["0.weight"][0] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("name", [n if FAULTS[n][0][2] is MLP else slow(n) for n in FAULTS])
def test_a_planted_fault_is_named_and_nothing_else_is(name):
    training, growing, stalled = FAULTS[name]
    found = check(*training, widths=[32, 64, 128])
    assert not found.passed
    assert {*found.growing} == {f"inner.{each}" for each in growing}
    assert {*found.stalled} == {f"inner.{each}" for each in stalled}
    if "lacks" in name:  # Its rate is not known.
        with pytest.raises(wl.NotCoveredError, match="No correction passed"):
            found.corrected(64)
    else:
        assert check_corrected(found, training[2], widths=[32, 64, 128]).passed


@pytest.mark.parametrize("fault", SPREADING_FAULTS)
def test_a_fault_that_reaches_other_layers_is_corrected_at_its_source(fault):
    faults, field, name = SPREADING_FAULTS[fault]
    found = check(*planted(MLP, **faults))
    assert f"inner.{name}" in getattr(found, field) and not found.passed
    assert check_corrected(found).regime == "feature-learning"
    assert ("eps" in found.advice) == ("eps" in faults)


def zero_readout(width):
    nn.init.zeros_((module := MAKE(width)).inner[4].weight)
    return module


@pytest.mark.slow
@pytest.mark.parametrize("training", [(zero_readout, OPTIMIZER), recipe(MLP, "mean-field", False)])
def test_a_sound_recipe_raises_no_alarm_in_twenty_seeds(training):
    assert all(check(*training, rng=seed).passed for seed in range(20))


@pytest.mark.slow
@pytest.mark.parametrize("is_adam", [False, True])
def test_queries_and_keys_may_start_small_under_mups_attention(is_adam):
    found = check(*planted(GROWING_HEADS, is_adam))
    assert found.passed and found.exponents["inner.blocks.0.query.weight"] < -0.3


class Encoder(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.embedding, self.head = nn.Embedding(20, width), nn.Linear(width, 20)
        self.block = nn.TransformerEncoderLayer(width, 4, 2 * width, batch_first=True)

    def forward(self, ids):
        return self.head(self.block(self.embedding(ids)))


class Fused(nn.Module):
    """One projection for queries, keys and values; a softmax by hand; a tied readout."""

    def __init__(self, width):
        super().__init__()
        self.embedding, self.norm = nn.Embedding(20, width), nn.LayerNorm(width)
        self.projection = nn.Linear(width, 3 * width)

    def forward(self, ids):
        q, k, v = self.projection(x := self.embedding(ids)).chunk(3, -1)
        mixed = (q @ k.mT / math.sqrt(q.shape[-1])).softmax(-1) @ v
        return self.norm(x + mixed) @ self.embedding.weight.T


@pytest.mark.parametrize("make", [MLP, slow(Encoder), slow(Fused)])
def test_the_printed_lines_do_what_corrected_does_and_pass(make):
    found = check(make, adam, make)
    assert found.regime == "unstable" and found.advice.splitlines()[-1] in repr(found)
    assert check_corrected(found, make).regime == "feature-learning"
    torch.manual_seed(0)
    pasted = {"torch": torch, "width": 192, "module": (module := make(192))}
    exec(found.advice, pasted := pasted | {"optimizer": adam(module, 192)})
    torch.manual_seed(0)
    losses = []
    for module, optimizer in (found.corrected(192), (pasted["module"], pasted["optimizer"])):
        torch.manual_seed(1)
        for batch in batches_for(make):
            optimizer.zero_grad()
            (loss := cross_entropy(module, batch)).backward()
            optimizer.step()
        losses.append(loss.item())
    assert losses[0] == losses[1]
    assert ("Attention divides" in found.advice) == (make in (Encoder, Fused))


def test_at_the_base_width_the_correction_changes_nothing():
    found = check(MLP, adam)
    torch.manual_seed(0)
    module, optimizer = found.corrected(64)
    torch.manual_seed(0)
    assert all(map(torch.equal, module.parameters(), MLP(64).parameters()))
    assert {group["lr"] for group in optimizer.param_groups} == {1e-3}


def test_clipping_a_schedule_and_two_optimisers():
    def optimizers(module, width):
        matrices = torch.optim.AdamW([p for p in module.parameters() if p.ndim > 1], 1e-3)
        vectors = torch.optim.SGD([p for p in module.parameters() if p.ndim == 1], 0.1, 0.9)
        return [matrices, vectors, torch.optim.lr_scheduler.LambdaLR(matrices, lambda t: t / 10)]

    def step(module, made, batch):
        cross_entropy(module, batch).backward()
        nn.utils.clip_grad_value_(module.parameters(), 1.0)
        for each in made:
            each.step()

    found = check(MLP, optimizers, step=step)
    assert found.regime == "unstable" and found.shares == check(MLP, optimizers).shares
    assert check_corrected(found, step=step).regime == "feature-learning"


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="An older PyTorch lacks it.")
def test_muon_needs_no_change_of_rate_once_the_readout_is_that_of_mup():
    """Its step has a spectral norm of the rate, which is what muP asks of a hidden matrix."""

    def optimizers(module, width):
        rest = [each for name, each in module.named_parameters() if name != "2.weight"]
        return [torch.optim.Muon([module[2].weight], 0.02), torch.optim.Adam(rest, 1e-3)]

    found = check(MLP, optimizers)
    assert "2.weight" in found.growing and "'2.weight'" not in found.advice
    assert check_corrected(found).regime == "feature-learning"


def test_a_model_of_the_mup_package_passes_only_with_its_own_optimiser():
    mup = pytest.importorskip("mup")
    make = with_mup(mup)
    assert check(make, lambda m, _: mup.MuAdam(m.parameters(), lr=1e-3)).passed
    assert check(make, lambda m, _: mup.MuSGD(m.parameters(), lr=0.1)).passed
    assert check(make, adam).growing == ("2.weight",)


def test_a_readouts_multiplier_is_found_wherever_it_is_written():
    class MeanField(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.first, self.second = nn.Linear(8, width), nn.Parameter(torch.randn(width, 4))

        def forward(self, x):
            return (self.first(x).relu() @ self.second).clone() / len(self.second)

    assert check(MeanField, adam).regime == "feature-learning"


def test_an_exponent_of_a_quarter_is_tried_on_wider_models_and_left_undecided():
    found = check(*planted(MLP, rates={"4.weight": 0.25}))
    assert (found.regime, found.passed, found.ntk_applies) == ("undecided", False, None)
    assert found.widths[-1] == 1024 and found.undecided == ("inner.4.weight",)


def test_a_loss_that_makes_its_own_float32_tensors_and_has_no_gradient_at_zero():
    def loss(module, batch):
        return (module(torch.randn(16, 8)) @ torch.eye(4)).square().mean()

    assert check(MLP, adam, loss=loss).regime == "unstable"


def test_the_result_is_stored_shown_and_leaves_no_trace():
    state = torch.get_rng_state()
    found = check(MLP, adam)
    assert (
        torch.equal(state, torch.get_rng_state()) and check(MLP, adam).to_dict() == found.to_dict()
    )
    assert b"widelimit._" not in (stored := pickle.dumps(found))
    assert pickle.loads(stored).advice == found.advice and "data:image/png" in found._repr_html_()
    json.dumps(check(frozen(MAKE), OPTIMIZER).to_dict(), allow_nan=False)


def test_a_deep_model_fits_one_screen():
    def deep(width):
        blocks = (nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width)) for _ in range(30))
        return nn.Sequential(nn.Linear(8, width), nn.Sequential(*blocks), nn.Linear(width, 4))

    found = check(deep, adam, widths=[32, 64], steps=1)
    assert len(found.exponents) > 120 and len(repr(found).splitlines()) < 45


def failing(*_):
    raise RuntimeError("It broke.")


SHARED = MLP(32)


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({"make": failing}, wl.InputError, r"failing\(32\) failed .* It broke"),
        ({"step": failing}, wl.InputError, r"At width 32, step\(.* It broke"),
        ({"optimizer": lambda *_: None}, wl.InputError, "must return an optimiser"),
        ({"loss": lambda m, b: m(b[0])}, wl.InputError, r"one real number .* \(16, 4\)"),
        ({"loss": lambda m, b: m(b[0]).sum() / 0}, wl.InputError, "must be finite"),
        ({"loss": lambda m, b: m(b[0]).sum().detach()}, wl.InputError, "Do not detach"),
        ({"make": lambda n: MLP(n).extend([nn.Linear(4, 4)] * (n > 100))}, wl.InputError, "5.bias"),
        ({"make": lambda n: MLP(8)}, wl.InputError, "must use its argument"),
        ({"make": lambda n: SHARED}, wl.InputError, "same parameters twice"),
        ({"widths": [64]}, wl.InputError, "factor of two"),
        ({"widths": [32, 10**6]}, wl.ResourceError, "narrower widths"),
    ],
)
def test_what_cannot_be_checked_gets_a_clear_error(changes, kind, message):
    options = {"make": MLP, "optimizer": adam, "widths": [32, 64, 128]} | changes
    with pytest.raises(kind, match=message):
        check(**options)
    assert SHARED[0].weight.dtype == torch.float32
