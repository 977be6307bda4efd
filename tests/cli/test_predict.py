import io
import re
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
from cases import public_table

import widelimit as wl
from widelimit.sklearn import NetworkClassifier


def write(name, x, y):
    np.savetxt(name, np.c_[x, y], delimiter=",", header="x,y", comments="")


@pytest.mark.parametrize("scale", [1e-200, 1e200])
def test_the_units_of_the_target_only_scale_the_results(run, rng, scale):
    x = np.linspace(-2, 2, 20)
    y = x + 0.1 * rng.standard_normal(20)
    found = []
    for unit in (1, scale):
        write("t.csv", x, y * unit)
        done = run("predict", "t.csv", "t.csv", "--target", "y", "--plot", "p.svg")
        _, error, _, explained, *_ = done.err.splitlines()[-1].replace(",", "").split()
        values = np.loadtxt(io.StringIO(done.out), delimiter=",", skiprows=1)[:, 1:]
        found.append([*values.ravel() / unit, float(error) / unit, float(explained)])
    np.testing.assert_allclose(*found, rtol=1e-6)
    assert "y, in units of 1e" in Path("p.svg").read_text()


@pytest.mark.parametrize(
    ("truth", "score"), [([1e-200, 2e-200], "R² below -999,999, on"), ([0.3, 0.1 + 0.2], "")]
)
def test_r_squared_of_targets_that_hardly_vary(run, truth, score):
    write("train.csv", [1, 2, 3], [1.5, 2.5, 3.5])
    write("test.csv", [1, 2], truth)
    err = run("predict", "train.csv", "test.csv", "--target", "y").err
    assert score in err and ("R²" in err) == bool(score)


@pytest.mark.parametrize("tables", [("t.svg", "x.csv"), ("x.csv", "t.svg")])
def test_the_plot_cannot_replace_an_input(run, tables):
    Path("t.svg").write_text(text := Path("x.csv").read_text())
    done = run("predict", *tables, "--target", "b", "--plot", "t.svg", status=2)
    assert "is the input file" in done.err
    assert Path("t.svg").read_text() == text


def test_numbered_labels_come_back_as_written(run):
    Path("t.csv").write_text("x,y\n-2,007\n-1,007\n1,1.10\n2,1.10\n")
    done = run("predict", "t.csv", "t.csv", "--target", "y", "--task", "classification")
    assert [line.split(",")[1] for line in done.out.split()[1:]] == ["007"] * 2 + ["1.10"] * 2
    assert "Accuracy 1.0000" in done.err


def test_control_characters_are_escaped_only_on_a_terminal(run, monkeypatch):
    Path("t.csv").write_text("x,y\n-2,a\x1b[2J\n-1,a\x1b[2J\n1,b\n2,b\n")
    arguments = "predict", "t.csv", "t.csv", "--target", "y"
    assert "1,a\x1b[2J," in run(*arguments).out
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    out = run(*arguments).out
    assert "1,a\\x1b[2J," in out and "\x1b" not in out


def r_squared(done):
    return float(re.search(r"R² (\S+),", done.err)[1])


def test_the_default_follows_a_parabola_and_no_auto_says_why_it_does_not(run):
    write("t.csv", x := np.linspace(-2, 2, 40), x**2 + 0.01 * np.cos(50 * x))
    arguments = "predict", "t.csv", "t.csv", "--target", "y"
    plain = run(*arguments, "--no-auto")
    assert "has no bias" in plain.err and "Chose" not in plain.err and r_squared(plain) < 0.9
    for remedy in ([], ["--no-auto", "--bias-variance", "1"]):
        done = run(*arguments, *remedy)
        assert "has no bias" not in done.err and r_squared(done) > 0.999
    assert run(*arguments, "--auto").out == run(*arguments).out


@pytest.mark.parametrize("flags", [[], ["--no-auto", "--bias-variance", "1"]])
def test_the_probability_is_calibrated(run, rng, flags):
    x = rng.choice([-1, 1], 300) * rng.uniform(1, 2, 300)
    write("t.csv", x, (x > 0) ^ (rng.random(300) < 0.1))
    out = run(
        "predict", "t.csv", "t.csv", "--target", "y", "--activation", "erf", "--hidden", 8, *flags
    ).out
    found = np.loadtxt(io.StringIO(out), delimiter=",", skiprows=1)[:, 2]
    assert np.sqrt(np.mean((found - 0.9) ** 2)) < 4 * (0.9 * 0.1 / 150) ** 0.5


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--noise-variance", "-1"], "--noise-variance must be at least 0"),
        (["--noise-variance", "nan"], "must be a finite number"),
        (["--noise-variance", "1e300"], "Lower it"),
        (["--inducing", 2900], "inducing inputs would need"),
        (["--inducing", 5000], "Use fewer inducing rows"),
        (["--plot", "p.txt"], "--plot"),
        (["--output", "absent/out.csv"], "absent"),
        (["--workers", 0], "workers"),
    ],
)
def test_bad_options_are_refused_before_the_search(run, monkeypatch, flags, message):
    monkeypatch.setattr("widelimit._limit.inference.fitting.choose_network", pytest.fail)
    monkeypatch.setattr("widelimit._support.memory.available_memory", lambda: 0)
    rows = 3000 if "--inducing" in flags else 5
    write("t.csv", x := np.linspace(0, 1, rows), np.sin(x))
    assert message in run("predict", "t.csv", "t.csv", "--target", "y", *flags, status=2).err


def test_auto_keeps_the_network_options_that_are_given(run):
    write("t.csv", x := np.linspace(-2, 2, 20), np.sin(x))
    options = "--hidden", "8,8", "--activation", "erf", "--weight-variance", "1.25"
    err = run("predict", "t.csv", "t.csv", "--target", "y", *options).err
    assert "Chose 2 hidden erf layers, with weight variance 1.25 and" in err
    options = "--weight-variance", "1,2,3", "--weights", "uniform"
    with warnings.catch_warnings(action="ignore"):  # Of the uniform law's kernel.
        assert "Chose 2 hidden" in run("predict", "t.csv", "t.csv", "--target", "y", *options).err


@pytest.mark.filterwarnings("default:An exact fit")
def test_auto_is_the_tuned_estimator_and_both_turn_sparse_on_many_rows(run, rng, monkeypatch):
    monkeypatch.setattr("widelimit._limit.inference.fitting._MOST_EXACT_ROWS", 50)
    monkeypatch.setattr("widelimit._limit.inference.fitting._USUAL_INDUCING", 10)
    x = rng.normal(size=(60, 1))
    write("t.csv", x, labels := x[:, 0] + rng.normal(size=60) > 0)
    done = run("predict", "t.csv", "t.csv", "--target", "y")
    assert "sparse approximation, with 10 inducing rows" in done.err
    x = (x - x.mean()) / x.std()
    with pytest.warns(wl.AccuracyWarning, match="with 10 inducing rows. For another number"):
        expected = NetworkClassifier(tune=True).fit(x, labels).predict_proba(x)
    assert NetworkClassifier().fit(x, labels).inducing_ is None
    assert NetworkClassifier(tune=True, depth=1, inducing=60).fit(x, labels).inducing_ is None
    found = np.loadtxt(io.StringIO(done.out), delimiter=",", skiprows=1)
    assert (found[:, 1] == expected.argmax(axis=1)).all()
    np.testing.assert_allclose(found[:, 2], expected.max(axis=1), rtol=1e-4)


@pytest.mark.filterwarnings("default:An exact fit")
def test_rows_past_the_memory_get_the_sparse_fit_that_the_flag_names(run, rng, monkeypatch):
    monkeypatch.setattr("widelimit._support.memory.available_memory", lambda: 0)
    write("t.csv", x := rng.normal(size=3000), np.sin(x) + 0.1 * rng.normal(size=3000))
    arguments = "predict", "t.csv", "t.csv", "--target", "y", "--bias-variance", 1, "--workers", 2
    arguments += ("--no-auto",)
    done = run(*arguments)
    assert "with 500 inducing rows. For another number, give --inducing N." in done.err
    assert r_squared(done) > 0.95 and run(*arguments, "--inducing", 500).out == done.out


def test_auto_plots_a_lone_feature_in_its_own_units_despite_gaps(run):
    write("t.csv", np.r_[np.nan, 1000:9001:1000], np.arange(10) / 4)
    arguments = "predict", "t.csv", "t.csv", "--target", "y"
    assert "--drop-missing" in run(*arguments, "--no-auto", status=2).err
    run(*arguments, "--plot", "p.svg")
    assert "<!-- 8000 -->" in Path("p.svg").read_text()


def test_auto_claims_no_search_and_no_approximation_that_it_did_not_make(run, monkeypatch):
    monkeypatch.setattr("widelimit._limit.inference.fitting._MOST_EXACT_ROWS", 5)
    write("t.csv", np.arange(20) % 3, np.full(20, 1.5))
    err = run("predict", "t.csv", "t.csv", "--target", "y").err
    assert "nothing was tuned" in err and "Chose" not in err and "sparse" not in err


def test_predict_needs_no_scikit_learn(run, monkeypatch):
    for name in [name for name in sys.modules if name.split(".")[0] == "sklearn"]:
        monkeypatch.setitem(sys.modules, name, None)
    Path("t.csv").write_text("x,kind,y\n1,a,0.5\n,a,0.7\n3,b,2.5\n4,b,2.9\n2,a,0.6\n2,b,2.4\n")
    done = run("predict", "t.csv", "t.csv", "--target", "y")
    assert "'kind'" in done.err and r_squared(done) > 0.9


def test_auto_uses_the_penguins_categories(run):
    header, *rows = public_table("penguins.csv").read_text().splitlines()
    order = np.random.default_rng(0).permutation(rows)
    for name, part in (("train.csv", order[:200]), ("test.csv", order[200:])):
        Path(name).write_text("\n".join([header, *part]))
    done = run("predict", "train.csv", "test.csv", "--target", "body_mass_g")
    assert "'species' (3), 'island' (3), 'sex' (3)" in done.err
    assert r_squared(done) > 0.84 and len(done.out.splitlines()) == 145


def test_a_converted_module_is_tuned_and_its_score_stays_on_standard_output(run, rng):
    pytest.importorskip("torch")
    Path("m.py").write_text(
        "from torch import nn\n"
        "def make(n):\n"
        "    net = nn.Sequential(nn.Linear(2, n, False), nn.ReLU(), nn.Linear(n, 1, False))\n"
        "    for weight in net.parameters():\n"
        "        nn.init.kaiming_normal_(weight)\n"
        "    return net\n"
    )
    x = rng.normal(size=(30, 2))
    np.savetxt("t.csv", np.c_[x, x[:, 0] ** 2], delimiter=",", header="a,b,y", comments="")
    flags = "--target", "y", "--model", "m.py:make", "--output", "out.csv"
    done = run("predict", "t.csv", "t.csv", *flags)
    assert "Scaled the features" in done.err and float(re.search(r"R² (\S+),", done.out)[1]) > 0.9


def test_a_plain_stack_of_layers_predicts_as_its_mlp_does(run, rng):
    Path("stacks.py").write_text(
        "from widelimit import MLP\n"
        "from widelimit.layers import *\n"
        "mlp, layers = MLP([8]), Sequential(Dense(8), Nonlinearity('relu'), Dense(1))\n"
    )
    x = rng.normal(size=(20, 2))
    np.savetxt("t.csv", np.c_[x, x[:, 0] ** 2], delimiter=",", header="a,b,y", comments="")
    first, second = (
        run("predict", "t.csv", "t.csv", "--target", "y", "--model", f"stacks.py:{name}")
        for name in ("mlp", "layers")
    )
    assert first.out == second.out
    assert "Chose 1 hidden relu layer" in second.err and "Scaled the features" in second.err


def test_a_model_of_fixed_shape_gets_its_columns_or_the_reason_why_not(run, rng):
    Path("m.py").write_text(
        "from widelimit.layers import *\n"
        "net = Sequential(Conv(4, 1, bias_variance=1), Nonlinearity('relu'), Flatten(), Dense(1))\n"
    )
    rows = [f"{row % 3},{row / 7:.2f},{row % 3 + row / 7:.2f}" for row in range(12)]
    arguments = (
        "predict",
        "t.csv",
        "t.csv",
        "--target",
        "y",
        "--model",
        "m.py:net",
        "--shape",
        "2,1,1",
    )
    Path("t.csv").write_text("\n".join(["cell_id,b,y", *rows]))
    assert r_squared(run(*arguments)) > 0.99
    Path("t.csv").write_text("\n".join(["cell_id,b,y", *rows, "1,,2.5"]))
    assert "--no-auto adds none" in run(*arguments, status=2).err
    run(*arguments, "--no-auto", "--drop-missing")
