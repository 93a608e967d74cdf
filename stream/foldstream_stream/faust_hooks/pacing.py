"""Spaces a consumer's fetches. Left alone, a busy one would spend a request's CPU on every event."""

import asyncio
import time
from collections import defaultdict
from typing import Any

from aiokafka import AIOKafkaConsumer
from aiokafka.protocol.fetch import FetchRequest

FETCH_SECONDS = 0.012


def paced(consumer: AIOKafkaConsumer) -> AIOKafkaConsumer:
    """The wait comes before the request, so what it brings is fresh. A lone event meets a waiting one."""
    send, due = consumer._client.send, defaultdict[int, float](float)

    async def send_when_due(node: int, request: Any, **options: Any) -> Any:
        if isinstance(request, FetchRequest):
            await asyncio.sleep(due[node] - time.monotonic())
            due[node] = time.monotonic() + FETCH_SECONDS
        return await send(node, request, **options)

    consumer._client.send = send_when_due
    return consumer
