import errno
import os
import runpy
import shutil

import numba
import pytest

SOURCE = """
from widelimit._support.compiled import compiled

@compiled
def loop(x):
    return x + {}
"""


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path / "cache"))
    path = tmp_path / "loops.py"
    path.write_text(SOURCE.format(1))
    return path


def load(source):
    return runpy.run_path(str(source), run_name=__name__)["loop"]


def call(source):
    """The result in a fresh program, and whether it came from the cache."""
    loop = load(source)
    return loop(1), bool(loop.stats.cache_hits)


def stored(source):
    return [path for path in (source.parent / "cache").rglob("*") if path.is_file()]


def flipped(contents):
    middle = len(contents) // 2
    return contents[:middle] + bytes([contents[middle] ^ 1]) + contents[middle + 1 :]


@pytest.mark.parametrize("damage", [lambda _: b"", lambda contents: contents[:-9], flipped])
def test_a_damaged_file_is_compiled_again_and_replaced(source, damage):
    assert call(source) == (2, False)
    for path in stored(source):
        path.write_bytes(damage(path.read_bytes()))
    assert [call(source), call(source)] == [(2, False), (2, True)]


def test_a_full_disk_neither_stops_a_run_nor_revives_old_code(source, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    call(source)
    before = stored(source)
    source.write_text(SOURCE.format(10))
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        assert call(source) == (11, False)
    assert stored(source) == before
    assert call(source) == (11, False)


def test_a_folder_that_becomes_unusable_is_done_without(source):
    loop = load(source)
    shutil.rmtree(source.parent / "cache")
    (source.parent / "cache").touch()
    assert loop(1) == 2
