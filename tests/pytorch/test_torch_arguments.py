"""Tuples and mappings of inputs, the choice of output, and the options of `TorchModel`."""

import collections
import contextlib
import dataclasses
import json
import logging
import pickle
import types

import numpy as np
import pytest

import widelimit as wl
from widelimit._torch.running import calls, empirical, global_state, tangent
from widelimit._torch.running.model import CheckedModel

torch = pytest.importorskip("torch")
nn = torch.nn

RNG = np.random.default_rng(0)
X = RNG.normal(size=(4, 3))
IDS = RNG.integers(300, 1000, size=(4, 4)) | 1  # Odd and above 256, so bfloat16 would round them.
KEPT = np.tril(np.ones((4, 4), bool))  # It has a row for each input, but looks like a causal mask.
CAUSAL = np.where(KEPT, 0, -np.inf)
Pair = collections.namedtuple("Pair", "hidden last")


class Text(nn.Module):
    """It attends over tokens. With `scale`, a flag changes its outputs."""

    def __init__(self, width):
        super().__init__()
        self.tokens, self.head = nn.Embedding(1000, width), nn.Linear(width, 3)

    def forward(self, ids, kept, causal=None, scale=1):
        assert ids.dtype == torch.int64 and kept.dtype == torch.bool
        assert ids.remainder(2).all() and len(kept) == len(ids)
        z = self.tokens(ids) * kept[..., None]
        scores = z @ z.mT / 8 if causal is None else z @ z.mT / 8 + causal.view(4, 4)
        hidden = (scores.softmax(-1) @ z).mean(1)
        return {"hidden": hidden, "logits": scale * self.head(hidden)}


class Returning(nn.Module):
    def __init__(self, wrap):
        super().__init__()
        self.layer, self.wrap = nn.Linear(3, 2), wrap

    def forward(self, x):
        return self.wrap(self.layer(x))


def mlp(width):
    return nn.Sequential(nn.Linear(3, width), nn.Tanh(), nn.Linear(width, 5))


def recorded(make):
    """A `make` that keeps a float64 twin of each module, for plain PyTorch to run."""
    twins = []

    def recording(width):
        twins.append(pickle.loads(pickle.dumps(module := make(width))).double())
        return module

    return recording, twins


def plain_ntk(module, outputs):
    rows = [
        [torch.autograd.grad(value, list(module.parameters()), retain_graph=True) for value in row]
        for row in outputs
    ]
    flat = torch.stack([torch.cat([g.flatten() for each in row for g in each]) for row in rows])
    return (flat @ flat.T).numpy() / outputs.shape[1]


@pytest.mark.parametrize("kind", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "x",
    [
        (IDS, KEPT, CAUSAL, 2),
        (torch.tensor(IDS), torch.tensor(KEPT), torch.tensor(CAUSAL).float(), 2),
        collections.UserDict(kept=KEPT.tolist(), causal=CAUSAL[None], ids=IDS.tolist(), scale=2),
    ],
)
def test_arguments_reach_the_module_as_they_were_given(x, kind):
    make, twins = recorded(lambda width: Text(width).to(kind))
    found = wl.sample(wl.TorchModel(make, width=4), x, 1, rng=0)[0]
    expected = twins[-1](*map(torch.tensor, (IDS, KEPT, CAUSAL)), scale=2)["logits"]
    np.testing.assert_allclose(found, expected.detach(), rtol=1e-12)


def test_nested_arguments_and_masks_of_minus_infinity():
    class Nested(nn.Linear):
        def forward(self, parts):
            return (super().forward(parts["a"][0]) + parts["padding"]).softmax(1)

    x = ({"a": [X, None], "padding": np.where(KEPT[:, :2], 0, -np.inf)},)
    found = wl.sample(wl.TorchModel(lambda width: Nested(3, 2), width=1), x, 2, rng=0)
    assert (found[:, 0] == [1, 0]).all() and found[:, 1:].all()


def test_a_tuple_of_numbers_is_data_and_one_array_is_plain():
    model = wl.TorchModel(mlp, width=4)
    expected = wl.sample(model, X, 2, rng=0)
    for x in (tuple(map(tuple, X.tolist())), list(X), (X,), {"input": X}):
        assert (wl.sample(model, x, 2, rng=0) == expected).all()
    assert model._on((X,))[0]._is_plain and not model._on({"input": X})[0]._is_plain


@dataclasses.dataclass
class Record:
    loss: None
    extra: object
    logits: object = None


@pytest.mark.parametrize(
    ("wrap", "output"),
    [
        (lambda z: (None, (z, -z)), None),
        (lambda z: {"other": -z, "logits": z}, None),
        (lambda z: types.SimpleNamespace(logits=z), None),
        (lambda z: Record(None, z), None),
        (lambda z: Record(None, z, -z), "extra"),
        (lambda z: Pair(-z, z), "last"),
        (lambda z: Pair(-z, z), -1),
        (lambda z: {"logits": -z, "other": z}, 1),
        (lambda z: [z[:, :1], z[:, 1:]], lambda parts: torch.cat(parts, 1)),
    ],
)
def test_the_output_is_picked(wrap, output):
    expected = wl.sample(wl.TorchModel(lambda _: nn.Linear(3, 2), width=1), X, 2, rng=0)
    model = wl.TorchModel(lambda _: Returning(wrap), width=1, output=output)
    assert (wl.sample(model, X, 2, rng=0) == expected).all()


def test_a_bound_model_keeps_its_arguments():
    model, rows = wl.TorchModel(Text, width=4, multiple_of=2)._on((IDS, KEPT, CAUSAL))
    wider = pickle.loads(pickle.dumps(dataclasses.replace(model, width=6)))
    expected = wl.sample(wl.TorchModel(Text, width=6), (IDS[:2], KEPT[:2], CAUSAL), 2, rng=0)
    assert (wl.sample(wider, rows[:2], 2, rng=0) == expected).all()
    assert (wider._rows((IDS[1:], KEPT[1:], CAUSAL)) == rows[1:]).all()
    checked = CheckedModel(model, rows)
    with checked.at_width(6).example() as module:
        assert module.module.head.in_features == 6 and calls.run(module, rows).shape == (4, 3)
    assert checked.build().module.head.in_features == 4
    with pytest.raises(wl.InputError, match="multiple of 2"):
        checked.at_width(5)
    for tests, words in [
        ((IDS, KEPT), "the arguments that x has"),
        ((IDS, KEPT, CAUSAL.T), r"x_test\[2\] has no row for each input"),
        ((IDS[:, :3], KEPT, CAUSAL), "Pad them alike"),
        ((IDS + 0.5, KEPT, CAUSAL), "the type that it has in x"),
        ((IDS[:3], KEPT, CAUSAL), "numbers of rows"),
    ]:
        with pytest.raises(wl.InputError, match=words):
            model._rows(tests)


@pytest.mark.parametrize(
    ("options", "x", "words"),
    [
        ({"multiple_of": 3}, X, "multiple of 3, such as 6"),
        ({"dtype": torch.int64}, X, "Unknown dtype 'int64'"),
        ({"device": "cuda:99"}, X, "on the device 'cuda:99' failed"),
        ({"device": "meta"}, X, "on the device 'meta' failed"),
        ({"output": 1.5}, X, "output must be a key"),
        ({"output": "logit"}, (IDS, KEPT), "holds 'hidden', 'logits'"),
        ({"output": lambda _: None}, (IDS, KEPT), "must return a tensor"),
        ({}, {"scale": 1}, "holds no array"),
        ({}, {"ids": X * np.nan}, r"x\['ids'\] must be finite"),
        ({}, (IDS << 50, KEPT), r"beyond 2\^53"),
        ({}, {"tokens": IDS}, "unexpected keyword argument 'tokens'"),
    ],
)
def test_refusals(options, x, words):
    with pytest.raises(wl.InputError, match=words):
        wl.sample(wl.TorchModel(Text, width=4, **options), x, 1)


def test_only_the_options_that_are_set_are_shown():
    assert repr(wl.TorchModel(mlp, width=4)._on({"input": X})[0]) == "TorchModel(mlp, width=4)"
    model = wl.TorchModel(mlp, width=4, output=max, device=torch.device("cpu"), dtype=np.float32)
    assert repr(model) == "TorchModel(mlp, width=4, output=max, device='cpu', dtype='float32')"
    assert json.loads(json.dumps(model.to_dict()))["dtype"] == "float32"


@pytest.mark.parametrize("kind", [torch.float32, torch.bfloat16])
def test_a_chosen_type_gives_what_pytorch_gives_in_it(kind):
    make, twins = recorded(mlp)
    model = wl.TorchModel(make, width=8, device="cpu", dtype=kind)
    found = wl.sample(model, X, 1, rng=0)[0]
    expected = twins[-1].to(kind)(torch.tensor(X).to(kind)).detach().double()
    assert found.dtype == np.float64 and (found == expected.numpy()).all()
    for name in ("nngp", "ntk"):
        exact = wl.sample_kernels(wl.TorchModel(mlp, width=8), X, 2, kind=name, rng=0)
        rounded = wl.sample_kernels(model, X, 2, kind=name, rng=0)
        assert 0 < np.abs(rounded - exact).max() < 8 * torch.finfo(kind).eps * exact.max()


def test_a_devices_generator_follows_the_seed_and_is_put_back(monkeypatch):
    """A second generator of the CPU stands for that of an accelerator."""
    other, device = torch.Generator().manual_seed(5), torch.device("cpu")
    monkeypatch.setattr(torch.cpu, "get_rng_state", lambda _: other.get_state(), raising=False)
    monkeypatch.setattr(torch.cpu, "set_rng_state", lambda s, _: other.set_state(s), raising=False)
    before, draws = other.get_state(), []
    with global_state.borrowed():
        for seed in (0, 0, 1):
            global_state.seed_generators(seed)
            host = torch.get_rng_state()
            for count in (0, 1, 1):
                with global_state.device_generator(device):
                    draws += torch.rand(count, generator=other).tolist()
                # A module counts as random if the host's generator has moved.
                assert torch.equal(host, torch.get_rng_state()) == (count == 0)
    assert draws[:2] == draws[2:4] and len(set(draws)) == 4
    assert torch.equal(before, other.get_state())


class Keywords(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(3, width), nn.Tanh(), nn.Linear(width, 1))

    def forward(self, first, rest=None, shift=0):
        x = first if rest is None else torch.cat([first, rest], 1)
        return (self.body(x + shift),)


def split(x):
    return {"first": x[:, :1], "rest": x[:, 1:]}


def test_training_on_keywords_is_training_on_their_columns():
    model, y = wl.TorchModel(Keywords, width=4), np.arange(3.0)
    options = {"steps": 2, "learning_rate": 0.1, "effort": 0.001, "rng": 0}
    results = [
        wl.trained_distance(model, form(X[:3]), y, form(X[2:]), **options)
        for form in (np.asarray, split)
    ]
    assert results[0].relative == pytest.approx(results[1].relative, rel=1e-9)


def test_a_journal_knows_the_shared_arguments(tmp_path):
    model, path = wl.TorchModel(Keywords, width=4), tmp_path / "sweep.jsonl"
    options = {"widths": [4], "of": "outputs", "effort": 0.01, "output": path, "rng": 0}
    first, again = (wl.sweep(model, split(X), **options) for _ in range(2))
    assert first.to_dict() == again.to_dict()
    with pytest.raises(wl.InputError, match="network"):
        wl.sweep(model, split(X) | {"shift": 1}, **options)


def test_the_ntk_takes_arguments_and_a_choice_of_outputs():
    torch.manual_seed(0)
    module, x = Text(4).double(), (IDS, KEPT, CAUSAL)
    logits = module(*map(torch.tensor, x))["logits"]
    for outputs in (None, [2, 0], slice(1, None), torch.tensor([-1])):
        expected = plain_ntk(module, logits[:, slice(None) if outputs is None else outputs])
        np.testing.assert_allclose(wl.empirical_ntk(module, x, outputs=outputs), expected, 1e-10)
    found = wl.empirical_ntk(module, x, (IDS[:2], KEPT[:2], CAUSAL), output=lambda y: y["logits"])
    np.testing.assert_allclose(found, plain_ntk(module, logits)[:, :2], 1e-10)
    for outputs in ([3], [], [0.5], slice(0), 0, "all"):
        with pytest.raises(wl.InputError, match="outputs must"):
            wl.empirical_ntk(module, x, outputs=outputs)


def test_a_number_of_outputs_is_taken_at_random():
    module = mlp(4).double()
    each = [plain_ntk(module, module(torch.tensor(X))[:, [at]])[0, 1] for at in range(5)]
    found = [wl.empirical_ntk(module, X, outputs=1, rng=seed)[0, 1] for seed in (0, 0, 1, 2, 3)]
    chosen = [np.flatnonzero(np.isclose(each, value, 1e-10)).item() for value in found]
    assert chosen[0] == chosen[1] and len(set(chosen)) > 1
    assert wl.empirical_ntk(module, X, outputs=9)[0, 1] == pytest.approx(np.mean(each))


def test_long_work_is_announced_or_refused(monkeypatch, caplog):
    module = nn.Linear(3, 200)
    monkeypatch.setattr(empirical, "_gradient_nanoseconds", lambda *_: 1e8)
    with caplog.at_level(logging.WARNING, "widelimit"):
        wl.empirical_ntk(module, X, outputs=10)
        assert not caplog.text
        wl.empirical_ntk(module, X)
    assert "over 200 outputs, will take about 80 s" in caplog.text and "about 40 s" in caplog.text
    monkeypatch.setattr(empirical, "_gradient_nanoseconds", lambda *_: 1e11)
    with pytest.raises(wl.ResourceError, match=r"22 core-hours.*outputs=100"):
        wl.empirical_ntk(module, X)


@pytest.mark.parametrize("x2", [None, X[:2]])
def test_the_progress_bar_counts_every_block(monkeypatch, x2):
    steps = []

    @contextlib.contextmanager
    def bar(label, total, show):
        yield lambda: steps.append(show)
        assert steps == [True] * total and total > 5

    monkeypatch.setattr(empirical, "progress_bar", bar)
    monkeypatch.setattr(tangent, "BLOCK_ENTRIES", 3 * 41)  # Three gradients.
    wl.empirical_ntk(mlp(4), X, x2, progress=True)


@pytest.mark.parametrize("name", ["GPT2LMHeadModel", "BertForSequenceClassification"])
def test_hugging_face_models_need_no_wrapper(name):
    transformers = pytest.importorskip("transformers")
    kind = getattr(transformers, name)
    sizes = {"vocab_size": 1000, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"intermediate_size": 8, "max_position_embeddings": 4, "bos_token_id": 0}
    make, twins = recorded(lambda n: kind(kind.config_class(hidden_size=n, **sizes)).eval())
    x = transformers.BatchEncoding({"input_ids": IDS, "attention_mask": KEPT.astype(int)})
    found = wl.sample(wl.TorchModel(make, width=4, multiple_of=2), x, 1, rng=0)[0]
    logits = twins[-1](**{key: torch.tensor(x[key]) for key in x}).logits.flatten(1)
    np.testing.assert_allclose(found, logits.detach(), atol=1e-12)
    kernel = wl.empirical_ntk(twins[-1], x, outputs=[0, -1])
    np.testing.assert_allclose(kernel, plain_ntk(twins[-1], logits[:, [0, -1]]), 1e-9)


def test_a_tuple_of_one_array_is_that_array_everywhere():
    def make(width):
        module = nn.Sequential(nn.Linear(3, width), nn.ReLU(), nn.Linear(width, 1))
        for parameter in module.parameters():
            nn.init.normal_(parameter, std=parameter.shape[-1] ** -0.5 * (parameter.ndim > 1))
        return module

    x, more = np.split(np.random.default_rng(0).normal(size=(5, 3)), [2])
    module, model = make(8), wl.TorchModel(make, width=8)
    for kernel, subject in ((wl.empirical_ntk, module), (wl.nngp, model)):
        np.testing.assert_array_equal(kernel(subject, (x,), (more,)), kernel(subject, x, more))


@pytest.mark.parametrize("kind", [nn.GRU, nn.TransformerEncoderLayer])
def test_steps_in_time_are_not_taken_for_inputs(kind):
    x = torch.ones(5, 3, 4)
    with pytest.raises(wl.InputError, match=r"first axis as time.*batch_first=True"):
        wl.sample(wl.TorchModel(lambda width: kind(4, width), width=2), x, 1)
    model = wl.TorchModel(lambda width: kind(4, width, batch_first=True), width=2)
    assert wl.sample(model, x.transpose(0, 1), 1).shape[1] == 3
