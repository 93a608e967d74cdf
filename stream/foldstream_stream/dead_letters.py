"""Lists the dead letters that have not been sent again, and sends them again, once each."""

import logging
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from typing import Any

from aiokafka import TopicPartition

from foldstream_stream.cluster import Cluster
from foldstream_stream.records import REASON, SOURCE, TRUNCATED, Outgoing, parse_source
from foldstream_stream.tailing import committed_records, partitions_of
from foldstream_stream.transactions import Destination, Transactions

log = logging.getLogger(__name__)
_BATCH_BYTES = 16_384


def _group(topic: str) -> str:
    return f"{topic}-resend"


def waiting(cluster: Cluster, topic: str) -> AsyncIterator[list[Any]]:
    return committed_records(cluster, topic, follow=False, group=_group(topic))


async def resend(cluster: Cluster, topic: str) -> int:
    """To the partitions that they came from, in transactions that also record how far this got."""
    sent, partitions = 0, await partitions_of(cluster, topic)
    async with AsyncExitStack() as stack:
        producers = {}
        # All before any offset is read, so that a run that was interrupted is settled first.
        for number in partitions:
            producers[number] = Transactions(cluster, _group(topic), f"{topic}:{number}", _BATCH_BYTES)
            stack.push_async_callback(producers[number].close)
            await producers[number].start()
        async for letters in waiting(cluster, topic):
            for number in {letter.partition for letter in letters}:
                ours = [letter for letter in letters if letter.partition == number]
                originals = _originals(ours)
                reached = {TopicPartition(topic, number): (ours[-1].offset + 1, "")}
                await producers[number].commit(originals, reached)
                sent += sum(map(len, originals.values()))
    return sent


def _originals(letters: list[Any]) -> dict[Destination, list[Outgoing]]:
    originals: dict[Destination, list[Outgoing]] = defaultdict(list)
    for letter in letters:
        headers = dict(letter.headers)
        if TRUNCATED in headers or SOURCE not in headers:
            log.warning(
                "The letter at offset %d does not hold a whole record, so it is left out.", letter.offset
            )
            continue
        source, _ = parse_source(headers[SOURCE])
        own = [header for header in letter.headers if header[0] not in (SOURCE, REASON)]
        originals[source.topic, source.partition].append((letter.key, letter.value, own))
    return originals
