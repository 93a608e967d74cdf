"""`foldstream serve`, `kafka`, `feed`, `tail` and `erase`."""

import asyncio
import logging
import signal
import sys
import tempfile
from collections.abc import Coroutine
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Annotated, Any

from aiokafka.errors import KafkaError
from cyclopts import Parameter

from foldstream.bundle import Bundle
from foldstream.commands import DEFAULTS, ScoringOptions
from foldstream.dataset import Dataset
from foldstream.errors import FoldstreamError
from foldstream.terminal import progress
from foldstream_stream import feeding, metrics, tailing
from foldstream_stream.settings import Cluster, Positive, Settings

log = logging.getLogger(__name__)
ConfigFile = Annotated[Path | None, Parameter(help="A TOML file with any of these options.")]


def serve(
    bundle: Path, *, settings: Settings, options: ScoringOptions = DEFAULTS, config: ConfigFile = None
) -> None:
    """Serve a bundle from Kafka to Kafka, exactly once. Read the output with isolation.level=read_committed.

    Parameters
    ----------
    bundle
        The bundle's folder.
    """
    # Nothing is in flight until the worker installs its own handler.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    from foldstream_stream.worker import Worker

    classifier = options.load(bundle)
    encoder = classifier.encoder
    metrics.BUNDLE.info({"id": classifier.manifest.id, "graph": encoder.graph, "device": encoder.device})
    Worker(settings, encoder, classifier.scorer, classifier.rows).run()


def kafka(*, port: int = 9092, folder: Annotated[Path | None, Parameter(name="--dir")] = None) -> None:
    """Run a local Apache Kafka on loopback, until it is interrupted.

    Parameters
    ----------
    port
        The port for clients.
    folder
        Keep topics here. Without it they are deleted at the end.
    """
    from foldstream_stream.broker import Broker

    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    place = nullcontext(str(folder)) if folder else tempfile.TemporaryDirectory(prefix="foldstream-kafka-")
    with suppress(KeyboardInterrupt), place as path, Broker(Path(path), port) as broker:
        print(f"Kafka is listening on {broker.address}. Its log is {broker.log_file}.", flush=True)
        raise FoldstreamError(f"Kafka ended with status {broker.process.wait()}.")


def feed(bundle: Path, data: Path, /, *, cluster: Cluster, topic: str, rate: Positive | None = None) -> None:
    """Send a file's rows to a topic, in time order and keyed by user, so that `serve` equals `predict`.

    Parameters
    ----------
    bundle
        The bundle's folder. Only the columns that it reads are sent.
    data
        A CSV, TSV, JSON Lines or Parquet file, gzipped or not.
    topic
        The input topic. It is created if it is missing.
    rate
        Events per second. By default, as fast as possible.
    """
    schema = Bundle.open(bundle).manifest.schema
    dataset = Dataset.read(data, schema)
    with progress("Sending", len(dataset.records)) as advance:
        _run(feeding.send(cluster, topic, feeding.messages(dataset, schema), rate, advance))
    log.info("Sent %d events to %s.", len(dataset.records), topic)


def tail(*, cluster: Cluster, topic: str, to_end: bool = False) -> None:
    """Print a topic's committed records, from its start, one to a line.

    Parameters
    ----------
    topic
        An output or dead-letter topic.
    to_end
        Stop at the topic's present end, and do not wait for more.
    """

    async def print_lines() -> None:
        async for records in tailing.committed_records(cluster, topic, follow=not to_end):
            sys.stdout.buffer.writelines(tailing.line(record) + b"\n" for record in records)
            sys.stdout.buffer.flush()

    _run(print_lines())


def erase(user: str, /, *, cluster: Cluster, input_topic: str) -> None:
    """Have every group that reads a topic delete one user's row, after the events that are already there.

    Parameters
    ----------
    user
        The user, as predictions name them.
    input_topic
        The topic that the workers read.
    """
    _run(feeding.request_erasure(cluster, input_topic, user))
    log.info("The request is in %s.", input_topic)


def _run(work: Coroutine[Any, Any, None]) -> None:
    try:
        asyncio.run(work)
    except KafkaError as error:
        raise FoldstreamError(f"Kafka failed with {error!r}.") from None
