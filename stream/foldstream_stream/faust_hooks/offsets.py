"""A group's committed offset.

aiokafka overlooks an error that concerns a whole reply, so it takes a coordinator that has moved or is still
loading for a group without offsets. The partition would then be read again from its start. Nor can it ask
whether a transaction is about to move the offset, which takes version 7 of the request.
"""

import asyncio
import logging
from dataclasses import dataclass

from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.errors import GroupLoadInProgressError, KafkaError, for_code
from aiokafka.protocol import types
from aiokafka.protocol.api import Request, RequestStruct, Response

log = logging.getLogger(__name__)
_OFFSET_FETCH, _VERSION, _UNSTABLE_OFFSET_COMMIT = 9, 7, 88
_TEXT, _TAGS = types.CompactString("utf-8"), ("tags", types.TaggedFields)


class _Reply(Response):
    API_KEY, API_VERSION = _OFFSET_FETCH, _VERSION
    _PARTITIONS = types.CompactArray(
        ("partition", types.Int32),
        ("offset", types.Int64),
        ("leader_epoch", types.Int32),
        ("metadata", _TEXT),
        ("error_code", types.Int16),
        _TAGS,
    )
    SCHEMA = types.Schema(
        ("throttle_time_ms", types.Int32),
        ("topics", types.CompactArray(("topic", _TEXT), ("partitions", _PARTITIONS), _TAGS)),
        ("error_code", types.Int16),
        _TAGS,
    )


class _Question(RequestStruct):
    API_KEY, API_VERSION, RESPONSE_TYPE, FLEXIBLE_VERSION = _OFFSET_FETCH, _VERSION, _Reply, True
    SCHEMA = types.Schema(
        ("group", _TEXT),
        (
            "topics",
            types.CompactArray(("topic", _TEXT), ("partitions", types.CompactArray(types.Int32)), _TAGS),
        ),
        ("require_stable", types.Boolean),
        _TAGS,
    )


@dataclass
class _OffsetFetch(Request[_Question]):
    API_KEY = _OFFSET_FETCH
    group: str
    source: TopicPartition
    settled: bool

    def build(self, question: type[_Question]) -> _Question:
        return question(self.group, [(self.source.topic, [self.source.partition], {})], self.settled, {})


async def committed(
    consumer: AIOKafkaConsumer, partition: TopicPartition, *, settled: bool
) -> tuple[int | None, str]:
    """The offset, if there is one, and its metadata. It waits for a coordinator that knows.

    With `settled` it also waits until no unfinished transaction holds another offset.
    """
    group, warned = consumer._coordinator, False
    while True:
        await group.ensure_coordinator_known()
        try:
            reply = await group._send_req(_OffsetFetch(group.group_id, partition, settled))
            if reply.error_code:
                raise for_code(reply.error_code)()
            ((_, ((_, offset, _, metadata, code, _),), _),) = reply.topics
            if not code:
                return offset if offset >= 0 else None, metadata or ""
            if code != _UNSTABLE_OFFSET_COMMIT:
                raise for_code(code)()
            if not warned:
                log.warning("Waiting for a transaction that holds the offset of %s-%d.", *partition)
                warned = True
        except GroupLoadInProgressError:
            pass
        except KafkaError as error:
            if not error.retriable:
                raise
            group.coordinator_dead()
        await asyncio.sleep(0.1)
