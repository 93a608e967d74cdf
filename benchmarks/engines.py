"""Each engine in a process of its own, so that threads and peak memory are its alone."""

import json
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import peers
from benchmarks.processes import cpu_seconds, peak_megabytes, pinned
from foldstream.schema import Record

PEERS = {
    "OpenVINO static int8": peers.openvino_int8,
    "CTranslate2 int8": peers.ctranslate2_int8,
    "optimum, dynamic int8": peers.optimum_int8,
    "optimum": peers.optimum,
    "transformers pipeline": peers.transformers_pipeline,
}
CUDA_PEERS = ("optimum", "transformers pipeline")
PLAIN = "ONNX Runtime fp32, arrival order"
PREDICT, CLASSIFIER, FULL_DEPTH, KAFKA = "predict", "Classifier", "Classifier, full depth", "Kafka to Kafka"


class Run(NamedTuple):
    labels: list[int]
    seconds: float
    cpu_seconds: float
    megabytes: float


@dataclass
class Engine(ExitStack):
    name: str
    bundle: Path
    setup: peers.Setup

    def __post_init__(self) -> None:
        super().__init__()
        self._process = self.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
        with pinned(sorted(os.sched_getaffinity(0))[: self.setup.cores]):
            self._process.submit(_load, self.name, self.bundle, self.setup).result()
        self.callback(lambda: self._process.submit(_unload).result())

    def run(self, records: Sequence[Record], texts: Sequence[str], batch_size: int) -> Run:
        return self._process.submit(_run, records, texts, batch_size).result()


_Timed = Callable[[], Any]
_prepare: Callable[[Sequence[Record], Sequence[str], int], _Timed]
_pid = os.getpid()
_resources = ExitStack()


def _load(name: str, bundle: Path, setup: peers.Setup) -> None:
    global _prepare
    if name in (*PEERS, PLAIN):
        classify = PEERS.get(name, peers.onnxruntime_plain)(setup)
        _prepare = lambda _, texts, size: lambda: classify(texts, size).tolist()  # noqa: E731
    else:
        _prepare = (_kafka if name == KAFKA else _in_process)(name, bundle, setup)


def _unload() -> None:
    _resources.close()


def _run(records: Sequence[Record], texts: Sequence[str], batch_size: int) -> Run:
    work = _prepare(records, texts, batch_size)
    started, used = time.perf_counter(), cpu_seconds(_pid)
    labels = work()
    return Run(labels, time.perf_counter() - started, cpu_seconds(_pid) - used, peak_megabytes(_pid))


def _in_process(name: str, bundle: Path, setup: peers.Setup) -> Callable[..., _Timed]:
    from msgspec.structs import replace

    from foldstream import Classifier
    from foldstream.dataset import Dataset
    from foldstream.output import as_json_lines, in_file_order

    classifier = Classifier(bundle, device=setup.device, threads=setup.cores)  # type: ignore[arg-type]
    if name == FULL_DEPTH:
        spec = classifier.encoder.spec
        classifier.encoder.spec = replace(spec, exits=replace(spec.exits, thresholds=()))
    target, data = classifier.manifest.targets[0], setup.cache / "records.jsonl"

    def prepare(records: Sequence[Record], *_: object) -> _Timed:
        classifier.rows.clear()
        data.write_text("".join(json.dumps(record) + "\n" for record in records))

        def from_file() -> Any:
            dataset = Dataset.read(data, classifier.manifest.schema)
            lines = as_json_lines(
                in_file_order(classifier.scorer, dataset, classifier.answer(dataset.events))
            )
            return map(json.loads, b"".join(lines).splitlines())

        score = from_file if name == PREDICT else lambda: classifier.predict(records)
        return lambda: [target.classes.index(each["predictions"][target.name]["label"]) for each in score()]

    return prepare


def _kafka(name: str, bundle: Path, setup: peers.Setup) -> Callable[..., _Timed]:
    """CPU and memory are the worker's. The wall time also holds the broker's share of the same cores."""
    from confluent_kafka import TopicPartition

    from foldstream.bundle import Bundle
    from foldstream_stream.broker import Broker
    from tests.kafka import Kafka
    from tests.serving import Service

    global _pid
    folder = Path(_resources.enter_context(tempfile.TemporaryDirectory()))
    kafka = Kafka(_resources.enter_context(Broker(folder / "kafka")).address)
    service = _resources.enter_context(Service(kafka, folder))
    service.start(bundle, f"--device={setup.device}", f"--threads={setup.cores}")
    _pid, user = service.process.pid, Bundle.open(bundle).manifest.schema.user

    # Not the worker's metrics: it would be charged for answering each poll.
    reader = _resources.enter_context(closing(kafka.consumer()))
    reader.assign([TopicPartition(service.output, each, 0) for each in kafka.partitions(service.output)])

    def prepare(records: Sequence[Record], *_: object) -> _Timed:
        def work() -> list[int]:
            kafka.send(service.input, [{"value": json.dumps(r), "key": user and r[user]} for r in records])
            if len(reader.consume(len(records), 1800)) < len(records):
                raise TimeoutError("The predictions did not arrive.")
            return []

        return work

    return prepare
