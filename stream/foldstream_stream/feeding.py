"""Writes to an input topic: a file's rows, or a request to erase a user."""

import asyncio
import math
import time
from collections.abc import Callable, Iterable, Iterator

import msgspec

from foldstream.dataset import Dataset
from foldstream.schema import Schema
from foldstream.values import as_time
from foldstream_stream import clients
from foldstream_stream.cluster import Cluster
from foldstream_stream.records import ERASE
from foldstream_stream.settings import Settings
from foldstream_stream.tailing import partitions_of
from foldstream_stream.topics import ensure_topic

_ACKNOWLEDGED_EVERY = 4096


def messages(dataset: Dataset, schema: Schema) -> Iterator[tuple[bytes | None, bytes]]:
    """Keys and values in the order in which `predict` scores them. Bad rows follow, to be dead-lettered."""
    for position, event in zip(dataset.positions, dataset.events, strict=True):
        record = dict(dataset.records[position])
        if schema.time and math.isnan(as_time(record[schema.time])):
            record[schema.time] = event.time
        yield event.user.encode() if event.user else None, msgspec.json.encode(record)
    for position in dataset.rejected:
        yield None, msgspec.json.encode(dataset.records[position])


async def send(
    cluster: Cluster,
    topic: str,
    outgoing: Iterable[tuple[bytes | None, bytes]],
    rate: float | None,
    progress: Callable[[int], None],
) -> None:
    async with clients.admin(cluster) as admin:
        limit = (await ensure_topic(admin, topic, Settings.partitions)).max_bytes
    async with clients.producer(
        cluster, max_batch_size=min(limit, 1 << 18), max_request_size=limit
    ) as producer:
        started, receipts = time.monotonic(), []
        for number, (key, value) in enumerate(outgoing):
            if rate:
                await asyncio.sleep(started + number / rate - time.monotonic())
            receipts.append(await producer.send(topic, value, key))
            if len(receipts) >= min(rate or _ACKNOWLEDGED_EVERY, _ACKNOWLEDGED_EVERY):
                progress(len(await asyncio.gather(*receipts)))
                receipts = []
        progress(len(await asyncio.gather(*receipts)))


async def request_erasure(cluster: Cluster, topic: str, user: str) -> None:
    """To every partition, since the user's events may be in any of them and each must come first."""
    partitions = await partitions_of(cluster, topic)
    async with clients.producer(cluster) as producer:
        for partition in partitions:
            await producer.send_and_wait(topic, None, user.encode(), partition, headers=[(ERASE, b"1")])
