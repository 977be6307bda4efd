import csv
import io
import json
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from cases import public_table

import widelimit as wl

X = [[1, 2], [-1, 0.5], [3, 1]]
QUICK = "--hidden", "16,16", "--effort", "0.02"


def strict(text):
    return json.loads(text, parse_constant=pytest.fail)


def test_version_and_help_import_nothing_heavy(run):
    assert run("--version").out == f"widelimit {wl.__version__}\n"
    command = [sys.executable, "-X", "importtime", "-m", "widelimit", "report", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    loaded = {line.rsplit("|", 1)[1].strip() for line in done.stderr.splitlines()}
    assert "typer" in loaded
    assert not loaded & {"numpy", "numba", "scipy", "ot", "matplotlib"}


def test_kernel_prints_bare_numbers_at_full_precision(run):
    flags = (
        "--hidden 8,8 --activation leaky_relu:slope=0.2 --weight-variance 1,2,3 --bias-variance .1"
    )
    done = run("kernel", "x.csv", "--kind", "ntk", *flags.split())
    activation = wl.activation("leaky_relu", slope=0.2)
    net = wl.MLP([8, 8], activation=activation, weight_variance=[1, 2, 3], bias_variance=0.1)
    assert (np.loadtxt(io.StringIO(done.out), delimiter=",") == wl.ntk(net, X)).all()
    assert "label" in done.err


def test_kernel_reads_standard_input_and_writes_files(run, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"1;2\n-1;0,5\n3;1\n")))
    assert run("kernel", "-", "--output", "k.npy", "--hidden", "").out == ""
    run("kernel", "x.csv", "--output", "k.csv", "--hidden", "")
    assert (np.load("k.npy") == np.loadtxt("k.csv", delimiter=",")).all()
    np.testing.assert_allclose(np.load("k.npy"), np.inner(X, X) / 2, atol=1e-15)


@pytest.mark.parametrize(("flags", "function"), [([], "sample"), (["--limit"], "sample_limit")])
def test_sample_equals_the_library(run, flags, function):
    run("sample", "x.csv", "--draws", 50, "--outputs", 2, "--seed", 7, "--output", "f.npy", *flags)
    assert (
        np.load("f.npy") == getattr(wl, function)(wl.MLP([256, 256], outputs=2), X, 50, rng=7)
    ).all()


def test_report_as_json_and_in_words(run):
    found = strict(run("report", "x.csv", "--json", "--tolerance", 0.05, *QUICK).out)
    assert found["schema"] == 1
    assert found["inputs"] == {"rows": 3, "features": 2, "rows_used": 3}
    assert found["paper_bound"] == wl.bound(wl.MLP([16, 16]), X, method="paper").to_dict()
    true = found["distance"]
    assert 0 < true["lower"] <= true["value"] <= true["upper"] <= found["bound"]["value"]
    words = run("report", "x.csv", "--tolerance", 0.05, *QUICK).out
    title, _, *rows = words.splitlines()[:5]
    assert title == "Wide enough for what?" and "initialisation, not training" in words
    assert found["answers"]["joint"]["relative"] == true["relative"]
    assert found["answers"]["joint"]["width"] == found["required_width"]["estimated"]
    for row, answer in zip(rows, found["answers"].values(), strict=True):
        assert f" {100 * answer['relative']:.3g}% (" in row and f" {answer['width']}" in row
    assert all(part in words for part in ("Theorem 3.1", "doubling", "noise floor", "Single rows"))


def test_a_report_with_a_column_of_labels_as_its_target(run):
    rows = [f"{index},{index * index % 7},{'yes' if index % 3 else 'no'}" for index in range(9)]
    Path("labels.csv").write_text("\n".join(["a,b,answer", *rows]))
    flags = "--hidden", 32, "--standardize", "--bias-variance", 0.1, "--effort", 0.02, "--json"
    found = strict(
        run("report", "labels.csv", "--target", "answer", "--tolerance", 0.1, *flags).out
    )
    assert found["inputs"]["features"] == 2 and len(found["subset"]["tests"]) == 3
    assert all(
        "class is 'yes'" in found["answers"][name]["method"] for name in ("posterior", "trained")
    )
    assert "so give one" in run("report", "--target", "answer", status=2).err


@pytest.mark.parametrize(
    ("flags", "absent", "reason"),
    [
        (["--activation", "sign"], ["bound", "paper_bound"], "Lipschitz"),
        (["--weights", "rademacher"], ["distance", "bound", "required_width"], "Gaussian weights"),
        (["--hidden", "1000000000"], ["empirical_distance"], "takes too long"),
    ],
)
def test_a_report_says_why_it_leaves_a_part_out(run, flags, absent, reason):
    found = strict(run("report", "x.csv", "--json", *QUICK, *flags).out)
    assert all(found[part] is None for part in absent)
    assert reason in " ".join(found["notes"])


@pytest.mark.parametrize(
    ("flags", "verdict"),
    [
        (["--hidden", ""], "exactly Gaussian"),
        (["--rows", "1", "--standardize"], "exactly Gaussian"),
        (["--rows", "1", "--hidden", "64", "--tolerance", "1e-30"], "No width is found"),
    ],
)
def test_degenerate_reports_and_their_pages(run, flags, verdict):
    assert verdict in run("report", "--output", "r.html", *flags).out
    assert verdict in Path("r.html").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("kernel absent.csv", "absent.csv"),
        ("kernel x.csv --hidden 8,x", "--hidden takes numbers"),
        ("kernel x.csv --hidden 8,0", "--hidden must be a whole number"),
        ("kernel x.csv --weight-variance -1", "--weight-variance must be at least 0"),
        ("kernel x.csv --bias-variance 1,2", "--bias-variance has 2 entries"),
        ("kernel x.csv --activation rleu", "Did you mean 'relu'"),
        ("kernel x.csv --activation elu:2", "name:parameter=number"),
        ("kernel x.csv --activation elu:name=2", "no parameter 'name'"),
        ("kernel x.csv --output k.txt", "must end in .npy or .csv"),
        ("kernel x.csv --output x.csv", "is the input file"),
        ("kernel x.csv --output no/k.npy", "does not exist"),
        ("kernel x.csv --workers 0", "workers must be"),
        ("sample x.csv --draws 100000000000 --output f.npy", "would need"),
        ("report --tolerance 0 --output r.html", "tolerance must be above 0"),
        ("sweep x.csv --p 1,2", "single row"),
        ("sweep --output x.csv", "not the record of a sweep"),
        ("reproduce figure9", "Unknown figure"),
        ("predict x.csv x.csv --target nope", "nope"),
    ],
)
def test_bad_input_exits_with_2_and_writes_nothing(run, arguments, message):
    before = Path("x.csv").read_bytes()
    done = run(*arguments.split(), status=2)
    assert message in done.err
    assert done.out == ""
    assert [path.read_bytes() for path in Path().iterdir()] == [before]


def test_the_flags_that_settle_a_tables_doubts(run):
    Path("t.csv").write_text("shop,x,y\n1,1.5,EU\n2,-999,NA\n3,2,NA\n1,0,EU\n")
    flags = "--categories", "shop", "--missing", "-999", "--drop-missing", "--hidden", ""
    kernel = np.loadtxt(io.StringIO(run("kernel", "t.csv", *flags).out), delimiter=",")
    np.testing.assert_allclose(kernel, np.outer([1.5, 2, 0], [1.5, 2, 0]))
    arguments = "predict", "t.csv", "t.csv", "--target", "y", "--no-auto"
    assert "--missing ''" in run(*arguments, status=2).err
    assert "of 4 test rows" in run(*arguments, "--missing", "").err


def test_sweep_prints_its_table_and_slope(run):
    out = run("sweep", "--widths", "1024,2048,4096", "--depths", "1", "--plot", "s.svg").out
    assert "0.000264" in out  # W₂ at width 4096 is 2.6392882e-4.
    assert "Depth 1, p = 2: slope −0.997 ± 0.001, from exact distances" in out
    assert "<svg" in Path("s.svg").read_text()


def test_predict_regression_matches_columns_by_name(run, rng):
    x = rng.uniform(-2, 2, (240, 2)) * [1, 1000] + [0, 5000]
    y = np.sin(2 * x[:, 0]) + x[:, 1] / 1000 + 0.1 * rng.standard_normal(240)
    np.savetxt("train.csv", np.c_[x, y][:140], delimiter=",", header="a,b,$y^{$", comments="")
    np.savetxt(
        "test.csv", np.c_[y, x[:, ::-1]][140:], delimiter=";", header="$y^{$;B;a", comments=""
    )
    flags = "--standardize", "--bias-variance", 1, "--plot", "p.png"
    done = run("predict", "train.csv", "test.csv", "--target", "$y^{$", *flags)
    found = np.genfromtxt(io.StringIO(done.out), delimiter=",", names=True)
    errors = found["prediction"] - y[140:]
    assert errors.std() < 0.2
    assert f"RMSE {np.sqrt(np.mean(errors**2)):.4g}" in done.err
    assert 0.6 < np.mean((errors / found["std_with_noise"]) ** 2) < 1.7
    assert Path("p.png").read_bytes().startswith(b"\x89PNG")


def test_predict_keeps_labels_as_text(run):
    Path("train.csv").write_text("a,kind\n-2,=1+1\n-1,=1+1\n1,plain\n2,plain\n")
    Path("test.csv").write_text("a\n-1.5\n3\n")
    done = run("predict", "train.csv", "test.csv", "--target", "kind")
    assert [row["prediction"] for row in csv.DictReader(io.StringIO(done.out))] == [
        "'=1+1",
        "plain",
    ]
    assert "Accuracy" not in done.err


def test_predict_classifies_penguins(run):
    header, *lines = public_table("penguins.csv").read_text().splitlines()
    Path("train.csv").write_text("\n".join([header, *lines[::2]]))
    Path("test.csv").write_text("\n".join([header, *lines[1::2]]))
    flags = ["--target", "species", "--standardize", "--drop-missing", "--output", "p.csv"]
    assert float(run("predict", "train.csv", "test.csv", *flags).out.split()[1][:-1]) > 0.95


@pytest.mark.skipif(sys.platform == "win32", reason="sends a POSIX signal")
@pytest.mark.slow
def test_ctrl_c_ends_a_long_kernel_and_leaves_no_output(tmp_path, rng):
    rows = (f"{a},{b},text" for a, b in rng.standard_normal((3000, 2)))
    (tmp_path / "x.csv").write_text("\n".join(rows))
    flags = "--output", "k.npy", "--activation", "hardtanh", "--hidden", "8," * 500  # Takes hours.
    with subprocess.Popen(
        [sys.executable, "-m", "widelimit", "kernel", "x.csv", *flags],
        cwd=tmp_path,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            process.stderr.readline()  # The notice about the text column.
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(3)
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 130
            assert "Traceback" not in process.stderr.read()
        finally:
            process.kill()
    assert {path.name for path in tmp_path.iterdir()} <= {"x.csv", "k.npy.unfinished"}


@pytest.mark.skipif(sys.platform == "win32", reason="sends a POSIX signal")
def test_ctrl_c_during_a_lapack_call_does_not_crash():
    script = """
import signal, threading
import numpy as np
import widelimit as wl
from widelimit._cli import main
from widelimit._support.interrupts import interruptibly

def slow_report(*_, **__):
    matrix = np.random.default_rng(0).random((3000, 3000))
    threading.Timer(0.3, signal.raise_signal, [signal.SIGINT]).start()
    interruptibly(np.linalg.eigh, matrix)

signal.signal(signal.SIGINT, signal.default_int_handler)
wl.report = slow_report
main(["report"])
"""
    assert subprocess.run([sys.executable, "-c", script], timeout=120).returncode == 130
