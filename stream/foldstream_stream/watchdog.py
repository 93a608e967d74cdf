"""A worker that cannot go on must end. Faust would leave it alive and consuming nothing."""

import asyncio
import logging
import os
import threading
import time
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from aiokafka.errors import InvalidProducerEpoch, KafkaError, ProducerFenced

from foldstream.errors import FoldstreamError

log = logging.getLogger(__name__)
# The event loop holds tasks only weakly.
_tasks: set[asyncio.Task[None]] = set()


def fail(error: BaseException) -> NoReturn:
    """Ends the process at once. What is not committed is done again by the partition's next owner."""
    if isinstance(error, FoldstreamError):
        log.error("Error: %s", error)
    elif isinstance(error, ProducerFenced | InvalidProducerEpoch):
        log.error("Error: fenced. Another worker has taken over a partition, or a transaction timed out.")
    elif isinstance(error, KafkaError):
        log.error("Error: Kafka failed with %r.", error.__cause__ or error)
    else:
        log.error("Error: unexpected failure.", exc_info=error)
    os._exit(1)


def spawn(work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
    """A background task whose failure ends the process."""

    def finished(task: asyncio.Task[None]) -> None:
        _tasks.discard(task)
        try:
            task.result()
        except BaseException as error:
            # A CancelledError that nobody asked for is a library's own, and has ended the work all the same.
            if not (task.cancelled() and task.cancelling()):
                fail(error)

    task = asyncio.create_task(work)
    task.add_done_callback(finished)
    _tasks.add(task)
    return task


class Watchdog:
    """Knows what the worker waits for. It has its own thread, so a blocked event loop cannot silence it."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._since: dict[str, float] = {}
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    def progress(self, awaited: str) -> None:
        """From now on, this must be called again within the timeout."""
        self._since[awaited] = time.monotonic()

    @contextmanager
    def expecting(self, awaited: str) -> Iterator[None]:
        self.progress(awaited)
        try:
            yield
        finally:
            del self._since[awaited]

    def complaint(self, share: float = 0.5) -> str | None:
        """What has been awaited for more than this share of the timeout."""
        for awaited, since in self._since.copy().items():
            if (waited := time.monotonic() - since) > share * self._timeout:
                return f"stalled for {waited:.0f} s, waiting for {awaited}"
        return None

    def _watch(self) -> None:
        while not (complaint := self.complaint(1.0)):
            time.sleep(0.5)
        fail(FoldstreamError(f"{complaint}."))
