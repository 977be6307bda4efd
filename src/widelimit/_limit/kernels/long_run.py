"""A kernel that is written to a file as it is computed, and that a later run can finish."""

import contextlib
import dataclasses
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from widelimit._limit.kernels import resume_checks
from widelimit._limit.kernels.diagonal import Errors
from widelimit._limit.kernels.driver import fill_tiles, kernel_diagonals
from widelimit._limit.kernels.program import build_program
from widelimit._limit.kernels.public import checked_inputs
from widelimit._limit.kernels.tiling import Tiling
from widelimit._networks import Network
from widelimit._networks.graph import lower
from widelimit._support.checks import Array
from widelimit._support.errors import InputError
from widelimit._support.parallel import Runner
from widelimit._support.progress import duration, time_left
from widelimit._support.unfinished import Checksums, Progress, Settings, Unfinished, open_unfinished

Notify = Callable[[str], None]

_RECORD_SECONDS = 1.0
_WORK_PER_WAIT = 10  # Records are further apart on a slow disk.
_PROTECTED_SECONDS = 600  # So much work is never discarded for another kernel.


def write_kernel(
    net: Network, x: Any, kind: str, output: Path, resume: bool, runner: Runner, notify: Notify
) -> bool:
    """Writes the kernel of `x` to a .npy file. Returns False if that held it already."""
    x, _ = checked_inputs(net, x, None)
    program = build_program(lower(net, x.shape[1:]), tangent=kind == "ntk")
    quiet = dataclasses.replace(runner, progress=False)  # `_fill` shows the time left instead.
    with open_unfinished(output) as file:
        tiling = Tiling(program, x, None, quiet)
        settings = resume_checks.run_settings(net, x, kind, tiling)
        if file.is_empty and resume and _is_finished(file, settings, notify):
            return False
        if not _can_continue(file, settings, resume, notify):
            file.start(settings)
        kernel = file.array()
        if file.checksums is None:
            (diagonal,) = kernel_diagonals(net, x, (kind,), runner, Errors())
            claimed = file.progress.steps
            file.write_trailer(resume_checks.plausible_tiles(kernel, tiling, claimed, diagonal))
        try:
            _fill(file, kernel, tiling, kind, notify)
            del kernel  # Windows cannot rename a file that is mapped.
            file.finish()
        except BaseException:
            if file.progress.steps and file.is_in_place:
                notify(f"{_kept(file)}. To continue, repeat the command with --resume.")
            raise
    return True


def _is_finished(file: Unfinished, settings: Settings, notify: Notify) -> bool:
    if (before := file.finished_settings()) is None:
        notify(f"There is no unfinished run of {file.output}. Starting from the beginning.")
        return False
    if cause := resume_checks.other_kernel(before, settings):
        raise InputError(
            f"Cannot resume {file.output}: it is complete, and was made with {cause}. "
            "To replace it, leave out --resume."
        )
    notify(f"{file.output} is complete already.")
    return True


def _can_continue(file: Unfinished, settings: Settings, resume: bool, notify: Notify) -> bool:
    """False if the file may be emptied. Raises if it may be neither continued nor emptied."""
    if file.is_empty:
        return False
    before, seconds = file.settings, file.progress.seconds
    if before is None:
        problem, remedy = "is damaged", "Delete it to start again."
    elif cause := resume_checks.other_run(before, settings):
        problem = f"was started with {cause}"
        remedy = "Go back to that, choose another output, or delete the file to start again."
    else:
        if before["probe"] != settings["probe"]:
            notify("Warning: This machine rounds otherwise, so the last digits may differ.")
        return True
    if resume:
        raise InputError(f"Cannot resume {file.output}: {file.path.name} {problem}. {remedy}")
    if seconds >= _PROTECTED_SECONDS:
        raise InputError(
            f"Cannot write {file.output}: {file.path.name} holds {duration(seconds)} of work, and "
            f"{problem}. {remedy}"
        )
    notify(f"Replacing {file.path.name}, which {problem}.")
    return False


def _kept(file: Unfinished) -> str:
    assert file.settings is not None
    return f"{file.path.name} holds {file.progress.steps:,} of {file.settings['steps']:,} tiles"


def _verified(file: Unfinished, kernel: Array, tiling: Tiling, notify: Notify) -> Checksums:
    """The checksums of the tiles that can be kept. The file's own count of them is not trusted."""
    assert file.checksums is not None
    checksums = resume_checks.sound_tiles(kernel, tiling, file.checksums)
    claimed = file.progress.steps
    file.progress = file.progress._replace(steps=int(np.count_nonzero(checksums)))
    if file.progress.steps < claimed:
        notify(f"Warning: Some tiles in {file.path.name} fail their check, and are computed again.")
    if file.progress.steps:
        notify(f"{_kept(file)}. Continuing from there.")
    return checksums


def _fill(file: Unfinished, kernel: Array, tiling: Tiling, kind: str, notify: Notify) -> None:
    checksums = _verified(file, kernel, tiling, notify)
    missing, errors = checksums == 0, Errors(*file.progress.errors)
    done, earlier, numbers = file.progress.steps, file.progress.seconds, np.flatnonzero(missing)
    tiles = fill_tiles(tiling, [kernel], (kind,), errors, missing)
    if tiling.runner.is_cluster and missing.any():  # Hours in a batch queue are not work.
        tiling.runner.executor.wait_for_workers(1)
    start = time.monotonic()
    due = start + _RECORD_SECONDS

    def record() -> None:
        if (steps := int(np.count_nonzero(checksums))) > file.progress.steps:
            seconds = earlier + time.monotonic() - start
            file.record(Progress(steps, seconds, dataclasses.astuple(errors)), checksums)

    try:
        with contextlib.closing(tiles), time_left("Kernel", tiling.count, done, notify) as advance:
            for place, number in zip(tiles, numbers, strict=True):
                checksums[number] = resume_checks.checksum(kernel, *place)
                advance()
                if (now := time.monotonic()) >= due:
                    record()
                    due = now + max(_RECORD_SECONDS, _WORK_PER_WAIT * (time.monotonic() - now))
    finally:
        record()
    errors.warn()
