"""A kernel that is written to a file as it is computed, and that a later run can finish.

Its settings identify the kernel and its tiles. A checksum covers each tile, and symmetry covers its
mirror image. A checksum of 0 marks a tile that is still to be computed.
"""

import contextlib
import dataclasses
import hashlib
import time
import zlib
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

import widelimit
from widelimit._limit.kernels.diagonal import Errors
from widelimit._limit.kernels.driver import fill_kernel, fill_tiles, kernel_diagonals
from widelimit._limit.kernels.program import build_program
from widelimit._limit.kernels.public import checked_inputs
from widelimit._limit.kernels.tiling import Rows, Tiling, crossing
from widelimit._networks import Network
from widelimit._networks.graph import lower
from widelimit._support.checks import Array
from widelimit._support.errors import InputError
from widelimit._support.parallel import SERIAL, Runner, spans
from widelimit._support.progress import duration, time_left
from widelimit._support.unfinished import (
    CHECKSUM,
    Checksums,
    Progress,
    Settings,
    Unfinished,
    open_unfinished,
)

Notify = Callable[[str], None]

_RECORD_SECONDS = 1.0
_WORK_PER_WAIT = 10  # Records are further apart on a slow disk.
_PROTECTED_SECONDS = 600  # So much work is never discarded for another kernel.
_LIBRARIES = ("numpy", "scipy", "numba")
_KEPT_CHARACTERS = 1500  # Even if JSON doubles each, the settings stay within 4 kB.
_SHOWN_CHARACTERS = 200  # Of a network, in a message.
# Pairs of releases of which the later can continue the work of the earlier.
_COMPATIBLE = {("widelimit", earlier, "2.0.0") for earlier in ("1.0.0", "1.1.0", "1.2.0")}
_ROUNDING = 1e-9  # Relative to the variances: what another processor may change.
_DIAGONAL_ROUNDING = 1e-12  # Relative: what other blocks of inputs may change.


def write_kernel(
    net: Network, x: Any, kind: str, output: Path, resume: bool, runner: Runner, notify: Notify
) -> bool:
    """Writes the kernel of `x` to a .npy file. Returns False if that held it already."""
    net, x, _ = checked_inputs(net, x, None)
    program = build_program(lower(net, x.shape[1:]), tangent=kind == "ntk")
    quiet = dataclasses.replace(runner, progress=False)  # `_fill` shows the time left instead.
    with open_unfinished(output) as run:
        tiling = Tiling(program, x, None, quiet)
        settings = _run_settings(net, x, kind, tiling)
        if run.is_empty and resume and _is_finished(run, settings, notify):
            return False
        if not _can_continue(run, settings, tiling, resume, notify):
            run.start(settings)
        kernel = run.array()
        if not len(run.checksums):  # It has format 1.
            (diagonal,) = kernel_diagonals(net, x, (kind,), runner, Errors())
            claimed = run.progress.steps
            run.write_trailer(_plausible_tiles(kernel, tiling, claimed, diagonal))
        try:
            _fill(run, kernel, tiling, kind, notify)
            del kernel  # Windows cannot rename a file that is mapped.
            run.finish()
        except BaseException:
            if run.progress.steps and run.file.is_in_place:
                notify(f"{_kept(run)}. To continue, repeat the command with --resume.")
            raise
    return True


def _is_finished(run: Unfinished, settings: Settings, notify: Notify) -> bool:
    if (before := run.finished_settings()) is None:
        notify(f"There is no unfinished run of {run.output}. Starting from the beginning.")
        return False
    if cause := _other_kernel(before, settings):
        raise InputError(
            f"Cannot resume {run.output}: it is complete, and was made with {cause}. "
            "To replace it, leave out --resume."
        )
    notify(f"{run.output} is complete already.")
    return True


def _can_continue(
    run: Unfinished, settings: Settings, tiling: Tiling, resume: bool, notify: Notify
) -> bool:
    """False if the file may be emptied. Raises if it may be neither continued nor emptied."""
    if run.is_empty:
        return False
    before, seconds = run.settings, run.progress.seconds
    if before and (cause := _other_run(before, settings)):
        problem = f"was started with {cause}"
        remedy = "Go back to that, choose another output, or delete the file to start again."
    elif not _take_cut(before, tiling):
        problem, remedy = "is damaged", "Delete it to start again."
    else:
        if before["probe"] != settings["probe"]:
            notify("Warning: This machine or version rounds otherwise, so last digits may differ.")
        return True
    if resume:
        raise InputError(f"Cannot resume {run.output}: {run.path.name} {problem}. {remedy}")
    if seconds >= _PROTECTED_SECONDS:
        raise InputError(
            f"Cannot write {run.output}: {run.path.name} holds {duration(seconds)} of work, and "
            f"{problem}. {remedy}"
        )
    notify(f"Replacing {run.path.name}, which {problem}.")
    return False


def _take_cut(before: Settings, tiling: Tiling) -> bool:
    """Gives `tiling` the tiles that a run began with. False if they are missing or do not fit."""
    own = tiling.left.cut
    match cut := before.get("tiling"):
        case [int(inputs), int(blocks)] if min(cut) > 0 and cut != own:
            tiling.left.cut_again(inputs, blocks)
    if (cut, before.get("steps")) == (tiling.left.cut, tiling.count):
        return True
    tiling.left.cut_again(*own)
    return False


def _kept(run: Unfinished) -> str:
    return f"{run.path.name} holds {run.progress.steps:,} of {run.settings['steps']:,} tiles"


def _verified(run: Unfinished, kernel: Array, tiling: Tiling, notify: Notify) -> Checksums:
    """The checksums of the tiles that can be kept. The file's own count of them is not trusted."""
    stored, checksums, claimed = run.checksums, run.checksums.copy(), run.progress.steps
    for number, place in zip(np.flatnonzero(stored), tiling.places(stored != 0), strict=False):
        if _checksum(kernel, *place) != stored[number] or not _is_mirrored(kernel, *place):
            checksums[number] = 0
    run.progress = run.progress._replace(steps=int(np.count_nonzero(checksums)))
    if run.progress.steps < claimed:
        notify(f"Warning: Some tiles in {run.path.name} fail their check, and are computed again.")
    if run.progress.steps:
        notify(f"{_kept(run)}. Continuing from there.")
    return checksums


def _fill(run: Unfinished, kernel: Array, tiling: Tiling, kind: str, notify: Notify) -> None:
    checksums = _verified(run, kernel, tiling, notify)
    missing, errors = checksums == 0, Errors(*run.progress.errors)
    done, earlier, numbers = run.progress.steps, run.progress.seconds, np.flatnonzero(missing)
    tiles = fill_tiles(tiling, [kernel], (kind,), errors, missing)
    if tiling.runner.is_cluster and missing.any():  # Hours in a batch queue are not work.
        tiling.runner.executor.wait_for_workers(1)
    start = time.monotonic()
    due = start + _RECORD_SECONDS

    def record() -> None:
        if (steps := int(np.count_nonzero(checksums))) > run.progress.steps:
            seconds = earlier + time.monotonic() - start
            run.record(Progress(steps, seconds, dataclasses.astuple(errors)), checksums)

    try:
        with contextlib.closing(tiles), time_left("Kernel", tiling.count, done, notify) as advance:
            for place, number in zip(tiles, numbers, strict=True):
                checksums[number] = _checksum(kernel, *place)
                advance()
                if (now := time.monotonic()) >= due:
                    record()
                    due = now + max(_RECORD_SECONDS, _WORK_PER_WAIT * (time.monotonic() - now))
    finally:
        record()
    errors.warn()


def _run_settings(net: Network, x: Array, kind: str, tiling: Tiling) -> Settings:
    text = repr(net)
    return {
        "shape": [len(x), len(x)],
        "steps": tiling.count,
        "kind": kind,
        "network": _cut(text.encode("ascii", "backslashreplace").decode(), _KEPT_CHARACTERS),
        "network_sha256": hashlib.sha256(text.encode()).hexdigest(),
        "inputs": list(x.shape),
        "inputs_sha256": _digest(x),
        "versions": _versions(),
        "tiling": tiling.left.cut,
        "probe": _probe(x, kind, tiling).tolist(),
    }


def _versions() -> dict[str, str]:
    return {"widelimit": widelimit.__version__} | {name: version(name) for name in _LIBRARIES}


def _digest(x: Array) -> str:
    digest = hashlib.sha256()
    for rows in spans(len(x), max(1, 2**20 // x[0].size)):
        digest.update(x[rows].astype("<f8").tobytes())
    return digest.hexdigest()


def _probe(x: Array, kind: str, tiling: Tiling) -> Array:
    """The kernel of three inputs. It shows an edit to a custom activation that keeps its name."""
    flat = x.reshape(len(x), -1)
    largest = int(np.maximum(flat.max(axis=1), -flat.min(axis=1)).argmax())
    few, kernel = x[[0, -1, largest]], np.empty((3, 3))
    fill_kernel(Tiling(tiling.program, few, None, SERIAL), [kernel], (kind,), Errors())
    return kernel


def _cut(text: str, length: int) -> str:
    return text if len(text) <= length else f"{text[:length]} [...]"


def _excerpt(old: str, new: str) -> str:
    """A part of `old` that shows where `new` first departs from it."""
    same = next((i for i, (a, b) in enumerate(zip(old, new, strict=False)) if a != b), 0)
    start = old.rfind(" ", 0, max(same - _SHOWN_CHARACTERS // 2, 0)) + 1
    return ("[...] " if start else "") + _cut(old[start:], _SHOWN_CHARACTERS)


def _other_kernel(before: Settings, now: Settings) -> str | None:
    """What made the kernel `before` a different one, to follow "with". None if nothing did."""
    if before.get("network_sha256") != now["network_sha256"]:
        return f"another network, {_excerpt(str(before.get('network')), now['network'])}"
    if any(before.get(name) != now[name] for name in ("inputs", "inputs_sha256", "shape")):
        if (shape := before.get("inputs", [])) == now["inputs"]:
            return "other inputs of the same shape (check the file and the table's options)"
        return f"other inputs, of shape {tuple(shape)} and not {tuple(now['inputs'])}"
    if before.get("kind") != now["kind"]:
        return f"--kind {before.get('kind')}, not {now['kind']}"
    old, new = np.array(before.get("probe", ()), float), np.array(now["probe"])
    deviations = np.sqrt(new.diagonal())
    allowed = _ROUNDING * np.outer(deviations, deviations)
    if old.shape != new.shape or (abs(old - new) > allowed).any():
        return "another network of the same description (its code has changed)"
    return None


def _other_run(before: Settings, now: Settings) -> str | None:
    """As `_other_kernel`, but also for what changes only the rounding."""
    if cause := _other_kernel(before, now):
        return cause
    for name, number in now["versions"].items():
        found = before.get("versions", {}).get(name)
        if found != number and (name, found, number) not in _COMPATIBLE:
            return f"{name} {found}, not {number}"
    return None


def _checksum(kernel: Array, rows: Rows, columns: Rows) -> int:
    return zlib.crc32(np.ascontiguousarray(kernel[crossing(rows, columns)]).data) or 1


def _plausible_tiles(kernel: Array, tiling: Tiling, count: int, diagonal: Array) -> Checksums:
    """Checksums for the first `count` tiles of a file of format 1, which stored none.

    Each entry is checked against its second copy: its mirror image, or the fresh `diagonal`. One
    mismatch condemns all tiles, since a long stretch of damage can cover both copies of others.
    """
    checksums = np.zeros(tiling.count, CHECKSUM)
    inputs = np.arange(len(kernel))
    for number, (rows, columns) in enumerate(tiling.places(np.arange(tiling.count) < count)):
        tile = kernel[crossing(rows, columns)]
        if not tile.all():  # Zeros may be a tile that was never written.
            continue
        own = np.intersect1d(inputs[rows], inputs[columns])
        fits_diagonal = np.allclose(
            kernel[own, own], diagonal[own], rtol=_DIAGONAL_ROUNDING, atol=0
        )
        if not (fits_diagonal and _is_mirrored(kernel, rows, columns)):
            return np.zeros(tiling.count, CHECKSUM)
        checksums[number] = _checksum(kernel, rows, columns)
    return checksums


def _is_mirrored(kernel: Array, rows: Rows, columns: Rows) -> bool:
    return np.array_equal(kernel[crossing(rows, columns)], kernel[crossing(columns, rows)].T)
