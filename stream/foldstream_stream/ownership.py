"""Takes partitions over when the group assigns them, and lets them go."""

import asyncio
import logging
import shutil
import time
import uuid
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from aiokafka import TopicPartition
from aiokafka.errors import KafkaError

from foldstream.errors import FoldstreamError
from foldstream_stream import metrics
from foldstream_stream.committer import Committer
from foldstream_stream.faust_hooks.reader import Reader
from foldstream_stream.jobs import Job
from foldstream_stream.lanes import Lane
from foldstream_stream.observer import Observer
from foldstream_stream.records import Outbox, key_hash
from foldstream_stream.settings import Settings
from foldstream_stream.stages import Stage
from foldstream_stream.table import TablePartition
from foldstream_stream.topics import Topics, check_copartitioned
from foldstream_stream.transactions import Transactions
from foldstream_stream.watchdog import Watchdog, spawn

log = logging.getLogger(__name__)
_TAKEOVER = "its partitions to be taken over"


class _Revoked(Exception):
    """The assignment ended while it was being taken over."""


async def _each(steps: Iterable[Awaitable[None]]) -> None:
    """Lets all finish. One that was revoked does not hide another's failure, such as being fenced."""
    if errors := [error for error in await asyncio.gather(*steps, return_exceptions=True) if error]:
        raise min(errors, key=lambda error: isinstance(error, _Revoked))


@dataclass
class Ownership:
    settings: Settings
    topics: Topics
    stages: Sequence[Stage]
    """Scoring first, so that nothing is routed before the table has been found sound."""
    folder: Path
    watchdog: Watchdog
    reader: Callable[[], Reader]
    observer: Observer
    history: Mapping[str, bytes]

    def __post_init__(self) -> None:
        self.serving = False
        self._lanes: list[Lane] = []
        self._committer: Committer | None = None
        self._fenced: dict[str, asyncio.Task[None]] = {}
        self._takeover: asyncio.Task[None] | None = None
        self._revoking = asyncio.Lock()

    def assign(self, partitions: set[TopicPartition], generation: int) -> None:
        # In the background, so that a long recovery does not hold up the group.
        self._takeover = spawn(self._take_over(sorted(partitions), generation))

    async def revoke(self) -> None:
        """Commits in flight finish. Inference in flight is dropped."""
        async with self._revoking:
            self.serving = False
            for lane in self._lanes:
                lane.closed = True
            if self._takeover:
                # Awaited and not cancelled: a producer's start left in flight could fence the next owner.
                takeover, self._takeover = self._takeover, None
                await takeover
            for stage in self.stages:
                stage.lanes = []
                stage.wake()
            lanes, self._lanes = self._lanes, []
            if self._committer:
                committer, self._committer = self._committer, None
                await committer.close()
            for lane in lanes:
                if lane.table:
                    lane.table.store.close()

    async def _take_over(self, partitions: list[TopicPartition], generation: int) -> None:
        started = time.monotonic()
        # A new id each time, since the next owners will fence it while this worker may be serving again.
        transactions = self._transactions(uuid.uuid4().hex)
        committer = self._committer = Committer(
            transactions, self.topics.dead, self.watchdog, self._committed
        )
        self._fenced.clear()
        try:
            with self.watchdog.expecting(_TAKEOVER):
                # Before any claim names it: started after being fenced, it would write again.
                await transactions.start()
                for stage in self.stages:
                    owned = [each for each in partitions if each.topic == stage.topic]
                    await self._open_all(stage, owned, committer, generation)
        except _Revoked:
            return
        self.serving = True
        metrics.RECOVERY_SECONDS.set(time.monotonic() - started)
        served = (
            f"{stage.topic} {sorted(lane.source.partition for lane in stage.lanes)}" for stage in self.stages
        )
        log.info("Serving %s, after %.1f s.", " and ".join(served), time.monotonic() - started)

    async def _open_all(
        self, stage: Stage, partitions: list[TopicPartition], committer: Committer, generation: int
    ) -> None:
        topics, scoring = self.topics, stage is self.stages[0]
        if scoring and topics.changelog:
            count = max((each.partition + 1 for each in partitions), default=0)
            check_copartitioned(stage.topic, max(count, topics.changelog.partitions), topics.changelog)
            # A copy that is not kept up would go on holding erased users.
            for stale in set(self.folder.glob("rows-*")) - {self._store_folder(each) for each in partitions}:
                shutil.rmtree(stale, ignore_errors=True)
        metrics.LOST.labels(stage.topic)  # From zero, or the first loss would show as no increase.
        await self._confirm(generation)
        lanes = [Lane(source, stage.job, committer.submit) for source in partitions]
        self._lanes += lanes
        await _each(self._open(stage, lane, committer, generation) for lane in lanes)

    async def _open(self, stage: Stage, lane: Lane, committer: Committer, generation: int) -> None:
        """The order matters.

        1. Start the producer that is named after the partition. Nobody who came earlier can claim it now.
        2. Read which producer committed the partition's offset.
        3. Confirm membership. A worker that was frozen before this step must write nothing.
        4. Fence that producer, which settles its open transaction.
        5. Recover the rows. Nobody else can add to the changelog now.
        6. Read the offset again, once no transaction holds it. It is as far as those rows reach.
        7. Claim the partition: through the producer of step 1, commit that offset in the committer's name.
        """
        source = lane.source
        claim = self._transactions(f"{source.topic}:{source.partition}")
        await claim.start()
        try:
            _, writer = await self.reader().committed(source, settled=False)
            await self._confirm(generation)
            await self._fence(writer)
            if stage is self.stages[0] and (changelog := self.topics.changelog):
                folder = self._store_folder(source)
                lane.table = TablePartition(changelog, source.partition, self.topics.lineage, folder)
                await lane.table.recover(self.settings, self._recovering)
            outbox = Outbox(self.topics.dead)
            offset, _ = await self.reader().committed(source, settled=True)
            if offset is None:
                if lane.table:
                    outbox.rows[lane.table.changelog] = self._first_rows(lane.table)
                offset = await self.reader().first_offset(source)
            self._check_assigned()
            await committer.commit(outbox, {lane: offset}, claim)
        except _Revoked:
            await claim.close()
            raise
        await claim.close()
        self._check_assigned()
        lane.submitted = offset
        stage.lanes.append(lane)
        await self.reader().follow(lane, generation)
        stage.alive()

    async def _fence(self, writer: str) -> None:
        async def start_in_its_place() -> None:
            transactions = self._transactions(writer.removeprefix(prefix))
            await transactions.start()
            await transactions.close()

        # Offsets that another tool has set name no producer.
        if writer.startswith(prefix := f"{self.settings.group_id}:"):
            if writer not in self._fenced:
                self._fenced[writer] = spawn(start_in_its_place())
            await self._fenced[writer]

    def _first_rows(self, table: TablePartition) -> dict[str, bytes | None]:
        """A new partition's rows from --history."""
        if table.store.scan(b"", 1):
            raise FoldstreamError(
                f"The group {self.settings.group_id} has rows but no offsets. Kafka drops those of "
                "a group that is long idle. Reading from the start would count events twice. Set the "
                "group's offsets with kafka-consumer-groups, or start a new --group."
            )
        # With the user's own keys the partitioner is unknown, so each partition gets every row.
        routed, partition = self.topics.routed, table.changelog.partition
        return {
            user: row
            for user, row in self.history.items()
            if not routed or key_hash(user.encode()) % routed.partitions == partition
        }

    def _transactions(self, name: str) -> Transactions:
        written = (self.topics.output, self.topics.dead, self.topics.routed, self.topics.changelog)
        max_bytes = min(topic.max_bytes for topic in written if topic)
        return Transactions(self.settings, self.settings.group_id, name, max_bytes)

    def _committed(self, outbox: Outbox, jobs: set[Job]) -> None:
        metrics.count_commit(outbox.outcomes, outbox.timestamps)
        for scored in outbox.scored:
            self.observer.observe(scored)
        for stage in self.stages:
            if stage.job in jobs:
                stage.alive()

    async def _confirm(self, generation: int) -> None:
        while True:
            self._check_assigned()
            try:
                if await self.reader().is_member(generation):
                    return
            except KafkaError as error:
                log.warning("Cannot confirm membership of the group: %r", error)
            # Either the coordinator comes back, or the consumer learns that it is out and revokes.
            await asyncio.sleep(0.2)

    def _recovering(self, rows: int) -> None:
        self._check_assigned()
        self.watchdog.progress(_TAKEOVER)
        metrics.RECOVERED.inc(rows)

    def _check_assigned(self) -> None:
        if self._takeover is None:
            raise _Revoked

    def _store_folder(self, source: TopicPartition) -> Path:
        return self.folder / f"rows-{source.partition}"
