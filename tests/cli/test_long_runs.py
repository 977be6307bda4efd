"""kernel --output K.npy, through kills, full disks and changed minds."""

import errno
import io
import mmap
import os
import shutil
import signal
import stat
import subprocess
import sys
import types
from pathlib import Path

import filelock
import numpy as np
import pytest
from cases import TESTS, assert_agrees

import widelimit as wl
from widelimit._limit.kernels import driver, long_run, tiling
from widelimit._limit.kernels.program import Program, build_program
from widelimit._networks.graph import lower
from widelimit._support import files, progress, unfinished
from widelimit._support.parallel import SERIAL, spans

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's signals and limits")

KERNEL = ("kernel", "x.npy", "--output", "K.npy", "--workers", "1")
OUTPUT, UNFINISHED = Path("K.npy"), Path("K.npy.unfinished")
NET = wl.MLP([256, 256])
ROWS = [0, 1, 0, 2, 3, 4, 5, 3, 6, 7, 8, 9, 1]  # Five blocks of two distinct rows, so 15 tiles.
X = np.cos(np.arange(30.0) ** 2).reshape(10, 3)[ROWS]
MODELS = """
import numpy as np
import widelimit as wl
from widelimit.layers import *
cnn = Sequential(Conv(4, 2, bias_variance=0.1), Nonlinearity("relu"), GlobalAvgPool(), Dense(1))
custom = wl.MLP([4], activation=wl.custom_activation(lambda z: np.tanh(1.0 * z)))
"""


@pytest.fixture(autouse=True)
def tiles(run, monkeypatch):
    """Small tiles, of which `done` are counted. Ctrl-C comes in place of tile `interrupt_at`."""
    np.save("x.npy", X)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(Program, "largest_block", 2)
    seen = types.SimpleNamespace(done=[], interrupt_at=None)

    def compute(job, pair, real=driver._compute):
        if job.outs and len(job.outs[0]) == len(ROWS):  # Not the probe.
            if len(seen.done) == seen.interrupt_at:
                seen.interrupt_at = None
                raise KeyboardInterrupt
            seen.done.append(pair)
        return real(job, pair)

    monkeypatch.setattr(driver, "_compute", compute)
    return seen


@pytest.fixture
def interrupt(run, tiles):
    def after(count, *flags):
        tiles.done, tiles.interrupt_at = [], count
        found = run(*KERNEL, *flags, status=130)
        tiles.done = []
        return found

    return after


def saved(array):
    np.save(stream := io.BytesIO(), array)
    return stream.getvalue()


def contents():
    return {path.name: path.read_bytes() for path in Path().glob("K.*")}


def cut_out(start, stop):
    kept = bytearray(UNFINISHED.read_bytes())
    del kept[start:stop]
    UNFINISHED.write_bytes(kept)


def fail(number):
    def call(*_, **__):
        raise OSError(number, os.strerror(number))

    return call


@pytest.mark.slow
def test_a_killed_run_continues_to_the_same_bits(run, tiles, rng):
    script = """
import itertools, os, signal, sys
from widelimit._cli import main
from widelimit._networks.graph import lower
from widelimit._limit.kernels import driver, long_run, program

def store(outs, tile, real=driver._store, count=itertools.count(1)):
    real(outs, tile)
    if len(outs[0]) > 3 and next(count) == 10:
        outs[0][-2, -2] = float("nan")  # What is not recorded may hold anything.
        os.kill(os.getpid(), signal.SIGKILL)

driver._store, program.Program.largest_block = store, 2
long_run._RECORD_SECONDS = long_run._WORK_PER_WAIT = 0
main(sys.argv[1:])
"""
    Path("long_run_models.py").write_text(MODELS)
    np.save("x.npy", rng.standard_normal((10, 4, 3, 2))[ROWS])
    command = *KERNEL, "--model", "long_run_models:cnn", "--kind", "ntk"
    run(*command)
    whole = OUTPUT.read_bytes()
    assert whole == saved(wl.ntk(sys.modules.pop("long_run_models").cnn, np.load("x.npy")))
    OUTPUT.write_bytes(b"older")
    OUTPUT.chmod(0o640)

    killed = subprocess.run([sys.executable, "-c", script, *command], timeout=300)
    assert killed.returncode == -signal.SIGKILL
    assert OUTPUT.read_bytes() == b"older"
    with pytest.raises(ValueError):
        np.load(UNFINISHED)
    tiles.done = []
    assert "holds 9 of 15 tiles" in run(*command, "--resume", "--workers", 3).err
    assert len(tiles.done) == 6
    assert contents() == {"K.npy": whole}
    assert stat.S_IMODE(OUTPUT.stat().st_mode) == 0o640


@pytest.mark.parametrize("flags", [["--resume"], []])
def test_ctrl_c_keeps_every_finished_tile(run, tiles, interrupt, monkeypatch, flags):
    monkeypatch.setattr(tiling, "PANEL_BYTES", 1)
    expected = saved(wl.nngp(NET, X))
    interrupt(0)
    assert not contents()
    assert "--resume" in interrupt(4).err
    assert "holds 11 of 15" in interrupt(7, *flags).err
    assert not OUTPUT.exists()
    run(*KERNEL, *flags, "--workers", 2)
    assert len(tiles.done) == 4
    assert contents() == {"K.npy": expected}


def test_any_tiles_can_be_skipped(rng):
    cut = tiling.Tiling(build_program(lower(NET, (3,)), False), X, None, SERIAL)
    cut.left.panels = spans(5, 2)
    places = np.array([str((each.rows, each.columns)) for each in cut.pairs()])
    assert len(set(places)) == cut.count == 15
    for chosen in rng.random((10, 15)) < np.linspace(0, 1, 10)[:, None]:
        assert [str((each.rows, each.columns)) for each in cut.pairs(chosen)] == [*places[chosen]]
        assert [str(place) for place in cut.places(chosen)] == [*places[chosen]]


@pytest.mark.parametrize("place", [(driver, "spread"), (Path, "rename"), (Path, "replace")])
def test_a_run_that_stops_after_its_last_tile(run, tiles, monkeypatch, place):
    def stop(*arguments):
        if place[1] == "spread":
            tiling.spread(*arguments)
        if len(tiles.done) == 15:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(*place, stop)
        run(*KERNEL, status=130)
    assert not OUTPUT.exists()
    run(*KERNEL, "--resume")
    assert len(tiles.done) == 15
    assert contents() == {"K.npy": saved(wl.nngp(NET, X))}


def test_a_disk_without_room_is_found_before_any_work(run, tiles, monkeypatch):
    import resource

    run(*KERNEL, "--kind", "ntk")
    before, limits, tiles.done = contents(), resource.getrlimit(resource.RLIMIT_FSIZE), []
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        assert "Cannot write K.npy: File too large" in run(*KERNEL, status=2).err
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(total=9e9, free=1000))
    assert "needs 1.5 kB, and the disk has 1.0 kB free" in run(*KERNEL, status=2).err
    assert contents() == before and not tiles.done


@pytest.mark.parametrize("can_allocate", [True, False])
def test_the_file_has_no_holes_to_fault_on(monkeypatch, can_allocate):
    if not can_allocate:
        monkeypatch.setattr(os, "posix_fallocate", fail(errno.EOPNOTSUPP))
    with unfinished.open_unfinished(OUTPUT) as file:
        file.start({"shape": [300, 300], "steps": 1})
        assert 512 * UNFINISHED.stat().st_blocks >= 8 * 300**2


def test_tiles_that_did_not_reach_a_full_disk_are_computed_again(run, tiles, monkeypatch):
    def fsync(descriptor):
        if len(tiles.done) == 6:  # Only once: the system forgets a failure that it has reported.
            tiles.done.append(None)
            fail(errno.ENOSPC)()

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        patch.setattr(long_run, "_RECORD_SECONDS", 0)
        patch.setattr(long_run, "_WORK_PER_WAIT", 0)
        message = run(*KERNEL, status=2).err
    assert "No space left" in message and "holds 5 of 15" in message and not OUTPUT.exists()
    tiles.done = []
    run(*KERNEL, "--resume")
    assert len(tiles.done) == 10
    assert contents() == {"K.npy": saved(wl.nngp(NET, X))}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("--activation erf", "another network, MLP(hidden=[256, 256]"),
        ("--bias-variance 1e-300", "another network, MLP("),
        ("--kind ntk", "--kind nngp, not ntk"),
        ("--rows 12", "other inputs, of shape (13, 3) and not (12, 3)"),
        ("--standardize", "other inputs of the same shape"),
        (lambda patch: patch.setattr(wl, "__version__", "9"), f"widelimit {wl.__version__}, not 9"),
        (lambda _: cut_out(-1, None), "is damaged"),
        (lambda _: cut_out(200, 208), "damaged"),
    ],
)
def test_another_run_is_not_resumed(run, interrupt, monkeypatch, change, cause):
    interrupt(4)
    if callable(change):
        change(monkeypatch)
    before, flags = contents(), [] if callable(change) else change.split()
    assert cause in run(*KERNEL, *flags, "--resume", status=2).err
    assert contents() == before
    assert "Replacing K.npy.unfinished" in run(*KERNEL, *flags).err
    run(*KERNEL, *flags, "--output", "K.csv")
    assert (np.load(OUTPUT) == np.loadtxt("K.csv", delimiter=",")).all()


@pytest.mark.parametrize("change", [(Program, "largest_block", 3), (tiling, "PANEL_BYTES", 1)])
def test_a_run_keeps_the_tiles_that_it_began_with(run, tiles, interrupt, monkeypatch, change):
    expected = saved(wl.nngp(NET, X))
    interrupt(4)
    monkeypatch.setattr(*change)
    assert "holds 4 of 15" in run(*KERNEL, "--resume").err
    assert len(tiles.done) == 11
    assert contents() == {"K.npy": expected}


@pytest.mark.parametrize("cut", [b"[3, 5]", b"[0, 5]", b"[2, 9]", b'"2, 5"'])
def test_a_damaged_record_of_the_tiles_is_refused(run, interrupt, cut):
    interrupt(4)
    UNFINISHED.write_bytes(UNFINISHED.read_bytes().replace(b"[2, 5]", cut))
    before = contents()
    assert "is damaged" in run(*KERNEL, "--resume", status=2).err
    assert contents() == before
    assert "Replacing K.npy.unfinished" in run(*KERNEL).err
    assert contents() == {"K.npy": saved(wl.nngp(NET, X))}


def test_an_edit_to_a_custom_activation_is_noticed(run, interrupt):
    for name, factor in (("first-model.py", "1.0"), ("second-model.py", "1.0001")):
        Path(name).write_text(MODELS.replace("1.0", factor))
    interrupt(4, "--model", "first-model.py:custom")
    refusal = run(*KERNEL, "--model", "second-model.py:custom", "--resume", status=2)
    assert "its code has changed" in refusal.err


def test_a_refusal_shows_where_a_long_network_differs(run, interrupt):
    layers = '*[Dense(4), Nonlinearity("relu")] * 8, Dense(1, weight_variance=variance)'
    Path("deep-model.py").write_text(
        f"{MODELS}first, second = (Sequential({layers}) for variance in (1.25, 1.5))"
    )
    interrupt(4, "--model", "deep-model.py:first")
    refusal = run(*KERNEL, "--model", "deep-model.py:second", "--resume", status=2).err
    assert "weight_variance=1.25" in refusal and len(refusal) < 400


def test_much_work_is_not_discarded_for_another_kernel(run, interrupt):
    interrupt(4)
    with unfinished.open_unfinished(OUTPUT) as file:
        file.array()
        file.record(file.progress._replace(seconds=7200), file.checksums)
    interrupt(1, "--resume")
    before = contents()
    assert "holds 2.0 h of work" in run(*KERNEL, "--kind", "ntk", status=2).err
    assert contents() == before


@pytest.mark.filterwarnings("default::widelimit.AccuracyWarning")
def test_a_warning_outlives_the_run_that_earned_it(run, interrupt, monkeypatch):
    def inaccurate(job, pair, real=driver._compute):
        return real(job, pair)._replace(errors=driver.Errors(law=0.25))

    with monkeypatch.context() as patch:
        patch.setattr(driver, "_compute", inaccurate)
        interrupt(4)
    assert "off by about 2.5e-01" in run(*KERNEL, "--resume").err


def test_resume_without_an_unfinished_run(run, tiles):
    expected = {"K.npy": saved(wl.nngp(NET, X))}
    assert "Starting from the beginning" in run(*KERNEL, "--resume").err
    try:
        os.setxattr("x.npy", "user.test", b"")
    except OSError:
        pytest.skip("This file system has no extended attributes.")
    tiles.done = []
    assert run(*KERNEL, "--resume").err == "K.npy is complete already.\n"
    assert "is complete, and was" in run(*KERNEL, "--resume", "--kind", "ntk", status=2).err
    assert contents() == expected and not tiles.done

    np.save(OUTPUT, np.zeros((13, 13)))  # In place, which keeps the receipt.
    os.utime(OUTPUT, (0, 0))
    run(*KERNEL, "--resume")
    assert contents() == expected


def test_outputs_that_cannot_be_resumed(run):
    for flags in ([], ["--output", "K.csv"]):
        assert "regular .npy" in run("kernel", "x.npy", "--resume", *flags, status=2).err
    assert "the input file" in run(*KERNEL, "--output", "x.npy", status=2).err
    with unfinished.open_unfinished(OUTPUT):
        assert "Another run is writing K.npy" in run(*KERNEL, status=2).err
        assert UNFINISHED.exists()
    for text, message in (("notes", "in the way"), ("widelimit unfinished array 3\n", "version")):
        UNFINISHED.write_text(text)
        assert message in run(*KERNEL, status=2).err
        assert contents() == {UNFINISHED.name: text.encode()}


def test_a_run_that_ends_while_another_starts_keeps_its_kernel(run, monkeypatch):
    def lock(descriptor, real=filelock.lock_descriptor, **options):
        UNFINISHED.rename(OUTPUT)
        return real(descriptor, **options)

    UNFINISHED.write_text("complete")
    monkeypatch.setattr(filelock, "lock_descriptor", lock)
    assert "Another run" in run(*KERNEL, status=2).err
    assert contents() == {"K.npy": b"complete"}


@pytest.mark.parametrize("refusal", [errno.ENODEV, errno.EINVAL, errno.EACCES, errno.ENOSYS])
def test_links_long_names_and_disks_without_maps(run, monkeypatch, refusal):
    target, expected = Path("k" * 251 + ".npy"), saved(wl.nngp(NET, X))
    OUTPUT.symlink_to(target)
    run(*KERNEL)
    assert OUTPUT.is_symlink() and target.read_bytes() == expected
    OUTPUT.unlink()
    monkeypatch.setattr(mmap, "mmap", fail(refusal))
    assert "cannot be resumed" in run(*KERNEL).err
    assert contents() == {"K.npy": expected}


def test_the_time_left_counts_only_this_runs_tiles(run, tiles, interrupt, monkeypatch):
    interrupt(5)
    clock = types.SimpleNamespace(monotonic=lambda: 60 * len(tiles.done))
    monkeypatch.setattr(progress, "time", clock)
    assert [line for line in run(*KERNEL, "--resume").err.splitlines() if "left" in line] == [
        f"Kernel: {percent}% done, about {minutes} min left."
        for percent, minutes in ((40, 9), (46, 8), (60, 6), (86, 2))
    ]


def test_the_time_left_follows_a_change_of_pace(monkeypatch):
    now, lines = 0, []
    monkeypatch.setattr(progress, "time", types.SimpleNamespace(monotonic=lambda: now))
    with progress.time_left("Kernel", 1000, 0, lines.append) as advance:
        for seconds in [60] + [1] * 60:
            now += seconds
            advance()
    assert lines == ["Kernel: 0% done, about 16.6 h left.", "Kernel: 6% done, about 16 min left."]


@pytest.fixture
def stored(monkeypatch):
    """Puts the sample of a format in place. It holds 4 tiles, and keeps its widelimit version."""

    def copy(number):
        shutil.copyfile(TESTS / "formats" / f"kernel-{number}.npy.unfinished", UNFINISHED)
        with unfinished.open_unfinished(OUTPUT) as file:
            versions = file.settings["versions"] | {"widelimit": wl.__version__}
        monkeypatch.setattr(long_run, "_versions", lambda: versions)

    return copy


@pytest.mark.parametrize("number", [1, 2])
def test_an_unfinished_kernel_of_each_format_continues(run, tiles, interrupt, stored, number):
    stored(number)
    assert "holds 6 of 15" in interrupt(2, "--resume").err
    assert UNFINISHED.read_bytes().startswith(b"widelimit unfinished array 2")
    assert "fail their check" not in run(*KERNEL, "--resume").err
    assert len(tiles.done) == 9
    assert_agrees(np.load(OUTPUT), wl.nngp(NET, X), 1e-12)


def test_the_last_releases_work_is_continued(run, tiles, interrupt, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(wl, "__version__", "1.2.0")
        interrupt(4)
    run(*KERNEL, "--resume")
    assert len(tiles.done) == 11


def entry(row, column):
    return 128 + 8 * (len(ROWS) * row + column)


DAMAGE = {  # An offset, the bytes to write there, and how many tiles format 2 then lacks.
    "a tile": (entry(0, 3), bytes(8), 12),
    "a mirror image": (entry(3, 0) + 5, b"\x01", 12),
    "the diagonal": (entry(1, 1) + 5, b"\x01", 12),
    "both copies": (entry(0, 0), b"\x3f" * 8 * len(ROWS) ** 2, 15),
    "a higher count": (32, b"\x09", 11),
    "an impossible count": (32, b"\xff" * 8, 11),
    "a count of zero": (32, b"\x00", 11),
}


@pytest.mark.parametrize("number", [1, 2])
@pytest.mark.parametrize(("offset", "data", "missing"), DAMAGE.values(), ids=DAMAGE)
def test_damage_is_computed_again(run, tiles, stored, number, offset, data, missing):
    stored(number)
    with UNFINISHED.open("r+b") as file:
        file.seek(offset)
        file.write(data)
    run(*KERNEL, "--resume")
    assert_agrees(np.load(OUTPUT), wl.nngp(NET, X), 1e-12)
    assert number == 1 or len(tiles.done) == missing + 15  # The expected kernel takes 15.


@pytest.mark.parametrize("offset", [entry(13, 0), entry(13, 0) + 4 * 9])
def test_a_damaged_checksum_costs_at_most_its_tile(run, tiles, interrupt, offset):
    interrupt(4)
    with UNFINISHED.open("r+b") as file:
        file.seek(offset)
        file.write(b"junk")
    run(*KERNEL, "--resume")
    assert len(tiles.done) in (11, 12)
    assert contents() == {"K.npy": saved(wl.nngp(NET, X))}


def ahead_of(monkeypatch, owner, name, action):
    """Runs `action` once, just before the next call of `owner.name`."""
    real = getattr(owner, name)

    def call(*arguments):
        monkeypatch.setattr(owner, name, real)
        action()
        return real(*arguments)

    monkeypatch.setattr(owner, name, call)


@pytest.mark.parametrize("is_replaced", [True, False])
@pytest.mark.parametrize("moment", [(long_run, "_checksum"), (driver, "spread"), (Path, "rename")])
def test_a_run_whose_file_is_deleted_touches_no_other(run, monkeypatch, moment, is_replaced):
    expected = {"K.npy": b"older"} | ({UNFINISHED.name: b"another run's"} if is_replaced else {})

    def delete():
        UNFINISHED.unlink()
        if is_replaced:
            UNFINISHED.write_bytes(b"another run's")

    OUTPUT.write_bytes(b"older")
    ahead_of(monkeypatch, long_run, "_verified", lambda: ahead_of(monkeypatch, *moment, delete))
    message = run(*KERNEL, status=2).err
    assert "Cannot write K.npy" in message and "--resume" not in message
    assert contents() == expected and not list(Path().glob(".K*"))


def test_a_signal_removes_only_the_runs_own_draft():
    with unfinished.open_unfinished(OUTPUT):
        UNFINISHED.unlink()
        UNFINISHED.write_bytes(b"another run's")
        (draft,) = files.drafts
        files.discard(draft)
    assert contents() == {UNFINISHED.name: b"another run's"}


def test_without_locks_two_runs_never_share_a_file(monkeypatch):
    monkeypatch.setattr(filelock, "lock_descriptor", fail(errno.ENOLCK))
    with unfinished.open_unfinished(OUTPUT) as first:
        first.start({"shape": [2, 2], "steps": 1, "kind": "ntk"})
        late = first.array()
        with unfinished.open_unfinished(OUTPUT) as second:
            second.start({"shape": [2, 2], "steps": 1, "kind": "nngp"})
            second.array()[...] = 2
            late[...] = 1
            with pytest.raises(wl.InputError, match="deleted, moved or changed"):
                first.finish()
            second.finish()
    assert contents() == {"K.npy": saved(np.full((2, 2), 2.0))}


@pytest.mark.parametrize("refusal", [errno.EPERM, errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP])
@pytest.mark.parametrize("was_public", [True, False])
def test_a_folder_that_declines_calls(run, interrupt, monkeypatch, refusal, was_public):
    """The unfinished file may date from before the output was private."""
    for name in ("chmod", "fchmod", "chown", "fsync", "posix_fallocate", "setxattr", "statvfs"):
        monkeypatch.setattr(os, name, fail(refusal))
    monkeypatch.setattr(filelock, "lock_descriptor", fail(refusal))
    if was_public:
        interrupt(2)
    OUTPUT.touch(0o600)
    interrupt(2)
    assert was_public or stat.S_IMODE(UNFINISHED.stat().st_mode) == 0o600
    run(*KERNEL, "--resume")
    assert contents() == {"K.npy": saved(wl.nngp(NET, X))}
    assert stat.S_IMODE(OUTPUT.stat().st_mode) == 0o600


def test_a_receipt_of_format_1_is_read(run, tiles):
    OUTPUT.write_bytes(saved(wl.nngp(NET, X)))
    os.utime(OUTPUT, (0, 0))
    try:
        receipt = (TESTS / "formats" / "kernel-receipt-1.json").read_bytes()
        os.setxattr(OUTPUT, "user.widelimit.settings", receipt)
    except OSError:
        pytest.skip("This file system has no extended attributes.")
    assert "complete already" in run(*KERNEL, "--resume").err
