"""Sends work to a Dask cluster, so that data which many tasks need travels once.

Data that is scattered is lost with the worker that holds it. Here it is the result of a task
instead. The scheduler keeps the task, and runs it again if the result is lost; other workers fetch
the result from their peers. Everything travels as a pickle, cut into pieces below the size at which
Dask warns of a large graph. The scheduler never has to unpickle it.
"""

import functools
import io
import math
import pickle
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from widelimit._support.errors import InputError

_PIECE_BYTES = 2**22
_WORTH_SHARING = 2**14  # Bytes. Less is cheaper to repeat in each task than to schedule.
_TASKS_PER_THREAD = 4
_RECOUNT_SECONDS = 5


def share(client: Any, value: Any) -> Any:
    """A future of `value`. In a later task or value, at any depth, it turns into the value."""
    return _submit(client, "shared", _unpack, *_pack(client, value))


def submit_each(
    client: Any, function: Callable[[Any], Any], tasks: Iterable[Any], label: str
) -> Iterator[Any]:
    """A future of `function(task)` for each task, submitted when it is asked for."""
    packed = pieces, _ = _pack(client, function)
    if len(pieces) > 1 or len(pieces[0]) > _WORTH_SHARING:
        packed = _pack(client, _submit(client, "shared", _unpack, *packed))
    del pieces
    for task in tasks:
        yield _submit(client, label, _call, *packed, *_pack(client, task))


def backlog(client: Any, least: int) -> Callable[[], int]:
    """A function that says how many tasks keep the cluster busy, also as workers join it."""
    counted, threads = -math.inf, 0

    def tasks() -> int:
        nonlocal counted, threads
        if time.monotonic() - counted > _RECOUNT_SECONDS:
            counted, threads = time.monotonic(), sum(client.nthreads().values())
        return max(least, _TASKS_PER_THREAD * threads)

    return tasks


def _submit(client: Any, label: str, function: Callable[..., Any], *arguments: Any) -> Any:
    # Dask learns how long tasks take for each prefix. Given a key, it hashes no arguments.
    key = f"widelimit-{label.lower().replace(' ', '-')}-{uuid.uuid4().hex}"
    return client.submit(function, *arguments, key=key, pure=False)


def _pack(client: Any, value: Any) -> tuple[list[Any], list[Any]]:
    """The pickle of `value`, whole or as futures of its pieces, and the futures within `value`."""
    stream = io.BytesIO()
    pickler = _pickler()(stream)
    pickler.dump(value)
    futures = pickler.futures
    if stream.tell() <= _PIECE_BYTES:
        return [stream.getvalue()], futures
    stream.seek(0)
    pieces = iter(lambda: stream.read(_PIECE_BYTES), b"")
    return [_submit(client, "piece", bytes, piece) for piece in pieces], futures


@functools.cache
def _pickler() -> type:
    import cloudpickle
    from distributed import Future

    class Pickler(cloudpickle.Pickler):
        """Writes each future's place in `futures`, which Dask replaces by their results."""

        def __init__(self, stream: io.BytesIO) -> None:
            super().__init__(stream)
            self.futures: list[Any] = []

        def persistent_id(self, item: Any) -> int | None:
            if not isinstance(item, Future):
                return None
            self.futures.append(item)
            return len(self.futures) - 1

    return Pickler


class _Unpickler(pickle.Unpickler):
    results: list[Any]

    def persistent_load(self, place: int) -> Any:
        return self.results[place]


def _unpack(pieces: list[bytes], results: list[Any]) -> Any:
    unpickler = _Unpickler(io.BytesIO(b"".join(pieces)))
    unpickler.results = results
    try:
        return unpickler.load()
    except (ImportError, AttributeError) as error:
        raise InputError(
            f"A Dask worker cannot import the code that it was sent ({error}). Start the workers "
            "with this version of widelimit, and with your own code, and PyTorch if it is used, "
            "on their PYTHONPATH."
        ) from error


def _call(pieces: list[bytes], results: list[Any], *task: list[Any]) -> Any:
    return _unpack(pieces, results)(_unpack(*task))
