"""Sends work to a Dask cluster, so that data which many tasks need travels once.

Data that is scattered is lost with the worker that holds it. Here it is the result of a task
instead. The scheduler keeps the task, and runs it again if the result is lost; other workers fetch
the result from their peers. Everything travels as a pickle, cut into pieces below the size at which
Dask warns of a large graph. The scheduler never has to unpickle it.
"""

import collections
import functools
import importlib
import io
import itertools
import math
import pickle
import time
import uuid
from collections.abc import Callable, Generator, Iterable
from typing import Any, NamedTuple

import widelimit
from widelimit._support.errors import InputError

_PIECE_BYTES = 2**22  # Dask warns of graphs from 10 MB.
_WORTH_SHARING = 2**14  # Bytes. Less is cheaper to repeat in each task than to schedule.
_TASKS_PER_THREAD = 4  # Waiting, so that no worker idles while results travel.
_GATHERED_AT_ONCE = 32  # Finished results share one request.
_RECOUNT_SECONDS = 5  # Counting the workers is a request to the scheduler.


class _Packed(NamedTuple):
    pieces: list[Any]  # A whole pickle, or else futures of its pieces.
    futures: list[Any]  # Those within the value.

    @property
    def size(self) -> int:
        """The bytes that it adds to a graph."""
        return sum(len(piece) for piece in self.pieces if isinstance(piece, bytes))


def share(client: Any, value: Any) -> Any:
    """A future of `value`. In a later task or value, at any depth, it turns into the value."""
    return _submit(client, "shared", _portable(_unpack), *_pack(client, value))


class Sender:
    """Submits calls of one function."""

    def __init__(self, client: Any, function: Callable[[Any], Any], label: str) -> None:
        self._client, self._label = client, label
        self._function = _pack(client, function)
        if len(self._function.pieces) > 1 or self._function.size > _WORTH_SHARING:
            shared = _submit(client, "shared", _portable(_unpack), *self._function)
            self._function = _pack(client, shared)

    def submit(self, tasks: Iterable[Any]) -> list[Any]:
        """A future for each task. They go in few graphs, since the scheduler pays for each."""
        futures, batch, size = [], [], 0
        for task in tasks:
            batch.append(packed := _pack(self._client, task))
            size += self._function.size + packed.size
            if size >= _PIECE_BYTES:
                futures += self._send(batch)
                batch, size = [], 0
        return futures + self._send(batch)

    def _send(self, batch: list[_Packed]) -> list[Any]:
        if not batch:
            return []
        arguments = zip(*((*self._function, *task) for task in batch), strict=True)
        keys = [_key(self._label) for _ in batch]
        return self._client.map(_portable(_call), *arguments, key=keys, pure=False)


def map_in_order(
    client: Any, function: Callable[[Any], Any], tasks: Iterable[Any], label: str, backlog: int
) -> Generator[Any]:
    """`function(task)` for each task. The `backlog` grows with the cluster, as workers join it."""
    sender, tasks = Sender(client, function, label), iter(tasks)
    pending: collections.deque[Any] = collections.deque()
    counted, threads = -math.inf, 0
    try:
        while True:
            if time.monotonic() - counted > _RECOUNT_SECONDS:
                counted, threads = time.monotonic(), sum(client.nthreads().values())
            room = max(backlog, _TASKS_PER_THREAD * threads) - len(pending)
            pending.extend(sender.submit(itertools.islice(tasks, max(0, room))))
            if not pending:
                return
            first = list(itertools.islice(pending, _GATHERED_AT_ONCE))
            ready = list(itertools.takewhile(lambda each: each.status == "finished", first))
            for outcome in client.gather(ready) if ready else [pending[0].result()]:
                pending.popleft()
                yield outcome
    except ImportError as error:
        raise InputError(
            f"A Dask worker cannot import the code that it was sent ({error}). Start the workers "
            "with this version of widelimit, and with your own code, and PyTorch if it is used, "
            "on their PYTHONPATH."
        ) from error
    finally:
        if pending:
            client.cancel(list(pending))


def _submit(client: Any, label: str, function: Callable[..., Any], *arguments: Any) -> Any:
    return client.submit(function, *arguments, key=_key(label), pure=False)


def _key(label: str) -> str:
    """Dask learns how long tasks take for each prefix. Given a key, it hashes no arguments."""
    return f"widelimit-{label.lower().replace(' ', '-')}-{uuid.uuid4().hex}"


def _pack(client: Any, value: Any) -> _Packed:
    stream = io.BytesIO()
    pickler = _pickler()(stream)
    pickler.dump(value)
    if stream.tell() <= _PIECE_BYTES:
        return _Packed([stream.getvalue()], pickler.futures)
    stream.seek(0)
    pieces = iter(lambda: stream.read(_PIECE_BYTES), b"")
    return _Packed([_submit(client, "piece", bytes, each) for each in pieces], pickler.futures)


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


def _portable(function: Callable[..., Any]) -> Callable[..., Any]:
    """A stand-in for a function of this module. It pickles by value, so any worker can load it.

    A worker that cannot unpickle its task reports nothing, and the run would wait for ever.
    """
    module, name, sender = __name__, function.__name__, widelimit.__version__

    def call(*arguments: Any) -> Any:
        if (version := importlib.import_module("widelimit").__version__) != sender:
            raise ImportError(f"it has widelimit {version}, not {sender}")
        return getattr(importlib.import_module(module), name)(*arguments)

    return call


def _unpack(pieces: list[bytes], results: list[Any]) -> Any:
    unpickler = _Unpickler(io.BytesIO(b"".join(pieces)))
    unpickler.results = results
    try:
        return unpickler.load()
    except AttributeError as error:  # The module is there, without the function or class.
        raise ImportError(str(error)) from error


def _call(pieces: list[bytes], results: list[Any], *task: list[Any]) -> Any:
    return _unpack(pieces, results)(_unpack(*task))
