"""Full disks, closed streams, signals, and outputs that collide."""

import contextlib
import io
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import widelimit as wl
from widelimit._cli import outputs, terminal

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's devices and limits")

REPORT = "report --rows 1 --hidden 16 --effort 0.02"
SWEEP = "sweep --widths 16,32 --depths 1"
PREDICT = "predict x.csv x.csv --target b"


def contents():
    return {path.name: path.read_bytes() for path in Path().iterdir()}


@contextlib.contextmanager
def disk_with_room_for(size):
    import resource

    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def unread_pipe():
    reading, writing = os.pipe()
    os.close(reading)
    return os.fdopen(writing, "w", buffering=1)


@pytest.mark.parametrize(
    "command",
    [
        "sample x.csv --draws 100 --output k.npy",
        "sample x.csv --draws 100 --output k.csv",
        f"{SWEEP} --plot s.png",
    ],
)
def test_a_disk_that_fills_in_the_last_byte_leaves_the_old_file(run, command):
    run(*command.split())
    before, name = contents(), command.split()[-1]
    with disk_with_room_for(len(before[name]) - 1):
        done = run(*command.split(), status=2)
    assert done.err.splitlines()[-1].startswith(f"Error: Cannot write {name}: File too large")
    assert contents() == before


def test_a_sweep_continues_after_a_full_disk(run):
    run(*SWEEP.split(), "--output", "whole.jsonl")
    whole = Path("whole.jsonl").read_bytes()
    with disk_with_room_for(len(whole) - 9):
        assert "File too large" in run(*SWEEP.split(), "--output", "s.jsonl", status=2).err
    run(*SWEEP.split(), "--output", "s.jsonl")
    assert Path("s.jsonl").read_bytes() == whole


@pytest.mark.parametrize(
    "command", [f"{REPORT} --output r.html", f"{SWEEP} --plot s.svg", f"{PREDICT} --plot p.svg"]
)
def test_files_are_written_although_the_reader_has_left(run, command):
    with unread_pipe() as pipe, contextlib.redirect_stdout(pipe):
        assert "Error" not in run(*command.split(), status=1).err
    assert Path(command.split()[-1]).read_text().rstrip().endswith(("</html>", "</svg>"))


@pytest.mark.parametrize("command", ["kernel x.csv --columns a,b", SWEEP, "--version", "--help"])
@pytest.mark.parametrize("closed", [False, True])
def test_standard_output_that_is_full_or_closed_gets_one_line(run, command, closed):
    with Path("/dev/full").open("w") as full, contextlib.redirect_stdout(None if closed else full):
        lines = run(*command.split(), status=2).err.splitlines()
    (line,) = (line for line in lines if not line.startswith("Compiling"))
    assert line.startswith("Error: Cannot write to standard output")


def test_notices_that_cannot_be_shown_are_dropped(run):
    expected = run("kernel", "x.csv").out
    with unread_pipe() as pipe, Path("/dev/full").open("w") as full:
        for stream in (None, pipe, full):
            with contextlib.redirect_stderr(stream):
                assert run("kernel", "x.csv").out == expected


def test_running_out_of_memory_gets_one_line(run, monkeypatch):
    monkeypatch.setattr(wl, "sweep", lambda *_, **__: bytearray(2**62))
    assert (
        run("sweep", status=2).err == "Error: Out of memory. Use fewer rows, draws or --workers.\n"
    )


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("sweep --output o.svg --plot o.svg", "another output"),
        ("sweep --output new.svg --plot ./new.svg", "another output"),
        ("sweep --output o.svg --plot link.svg", "another output"),
        (f"{PREDICT} --output o.svg --plot o.svg", "another output"),
        ("sweep o.svg --plot link.svg", "the input file"),
        ("sweep x.csv --output x.csv", "the input file"),
        ("report o.html --output o.html", "the input file"),
        ("predict o.svg x.csv --target b --plot o.svg", "the input file"),
        ("sweep --output /dev/stdout", "regular file"),
        ("sweep --output /dev/full", "regular file"),
        ("sweep --output .", "regular file"),
    ],
)
def test_outputs_that_would_lose_a_file_are_refused(run, command, message):
    for name in ("o.svg", "o.html"):
        Path(name).write_bytes(Path("x.csv").read_bytes())
    Path("link.svg").symlink_to("o.svg")
    before = contents()
    assert message in run(*command.split(), status=2).err
    assert contents() == before


def test_control_characters_do_not_reach_the_terminal(capsys, monkeypatch):
    from rich.table import Table

    text, spelled = "a\x1b]0;b\x07\x9b", r"a\x1b]0;b\x07\x9b"
    grid = Table.grid()
    grid.add_row(text)
    terminal.console().print(text, grid)
    terminal.notice(text)
    assert [each.split() for each in capsys.readouterr()] == [[spelled] * 2, [spelled]]
    for is_terminal, expected in ((True, spelled), (False, text)):
        monkeypatch.setattr(sys, "stdout", stream := io.StringIO())
        stream.isatty = is_terminal.__bool__
        with outputs.writing(None) as results:
            results.write(text)
        assert stream.getvalue() == expected


@pytest.mark.parametrize(
    ("hangup", "ending"), [("SIG_DFL", "SIGHUP"), ("SIG_IGN", "SIGTERM")], ids=["hangup", "nohup"]
)
def test_a_signal_leaves_no_hidden_file(tmp_path, hangup, ending):
    script = f"""
import pathlib, signal
from widelimit._cli import app, main, outputs

@app.app.command()
def write():
    with outputs.writing(pathlib.Path("k.csv")):
        signal.raise_signal(signal.SIGHUP)
        signal.raise_signal(signal.SIGTERM)

signal.signal(signal.SIGHUP, signal.{hangup})
main(["write"])
"""
    script = script.replace("k.csv", str(tmp_path / "k.csv"))
    done = subprocess.run([sys.executable, "-c", script], timeout=120)
    assert done.returncode == -getattr(signal, ending)
    assert not list(tmp_path.iterdir())
