"""Watches committed predictions: exits, cut texts, drift from training, and accuracy against late labels."""

import asyncio
import logging
from collections import OrderedDict, defaultdict, deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from aiokafka.errors import KafkaError
from msgspec.structs import replace

from foldstream.arrays import Floats
from foldstream.errors import BadEvent, FoldstreamError
from foldstream.manifest import Manifest
from foldstream.profile import drift
from foldstream.quality import confusion, macro_f1
from foldstream.readings import Reading
from foldstream.schema import Event, Record, class_spans, decode_record, read_field
from foldstream.values import as_category, as_name
from foldstream_stream import clients, metrics
from foldstream_stream.cluster import Cluster

log = logging.getLogger(__name__)
_SAMPLE, _SMALLEST_SAMPLE, _SAMPLED_PER_BATCH = 2000, 500, 128
_REMEMBERED_PREDICTIONS, _LABEL_WINDOW = 200_000, 5000
_SAMPLED_CHARACTERS = 20_000
_REFRESH_SECONDS = 5


class Scored(NamedTuple):
    manifest: Manifest
    events: Sequence[Event]
    reading: Reading
    probabilities: Floats


class Observer:
    """Its windows are bounded and in memory. They restart with the worker, and with a new bundle."""

    def __init__(self, manifest: Manifest, *, expects_labels: bool) -> None:
        self._expects_labels = expects_labels
        self._restart(manifest)

    def observe(self, scored: Scored) -> None:
        manifest, events, reading, probabilities = scored
        if manifest is not self._manifest:
            self._restart(manifest)
        for depth, count in enumerate(np.bincount(reading.depth).tolist()):
            if count:
                metrics.EXITS.labels(depth).inc(count)
        metrics.CUT.inc(int(reading.cut.sum()))
        step = 1 + len(events) // _SAMPLED_PER_BATCH
        self._events.extend(replace(event, text=event.text[:_SAMPLED_CHARACTERS]) for event in events[::step])
        self._probabilities.extend(probabilities[::step].copy())
        if self._expects_labels:
            weighted = manifest.weighted(probabilities)
            classes = [weighted[:, span].argmax(axis=1).tolist() for span in class_spans(manifest.targets)]
            self._predicted.update(
                zip((event.id for event in events), zip(*classes, strict=True), strict=True)
            )
            while len(self._predicted) > _REMEMBERED_PREDICTIONS:
                self._predicted.popitem(last=False)

    def label(self, record: Record) -> None:
        """Takes `id`, and a field named after each target. With one target, `label` does too."""
        targets, id = self._manifest.targets, read_field(record, "id", as_name)
        if id is None or (predicted := self._predicted.pop(id, None)) is None:
            return
        for target, chosen in zip(targets, predicted, strict=True):
            truth = read_field(
                record, target.name if target.name in record or targets[1:] else "label", as_category
            )
            classes = [as_category(name) for name in target.classes]
            if truth in classes:
                self._pairs[target.name].append((classes.index(truth), chosen))

    def refresh(self) -> None:
        if len(self._events) >= _SMALLEST_SAMPLE:
            for name, index in drift(self._manifest, self._events, np.array(self._probabilities)).items():
                metrics.DRIFT.labels(*name.split(":", 1)).set(index)
        for target in self._manifest.targets:
            if pairs := self._pairs[target.name]:
                truth, chosen = np.array(pairs).T
                matrix = confusion(truth, np.eye(len(target.classes), dtype=np.float32)[chosen])
                metrics.LABELLED.labels(target.name).set(len(pairs))
                metrics.ACCURACY.labels(target.name).set(matrix.trace() / len(pairs))
                metrics.MACRO_F1.labels(target.name).set(macro_f1(matrix))

    async def keep_fresh(self) -> None:
        while True:
            await asyncio.sleep(_REFRESH_SECONDS)
            self.refresh()

    async def follow_labels(self, cluster: Cluster, topic: str) -> None:
        """Every worker reads all labels, and keeps those of its own predictions."""
        while True:
            try:
                async with clients.reader(cluster, topic, auto_offset_reset="latest") as reader:
                    async for message in reader:
                        try:
                            self.label(decode_record(message.value))
                        except BadEvent:
                            metrics.BAD_LABELS.inc()
            except (KafkaError, FoldstreamError) as error:
                log.warning("Cannot read labels from %s: %r", topic, error)
            await asyncio.sleep(_REFRESH_SECONDS)

    def _restart(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._events: deque[Event] = deque(maxlen=_SAMPLE)
        self._probabilities: deque[Floats] = deque(maxlen=_SAMPLE)
        self._predicted: OrderedDict[str | None, tuple[int, ...]] = OrderedDict()
        self._pairs: dict[str, deque[tuple[int, int]]] = defaultdict(lambda: deque(maxlen=_LABEL_WINDOW))
        for gauge in (metrics.DRIFT, metrics.LABELLED, metrics.ACCURACY, metrics.MACRO_F1):
            gauge.clear()
