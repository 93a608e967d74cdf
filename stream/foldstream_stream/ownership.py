"""Takes partitions over when the group assigns them, and lets them go."""

import asyncio
import logging
import shutil
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from aiokafka import TopicPartition
from aiokafka.errors import KafkaError

from foldstream.errors import FoldstreamError
from foldstream_stream import metrics
from foldstream_stream.faust_hooks.reader import Reader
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
            await asyncio.gather(*(lane.close() for lane in lanes))

    async def _take_over(self, partitions: list[TopicPartition], generation: int) -> None:
        started = time.monotonic()
        try:
            with self.watchdog.expecting(_TAKEOVER):
                for stage in self.stages:
                    await self._open_all(stage, [p for p in partitions if p.topic == stage.topic], generation)
        except _Revoked:
            return
        self.serving = True
        metrics.RECOVERY_SECONDS.set(time.monotonic() - started)
        owned = (
            f"{stage.topic} {sorted(lane.source.partition for lane in stage.lanes)}" for stage in self.stages
        )
        log.info("Serving %s, after %.1f s.", " and ".join(owned), time.monotonic() - started)

    async def _open_all(self, stage: Stage, partitions: list[TopicPartition], generation: int) -> None:
        topics, scoring = self.topics, stage is self.stages[0]
        if scoring and topics.changelog:
            count = max((each.partition + 1 for each in partitions), default=0)
            check_copartitioned(stage.topic, max(count, topics.changelog.partitions), topics.changelog)
            # A copy that is not kept up would go on holding erased users.
            for stale in set(self.folder.glob("rows-*")) - {self._store_folder(each) for each in partitions}:
                shutil.rmtree(stale, ignore_errors=True)
        metrics.LOST.labels(stage.topic)  # From zero, or the first loss would show as no increase.
        await self._confirm(generation)
        written = (topics.output, topics.dead, topics.routed, topics.changelog)
        max_bytes = min(topic.max_bytes for topic in written if topic)

        def committed(outbox: Outbox) -> None:
            metrics.count_commit(outbox.outcomes, outbox.timestamps)
            for scored in outbox.scored:
                self.observer.observe(scored)
            stage.alive()

        lanes = []
        for source in partitions:
            transactions = Transactions(self.settings, self.settings.group_id, source, max_bytes)
            lanes.append(Lane(source, stage.job, transactions, topics.dead, self.watchdog, committed))
        self._lanes += lanes
        opening = (self._open(stage, lane, generation, with_table=scoring) for lane in lanes)
        for outcome in await asyncio.gather(*opening, return_exceptions=True):
            if outcome:
                raise outcome

    async def _open(self, stage: Stage, lane: Lane, generation: int, *, with_table: bool) -> None:
        """The order matters.

        1. Start the producer. That fences the last owner, and settles its open transaction.
        2. Confirm membership. A worker that was frozen before step 1 has just fenced the rightful owner,
           and must write nothing.
        3. Recover the rows. Nobody else can add to the changelog now.
        4. Read the committed offset, which is as far as those rows reach.
        """
        await lane.transactions.start()
        await self._confirm(generation)
        if with_table and (changelog := self.topics.changelog):
            folder = self._store_folder(lane.source)
            lane.table = TablePartition(changelog, lane.source.partition, self.topics.lineage, folder)
            await lane.table.recover(self.settings, self._recovering)
        offset = await self.reader().committed(lane.source)
        if offset is None:
            offset = await self._begin(lane)
        self._check_assigned()
        lane.committed = lane.submitted = offset
        stage.lanes.append(lane)
        await self.reader().follow(lane, generation)
        stage.alive()

    async def _begin(self, lane: Lane) -> int:
        """A partition's first commit: its first offset, and its rows from --history."""
        outbox = Outbox(self.topics.dead)
        if lane.table:
            if lane.table.store.scan(b"", 1):
                raise FoldstreamError(
                    f"The group {self.settings.group_id} has rows but no offsets. Kafka drops those of "
                    "a group that is long idle. Reading from the start would count events twice. Set the "
                    "group's offsets with kafka-consumer-groups, or start a new --group."
                )
            # With the user's own keys the partitioner is unknown, so each partition gets every row.
            routed, partition = self.topics.routed, lane.source.partition
            for user, row in self.history.items():
                if not routed or key_hash(user.encode()) % routed.partitions == partition:
                    outbox.rows[user] = row
        offset = await self.reader().first_offset(lane.source)
        self._check_assigned()
        await lane.commit(outbox, offset)
        return offset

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
