"""A group's committed offset.

aiokafka overlooks an error that concerns a whole reply, so it takes a coordinator that has moved or is still
loading for a group without offsets. The partition would then be read again from its start.
"""

import asyncio

from aiokafka import AIOKafkaConsumer, TopicPartition
from aiokafka.errors import GroupLoadInProgressError, KafkaError, for_code
from aiokafka.protocol.commit import OffsetFetchRequest


async def committed(consumer: AIOKafkaConsumer, partition: TopicPartition) -> tuple[int | None, str]:
    """The offset, if there is one, and its metadata. It waits for a coordinator that knows."""
    group = consumer._coordinator
    while True:
        await group.ensure_coordinator_known()
        try:
            request = OffsetFetchRequest(group.group_id, [(partition.topic, [partition.partition])])
            reply = await group._send_req(request)
            if reply.error_code:
                raise for_code(reply.error_code)()
            ((_, ((_, offset, metadata, code),)),) = reply.topics
            if code:
                raise for_code(code)()
            return offset if offset >= 0 else None, metadata or ""
        except GroupLoadInProgressError:
            pass
        except KafkaError as error:
            if not error.retriable:
                raise
            group.coordinator_dead()
        await asyncio.sleep(0.1)
