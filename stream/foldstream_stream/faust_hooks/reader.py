"""Faust's consumer thread, reading committed records a batch at a time."""

import asyncio
import functools
import logging
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from typing import Any, Concatenate, ParamSpec, TypeVar

from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.coordinator.assignors.range import RangePartitionAssignor
from aiokafka.errors import NoError, OffsetOutOfRangeError, RebalanceInProgressError, for_code
from aiokafka.protocol.group import HeartbeatRequest
from faust.transport.drivers.aiokafka import AIOKafkaConsumerThread

from foldstream.errors import FoldstreamError
from foldstream_stream import clients, metrics
from foldstream_stream.faust_hooks import offsets
from foldstream_stream.faust_hooks.pacing import paced
from foldstream_stream.lanes import Lane, Part

log = logging.getLogger(__name__)
P = ParamSpec("P")
T = TypeVar("T")
_NEVER_MS = 2**31 - 1


def _in_thread(
    method: Callable[Concatenate["Reader", P], Coroutine[Any, Any, T]],
) -> Callable[Concatenate["Reader", P], Awaitable[T]]:
    """Faust's `call_thread` has a queue with two workers, which two long polls would block."""

    @functools.wraps(method)
    def call(self: "Reader", /, *args: P.args, **kwargs: P.kwargs) -> Awaitable[T]:
        return asyncio.wrap_future(
            asyncio.run_coroutine_threadsafe(method(self, *args, **kwargs), self.thread_loop)
        )

    return call


class Reader(AIOKafkaConsumerThread):
    logger = logging.getLogger("faust")

    def __post_init__(self) -> None:
        super().__post_init__()
        # Touched only on this thread, so a fetch's records always go with the lane that asked for them.
        self._lanes: dict[TopicPartition, Lane] = {}
        self._positions: dict[TopicPartition, int] = {}

    def _create_worker_consumer(self, transport: Any) -> AIOKafkaConsumer:
        """Faust's own reads aborted records, and waits 1.5 s in each fetch."""
        settings = self.app.settings
        consumer = AIOKafkaConsumer(
            **settings.client_options(),
            group_id=settings.group_id,
            client_id=self.app.conf.broker_client_id,
            # Ranges follow the sorted client ids, so a restarted worker gets the partitions it has on disk.
            partition_assignment_strategy=[RangePartitionAssignor],
            isolation_level="read_committed",
            enable_auto_commit=False,
            auto_offset_reset="none",
            fetch_max_wait_ms=100,
            session_timeout_ms=int(settings.session_timeout * 1000),
            heartbeat_interval_ms=int(settings.session_timeout * 100),
            rebalance_timeout_ms=30_000,
            # Slow inference is no reason to leave the group; the watchdog judges stalls.
            max_poll_interval_ms=_NEVER_MS,
            metadata_max_age_ms=5_000,
        )
        return paced(consumer)

    async def on_partitions_revoked(self, revoked: Any) -> None:
        self._lanes.clear()
        await super().on_partitions_revoked(revoked)

    async def on_partitions_assigned(self, assigned: Any, generation_id: int = 0) -> None:
        self._lanes.clear()
        for partition in self._consumer.assignment():
            # With no position at all, aiokafka would look one up and raise where there is none.
            self._consumer.seek(partition, 0)
            self._consumer.pause(partition)
        await super().on_partitions_assigned(assigned, generation_id)

    @_in_thread
    async def is_member(self, generation: int | None = None) -> bool:
        """Asks the coordinator whether `generation`, by default the one last joined, is still the group's.

        aiokafka's transactional commit names no generation, so the broker cannot check that by itself.
        """
        group = self._consumer._coordinator
        asked = group.generation if generation is None else generation
        response = await group._send_req(HeartbeatRequest(group.group_id, asked, group.member_id))
        # While a rebalance is only being prepared, nobody else has been given these partitions.
        return for_code(response.error_code) in (NoError, RebalanceInProgressError)

    @_in_thread
    async def committed(self, partition: TopicPartition, *, settled: bool) -> tuple[int | None, str]:
        return await offsets.committed(self._consumer, partition, settled=settled)

    @_in_thread
    async def first_offset(self, partition: TopicPartition) -> int:
        return int((await self._consumer.beginning_offsets([partition]))[partition])

    @_in_thread
    async def end_offsets(self, partitions: Iterable[TopicPartition]) -> dict[TopicPartition, int]:
        return dict(await self._consumer.end_offsets(list(partitions)))

    @_in_thread
    async def follow(self, lane: Lane, generation: int) -> None:
        if generation == self.app.consumer_generation_id and lane.source in self._consumer.assignment():
            self._lanes[lane.source], self._positions[lane.source] = lane, lane.committed
            self._consumer.seek(lane.source, lane.committed)
            self._consumer.resume(lane.source)

    @_in_thread
    async def fetch(self, topic: str, limit: int) -> list[Part]:
        partitions = [partition for partition in self._consumer.assignment() if partition.topic == topic]
        if not partitions:
            await asyncio.sleep(0.05)
            return []
        try:
            fetched = await self._consumer.getmany(*partitions, timeout_ms=500, max_records=limit)
        except OffsetOutOfRangeError as error:
            for partition, offset in error.args[0].items():
                await self._skip_deleted(partition, offset)
            return []
        batch = []
        for partition in self._lanes.keys() & partitions:
            # The position moves past markers and aborted records too, so the group's lag can reach zero.
            start, end = self._positions[partition], self._state(partition).position
            if end > start:
                batch.append(Part(self._lanes[partition], fetched.get(partition, ()), start, end))
                self._positions[partition] = end
        return batch

    @_in_thread
    async def leave(self) -> None:
        await clients.stop(self._consumer)

    def _state(self, partition: TopicPartition) -> Any:
        return self._consumer._subscription.subscription.assignment.state_value(partition)

    async def _skip_deleted(self, partition: TopicPartition, offset: int) -> None:
        where = f"{partition.topic}, partition {partition.partition}"
        lane, first = (
            self._lanes.get(partition),
            (await self._consumer.beginning_offsets([partition]))[partition],
        )
        if lane is None or lane is not self._lanes.get(partition):
            return
        if offset >= first:
            raise FoldstreamError(
                f"The group is at offset {offset} of {where}, past its end. If the topic was made anew, "
                "reset the group's offsets or start a new --group."
            )
        log.error("Offsets %d to %d of %s were deleted before they were read.", offset, first - 1, where)
        metrics.LOST.labels(partition.topic).inc(first - offset)
        self._consumer.seek(partition, first)
