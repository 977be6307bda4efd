"""The connection that --scheduler asks for."""

import contextlib
import logging
from collections.abc import Iterator
from concurrent.futures import CancelledError
from typing import Any

from widelimit._cli.terminal import notice
from widelimit._support.errors import InputError, ResourceError, WidelimitError, import_extra

_CONNECT_SECONDS = 10


@contextlib.contextmanager
def connected(address: str | None) -> Iterator[Any]:
    """A Dask client, or None without an address."""
    if address is None:
        yield None
        return
    distributed = import_extra("distributed", "dask")
    with contextlib.ExitStack() as stack:
        # Dask's loggers print a traceback for each failure that the client also raises.
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable()
        try:
            client = distributed.Client(address, timeout=_CONNECT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise InputError(
                f"No Dask scheduler answers at {address} ({error}). Start one with: dask scheduler"
            ) from error
        stack.enter_context(client)
        try:
            if not client.nthreads():
                notice(
                    f"Waiting for a worker. Start one with: dask worker {client.scheduler.address}"
                )
            yield client
        except WidelimitError:
            raise
        except distributed.KilledWorker as error:
            raise ResourceError(
                "One task ended every Dask worker that tried it. Their logs say why; most often "
                "they ran out of memory."
            ) from error
        except Exception as error:
            # Dask raises one of several errors, depending on the call that meets the loss.
            if client.status == "running" and not isinstance(error, CancelledError):
                raise
            raise InputError(
                f"Lost the Dask scheduler at {address}. Start it again, and repeat the command."
            ) from error
