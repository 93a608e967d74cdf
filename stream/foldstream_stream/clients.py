"""Opens the Kafka clients that are not a worker's consumer or producers."""

import asyncio
import logging
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from aiokafka import AIOKafkaConsumer, AIOKafkaProducer
from aiokafka.admin import AIOKafkaAdminClient
from aiokafka.conn import collect_hosts, create_conn
from aiokafka.errors import (
    IllegalSaslStateError,
    KafkaConnectionError,
    KafkaError,
    SaslAuthenticationFailed,
    UnsupportedSaslMechanismError,
)

from foldstream.errors import FoldstreamError
from foldstream_stream.cluster import Cluster

# It logs every retry as an error. What cannot be retried reaches the user as an exception.
logging.getLogger("aiokafka").setLevel(logging.CRITICAL)


class Unreachable(FoldstreamError):
    """No broker answers."""


async def start(client: Any) -> None:
    await client.start()
    # Stopping a client whose background task has not run yet raises CancelledError.
    await asyncio.sleep(0)


async def stop(client: Any) -> None:
    if fetcher := getattr(client, "_fetcher", None):
        # A consumer awaits its cancelled fetches. One that was waiting to retry would raise CancelledError.
        tasks = {fetcher._fetch_task, *fetcher._pending_tasks}
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
        fetcher._pending_tasks.clear()
    await (client.close() if isinstance(client, AIOKafkaAdminClient) else client.stop())


@asynccontextmanager
async def _opened(client: Any, cluster: Cluster) -> AsyncIterator[Any]:
    try:
        await start(client)
        yield client
    except KafkaConnectionError:
        raise await _diagnosis(cluster) from None
    finally:
        await stop(client)


async def _diagnosis(cluster: Cluster) -> FoldstreamError:
    """aiokafka reports a refused password or certificate as if no broker were there."""
    options = cluster.client_options()
    for host, port, _ in collect_hosts(options.pop("bootstrap_servers")):
        try:
            (await create_conn(host, port, request_timeout_ms=5000, **options)).close()
        except (OSError, KafkaError) as error:
            cause = error.__cause__ or error
            if isinstance(cause, ssl.SSLError):
                return FoldstreamError(f"TLS with {host}:{port} failed: {cause}. Check the --ssl options.")
            if isinstance(
                cause, SaslAuthenticationFailed | UnsupportedSaslMechanismError | IllegalSaslStateError
            ):
                return FoldstreamError(
                    f"{host}:{port} refused the SASL login: {type(cause).__name__}. Check the --sasl options."
                )
    return Unreachable(f"No Kafka broker answers at {cluster.brokers} over {cluster.security_protocol}.")


def admin(cluster: Cluster) -> Any:
    return _opened(AIOKafkaAdminClient(**cluster.client_options()), cluster)


def producer(cluster: Cluster, **options: Any) -> Any:
    return _opened(AIOKafkaProducer(**cluster.client_options(), enable_idempotence=True, **options), cluster)


def reader(cluster: Cluster, *topics: str, **options: Any) -> Any:
    """Reads committed records, outside any group."""
    defaults = {
        "isolation_level": "read_committed",
        "auto_offset_reset": "earliest",
        "fetch_max_wait_ms": 100,
        "enable_auto_commit": False,
    }
    return _opened(AIOKafkaConsumer(*topics, **cluster.client_options() | defaults | options), cluster)
