"""Opens a path, a stream or standard input, and reads it by what its bytes are."""

import contextlib
import io
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, TypeAlias

from widelimit._support.errors import InputError
from widelimit._support.memory import require_memory
from widelimit._tables import binary
from widelimit._tables.records import Options, Sheet, require_room
from widelimit._tables.splitting import read_text

Source: TypeAlias = str | os.PathLike[str] | IO[Any]

_OTHER_FORMATS: dict[bytes | tuple[bytes, ...], str] = {
    b"\xd0\xcf\x11\xe0": "an .xls or password-protected workbook. Save it as plain .xlsx or CSV.",
    b"\x1f\x8b": "compressed with gzip. Unpack it first.",
    b"PAR1\x15": "a Parquet file. Save it as CSV or .npy.",
    b"\x89HDF": "an HDF5 file. Save it as CSV or .npy.",
    (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"): (
        "a pickle, and those are never loaded. Save it as CSV or .npy."
    ),
}


def source_name(source: Source) -> str:
    if isinstance(source, str | os.PathLike):
        return "standard input" if str(source) == "-" else str(source)
    return str(getattr(source, "name", "the stream"))


@contextlib.contextmanager
def naming(source: Source) -> Iterator[None]:
    """Put the file's name before the message of any error in it."""
    try:
        yield
    except InputError as error:
        raise type(error)(f"Cannot use {source_name(source)}: {error}") from error.__cause__


def read_sheet(source: Source, options: Options) -> Sheet:
    content, notices = _content(source), list[str]()
    if isinstance(content, bytes):
        if content.startswith((b"\x93NUMPY", b"PK\x03\x04")):
            return binary.read_binary(content, options, notices)
        for signature, remedy in _OTHER_FORMATS.items():
            if content.startswith(signature):
                raise InputError(f"it is {remedy}")
    require_room(len(content))
    text = content if isinstance(content, str) else _decoded(content, options.encoding, notices)
    if text.count("\0") > len(text) / 4 or "\x01" in text[:1000]:
        raise InputError(
            "it is not text, .xlsx, .npy or .npz. If it is UTF-16 with no byte-order mark, add "
            "--encoding utf-16-le."
        )
    if text.lstrip().startswith(("[[", "[{", "[\n", '{"', "{\n")):
        raise InputError("it looks like JSON or a printed array. Save it as CSV or .npy.")
    return read_text(text.replace("\0", "").replace("\ufeff", ""), options, notices)


def _content(source: Source) -> bytes | str:
    try:
        if hasattr(source, "read"):
            return source.read()
        if not isinstance(source, str | os.PathLike):
            raise InputError(f"it is a {type(source).__name__}. Give a path or an open file.")
        if str(source) == "-":
            stream: Any = sys.stdin or io.BytesIO()
            return getattr(stream, "buffer", stream).read()
        path = Path(source).expanduser()
        require_memory(3 * path.stat().st_size, "reading it", "Save fewer rows.")
        return path.read_bytes()
    except OSError as error:
        raise InputError(f"{error.strerror or error}. Check the path.") from error


def _decoded(content: bytes, encoding: str | None, notices: list[str]) -> str:
    if encoding is not None:
        try:
            return content.decode(encoding)
        except (LookupError, TypeError, UnicodeError) as error:
            raise InputError(f"--encoding {encoding} does not fit it ({error}).") from error
    from bs4 import UnicodeDammit

    # Statistical detectors have too few letters to go on in a table of numbers.
    decoded = UnicodeDammit(content, user_encodings=["utf-8", "windows-1252", "latin-1"])
    if not (decoded.original_encoding or "utf").startswith("utf"):
        notices.append(
            "Read the text as Western European. If names look wrong, give the code page, such as "
            "--encoding cp1251."
        )
    return decoded.unicode_markup or ""
