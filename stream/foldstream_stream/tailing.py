"""Reads a topic's committed records."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable
from typing import Any

import msgspec
from aiokafka import TopicPartition

from foldstream.errors import FoldstreamError
from foldstream.schema import Record
from foldstream_stream import clients
from foldstream_stream.cluster import Cluster
from foldstream_stream.faust_hooks import offsets
from foldstream_stream.records import REASON, SOURCE, parse_source

log = logging.getLogger(__name__)


async def partitions_of(cluster: Cluster, topic: str, *, wait: bool = False) -> list[int]:
    async with clients.admin(cluster) as admin:
        if topic not in await admin.list_topics():
            if not wait:
                raise FoldstreamError(f"There is no topic {topic} at {cluster.brokers}.")
            log.info("Waiting for the topic %s to be created.", topic)
            while topic not in await admin.list_topics():
                await asyncio.sleep(0.5)
        (described,) = await admin.describe_topics([topic])
    return [each["partition"] for each in described["partitions"]]


async def committed_records(
    cluster: Cluster, topic: str, *, follow: bool, group: str | None = None
) -> AsyncGenerator[list[Any], None]:
    """From the start, or from a group's offsets: for ever, or to where the topic ends now."""
    partitions = await partitions_of(cluster, topic, wait=follow)
    async with clients.reader(cluster, group_id=group) as reader:
        reader.assign([TopicPartition(topic, number) for number in partitions])
        for partition in reader.assignment() if group else ():
            if offset := (await offsets.committed(reader, partition, settled=True))[0]:
                reader.seek(partition, offset)
        ends = await reader.end_offsets(list(reader.assignment()))
        while follow or any([await reader.position(each) < end for each, end in ends.items()]):
            yield [
                record for records in (await reader.getmany(timeout_ms=200)).values() for record in records
            ]


def line(record: Any, decode: Callable[[bytes | None], Record] | None = None) -> bytes:
    """A record's value. A dead letter's may be anything, so it is wrapped in JSON with its reason."""
    headers = dict(record.headers)
    if REASON not in headers or SOURCE not in headers:
        return msgspec.json.encode(decode(record.value)) if decode else bytes(record.value or b"")
    return msgspec.json.encode(
        {
            "reason": headers[REASON].decode(),
            "source": parse_source(headers[SOURCE])[0],
            "value": record.value and record.value.decode(errors="backslashreplace"),
        }
    )
