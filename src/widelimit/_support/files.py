"""Output files that are either complete or untouched."""

import contextlib
import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, Literal

from widelimit._support.errors import InputError

# These stand for a stream that is already open, even when it leads to a regular file.
_OPEN_STREAMS = ("/dev/stdout", "/dev/stderr", "/dev/fd/", "/proc/self/fd/")
_FAILED_WRITES = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EIO)


@contextlib.contextmanager
def atomic_output(
    path: str | os.PathLike[str], mode: Literal["w", "wb"] = "w"
) -> Iterator[IO[Any]]:
    """A stream whose contents replace `path` if the block ends without an error.

    Text is UTF-8, with line ends as written. Links are followed; devices and pipes are written
    directly. A path that cannot be written is refused on entry, before the block does its work.
    """
    path = Path(path)
    text: dict[str, Any] = {} if mode == "wb" else {"encoding": "utf-8", "newline": ""}
    with _explained(path):
        direct = str(path).startswith(_OPEN_STREAMS) or (path.exists() and not path.is_file())
        target = Path(os.path.realpath(path))
        if not direct and target.exists() and not os.access(target, os.W_OK):
            raise PermissionError(errno.EACCES, "It is read-only")
        # Unlike tempfile's private files, this one gets the usual permissions.
        draft = target.parent / f".{target.name[:40]}.{secrets.token_hex(6)}.part"
        opened, flag = (path, "a") if direct else (draft, "x")
        stream = opened.open(mode.replace("w", flag), **text)
    try:
        with _explained(path, _FAILED_WRITES), stream:
            yield stream
            if not direct:
                stream.flush()
                os.fsync(stream.fileno())
        if not direct:
            with _explained(path):
                if target.exists():
                    shutil.copymode(target, draft)
                draft.replace(target)
    finally:
        if not direct:
            draft.unlink(missing_ok=True)


@contextlib.contextmanager
def _explained(path: Path, codes: tuple[int, ...] | None = None) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if codes is not None and error.errno not in codes:
            raise
        advice = f"{error.strerror}. Choose another path."
        if error.errno == errno.ENOENT:
            advice = f"the folder {Path(os.path.realpath(path)).parent} does not exist. Create it."
        raise InputError(f"Cannot write {path}: {advice}") from error
