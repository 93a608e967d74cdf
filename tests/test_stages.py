import asyncio
import threading
import time
from types import SimpleNamespace

import pytest

from foldstream_stream import stages


@pytest.mark.parametrize(("allowed", "limit"), [(0.1, 16), (1000, 64)])
def test_a_batch_is_sized_by_the_jobs_time_even_if_the_loop_comes_to_it_late(monkeypatch, allowed, limit):
    monkeypatch.setattr(stages, "_BATCH_SECONDS", allowed)
    prepared, submitted = threading.Event(), asyncio.Event()

    def prepare(batch):
        time.sleep(0.1)
        prepared.set()
        return batch

    async def batches():
        lane = SimpleNamespace(closed=False, submit=lambda *_: submitted.set())
        yield [SimpleNamespace(lane=lane, records=[b""] * stage.limit)]
        assert prepared.wait(10)  # Holds the loop, as a commit's Python work would.

    async def serve():
        await stage.agent(batches())
        await asyncio.wait_for(submitted.wait(), 10)

    job = SimpleNamespace(name="test", source=SimpleNamespace(name="posts"), prepare=prepare)
    stage = stages.Stage(job, watchdog=None)
    asyncio.run(serve())
    assert stage.limit == limit
