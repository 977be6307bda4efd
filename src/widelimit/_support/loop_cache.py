"""Keeps compiled loops on disk. A file that is damaged or cannot be written costs a compilation.

numba's own files have no checksum, so it would run damaged machine code. It also writes its index
before the code, so a full disk can leave the index pointing at the code of an older source.

Our files replace those through private names of numba. A change in any of them costs the cache.
"""

import contextlib
import functools
import hashlib
import inspect
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba

from widelimit._support.files import atomic_output

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def keep_on_disk(dispatcher: Any, loop: Callable[..., Any]) -> None:
    """Gives a cache to the compiled `loop`, if numba's internals and a writable folder allow it."""
    with contextlib.suppress(Exception):
        dispatcher._cache = _Dispensable(_checked_cache(loop), dispatcher._cache)


def _checked_cache(loop: Callable[..., Any]) -> Any:
    """numba chooses the folder and the keys, and `_CheckedFiles` stores the code."""
    from numba.core.caching import FunctionCache

    cache: Any = FunctionCache(loop)
    stamp = cache._impl.locator.get_source_stamp(), _imported_source(loop.__module__)
    del cache._cache_file  # Were it renamed, numba would go on with its own, unchecked files.
    cache._cache_file = _CheckedFiles(Path(cache.cache_path), cache._impl.filename_base, stamp)
    return cache


class _Dispensable:
    """Passes numba's calls to `cache`. One that fails goes to `no_cache`, which stores nothing."""

    def __init__(self, cache: Any, no_cache: Any) -> None:
        self.cache, self.no_cache = cache, no_cache

    def __getattr__(self, name: str) -> Any:
        fallback = getattr(self.no_cache, name)
        if not callable(fallback):
            return getattr(self.cache, name, fallback)

        def call(*arguments: Any, **options: Any) -> Any:
            try:
                return getattr(self.cache, name)(*arguments, **options)
            except Exception:
                return fallback(*arguments, **options)

        return call


@functools.cache
def _imported_source(module: str) -> bytes:
    """A digest of our modules that `module` draws on. numba would watch only a loop's own file."""
    found, waiting = {module}, [module]
    while waiting:
        for each in vars(sys.modules[waiting.pop()]).values():
            name = each.__name__ if inspect.ismodule(each) else getattr(each, "__module__", "")
            if str(name).startswith("widelimit.") and name not in found:
                found.add(name)
                if not hasattr(sys.modules[name], "__path__"):  # A package's names come and go.
                    waiting.append(name)
    files = (Path(inspect.getfile(sys.modules[name])) for name in sorted(found - {module}))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).digest()


class _CheckedFiles:
    """One file for each key. Its checksum covers the source's stamp, so stale code fails it too."""

    def __init__(self, folder: Path, name: str, stamp: Any) -> None:
        self.folder, self.name, self.stamp = folder, name, stamp

    def load(self, key: Any) -> Any:
        try:
            contents = self._path(key).read_bytes()
        except OSError:
            return None
        checksum, code = contents[:_CHECKSUM_BYTES], contents[_CHECKSUM_BYTES:]
        return pickle.loads(code) if checksum == self._checksum(key, code) else None

    def save(self, key: Any, data: Any) -> None:
        from numba.core.serialize import dumps

        code = dumps(data)
        with atomic_output(self._path(key), "wb") as stream:
            stream.write(self._checksum(key, code) + code)

    def _path(self, key: Any) -> Path:
        digest = hashlib.sha256(repr(key).encode()).hexdigest()
        return self.folder / f"{self.name}.{digest[:12]}.nbc"

    def _checksum(self, key: Any, code: bytes) -> bytes:
        return hashlib.sha256(repr((numba.__version__, self.stamp, key)).encode() + code).digest()
