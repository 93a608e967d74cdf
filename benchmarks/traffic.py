"""Events for the benchmarks of the stream: a file's rows again and again, with new ids, users and times."""

import itertools
import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from confluent_kafka import ConsumerGroupTopicPartitions, KafkaError

from benchmarks.processes import pinned
from foldstream.bundle import Bundle
from foldstream.dataset import Dataset
from foldstream_stream.broker import Broker
from tests.kafka import Kafka

PARTITIONS = 8
WORKER_CORE, BROKER_CORE = [0], [1]
_SCATTER = 2_654_435_761
_LOADING = (
    KafkaError.COORDINATOR_LOAD_IN_PROGRESS,
    KafkaError.COORDINATOR_NOT_AVAILABLE,
    KafkaError.NOT_COORDINATOR,
)


def events(bundle: Path, data: Path, count: int, users: int, first: int = 0) -> Iterator[dict[str, Any]]:
    """Keyword arguments for `produce`. The bundle must have a user, a time and an id."""
    schema = Bundle.open(bundle).manifest.schema
    records = itertools.cycle(Dataset.read(data, schema).records)
    for number, record in zip(range(first, first + count), records, strict=False):
        user, time = f"user{number * _SCATTER % users}", datetime.fromtimestamp(1.7e9 + number, UTC)
        fresh = {schema.id: str(number), schema.user: user, schema.time: time.isoformat()}
        yield {"value": json.dumps({**record, **fresh}), "key": user}  # type: ignore[dict-item]


@contextmanager
def cluster(cores: list[int], *, optimising: bool = False) -> Iterator[tuple[Kafka, Path]]:
    with tempfile.TemporaryDirectory() as name:
        broker = Broker(Path(name) / "kafka", optimising=optimising)
        with pinned(cores):
            broker.start()
        try:
            yield Kafka(broker.address), Path(name)
        finally:
            broker.stop()


def committed(kafka: Kafka, group: str, ending: str) -> int:
    """The sum of a group's offsets in the topics whose names end so."""
    answer = kafka.admin.list_consumer_group_offsets([ConsumerGroupTopicPartitions(group)])[group]
    # A new broker's coordinator refuses while it loads.
    if (error := answer.exception()) and error.args[0].code() in _LOADING:
        return 0
    return sum(
        max(each.offset, 0) for each in answer.result().topic_partitions if each.topic.endswith(ending)
    )
