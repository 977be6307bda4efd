"""Opens a path, a stream or standard input, and reads it by what its bytes are."""

import contextlib
import gzip
import io
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any, TypeAlias

from rich.filesize import decimal

from widelimit._support.errors import InputError
from widelimit._support.memory import require_memory
from widelimit._tables.binary import read_binary
from widelimit._tables.records import Options, Sheet, require_room
from widelimit._tables.splitting import read_text

Source: TypeAlias = str | os.PathLike[str] | IO[Any]

_RATE_KNOWN = 2**28  # Past this many bytes, gzip's rate predicts the rest, to refuse early.
_OTHER_FORMATS = {  # By how the file starts.
    rb"(\xef\xbb\xbf|\xff\xfe|\xfe\xff)?\0*\Z": "empty, with no rows of data.",
    rb"\xd0\xcf\x11\xe0": "an .xls or password-protected workbook. Save it as plain .xlsx or CSV.",
    rb"\x1f\x8b": "compressed with gzip twice. Unpack it first.",
    rb"(?s).{257}ustar( {2})?\0": "a tar archive. Unpack it first.",
    rb"BZh\d1AY|\xfd7zXZ|\(\xb5/\xfd|\x04\x22M\x18": "compressed, not by gzip. Unpack it first.",
    rb"7z\xbc\xaf|Rar!\x1a|PK\x05\x06": "an archive. Unpack it first.",
    rb"\x89HDF|ARROW1\0|SQLite format 3\0": "HDF5, Feather or SQLite. Save it as CSV or .npy.",
    rb"\x80[\x02-\x05]": "a pickle, and those are never loaded. Save it as CSV or .npy.",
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
    content, sheet = _content(source), Sheet(options)
    if isinstance(content, bytes):
        try:
            content = _unpacked(content) if content.startswith(b"\x1f\x8b") else content
            if content.startswith((b"PAR1\x15", b"\x93NUMPY", b"PK\x03\x04")):
                read_binary(sheet, content)
                return sheet
        except (InputError, MemoryError, ImportError):
            raise
        except Exception as error:  # The parsers raise errors of many kinds on a damaged file.
            raise InputError(f"it is damaged ({str(error).strip()}). Save it again.") from error
        for signature, remedy in _OTHER_FORMATS.items():
            if re.match(signature, content):
                raise InputError(f"it is {remedy}")
    # Handed over in a list, so that the text is freed as soon as it is split into lines.
    texts = [_text(sheet, content)]
    del content
    read_text(sheet, texts.pop())
    return sheet


def _text(sheet: Sheet, content: bytes | str) -> str:
    require_room(len(content) * (1 if content.isascii() else 2))  # Decoding may widen it.
    text = content if isinstance(content, str) else _decoded(sheet, content)
    if text.count("\0") > len(text) / 4 or "\x01" in text[:1000]:
        raise InputError(
            "it is not text, .xlsx, Parquet, .npy or .npz. If it is UTF-16 with no byte-order "
            "mark, add --encoding utf-16-le."
        )
    if text.lstrip().startswith(("[[", "[{", "[\n", '{"', "{\n")):
        raise InputError("it looks like JSON or a printed array. Save it as CSV or .npy.")
    return text.replace("\0", "").replace("\ufeff", "")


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


def _unpacked(content: bytes) -> bytes:
    """A first pass keeps nothing and finds the size, which gzip records only modulo 4 GB."""
    packed, size = io.BytesIO(content), 0
    with gzip.open(packed) as stream:
        while stream.read(2**20):
            size = stream.tell()
            expected = size * len(content) / packed.tell() if size > _RATE_KNOWN else size
            what = f"judging by its first {decimal(size)}, unpacking and reading it"
            require_memory(6 * expected, what, "Save fewer rows, or unpack it first.")
        stream.seek(0)
        return stream.read(size)


def _decoded(sheet: Sheet, content: bytes) -> str:
    if (encoding := sheet.options.encoding) is not None:
        try:
            return content.decode(encoding)
        except (LookupError, TypeError, UnicodeError) as error:
            raise InputError(f"--encoding {encoding} does not fit it ({error}).") from error
    from bs4 import UnicodeDammit

    # Statistical detectors have too few letters to go on in a table of numbers.
    decoded = UnicodeDammit(content, user_encodings=["utf-8", "windows-1252", "latin-1"])
    if not (decoded.original_encoding or "utf").startswith("utf"):
        sheet.note("Read the text as Western European. If names look wrong, give --encoding.")
    return decoded.unicode_markup or ""
