import io
import sys
from pathlib import Path

import numpy as np
import pytest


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
