"""`check_scaling` on models as people write them, and its correction in a training loop."""

import copy
import functools
import math

import pytest
from matplotlib.figure import Figure

import widelimit as wl
from widelimit import plots

torch = pytest.importorskip("torch")
nn, functional = torch.nn, torch.nn.functional

from recipes import MLP, Transformer, batches_for, cross_entropy, planted  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402


def check(make, optimizer, architecture=MLP, loss=cross_entropy, **options):
    model, batches = wl.TorchModel(make, width=64), batches_for(architecture)
    return wl.check_scaling(model, batches, loss=loss, optimizer=optimizer, rng=0, **options)


def adam(module, width):
    return torch.optim.AdamW(module.parameters(), 1e-3)


def sgd(module, width):
    return torch.optim.SGD(module.parameters(), 0.1, weight_decay=1e-4)


def rate_powers(found):
    """Those of the correction that are not 0."""
    module, optimizer = found.corrected(128)
    names = {each: name for name, each in module.named_parameters()}
    base = optimizer.defaults["lr"]
    powers = {names[g["params"][0]]: math.log2(g["lr"] / base) for g in optimizer.param_groups}
    return {name: round(power, 9) for name, power in powers.items() if power}


class TwoLayers(nn.Module):
    def __init__(self, width, readout):
        super().__init__()
        self.first, self.readout = nn.Linear(8, width), readout
        self.vector, self.bias = nn.Parameter(torch.randn(width)), nn.Parameter(torch.randn(1))

    def forward(self, x):
        return self.readout(self.first(x).relu(), self.vector) + self.bias


def squared_error(module, batch):
    return functional.mse_loss(module(batch[0]), batch[0][:, 0])


@pytest.mark.parametrize(
    "readout",
    [
        lambda h, v: h @ v / len(v) ** 0.5,
        lambda h, v: (h * v).sum(-1) / len(v) ** 0.5,
        lambda h, v: (h * v).mean(-1) * len(v) ** 0.5,
        lambda h, v: torch.einsum("bi,i->b", h / len(v) ** 0.5, v),
    ],
)
def test_a_vector_readout_with_a_random_bias_is_in_the_kernel_regime(readout):
    found = check(functools.partial(TwoLayers, readout=readout), sgd, loss=squared_error)
    assert found.ntk_applies and rate_powers(found) == {"first.weight": 1, "first.bias": 1}


def test_a_readout_may_be_followed_by_layers_of_a_fixed_size():
    found = check(lambda n: MLP(n).extend([nn.ReLU(), nn.Linear(4, 4)]), adam)
    assert rate_powers(found) == {"2.weight": -1, "4.weight": -1}


def test_a_bias_that_starts_small_still_stalls():
    make, optimizer, _ = planted(MLP, rates={"2.bias": -0.5})

    def with_default_bias(width):
        nn.init.normal_((module := make(width)).inner[2].bias, std=width**-0.5)
        return module

    assert check(with_default_bias, optimizer).stalled == ("inner.2.bias",)


def test_a_multiplier_on_the_logits_may_shrink_their_bias():
    make, optimizer, _ = planted(MLP)

    def shrunk(width):
        nn.init.normal_((module := make(width)).inner[4].bias, std=width**-0.5)
        module.factors["4.bias"] = 64 / width
        return module

    found = check(shrunk, optimizer)
    assert found.passed and "no fault in inner.4.bias" in " ".join(found.notes)


class ZeroQueries(nn.Module):
    """Its attention divides by the root of a growing head."""

    def __init__(self, width, reentrant=False):
        super().__init__()
        self.embedding, self.head = nn.Embedding(20, width), nn.Linear(width, 20)
        self.fused, self.reentrant = nn.Linear(width, 3 * width), reentrant
        self.fused.weight.data[:width] = 0

    def attend(self, x):
        parts = self.fused(x)[:, None].chunk(3, -1)
        return x + functional.scaled_dot_product_attention(*parts, dropout_p=0.1)[:, 0]

    def forward(self, ids):
        x = checkpoint(self.attend, self.embedding(ids), use_reentrant=self.reentrant)
        return self.head(x)


def test_zero_queries_in_a_checkpoint_do_not_hide_the_scale_of_attention():
    found = check(ZeroQueries, adam, Transformer, widths=[32, 64, 128])
    assert rate_powers(found) == {"fused.weight": -1, "head.weight": -1}
    assert "Attention divides" in found.advice
    # The printed hooks keep their own factor when the lines run again for another width.
    names, ids = {"torch": torch}, batches_for(Transformer)[0][0]
    outputs, first = [], ZeroQueries(128)
    for module, width in (first, 128), (ZeroQueries(32), 32):
        names.update(module=module, width=width, optimizer=adam(module, width))
        exec(found.advice, names)
        outputs.append(first.fused(first.embedding(ids)))
    assert torch.equal(*outputs)
    with pytest.raises(wl.InputError, match="use_reentrant=False"):
        check(functools.partial(ZeroQueries, reentrant=True), adam, Transformer)


def test_adafactor_is_corrected_though_its_last_bias_is_noisy():
    adafactor = getattr(torch.optim, "Adafactor", None) or pytest.skip("An older PyTorch lacks it.")
    found = check(MLP, lambda module, _: adafactor(module.parameters()))
    assert rate_powers(found) == {"2.weight": -0.5, "2.bias": 0.5, "4.bias": 0.5}


@pytest.mark.parametrize("optimizer", [adam, sgd])
def test_the_correction_keeps_the_pace_of_weight_decay(optimizer):
    module, made = check(MLP, optimizer).corrected(512)
    before = copy.deepcopy(module)
    for each in module.parameters():
        each.grad = torch.zeros_like(each)
    made.step()
    kept = 1 - made.defaults["lr"] * made.defaults["weight_decay"]
    for new, old in zip(module.parameters(), before.parameters(), strict=True):
        torch.testing.assert_close(new, kept * old, rtol=3e-7, atol=0)


def test_weight_decay_in_adams_gradient_gets_a_note():
    found = check(MLP, lambda module, _: torch.optim.Adam(module.parameters(), weight_decay=1e-6))
    assert "Decouple it" in repr(found) and "weight_decay" not in found.advice


def test_a_schedule_that_overwrites_the_corrected_rates_gets_one_warning(caplog):
    found, schedulers = check(MLP, adam), torch.optim.lr_scheduler
    for schedule, warnings in [
        (lambda made: schedulers.LambdaLR(made, lambda step: step / 3), 0),
        (lambda made: schedulers.OneCycleLR(made, 1e-3, total_steps=10), 1),
    ]:
        scheduler = schedule(made := found.corrected(128)[1])
        for _ in range(3):
            made.step()
            scheduler.step()
        assert caplog.text.count("undoes the correction") == warnings


def test_an_interrupted_step_does_not_correct_a_scheduled_rate_twice():
    def scheduled(module, width):
        return [made := adam(module, width), torch.optim.lr_scheduler.StepLR(made, 100)]

    module, (made, _) = check(MLP, scheduled).corrected(128)
    with pytest.raises(ZeroDivisionError):
        made.step(lambda: 1 / 0)
    before = module[2].weight.detach().clone()
    cross_entropy(module, batches_for(MLP)[0]).backward()
    made.step()
    # Adam's first step is its rate.
    assert (module[2].weight - before).abs().max().item() == pytest.approx(1e-3 / 2, rel=0.01)


def test_clipping_the_norm_of_the_gradient_stalls_mup_under_sgd_but_not_under_adam():
    def step(module, optimizer, batch):
        cross_entropy(module, batch).backward()
        nn.utils.clip_grad_norm_(module.parameters(), 0.1)
        optimizer.step()

    assert check(*planted(MLP), step=step).passed
    assert not check(*planted(MLP, False), step=step, widths=[128, 256, 512], steps=1).passed


def test_the_picture_of_a_frozen_layer_says_that_it_stalls():
    make, optimizer, _ = planted(MLP)

    def frozen(width):
        (module := make(width)).inner[0].requires_grad_(False)
        return module

    ax = plots.scaling(check(frozen, optimizer), Figure().add_subplot())
    heights = [line.get_ydata()[0] for line in ax.lines if "never moves" in line.get_label()]
    assert "stalls" in ax.get_title() and len(set(heights)) == 2
