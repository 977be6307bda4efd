"""Released programs and stored data keep working. The files in formats/ only ever grow."""

import dataclasses
import functools
import importlib.util
import inspect
import io
import json
import pickle
import re
import shutil
import subprocess
import sys
from pathlib import Path

import joblib
import loss_curves
import pytest
import typer
from cases import TESTS
from pickled import X, behaviour
from sklearn.base import clone

import widelimit as wl
from widelimit import layers
from widelimit import stored as stored_names
from widelimit._cli.app import app
from widelimit._distance.sweeps import public as sweeps

FORMATS = TESTS / "formats"


def public_objects():
    parts = ("differentiable", "layers", "plots", "sklearn")
    for name in ("widelimit", *(f"widelimit.{part}" for part in parts)):
        module = importlib.import_module(name)
        for member in module.__all__:
            if not inspect.ismodule(found := getattr(module, member)):
                yield f"{name}.{member}", found


def parameters(name, function):
    yield name
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        how = "keyword" if each.kind is each.KEYWORD_ONLY else f"{each.kind.description} {place}"
        default = "required" if each.default is each.empty else f"default {each.default!r}"
        yield f"{name}({each.name}): {how}, {default}"


def class_lines(name, kind):
    yield name
    if kind is wl.Activation:
        yield from (f"{name}.{each}" for each in ("derivative", "lipschitz") if hasattr(kind, each))
        return
    if issubclass(kind, Exception):
        yield from (f"{name} is a {base.__name__}" for base in kind.__mro__[1:-1])
        return
    if name.count(".") > 1 or kind is wl.MLP:  # Users construct these, and only read the others.
        yield from parameters(name, kind)
    fields = (
        [each.name for each in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    )
    ours = [base for base in kind.__mro__ if base.__module__.startswith("widelimit")]
    for member in {*fields, *(member for base in ours for member in vars(base))}:
        found = getattr(kind, member, None)
        if member.startswith(("_", "set_")):  # scikit-learn generates the setters.
            continue
        if inspect.isfunction(found):
            yield from parameters(f"{name}.{member}", found)
        else:
            yield f"{name}.{member}"


def interface():
    """One line for each promise, so that additions break none of them."""
    for name, found in public_objects():
        yield from class_lines(name, found) if inspect.isclass(found) else parameters(name, found)
    root = typer.main.get_command(app)
    for name, command in {"": root, **root.commands}.items():
        for option in command.params:
            default = "required" if option.required else f"default {option.default}"
            for flag in (*option.opts, *option.secondary_opts):
                yield " ".join(f"command {name} {flag}: {default}".split())


def test_the_interface_is_the_pinned_one():
    pinned = set((FORMATS / "interface.txt").read_text(encoding="utf-8").splitlines())
    current = set(interface())
    assert not pinned - current, "These promises are broken."
    assert not current - pinned, "These are new. If they are meant to last, pin them."


def test_the_manual_lists_every_public_name():
    manual = (TESTS.parent / "docs" / "api.md").read_text(encoding="utf-8")
    assert set(re.findall(r"^::: (\S+)", manual, re.MULTILINE)) == dict(public_objects()).keys()


RELU = layers.Nonlinearity("relu")
JOURNALS = {
    "sweep-1.jsonl": (wl.MLP([8], bias_variance=0.1), {"depths": [2], "draws": 50}),
    "sweep-1-sequential.jsonl": (
        layers.Sequential(
            layers.Dense(8, bias_variance=0.1),
            layers.Residual(RELU, layers.Dense(8)),
            RELU,
            layers.Dense(1),
        ),
        {},
    ),
    "sweep-1-converted.jsonl": (
        joblib.load(FORMATS / "pickles-2" / "converted-mlp.pickle"),
        {"of": "outputs"},
    ),
}


@pytest.mark.parametrize("name", JOURNALS)
def test_a_sweep_of_schema_1_opens_whole_and_continues(name, tmp_path, monkeypatch):
    sample, (net, options) = FORMATS / name, JOURNALS[name]
    options = options | {"effort": 0.01, "output": shutil.copy(sample, tmp_path)}
    with monkeypatch.context() as patch:
        patch.setattr(sweeps, "_compute", pytest.fail)
        points = wl.sweep(net, X[:2], widths=[8, 16], **options).points
    for point, line in zip(points, sample.read_text().splitlines(), strict=True):
        stored = json.loads(line)
        del stored["schema"], stored["settings"]
        assert_keeps(point.to_dict(), stored, rel=0)
    assert wl.sweep(net, X[:2], widths=[8, 16, 32], **options).points[:2] == points
    assert (tmp_path / sample.name).read_bytes().startswith(sample.read_bytes())


def layout(value, path=""):
    """Every field's path, with its JSON type."""
    if isinstance(value, dict):
        return {line for name, item in value.items() for line in layout(item, f"{path}.{name}")}
    if isinstance(value, list):
        return {f"{path}: list"}.union(*(layout(item, f"{path}[]") for item in value))
    return {f"{path}: {'number' if type(value) in (int, float) else type(value).__name__}"}


def test_a_report_keeps_the_fields_of_schema_1():
    stored = json.loads((FORMATS / "report-1.json").read_text(encoding="utf-8"))
    found = wl.report(wl.MLP([16, 16]), [[1, 1, 1], [1, -1, 0.5]], effort=0.01, rng=0).to_dict()
    assert layout(stored) <= layout(found)
    assert found["paper_bound"]["value"] == pytest.approx(stored["paper_bound"]["value"], rel=1e-9)


def test_a_reproduction_keeps_the_fields_of_schema_1(tmp_path):
    app(["reproduce", "linear-neuron", "--output", str(tmp_path)], standalone_mode=False)
    stored, found = (
        json.loads(path.read_text(encoding="utf-8"))
        for path in (FORMATS / "linear-neuron-1.json", tmp_path / "linear-neuron.json")
    )
    assert layout(stored) <= layout(found)


PICKLES = {
    f"{listing.stem}/{name}": expected
    for listing in sorted(FORMATS.glob("pickles-*.json"))
    for name, expected in json.loads(listing.read_text(encoding="utf-8")).items()
}


def assert_keeps(found, stored, rel=1e-8):
    """Fields may be added. Numbers may move by the kernels' documented error."""
    if isinstance(stored, dict):
        for name, item in stored.items():
            assert_keeps(found[name], item, rel)
    elif isinstance(stored, list):
        for each, item in zip(found, stored, strict=True):
            assert_keeps(each, item, rel)
    else:
        assert found == (pytest.approx(stored, rel=rel) if type(stored) is float else stored)


class PublicOnly(pickle.Unpickler):
    def find_class(self, module, name):
        assert not (module.startswith("widelimit") and "._" in module), f"{module} is private."
        return super().find_class(module, name)


def test_every_stored_name_and_moved_module_leads_somewhere():
    for name, home in stored_names._HOME_OF.items():
        if importlib.util.find_spec("torch") or not home.startswith("_torch"):
            assert stored_names.find(name).__name__ == name.split(".")[-1]
    for package, modules in stored_names._MOVED.items():
        for module in modules.split():
            assert not (Path(wl.__file__).parent / package / f"{module}.py").exists()
            assert not hasattr(importlib.import_module(f"widelimit.{package}.{module}"), "Absent")


def test_an_old_pickle_opens_before_the_package_is_imported():
    code = "import pickle, sys; print(pickle.load(open(sys.argv[1], 'rb')).method)"
    command = [sys.executable, "-c", code, FORMATS / "pickles-1" / "bound.pickle"]
    assert subprocess.run(command, capture_output=True, text=True).stdout.strip() in (
        "sharpest",
        "paper",
    )


def test_a_users_subclass_is_pickled_as_its_own():
    assert type(pickle.loads(pickle.dumps(Dense(3)))) is Dense


class Dense(layers.Dense):
    pass


@pytest.mark.filterwarnings("ignore:With these laws", "ignore:The NTK's term for learned gains")
@pytest.mark.parametrize("name", PICKLES)
def test_a_stored_pickle_loads_and_works(name):
    if re.search(
        b"torch|families|recipes", (FORMATS / name).read_bytes()
    ):  # The last two import it.
        pytest.importorskip("torch")
    loaded = joblib.load(FORMATS / name)
    assert_keeps(behaviour(loaded), PICKLES[name])
    assert_keeps(behaviour(PublicOnly(io.BytesIO(pickle.dumps(loaded))).load()), PICKLES[name])
    assert "object at 0x" not in repr(loaded)


@pytest.mark.parametrize("name", ["regressor.pickle", "classifier.pickle"])
def test_an_estimator_from_version_1_takes_the_later_options(name):
    loaded = joblib.load(FORMATS / "pickles-1" / name)
    assert clone(loaded).get_params().keys() == type(loaded)().get_params().keys()
    assert loaded.set_params(inducing=2).fit(X, [0, 1, 0, 1]).inducing_ == 2


def test_a_layer_from_version_1_equals_one_built_today():
    loaded = joblib.load(FORMATS / "pickles-1" / "sequential-flattened.pickle")
    built = layers.Sequential(
        layers.Conv(8, 2, padding="valid"),
        layers.LayerNorm(over="channels_and_space", eps=1e-3),
        layers.Nonlinearity("tanh"),
        layers.Flatten(),
        layers.Dense(1, bias_variance=0.2),
    )
    assert (loaded, hash(loaded), repr(loaded)) == (built, hash(built), repr(built))


def test_a_journal_of_learning_rates_opens_whole_and_continues(tmp_path):
    sample = FORMATS / "transfer-1.jsonl"
    train = functools.partial(loss_curves.train, shape="cliff")
    options = {"rates": (1e-4, 1), "output": shutil.copy(sample, tmp_path)}
    found = wl.learning_rate_transfer(train, widths=[64, 256, 512], **options)
    runs = {(run.width, run.rate, run.seed): run.to_dict()["loss"] for run in found.runs}
    for stored in map(json.loads, sample.read_text().splitlines()):
        assert runs[stored["width"], stored["rate"], stored["seed"]] == stored["loss"]
    assert (tmp_path / sample.name).read_bytes().startswith(sample.read_bytes())
