"""A loaded bundle, with its users' rows in memory."""

import logging
import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np

from foldstream.bundle import Bundle
from foldstream.devices import DeviceChoice, choose_device, choose_threads
from foldstream.errors import BadEvent
from foldstream.features import Features
from foldstream.joining import Joiner
from foldstream.manifest import GraphName
from foldstream.readings import Reading
from foldstream.schema import Event, Record
from foldstream.scorer import Answers, Prediction, Scorer
from foldstream.text_models import load_text_model

log = logging.getLogger(__name__)
# Enough to fill a bucket for each common length, and little enough to keep memory flat.
CHUNK = 4096
Watch = Callable[[Reading, Features], object]


class Classifier:
    """Scores records as `serve` does. It remembers each user between calls, and is not thread-safe.

    >>> classifier = Classifier("bundle")
    >>> classifier.predict([{"text": "Lost my bag again", "name": "u17"}])
    """

    def __init__(
        self,
        bundle: str | os.PathLike[str],
        *,
        device: DeviceChoice = "auto",
        threads: int | None = None,
        graph: GraphName | None = None,
    ) -> None:
        opened = Bundle.open(Path(bundle))
        self.manifest = opened.manifest
        threads = choose_threads(threads)
        self.encoder = load_text_model(opened, choose_device(device), threads, graph)
        self.scorer = Scorer(opened)
        self.rows: dict[str, bytes] = {}
        """Each user's row. Delete a key to forget that user."""
        log.info(
            "Bundle %s runs its %s graph on %s (threads: %d).",
            *(self.manifest.id, self.encoder.info["graph"], self.encoder.info["device"], threads),
        )

    def predict(self, records: Iterable[Record | str]) -> list[Prediction]:
        """One prediction per record, scored in the order given. A string is a record with only a text.

        A bad record raises BadEvent before any row has changed.
        """
        if isinstance(records, str | dict):
            raise TypeError("predict takes a list of records; put a single one in a list.")
        schema, events = self.manifest.schema, []
        for position, record in enumerate(records):
            try:
                if not hasattr(record, "get") and not isinstance(record, str):
                    raise BadEvent("not a mapping or a string")
                events.append(schema.event({schema.text[0]: record} if isinstance(record, str) else record))
            except BadEvent as error:
                raise BadEvent(f"Record {position}: {error}.") from None
        return self.scorer.predictions(events, self.answer(events))

    def answer(self, events: Sequence[Event], watch: Watch | None = None) -> Answers:
        """Scores parsed events in order, and advances their users' rows. `watch` sees each chunk."""
        classes = self.scorer.spans[-1].stop
        parts = [Answers(np.empty((0, classes)), np.empty(0, np.int64), np.empty(0, bool))]
        for start in range(0, len(events), CHUNK):
            chunk = events[start : start + CHUNK]
            reading = self.encoder.read(Joiner(self.rows, self.manifest.joining).texts(chunk))
            features, new_rows = self.scorer.featurise(chunk, reading, self.rows)
            parts.append(self.scorer.answer(features, reading))
            self.rows.update(new_rows)
            if watch:
                watch(reading, features)
        return Answers(*map(np.concatenate, zip(*parts, strict=True)))
