"""Finishes the work of all a worker's lanes, and commits it in one transaction at a time."""

import asyncio
import itertools
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence

from foldstream.errors import FoldstreamError
from foldstream_stream import metrics
from foldstream_stream.jobs import Job, Work
from foldstream_stream.lanes import Lane, Part
from foldstream_stream.parsing import Parsed
from foldstream_stream.records import Outbox
from foldstream_stream.topics import Topic
from foldstream_stream.transactions import Transactions
from foldstream_stream.watchdog import Watchdog, spawn

Prepared = tuple[Part, Parsed]
# A transaction begun before the broker has written the last one's markers is put off for 20 ms.
_MARKER_SECONDS = 0.004


class Committer:
    """A transaction costs milliseconds however little it holds, so the lanes share each one."""

    def __init__(
        self,
        transactions: Transactions,
        dead: Topic,
        watchdog: Watchdog,
        on_commit: Callable[[Outbox, set[Job]], None],
    ) -> None:
        self.transactions = transactions
        self._dead, self._watchdog, self._on_commit = dead, watchdog, on_commit
        self._waiting: list[Prepared] = []
        self._committing: asyncio.Task[None] | None = None

    def submit(self, part: Part, parsed: Parsed) -> None:
        """Work for a closed lane is dropped. It was not committed, so the next owner does it."""
        lane = part.lane
        if lane.closed:
            return
        if part.start != lane.submitted:
            raise FoldstreamError(f"{lane.source} went from offset {lane.submitted} to {part.start}.")
        lane.submitted = part.end
        lane.unprepared -= len(part.records)
        self._waiting.append((part, parsed))
        if self._committing is None:
            self._committing = spawn(self._commit_waiting())

    async def commit(self, outbox: Outbox, offsets: Mapping[Lane, int], through: Transactions) -> None:
        """Each offset names this committer's producer, so that the next owner knows whom to fence."""
        tables = [lane.table for lane in offsets if lane.table and outbox.rows.get(lane.table.changelog)]
        for table in tables:
            outbox.records[table.changelog] = table.changes(outbox.rows[table.changelog])
        # aiokafka retries for ever, so the deadline is the watchdog's.
        with self._watchdog.expecting(f"a commit by {through.id}"):
            reached = {lane.source: (offset, self.transactions.id) for lane, offset in offsets.items()}
            ends = await through.commit(outbox.records, reached)
        for table in tables:
            table.apply(outbox.records[table.changelog], ends[table.changelog])
        for lane, offset in offsets.items():
            lane.committed = offset

    async def close(self) -> None:
        """Once the lanes are closed. A commit in flight finishes."""
        if self._committing:
            await asyncio.shield(self._committing)
        await self.transactions.close()

    async def _commit_waiting(self) -> None:
        # Whatever arrives during one transaction joins the next, so batches grow with the load.
        while self._waiting and not self._waiting[0][0].lane.closed:
            _, alike = next(itertools.groupby(self._waiting, key=lambda waiting: waiting[1].model))
            batch, outbox = list(alike), Outbox(self._dead)
            del self._waiting[: len(batch)]
            for job, work in _by_job(batch).items():
                with metrics.STAGE_SECONDS.labels(job.name).time():
                    job.finish(work, outbox)
            for _, parsed in batch:
                for record, reason in parsed.rejected:
                    outbox.dead_letter(record, reason)
            with metrics.STAGE_SECONDS.labels("commit").time():
                await self.commit(outbox, {part.lane: part.end for part, _ in batch}, self.transactions)
            for part, _ in batch:
                part.lane.uncommitted -= len(part.records)
            self._on_commit(outbox, {part.lane.job for part, _ in batch})
            await asyncio.sleep(_MARKER_SECONDS)
        self._committing = None


def _by_job(batch: Sequence[Prepared]) -> dict[Job, list[Work]]:
    work = defaultdict(list)
    for part, parsed in batch:
        work[part.lane.job].append(Work(parsed, part.lane.table))
    return work
