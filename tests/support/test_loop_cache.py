import errno
import os
import runpy
import shutil
import sys

import numba
import numpy as np
import pytest
from numba.core import caching

from widelimit._support import compiled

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


def renamed(attribute):
    """numba's cache as it would be if it kept this attribute under another name."""

    class Cache(caching.FunctionCache):
        def __init__(self, function, original=caching.FunctionCache.__init__):
            original(self, function)
            vars(self)["_new_name"] = vars(self).pop(attribute)

    return Cache


CHANGES = {
    "the module": lambda patch: patch.setitem(sys.modules, "numba.core.caching", None),
    "the class": lambda patch: patch.delattr(caching, "FunctionCache"),
    "its locator": lambda patch: patch.setattr(caching, "FunctionCache", renamed("_impl")),
    "its files": lambda patch: patch.setattr(caching, "FunctionCache", renamed("_cache_file")),
    "the call to load": lambda patch: patch.delattr(compiled._CheckedFiles, "load"),
    "the call to save": lambda patch: patch.delattr(compiled._CheckedFiles, "save"),
    "the serialiser": lambda patch: patch.setitem(sys.modules, "numba.core.serialize", None),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_in_numba_costs_only_the_cache(source, monkeypatch, change):
    numba.njit(lambda: 0)()  # numba's own imports come first.
    change(monkeypatch)
    assert [call(source), call(source)] == [(2, False), (2, False)]


def test_a_stretch_survives_a_change_in_numba(monkeypatch):
    monkeypatch.setattr(compiled, "_uncounted_view", lambda context, *_: context.renamed)
    stretch, values = compiled.stretch, np.zeros((2, 3))

    @numba.njit
    def mark(array):
        stretch(array, 2, 3)[:] = 1

    mark(values)
    assert values.tolist() == [[0, 0, 1], [1, 1, 0]]
