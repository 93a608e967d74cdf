"""A transactional producer."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Any

from aiokafka import AIOKafkaProducer, TopicPartition

from foldstream_stream import clients
from foldstream_stream.cluster import Cluster
from foldstream_stream.records import Outgoing

_LARGEST_BATCH = 1_000_000
Destination = tuple[str, int]


class Transactions:
    def __init__(self, cluster: Cluster, group: str, name: str, max_bytes: int) -> None:
        self.id, self._group = f"{group}:{name}", group
        self._producer = AIOKafkaProducer(
            **cluster.client_options(),
            transactional_id=self.id,
            max_batch_size=min(max_bytes, _LARGEST_BATCH),
            retry_backoff_ms=20,
        )

    async def start(self) -> None:
        """Fences the last producer with this id. Returns once its open transaction is aborted or complete."""
        await clients.start(self._producer)

    async def close(self) -> None:
        await self._producer.stop()

    async def commit(
        self,
        records: Mapping[Destination, Sequence[Outgoing]],
        offsets: Mapping[TopicPartition, tuple[int, str]],
    ) -> dict[Destination, int]:
        """Writes the records and the offsets with their metadata, or none. Returns each destination's end.

        1. Begin.
        2. Send the records.
        3. Send the offsets.
        4. Wait for every record's acknowledgement: aiokafka would commit even after a failed send.
        5. Commit.

        After any error the process must end. The next owner's `start` settles what was left open.
        """
        producer = self._producer
        await producer.begin_transaction()
        sent = [await self._send(destination, outgoing) for destination, outgoing in records.items()]
        await producer.send_offsets_to_transaction(dict(offsets), self._group)
        ends = {}
        for destination, (receipts, last_count) in zip(records, sent, strict=True):
            ends[destination] = (await asyncio.gather(*receipts))[-1].offset + last_count
        await producer.commit_transaction()
        return ends

    async def _send(self, destination: Destination, records: Sequence[Outgoing]) -> tuple[list[Any], int]:
        # Whole batches, because `send` costs a future and a coroutine per record.
        batches = [batch := self._producer.create_batch()]
        for key, value, headers in records:
            listed = list(headers)
            if batch.append(key=key, value=value, headers=listed, timestamp=None) is None:
                batches.append(batch := self._producer.create_batch())
                batch.append(key=key, value=value, headers=listed, timestamp=None)
        topic, partition = destination
        receipts = [await self._producer.send_batch(each, topic, partition=partition) for each in batches]
        return receipts, batch.record_count()
