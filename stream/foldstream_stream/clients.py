"""Opens the Kafka clients that are not a worker's consumer or producers."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.errors import KafkaConnectionError

from foldstream.errors import FoldstreamError
from foldstream_stream.settings import Cluster

# It logs every retry as an error. What cannot be retried reaches the user as an exception.
logging.getLogger("aiokafka").setLevel(logging.CRITICAL)


class Unreachable(FoldstreamError):
    """No broker answers."""


@asynccontextmanager
async def _opened(client: Any, cluster: Cluster) -> AsyncIterator[Any]:
    try:
        await client.start()
        yield client
    except KafkaConnectionError:
        raise Unreachable(f"No Kafka broker answers at {cluster.brokers}.") from None
    finally:
        await (client.close() if isinstance(client, AIOKafkaAdminClient) else client.stop())


def admin(cluster: Cluster) -> Any:
    return _opened(AIOKafkaAdminClient(**cluster.client_options()), cluster)


def producer(cluster: Cluster, **options: Any) -> Any:
    return _opened(AIOKafkaProducer(**cluster.client_options(), enable_idempotence=True, **options), cluster)


def reader(cluster: Cluster, **options: Any) -> Any:
    """Reads committed records, outside any group."""
    defaults = {"auto_offset_reset": "earliest", "fetch_max_wait_ms": 100, "enable_auto_commit": False}
    options = cluster.client_options() | defaults | options
    return _opened(AIOKafkaConsumer(isolation_level="read_committed", **options), cluster)
