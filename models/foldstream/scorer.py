"""The one scoring step behind `Classifier`, `predict`, `evaluate` and `serve`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from foldstream.aggregates import Expiry
from foldstream.arrays import Flags, Floats, Ints
from foldstream.bundle import Bundle
from foldstream.exits import log_softmax
from foldstream.features import Features, Featuriser
from foldstream.readings import Reading
from foldstream.rows import Rows
from foldstream.schema import Event, class_spans

Prediction = dict[str, Any]


class Answers(NamedTuple):
    probabilities: Floats
    history: Ints
    cut: Flags

    def take(self, rows: Sequence[int]) -> "Answers":
        return Answers(self.probabilities[rows], self.history[rows], self.cut[rows])


class Scorer:
    def __init__(self, bundle: Bundle) -> None:
        self.manifest = manifest = bundle.manifest
        self.spans = class_spans(manifest.targets)
        self.featurise = Featuriser(manifest)
        self.stackers = {}
        for target, spec in manifest.stackers.items():
            from foldstream.stacker import Stacker  # CatBoost takes a second to import.

            columns = [self.featurise.names.index(name) for name in spec.features]
            self.stackers[target] = Stacker(bundle.file(spec.file), columns)

    def step(
        self, events: Sequence[Event], reading: Reading, rows: Rows, expiry: Expiry | None = None
    ) -> tuple[Answers, dict[str, bytes]]:
        """A pure function of the events, their reading and their users' rows."""
        features, new_rows = self.featurise(events, reading, rows, expiry)
        return self.answer(features, reading), new_rows

    def answer(self, features: Features, reading: Reading) -> Answers:
        return Answers(self.probabilities(features), features.history, reading.cut)

    def probabilities(self, features: Features) -> Floats:
        scores = features.scores.astype(np.float64)
        for target, span in zip(self.manifest.targets, self.spans, strict=True):
            if stacker := self.stackers.get(target.name):
                scores[:, span] += stacker.correction(features)
        return np.exp(log_softmax(scores, self.spans))

    def predictions(self, events: Sequence[Event], answers: Answers) -> list[Prediction]:
        """The answers in their published form."""
        model, weighted = self.manifest.id, self.manifest.weighted(answers.probabilities)
        predictions: list[Prediction] = [
            {"id": event.id, "user": event.user, "history": history, "model": model, "predictions": {}}
            for event, history in zip(events, answers.history.tolist(), strict=True)
        ]
        for target, span in zip(self.manifest.targets, self.spans, strict=True):
            name, classes, probabilities = target.name, target.classes, answers.probabilities[:, span]
            best, rounded = weighted[:, span].argmax(axis=1).tolist(), probabilities.round(6).tolist()
            for prediction, label, row in zip(predictions, best, rounded, strict=True):
                prediction["predictions"][name] = {
                    "label": classes[label],
                    "probabilities": dict(zip(classes, row)),  # noqa: B905 (a keyword slows this loop)
                }
        for position in np.flatnonzero(answers.cut):
            predictions[position]["truncated"] = True
        return predictions
