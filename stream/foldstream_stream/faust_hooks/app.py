"""A Faust app whose agents get whole batches, and whose rebalances are handed to the worker."""

import asyncio
import logging
from collections.abc import AsyncIterator, Sequence
from pathlib import Path
from typing import Any, Protocol

import faust
from aiokafka import TopicPartition
from faust.tables.manager import TableManager
from faust.transport.drivers.aiokafka import Consumer
from faust.types import TP, Message

from foldstream_stream.faust_hooks.reader import Reader
from foldstream_stream.lanes import Part
from foldstream_stream.settings import Settings
from foldstream_stream.stages import Stage

# Faust's services announce each step of their start, and log under the module of their subclass.
for _name in ("faust", __name__):
    logging.getLogger(_name).setLevel(logging.ERROR)


class Owner(Protocol):
    def assign(self, partitions: set[TopicPartition], generation: int) -> None: ...

    async def revoke(self) -> None: ...


class _BatchConsumer(Consumer):
    def __post_init__(self) -> None:
        self._fetching: dict[Stage, asyncio.Task[list[Part]]] = {}

    def _new_consumer_thread(self) -> Reader:
        return Reader(self, loop=self.loop, beacon=self.beacon)

    async def getmany(self, timeout: float) -> AsyncIterator[tuple[TP, Message]]:
        """Yields one message per fetch, whose value is the batch. Each stage fetches at its own pace."""
        for stage in self.app.stages:
            if stage not in self._fetching:
                self._fetching[stage] = asyncio.create_task(self._fetch(stage))
        await asyncio.wait(self._fetching.values(), return_when=asyncio.FIRST_COMPLETED)
        for stage in [stage for stage, task in self._fetching.items() if task.done()]:
            batch = self._fetching.pop(stage).result()
            if batch and not any(part.lane.closed for part in batch):
                source = TP(*batch[0].lane.source)
                message = Message(*source, 0, 0.0, 0, None, None, batch, None, tp=source)
                message.generation_id = self.app.consumer_generation_id  # Or the stream skips it.
                yield source, message

    async def _fetch(self, stage: Stage) -> list[Part]:
        await stage.room()
        batch: list[Part] = await self._thread.fetch(stage.topic, stage.limit)
        stage.admit(batch)
        return batch

    def verify_event_path(self, now: float, tp: TP) -> None:
        """Faust would complain that nothing is acked."""


class _Undecoded(faust.Schema):
    """Faust would drop a value that it cannot decode, and a batch is not bytes."""

    def loads_value(self, app: Any, message: Message, **_: Any) -> Any:
        return message.value


class _Tables(TableManager):
    """Faust's recovery waits for ever for a transaction marker, and lets input in before it has sought."""

    async def on_start(self) -> None:
        self._tables_registered.set()

    def on_partitions_revoked(self, revoked: set[TP]) -> None:
        pass

    async def on_rebalance(
        self, assigned: set[TP], revoked: set[TP], new: set[TP], generation_id: int = 0
    ) -> None:
        self.app.flow_control.resume()
        self.app.consumer.resume_flow()
        await self.app._fetcher.maybe_start()
        self.app.on_rebalance_end()
        self.app.owner.assign({TopicPartition(*each) for each in assigned}, generation_id)

    async def wait_until_recovery_completed(self) -> bool:
        return False


class BatchApp(faust.App):
    class BootStrategy(faust.app.BootStrategy):
        enable_web = False
        enable_kafka_producer = False

    def __init__(
        self, settings: Settings, stages: Sequence[Stage], owner: Owner, name: str, folder: Path
    ) -> None:
        self.settings, self.stages, self.owner = settings, stages, owner
        super().__init__(
            "foldstream",
            broker_client_id=name,
            datadir=folder / "faust",
            web_enabled=False,
            topic_disable_leader=True,
            topic_allow_declare=False,
            stream_wait_empty=False,
            TableManager=_Tables,
        )
        for stage in stages:
            topic = self.topic(stage.topic, schema=_Undecoded(), acks=False)
            self.agent(topic, name=stage.job.name)(stage.agent)

    @property
    def reader(self) -> Reader:
        return self.consumer._thread  # type: ignore[no-any-return]

    async def _on_partitions_revoked(self, revoked: set[TP]) -> None:
        # First, because Faust goes on to drop queued batches, and no lane may outlive a dropped batch.
        await self.owner.revoke()
        await super()._on_partitions_revoked(revoked)

    def _new_consumer(self) -> _BatchConsumer:
        return _BatchConsumer(
            self.transport,
            callback=self.topics.on_message,
            on_partitions_revoked=self._on_partitions_revoked,
            on_partitions_assigned=self._on_partitions_assigned,
            beacon=self.beacon,
            loop=self.loop,
        )
