"""An override of a method that Faust has renamed would be skipped in silence."""

import asyncio
import inspect
import subprocess
import sys
import time

import pytest
from aiokafka import AIOKafkaConsumer
from aiokafka.client import AIOKafkaClient
from aiokafka.consumer.group_coordinator import GroupCoordinator
from aiokafka.errors import KafkaConnectionError, ProducerFenced
from aiokafka.protocol.commit import OffsetFetchRequest, OffsetFetchResponse_v3
from aiokafka.protocol.fetch import FetchRequest
from confluent_kafka import TopicPartition

from foldstream_stream import clients, ownership
from foldstream_stream.cluster import Cluster
from foldstream_stream.faust_hooks import app, pacing, reader
from foldstream_stream.tailing import committed_records

OVERRIDES = {
    reader.Reader: ["_create_worker_consumer", "on_partitions_revoked", "on_partitions_assigned"],
    app._BatchConsumer: ["_new_consumer_thread", "getmany", "verify_event_path"],
    app._Tables: ["on_start", "on_partitions_revoked", "on_rebalance", "wait_until_recovery_completed"],
    app.BatchApp: ["_on_partitions_revoked", "_new_consumer"],
}


@pytest.mark.parametrize(
    ("ours", "name"), [(cls, name) for cls, names in OVERRIDES.items() for name in names]
)
def test_faust_still_has_the_method_that_is_overridden(ours, name):
    mine, theirs = vars(ours)[name], getattr(ours.__base__, name)
    assert len(inspect.signature(mine).parameters) == len(inspect.signature(theirs).parameters)
    assert inspect.iscoroutinefunction(mine) == inspect.iscoroutinefunction(theirs)


@pytest.mark.parametrize("code", [14, 15, 16], ids=["loading", "unavailable", "moved"])
def test_a_coordinator_that_cannot_say_is_not_taken_for_a_group_without_offsets(kafka, monkeypatch, code):
    name, refusals, send = f"refused-{code}", [code] * 3, GroupCoordinator._send_req
    kafka.create(name, 1)
    kafka.send(name, [b"done", b"new"])
    consumer = kafka.consumer(name)
    consumer.commit(offsets=[TopicPartition(name, 0, 1)], asynchronous=False)
    consumer.close()

    async def refusing(self, request):
        if refusals and request.API_KEY == OffsetFetchRequest.API_KEY:
            return OffsetFetchResponse_v3(0, [], refusals.pop())
        return await send(self, request)

    async def values():
        batches = committed_records(Cluster(brokers=kafka.address), name, follow=False, group=name)
        return [record.value async for batch in batches for record in batch]

    monkeypatch.setattr(GroupCoordinator, "_send_req", refusing)
    assert asyncio.run(values()) == [b"new"]
    assert not refusals


def test_a_reader_closes_while_a_failed_fetch_waits_to_be_retried(kafka, monkeypatch):
    kafka.create("unfetched", 1)
    failed, send = asyncio.Event(), AIOKafkaClient.send

    async def failing(self, node, request, **options):
        if isinstance(request, FetchRequest):
            failed.set()
            raise KafkaConnectionError
        return await send(self, node, request, **options)

    async def left_running():
        async with clients.reader(Cluster(brokers=kafka.address), "unfetched", retry_backoff_ms=2000):
            await failed.wait()
        return asyncio.all_tasks() - {asyncio.current_task()}

    monkeypatch.setattr(AIOKafkaClient, "send", failing)
    assert not asyncio.run(left_running())


@pytest.mark.parametrize(("cancelled", "status"), [("task", 0), ("awaited", 1)])
def test_background_work_that_a_library_cancels_ends_the_process(cancelled, status):
    program = f"""
import asyncio
from foldstream_stream.watchdog import spawn

async def main():
    awaited = asyncio.Future()
    task = spawn(asyncio.wait_for(awaited, None))
    await asyncio.sleep(0)
    {cancelled}.cancel()
    await asyncio.wait([task])

asyncio.run(main())
"""
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == status


def test_fetches_are_spaced_however_fast_the_broker_answers(kafka, monkeypatch):
    kafka.create("paced", 1)
    moments, send = [], AIOKafkaClient.send

    async def noting(self, node, request, **options):
        if isinstance(request, FetchRequest):
            moments.append(time.monotonic())
        return await send(self, node, request, **options)

    async def fetch():
        consumer = AIOKafkaConsumer("paced", bootstrap_servers=kafka.address, fetch_max_wait_ms=0)
        await pacing.paced(consumer).start()
        while len(moments) < 11:
            await consumer.getmany(timeout_ms=50)
        await clients.stop(consumer)

    monkeypatch.setattr(AIOKafkaClient, "send", noting)
    asyncio.run(asyncio.wait_for(fetch(), 60))
    assert moments[10] - moments[0] > 9 * pacing.FETCH_SECONDS


@pytest.mark.parametrize("order", [1, -1])
def test_a_revoked_takeover_does_not_hide_that_it_was_fenced(order):
    async def raising(error):
        raise error

    with pytest.raises(ProducerFenced):
        asyncio.run(ownership._each(map(raising, [ownership._Revoked, ProducerFenced][::order])))
