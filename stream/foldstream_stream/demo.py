"""`foldstream demo`: the whole job on a synthetic feed, run with the commands that a user would run."""

import asyncio
import shlex
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import aclosing, contextmanager
from pathlib import Path
from typing import Any

import msgspec

from foldstream.errors import FoldstreamError
from foldstream.extras import require_extra
from foldstream_stream import feeding, synthetic, tailing
from foldstream_stream.broker import HOST, Broker
from foldstream_stream.cluster import Cluster

_TRAINING_POSTS, _WARM_UP_POSTS, _LIVE_POSTS, _RATE = 900, 100, 500, 50
_INPUT, _OUTPUT = "posts", "moods"
_TIMEOUT = 120
_NEXT_STEPS = """
With your own data:

  foldstream train posts.csv --out bundle --text text --label sentiment --user user --time time --id id
  foldstream kafka                                    # or use your own cluster
  foldstream serve bundle --brokers 127.0.0.1:9092 --input-topic posts --output-topic predictions
  foldstream feed bundle new-posts.csv --brokers 127.0.0.1:9092 --topic posts
  foldstream tail --brokers 127.0.0.1:9092 --topic predictions
"""


def demo() -> None:
    """Train on a small synthetic feed, serve it on a local Kafka, and show predictions arriving."""
    require_extra("train")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with tempfile.TemporaryDirectory(prefix="foldstream-demo-") as name:
        folder = Path(name)
        print("1. Starting Apache Kafka on loopback.", flush=True)
        with Broker(folder / "kafka") as broker:
            print(f"2. Training on {_TRAINING_POSTS} synthetic posts.", flush=True)
            lines = msgspec.json.Encoder().encode_lines(synthetic.posts(_TRAINING_POSTS))
            (folder / "synthetic.jsonl").write_bytes(lines)
            with _command(
                folder, "train", "synthetic.jsonl", "--out=bundle", *synthetic.COLUMNS, "--epochs=2"
            ) as train:
                if train.wait():
                    raise FoldstreamError("Training failed; the reason is above.")
            print(f"3. Serving new synthetic posts, {_RATE} a second.", flush=True)
            topics = (f"--brokers={broker.address}", f"--input-topic={_INPUT}", f"--output-topic={_OUTPUT}")
            with _command(folder, "serve", "bundle", *topics, "--state-dir=state", f"--http={HOST}:0"):
                asyncio.run(_stream(Cluster(brokers=broker.address)))
    print(_NEXT_STEPS)


@contextmanager
def _command(folder: Path, *arguments: str) -> Iterator[subprocess.Popen[bytes]]:
    print(f"   $ foldstream {shlex.join(arguments)}", flush=True)
    with subprocess.Popen([sys.executable, "-m", "foldstream", *arguments], cwd=folder) as process:
        try:
            yield process
        finally:
            process.terminate()


async def _stream(cluster: Cluster) -> None:
    posts = list(synthetic.posts(_WARM_UP_POSTS + _LIVE_POSTS, seed=1, first=_TRAINING_POSTS))
    texts = {post["id"]: post["text"] for post in posts}
    arrivals = tailing.committed_records(cluster, _OUTPUT, follow=True)

    async def send_and_watch(batch: list[dict[str, Any]], *, show: bool) -> list[float]:
        sent: dict[str, float] = {}

        def outgoing() -> Iterator[tuple[bytes, bytes]]:
            started = time.monotonic()
            for number, post in enumerate(batch):
                sent[post["id"]] = started + number / _RATE
                yield post["user"].encode(), msgspec.json.encode(post)

        sending = asyncio.create_task(feeding.send(cluster, _INPUT, outgoing(), _RATE, lambda _: None))
        delays: list[float] = []
        while len(delays) < len(batch):
            for record in await anext(arrivals):
                prediction = msgspec.json.decode(record.value)
                delays.append(1000 * (time.monotonic() - sent[prediction["id"]]))
                if show and len(delays) % (_RATE // 2) == 0:
                    user, mood = prediction["user"], prediction["predictions"]["mood"]
                    label, text = mood["label"], texts[prediction["id"]]
                    sureness = mood["probabilities"][label]
                    print(f"   {user:>4} {label:<8} {sureness:4.0%} {delays[-1]:5.0f} ms  {text}", flush=True)
        await sending
        return delays

    try:
        async with aclosing(arrivals), asyncio.timeout(_TIMEOUT):
            # The first posts wait for the worker to start, which says nothing about its latency.
            await send_and_watch(posts[:_WARM_UP_POSTS], show=False)
            started = time.monotonic()
            delays = await send_and_watch(posts[_WARM_UP_POSTS:], show=True)
    except TimeoutError:
        raise FoldstreamError(f"Predictions did not arrive within {_TIMEOUT} s; see the log above.") from None
    rate, percentiles = len(delays) / (time.monotonic() - started), statistics.quantiles(delays, n=100)
    latency = f"median {percentiles[49]:.0f} ms, p99 {percentiles[98]:.0f} ms"
    print(f"   {len(delays)} predictions at {rate:.0f} a second. Latency: {latency}.", flush=True)
