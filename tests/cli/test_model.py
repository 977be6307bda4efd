"""--model and --shape."""

import io
import json
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from cases import assert_agrees

import widelimit as wl

NETWORKS = """
import numpy as np
import widelimit as wl
from widelimit.layers import *
print("loading")
def deep(width):
    return wl.MLP([width] * 3, activation="tanh", bias_variance=0.1)
net = deep(8)
cnn = Sequential(Conv(4, 2), Nonlinearity("relu"), GlobalAvgPool(), Dense(1))
number = 3
def broken(width):
    raise KeyError("first")
def picky(z):
    assert abs(z).max() < 50, "too large"
    return np.tanh(z)
late = wl.MLP([4], activation=wl.custom_activation(picky), weight_variance=1e8)
"""
MODULES = """
from torch import nn
import widelimit as wl
def cnn(width, *middle):
    print("making")
    return nn.Sequential(
        nn.Conv2d(2, width, 2), *middle, nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(),
        nn.Linear(width, 1),
    )
def pooled(width):
    return cnn(width, nn.MaxPool2d(2))
def fixed(width):
    return nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 1))
def mlp(width):
    layers = nn.Sequential(nn.Linear(2, width), nn.ReLU(), nn.Linear(width, 1, bias=False))
    for parameter in layers.parameters():
        nn.init.normal_(parameter, std=parameter.shape[-1] ** -0.5)
    return layers
class Text(nn.Sequential):
    def __init__(self, width):
        super().__init__(nn.Embedding(9, width), nn.Flatten(), nn.ReLU(), nn.Linear(3 * width, 2))
    def forward(self, ids):
        return {"ids": ids, "logits": (y := super().forward(ids)), "first": y[:, :1]}
first = wl.TorchModel(Text, width=4, output="first", dtype="float32")
module = cnn(16)
for parameter in module.parameters():
    nn.init.normal_(parameter)
"""
X = np.array([[1, 2], [-1, 0.5], [3, 1]])
IMAGES = np.random.default_rng(0).normal(size=(3, 2, 3, 4))


@pytest.fixture(autouse=True)
def files(run, monkeypatch):
    Path("my_nets.py").write_text(NETWORKS)
    Path("my_modules.py").write_text(MODULES)
    np.save("images.npy", IMAGES)
    np.savetxt("images.csv", IMAGES.reshape(3, -1), delimiter=",")
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield
    forget_modules()


def forget_modules():
    for name in ("my_nets", "my_modules"):
        sys.modules.pop(name, None)


def numbers(result):
    return np.loadtxt(io.StringIO(result.out), delimiter=",")


def test_networks_by_name_and_by_path(run):
    names = runpy.run_path("my_nets.py")
    run("--version")  # Discards what that printed.
    Path("folder").mkdir()
    for path in ("folder/json.py", "folder/my-nets.py"):
        Path(path).write_text(NETWORKS)
    for model in ("my_nets:net", "my_nets.py:deep", "folder/json.py:net", "folder/my-nets.py:net"):
        found = numbers(run("kernel", "x.csv", "--model", model))
        assert (found == wl.nngp(names["net"], X)).all()
    assert sys.modules["json"] is json
    found = numbers(run("sample", "x.csv", "--draws", 4, "--model", "my_nets:deep", "--hidden", 5))
    assert (found == wl.sample(names["deep"](5), X, 4, rng=0)[..., 0]).all()
    for file in (["images.npy"], ["images.csv", "--shape", "2,3,4"]):
        found = numbers(run("kernel", *file, "--model", "my_nets:cnn"))
        assert (found == wl.nngp(names["cnn"], IMAGES)).all()


def test_every_command_takes_it(run):
    cnn, quick = ["--model", "my_nets:cnn", "--shape", "1,2,1"], ["--effort", 0.01]
    found = run("report", "x.csv", *cnn, *quick, "--json", "--output", "page.html")
    assert json.loads(found.out)["network"]["layers"][0]["type"] == "Conv"
    assert "my_nets:cnn" in Path("page.html").read_text(encoding="utf-8")
    found = run("sweep", "--model", "my_nets:deep", "--widths", "4,8", *quick)
    assert "Depth 3" in found.out and "called once, at width 256" in found.err
    assert "Accuracy" in run("predict", "x.csv", "x.csv", "--target", "label", *cnn).err


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--model my_nets", "package.module:name"),
        ("--model absent.module:net", "No module named 'absent'"),
        ("--model absent.py:net", "does not exist"),
        ("--model my_nets:absent", "no attribute 'absent'"),
        ("--model my_nets:number", "of type int"),
        ("--model my_nets:broken", "broken(256) failed with KeyError: 'first', at line 12 of my_"),
        ("--model my_nets:late", "AssertionError: too large, at line 14 of my_nets.py"),
        ("--model script.py:net", "tried to end the program"),
        ("--model syntax.py:net", "SyntaxError"),
        ("--model failing.py:net", "ValueError: one, at line 2 of failing.py."),
        ("--model my_nets:net --hidden 8", "its own widths"),
        ("--model my_nets:deep --hidden 8,8", "one width"),
        ("--model my_nets:net --activation relu --outputs 2", "--activation and --outputs"),
        ("--model my_nets:cnn --shape 2,2,1", "needs 4 columns, but 2"),
        ("--model my_nets:cnn --shape 2,0", "--shape must be a whole number"),
        ("--shape 2,1", "needs --model"),
    ],
)
def test_refusals_take_one_line(run, flags, words):
    Path("script.py").write_text("raise SystemExit(0)")
    Path("syntax.py").write_text("def (")
    Path("failing.py").write_text("\nraise ValueError('one\\ntwo')")
    found = run("sample", "x.csv", "--draws", 2, *flags.split(), status=2)
    last = found.err.splitlines()[-1]
    assert last.startswith("Error: ") and words in last and not found.out


def test_pytorch_models_take_their_own_layout(run):
    torch = pytest.importorskip("torch")
    torch.manual_seed(7)
    names = runpy.run_path("my_modules.py")
    run("--version")
    expected = wl.nngp(wl.from_torch(names["module"], quiet=True), np.moveaxis(IMAGES, 1, -1))
    for file in (["images.npy"], ["images.csv", "--shape", "2,3,4"]):
        forget_modules()
        found = run("kernel", *file, "--model", "my_modules:module", "--seed", 7)
        assert_agrees(numbers(found), expected, 1e-14)
    flags = "images.npy", "--draws", 3, "--model", "my_modules:pooled", "--hidden", 6
    found = numbers(run("sample", *flags))
    assert (
        found == wl.sample(wl.TorchModel(names["pooled"], width=6), IMAGES, 3, rng=0)[..., 0]
    ).all()
    assert "sample take any module" in run("sample", *flags, "--limit", status=2).err
    wrong = run("kernel", "images.csv", "--shape", "3,4,2", "--model", "my_modules:cnn", status=2)
    assert "Check --columns and --shape" in wrong.err


@pytest.mark.filterwarnings("ignore:With these laws")  # Few uniform weights feed each unit.
def test_a_function_of_the_width_gives_what_its_torch_model_does(run):
    pytest.importorskip("torch")
    names = runpy.run_path("my_modules.py")
    run("--version")
    model, flags = wl.TorchModel(names["cnn"], width=16), ["--model=my_modules:cnn", "--hidden=16"]
    kernel = numbers(run("kernel", "images.npy", *flags))
    draws = numbers(run("sample", "images.npy", "--limit", "--draws", 3, *flags))
    assert (kernel == wl.nngp(model, IMAGES)).all()
    assert (draws == wl.sample_limit(model, IMAGES, 3, rng=0)[..., 0]).all()
    flags = ["x.csv", "--model=my_modules:mlp", "--hidden=16", "--widths=8", "--effort=0.01"]
    run("sweep", *flags, "--of", "outputs", "--output", "sweep.jsonl")
    model = wl.TorchModel(names["mlp"], width=16)
    (point,) = wl.sweep(model, X, widths=[8], of="outputs", effort=0.01, rng=0).points
    stored = json.loads(Path("sweep.jsonl").read_text().splitlines()[-1])
    assert stored["distance"]["value"] == point.distance.value
    assert "leaves out what vanishes" in run("sweep", *flags, "--rows", 1).err
    assert "for one module" in run("kernel", "x.csv", "--model", "my_modules:fixed").err


def test_token_ids(run):
    pytest.importorskip("torch")
    names, ids = runpy.run_path("my_modules.py"), np.array([[1, 8, 0], [2, 3, 3], [3, 5, 7]])
    run("--version")
    np.savetxt("ids.csv", ids, "%d", delimiter=",")
    flags, text = ("ids.csv", "--model", "my_modules:first"), "--model=my_modules:Text"
    found = numbers(run("sample", *flags, "--draws", 2))
    assert (found == wl.sample(names["first"], ids, 2, rng=0)[..., 0]).all()
    found = run("report", *flags, "--effort", 0.01, "--json")
    assert json.loads(found.out)["network"]["output"] == "first"
    assert "takes token ids or masks" in run("kernel", "ids.csv", text, status=2).err
    np.savetxt("padded.csv", [[8, 0, 0], [8, 0, 0]] * 60 + [[8, 1, 1]], "%d", delimiter=",")
    assert "Add --standardize" in run("sample", "padded.csv", "--draws", 1).err
    assert "--standardize" not in run("sample", "padded.csv", "--draws", 1, text).err
    for rows in ("1", "3"):  # One row would become zeros, which are valid ids.
        found = run("report", *flags, "--standardize", "--rows", rows, status=2)
        assert "--standardize would destroy" in found.err
    assert (
        "It takes token ids"
        in run("report", "images.csv", "--columns=1-3", *flags[1:], status=2).err
    )


UNRULY = """
import atexit, ctypes, os, sys
import numpy as np
import widelimit as wl
def misbehave():
    print("from print")
    sys.__stdout__.write("from Python's own stream\\n")
    os.write(1, b"from the descriptor\\n")
    os.chdir(os.path.join(os.path.dirname(__file__), "elsewhere"))
def f(z):
    misbehave()
    return np.tanh(z)
def make(width):
    misbehave()
    return wl.MLP([width], activation=wl.custom_activation(f, lipschitz=1), bias_variance=0.1)
def module(width):
    from torch import nn
    layers = nn.Sequential(nn.Linear(2, width), nn.ReLU(), nn.Linear(width, 1))
    layers.register_forward_hook(lambda *_: misbehave())
    return layers
misbehave()
if "--hidden=3" in sys.argv and os.name == "posix":
    atexit.register(print, "at exit")
    ctypes.CDLL(None).printf(b"from C")
"""


@pytest.fixture
def unruly():
    Path("unruly.py").write_text(UNRULY)
    Path("elsewhere").mkdir()
    yield
    sys.modules.pop("unruly", None)
    assert not list(Path("elsewhere").iterdir())


@pytest.mark.parametrize(
    "command",
    [
        "kernel x.csv",
        "kernel x.csv --output out.npy",
        "sample x.csv --draws 2",
        "sample x.csv --draws 2 --output out.csv",
        "report x.csv --rows 1 --effort 0.01 --json",
        "sweep x.csv --rows 1 --widths 4 --effort 0.01 --output out.jsonl",
        "predict x.csv x.csv --target label --output out.csv",
    ],
)
def test_a_model_may_print_and_change_directory(run, unruly, command):
    found = run(*command.split(), "--model", "unruly.py:make")
    assert "from print" in found.err and "from print" not in found.out
    assert Path(command.split()[-1]).is_file() if "--output" in command else found.out


@pytest.mark.parametrize("name", ["make", pytest.param("module", marks=pytest.mark.slow)])
def test_nothing_else_reaches_the_descriptor_of_the_results(unruly, name):
    if name == "module":
        pytest.importorskip("torch")
    command = [sys.executable, "-c", "from widelimit._cli import main; main()", "kernel", "x.csv"]
    command += ["--model", f"unruly.py:{name}", "--hidden=3"]
    if name == "make" and sys.platform == "linux":
        Path("link.csv").symlink_to("/dev/stdout")
        command += ["--output", "link.csv"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert np.loadtxt(io.StringIO(done.stdout), delimiter=",").shape == (3, 3)
    assert "from the descriptor" in done.stderr and "own stream" in done.stderr
