"""The commands that talk to Kafka."""

import asyncio
import logging
import signal
import sys
import tempfile
from collections.abc import AsyncIterator, Coroutine
from contextlib import nullcontext, suppress
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec
from aiokafka.errors import KafkaError
from cyclopts import Parameter
from pythonjsonlogger.json import JsonFormatter

from foldstream.bundle import Bundle
from foldstream.classifier import Classifier
from foldstream.commands import DEFAULTS, ScoringOptions
from foldstream.dataset import Dataset
from foldstream.errors import FoldstreamError
from foldstream.files import UTF_8, DataPath, Encoding
from foldstream.terminal import progress
from foldstream_stream import comparison, feeding, tailing
from foldstream_stream import dead_letters as letters
from foldstream_stream.cluster import Cluster
from foldstream_stream.codec import open_codec
from foldstream_stream.settings import Connections, Positive, Settings

log = logging.getLogger(__name__)
T = TypeVar("T")
ConfigFile = Annotated[Path | None, Parameter(help="A TOML file with any of these options.")]


def serve(
    bundle: Path, *, settings: Settings, options: ScoringOptions = DEFAULTS, config: ConfigFile = None
) -> None:
    """Serve a bundle from Kafka to Kafka, exactly once. Read the output with isolation.level=read_committed.

    Parameters
    ----------
    bundle
        The bundle's folder, or a link to it. When it changes, the new bundle takes over without a restart.
    """
    # Nothing is in flight until the worker installs its own handler.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    if settings.log_format == "json":
        for handler in logging.getLogger().handlers:
            handler.setFormatter(JsonFormatter("%(levelname)s %(name)s %(message)s", timestamp=True))
        logging.captureWarnings(True)
    from foldstream_stream.served import Model, Served, signature
    from foldstream_stream.watchdog import fail
    from foldstream_stream.worker import Worker

    def model_of(classifier: Classifier) -> Model:
        return Model(classifier.encoder, classifier.scorer)

    try:
        first_signature, first = signature(bundle), options.load(bundle.resolve())
    except FoldstreamError as error:
        fail(error)
    served, later = Served(model_of(first)), replace(options, history=None)
    worker = Worker(settings, served, first.rows)
    del first  # So that its sessions are freed when another bundle takes over.
    worker.run(served.watch(bundle, first_signature, lambda folder: model_of(later.load(folder))))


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


def feed(
    bundle: Path,
    data: DataPath,
    /,
    *,
    cluster: Cluster,
    topic: str,
    rate: Positive | None = None,
    encoding: Encoding = UTF_8,
) -> None:
    """Send a file's rows to a topic, in time order and keyed by user, so that `serve` equals `predict`.

    Parameters
    ----------
    bundle
        The bundle's folder. Only the columns that it reads are sent.
    topic
        The input topic. It is created if it is missing.
    rate
        Events per second. By default, as fast as possible.
    """
    schema = Bundle.open(bundle).manifest.schema
    dataset = Dataset.read(data, schema, encoding=encoding)
    with progress("Sending", len(dataset.records)) as advance:
        _run(feeding.send(cluster, topic, feeding.messages(dataset, schema), rate, advance))
    log.info("Sent %d events to %s.", len(dataset.records), topic)


def tail(*, cluster: Connections, topic: str, to_end: bool = False) -> None:
    """Print a topic's committed records, from its start, one to a line.

    Parameters
    ----------
    topic
        An output or dead-letter topic.
    to_end
        Stop at the topic's present end, and do not wait for more.
    """
    _run(_print(tailing.committed_records(cluster, topic, follow=not to_end), cluster))


def dead_letters(*, cluster: Connections, output_topic: str, resend: bool = False) -> None:
    """List the dead letters that have not been sent again, one to a line.

    Parameters
    ----------
    output_topic
        The service's output topic, without -dead.
    resend
        Send them to the input topic again, once each.
    """
    topic = Settings.dead_topic_of(output_topic)
    if resend:
        log.info("Sent %d dead letters again.", _run(letters.resend(cluster, topic)))
    else:
        _run(_print(letters.waiting(cluster, topic), cluster))


def compare(current: str, candidate: str, /, *, cluster: Connections) -> None:
    """Compare two topics of predictions for the same input, and print the result as JSON.

    Parameters
    ----------
    current
        The output topic of the bundle in production.
    candidate
        The output topic of a second `serve`, with another bundle, on the same input.
    """
    result = _run(comparison.compare(cluster, current, candidate, open_codec(cluster).decode))
    print(msgspec.json.format(msgspec.json.encode(result)).decode())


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


async def _print(batches: AsyncIterator[list[Any]], connections: Connections) -> None:
    decode = open_codec(connections).decode if connections.schema_registry else None
    async for records in batches:
        sys.stdout.buffer.writelines(tailing.line(record, decode) + b"\n" for record in records)
        sys.stdout.buffer.flush()


def _run(work: Coroutine[Any, Any, T]) -> T:
    try:
        return asyncio.run(work)
    except KafkaError as error:
        raise FoldstreamError(f"Kafka failed with {error!r}.") from None
