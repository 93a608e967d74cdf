"""A lane is one owned partition: its producer, its rows, and the work that waits to be committed."""

import asyncio
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from aiokafka import TopicPartition

from foldstream.errors import FoldstreamError
from foldstream_stream import metrics
from foldstream_stream.jobs import Job
from foldstream_stream.parsing import Parsed
from foldstream_stream.records import Outbox
from foldstream_stream.table import TablePartition
from foldstream_stream.topics import Topic
from foldstream_stream.transactions import Transactions
from foldstream_stream.watchdog import Watchdog, spawn


class Part(NamedTuple):
    """What one fetch brought from one partition: offsets `start` up to `end`, markers included."""

    lane: "Lane"
    records: Sequence[Any]
    start: int
    end: int


class Lane:
    def __init__(
        self,
        source: TopicPartition,
        job: Job,
        transactions: Transactions,
        dead: Topic,
        watchdog: Watchdog,
        on_commit: Callable[[Outbox], None],
    ) -> None:
        self.source, self.transactions = source, transactions
        self.table: TablePartition | None = None
        self.committed = self.submitted = 0
        """Offsets."""
        self.unprepared = self.uncommitted = 0
        """Counts of fetched records."""
        self.closed = False
        self._job, self._dead, self._watchdog, self._on_commit = job, dead, watchdog, on_commit
        self._waiting: list[tuple[int, int, Parsed]] = []
        self._committing: asyncio.Task[None] | None = None

    def submit(self, part: Part, parsed: Parsed) -> None:
        """Work for a closed lane is dropped. It was not committed, so the next owner does it."""
        if self.closed:
            return
        if part.start != self.submitted:
            raise FoldstreamError(f"{self.source} went from offset {self.submitted} to {part.start}.")
        self.submitted = part.end
        self.unprepared -= len(part.records)
        self._waiting.append((len(part.records), part.end, parsed))
        if self._committing is None:
            self._committing = spawn(self._commit_waiting())

    async def commit(self, outbox: Outbox, offset: int) -> None:
        changes = self.table.changes(outbox.rows) if self.table else []
        if self.table and changes:
            outbox.records[self.table.changelog] = changes
        # aiokafka retries for ever, so the deadline is the watchdog's.
        with self._watchdog.expecting(f"a commit for {self.source.topic}, partition {self.source.partition}"):
            ends = await self.transactions.commit(outbox.records, offset)
        if self.table and changes:
            self.table.apply(changes, ends[self.table.changelog])
        self.committed = offset

    async def idle(self) -> None:
        if self._committing:
            await asyncio.shield(self._committing)

    async def close(self) -> None:
        self.closed = True
        await self.idle()
        await self.transactions.close()
        if self.table:
            self.table.store.close()

    async def _commit_waiting(self) -> None:
        # Whatever arrives during one transaction joins the next, so batches grow with the load.
        while self._waiting and not self.closed:
            _, alike = next(itertools.groupby(self._waiting, key=lambda waiting: waiting[2].model))
            counts, ends, parts = zip(*alike, strict=True)
            del self._waiting[: len(parts)]
            parsed, outbox = Parsed.join(parts), Outbox(self._dead)
            with metrics.STAGE_SECONDS.labels(self._job.name).time():
                for record, reason in parsed.rejected:
                    outbox.dead_letter(record, reason)
                self._job.finish(parsed, self.table, outbox)
            with metrics.STAGE_SECONDS.labels("commit").time():
                await self.commit(outbox, ends[-1])
            self.uncommitted -= sum(counts)
            self._on_commit(outbox)
        self._committing = None
