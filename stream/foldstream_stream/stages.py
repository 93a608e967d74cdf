"""A stage runs one job over one topic, and decides when and how much of it to fetch."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Sequence
from concurrent.futures import ThreadPoolExecutor

from foldstream_stream import metrics
from foldstream_stream.jobs import Job, Scoring, read_joined
from foldstream_stream.lanes import Lane, Part
from foldstream_stream.parsing import Parsed
from foldstream_stream.watchdog import Watchdog, fail, spawn

# A batch is sized to take about this long, which bounds a shutdown and the work lost to a rebalance.
_BATCH_SECONDS = 1.0
_SMALLEST_LIMIT, _LARGEST_LIMIT = 16, 4096
_BATCHES_IN_FLIGHT = 3


class Stage:
    def __init__(self, job: Job, watchdog: Watchdog) -> None:
        self.job, self.topic = job, job.source.name
        self.lanes: list[Lane] = []
        """Those that are being served."""
        self.limit = _SMALLEST_LIMIT
        """The most records in the next batch."""
        self.stopping = False
        self._watchdog = watchdog
        self._changed = asyncio.Event()
        self._latest = 0
        self._in_order = asyncio.Lock()
        self._executor = ThreadPoolExecutor(1, job.name)

    async def room(self) -> None:
        """Waits until another batch should be fetched. This is what bounds memory."""
        # One batch waits behind the one being prepared, so that the encoder never waits for this loop.
        while (
            self.stopping
            or not self.lanes
            or sum(lane.unprepared for lane in self.lanes) > self._latest
            or sum(lane.uncommitted for lane in self.lanes) >= _BATCHES_IN_FLIGHT * self.limit
        ):
            await self._change()

    def admit(self, batch: Sequence[Part]) -> None:
        for part in batch:
            part.lane.unprepared += len(part.records)
            part.lane.uncommitted += len(part.records)
        self._latest = sum(len(part.records) for part in batch) or self._latest

    async def agent(self, batches: AsyncIterator[Sequence[Part]]) -> None:
        try:
            async for batch in batches:
                live = [part for part in batch if not part.lane.closed]
                preparing = self._executor.submit(self._prepare, live)
                spawn(self._submit(live, asyncio.wrap_future(preparing)))
        except Exception as error:  # Faust would restart the agent and carry on without this batch.
            fail(error)

    async def drain(self) -> None:
        """Fetches no more, and waits until what was fetched is committed."""
        self.stopping = True
        while any(lane.uncommitted for lane in self.lanes):
            await self._change()

    def wake(self) -> None:
        self._changed.set()

    def alive(self) -> None:
        self._watchdog.progress(f"records of {self.topic}")
        self.wake()

    async def _change(self) -> None:
        self._changed.clear()
        await self._changed.wait()

    def _prepare(self, batch: Sequence[Part]) -> tuple[list[Parsed], float]:
        """Timed in the job's thread, since the loop may come to a batch long after it is ready."""
        started = time.monotonic()
        return self.job.prepare([part.records for part in batch]), time.monotonic() - started

    async def _submit(self, batch: Sequence[Part], preparing: Awaitable[tuple[list[Parsed], float]]) -> None:
        async with self._in_order:
            prepared, seconds = await preparing
            ready = time.monotonic()
            if self.job.name == Scoring.name and any(parsed.model.manifest.joining for parsed in prepared):
                await self._read_joined([part.lane for part in batch], prepared)
            for part, parsed in zip(batch, prepared, strict=True):
                part.lane.submit(part, parsed)
        self._resize(sum(len(part.records) for part in batch), seconds + time.monotonic() - ready)
        self.wake()

    def _resize(self, count: int, seconds: float) -> None:
        metrics.BATCH_SIZE.labels(self.job.name).observe(count)
        if count >= self.limit or seconds > _BATCH_SECONDS:
            fitting = int(count * _BATCH_SECONDS / seconds)
            self.limit = max(_SMALLEST_LIMIT, min(fitting, 4 * self.limit, _LARGEST_LIMIT))

    async def _read_joined(self, lanes: Sequence[Lane], prepared: Sequence[Parsed]) -> None:
        """These texts come partly from the rows, so the batches before must have been committed."""
        while any(lane.uncommitted > lane.unprepared and not lane.closed for lane in lanes):
            await self._change()
        rows = [
            lane.table.rows_of(parsed.users()) if lane.table and not lane.closed else {}
            for lane, parsed in zip(lanes, prepared, strict=True)
        ]
        await asyncio.get_running_loop().run_in_executor(self._executor, read_joined, prepared, rows)
