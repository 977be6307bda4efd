"""The one way in which loops are compiled, and kept on disk.

numba's own files have no checksum, so it would run damaged machine code. It also writes its index
before the code, so a full disk can leave the index pointing at the code of an older source. Our
files replace those, and one that is damaged or cannot be written costs only a compilation. They go
through private names of numba, so a change in any of those costs the cache.
"""

import contextlib
import functools
import gc
import hashlib
import inspect
import pickle
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba import extending

from widelimit._support.checks import Array
from widelimit._support.files import atomic_output

Loop = TypeVar("Loop", bound=Callable[..., Any])

# Serial loops that release the GIL survive threads and forks; numba's parallel ones do not.
# Of fastmath, only fused multiply-add is allowed.
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "fastmath": {"contract"}}
_OPTIONS["no_cfunc_wrapper"] = True  # No loop is called from C, and that entry is slow to compile.
CACHE_LINE = 8  # Entries.
_CHECKSUM_BYTES = hashlib.sha256().digest_size


def compiled(loop: Loop) -> Loop:
    """Compile on first call, and cache on disk where there is a place to write."""
    return _cached(loop, _OPTIONS)


def compiled_sums(loop: Loop) -> Loop:
    """As `compiled`, for a loop whose sums may be reordered so that they vectorise."""
    return _cached(loop, _OPTIONS | {"fastmath": {"contract", "reassoc"}})


class _FormulaCompiler(numba.core.compiler.Compiler):
    """Spares each loop the test of whether its arrays overlap, which short loops feel."""

    def define_pipelines(self) -> Any:
        self.state.flags.noalias = True
        return super().define_pipelines()


class _PartCompiler(numba.core.compiler.Compiler):
    """Leaves a part's optimisation and machine code to the loop that calls it.

    numba would do both twice, and run the worse copy until the loop is loaded from disk.
    """

    def define_pipelines(self) -> Any:
        library = self.state.targetctx.codegen().create_library(self.state.func_id.func_qualname)
        if hasattr(library, "_shared_module"):
            library._optimize_final_module = functools.partial(_only_for_linking, library)
            self.state.library = library
        return super().define_pipelines()


def _only_for_linking(library: Any) -> None:
    """Callers get a copy of the functions, and LLVM is told to emit no code for the originals."""
    library._shared_module = library._final_module.clone()
    modules = library._final_module, library._shared_module
    for own, shared in zip(*(module.functions for module in modules), strict=True):
        if not own.is_declaration and own.linkage.name in ("external", "linkonce_odr"):
            own.linkage, shared.linkage = "available_externally", "linkonce_odr"


def inlined(formula: Loop) -> Loop:
    """A formula that compiled loops absorb, and still vectorise. Python can run it too.

    What it writes through one argument, it must not reach through another.
    """
    options = _OPTIONS | {"forceinline": True, "pipeline_class": _FormulaCompiler}
    return cast(Loop, extending.register_jitable(**options)(formula))


def subroutine(part: Loop) -> Loop:
    """A part of a long loop. It compiles sooner than a loop that Python can call."""
    return cast(Loop, extending.register_jitable(pipeline_class=_PartCompiler, **_OPTIONS)(part))


def at(values: Any, index: int) -> float:
    """An entry of a row. A number stands for a row that repeats it."""
    return values if isinstance(values, float) else values[index]


@extending.overload(at, jit_options={"forceinline": True})
def _(values, index):  # type: ignore[no-untyped-def]  # numba compares the signatures.
    if isinstance(values, numba.types.Float):
        return lambda values, index: values
    return lambda values, index: values[index]


@extending.intrinsic
def stretch(_context: Any, array: Any, start: Any, length: Any) -> Any:
    """`array.ravel()[start:][:length]`, which is valid while the caller of the loop holds `array`.

    A slice would clip its ends and count references, which makes convolutions four times as slow.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        try:
            return _uncounted_view(context, builder, signature, arguments)
        except (AttributeError, ImportError, TypeError):  # numba has changed its internals.
            return context.compile_internal(builder, _slice, signature, arguments)

    if array.layout != "C":
        return None
    return array.copy(ndim=1)(array, numba.intp, numba.intp), generate


def _uncounted_view(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    whole = context.make_array(signature.args[0])(context, builder, arguments[0])
    first, count = arguments[1:]
    if context.enable_boundscheck:
        from numba.core.cgutils import do_boundscheck

        last, size = builder.sub(builder.add(first, count), count.type(1)), whole.nitems
        with builder.if_then(builder.icmp_signed("!=", count, count.type(0))):
            for index in (first, last):
                do_boundscheck(context, builder, index, size)
    view = context.make_array(signature.return_type)(context, builder)
    data, size = builder.gep(whole.data, [first]), whole.itemsize
    context.populate_array(
        view, data=data, shape=[count], strides=[size], itemsize=size, meminfo=None
    )
    return view._getvalue()


@inlined
def fill(out: Array, value: float) -> None:
    for j in range(len(out)):
        out[j] = value


@inlined
def copy(out: Array, values: Array) -> None:
    for j in range(len(out)):
        out[j] = values[j]


def aligned_rows(count: int, length: int) -> Array:
    """Rows of zeros that start on cache lines, and not all in the same set of the cache."""
    length += -length % CACHE_LINE + 5 * CACHE_LINE
    flat = np.zeros(count * length + CACHE_LINE)
    return flat[-flat.ctypes.data // 8 % CACHE_LINE :][: count * length].reshape(count, length)


@extending.intrinsic
def borrowed(_context: Any, arrays: Any) -> Any:
    """A tuple of arrays whose rows count no references. The caller or a later line must hold them.

    Counting costs a light loop a fifth of its time, and more where two threads count in one table.
    """

    def uncounted(context: Any, builder: Any, kind: Any, value: Any) -> Any:
        if isinstance(kind, numba.types.Array):
            view = context.make_array(kind)(context, builder, value)
            view.meminfo = view.meminfo.type(None)
            return view._getvalue()
        parts = [(each, builder.extract_value(value, place)) for place, each in enumerate(kind)]
        return context.make_tuple(builder, kind, [uncounted(context, builder, *p) for p in parts])

    return arrays(arrays), lambda context, builder, _, args: uncounted(
        context, builder, arrays, *args
    )


def _slice(array: Any, start: int, length: int) -> Any:
    return array.ravel()[start : start + length]


def _cached(loop: Loop, options: dict[str, Any]) -> Loop:
    dispatcher = numba.njit(**options)(loop)
    dispatcher.compile = _without_collection()(dispatcher.compile)
    with contextlib.suppress(Exception):  # numba's internals changed, or no folder is writable.
        dispatcher._cache = _Dispensable(_checked_cache(loop), dispatcher._cache)
    return cast(Loop, dispatcher)


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """The compiler makes so many objects that looking for garbage takes a seventh of its time."""
    with contextlib.ExitStack() as restore:
        if gc.isenabled():
            restore.callback(gc.enable)
            gc.disable()
        yield


def _checked_cache(loop: Callable[..., Any]) -> Any:
    """numba chooses the folder and the keys, and `_CheckedFiles` stores the code."""
    from numba.core.caching import FunctionCache
    from numba.core.runtime import rtsys

    cache: Any = FunctionCache(loop)
    stamp = cache._impl.locator.get_source_stamp(), _imported_source(loop.__module__)
    del cache._cache_file  # Were it renamed, numba would go on with its own, unchecked files.
    cache._cache_file = _CheckedFiles(Path(cache.cache_path), cache._impl.filename_base, stamp)

    def load(signature: Any, context: Any) -> Any:
        """Stored code needs only numba's runtime. numba would set up its whole compiler first."""
        rtsys.initialize(context)
        return cache._load_overload(signature, context)

    cache.load_overload = load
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
