"""The figures that any labelled set of events gives."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn import metrics
from sklearn.manifold import TSNE

from foldstream.arrays import Floats, Ints
from foldstream.explanations import effects
from foldstream.features import Features
from foldstream.quality import confusion, evaluation, judged_rows, macro_f1, user_numbers
from foldstream.schema import Event
from foldstream.scorer import Scorer
from foldstream_export.resampling import interval, resampled_macro_f1

Figures = dict[str, Any]
MAPPED_ROWS = 1000
_CURVE_POINTS, _CALIBRATION_BINS = 60, 10
_MISTAKES, _QUOTED_CHARACTERS, _IMPORTANT = 10, 600, 15


@dataclass
class Sample:
    """Labelled events that the bundle was not fitted on."""

    scorer: Scorer
    events: Sequence[Event]
    labels: Ints
    features: Features

    def __post_init__(self) -> None:
        self._manifest, self._probabilities = self.scorer.manifest, self.scorer.probabilities(self.features)
        self._judged, self._users = judged_rows(self._manifest, self.events), user_numbers(self.events)
        self._weighted = self._manifest.weighted(self._probabilities)
        self.mapped = np.sort(np.random.default_rng(0).permutation(len(self.events))[:MAPPED_ROWS])

    def figures(self, embedding: Floats) -> Figures:
        """`embedding` is that of the `mapped` rows."""
        manifest = self._manifest
        found = evaluation(manifest, self.events, self.labels, self._probabilities)
        for number, target in enumerate(manifest.targets):
            rows = self._judged[self.labels[self._judged, number] >= 0]
            if len(rows):
                found["targets"][target.name] |= self._target(number, rows)
        points = _map(embedding if embedding.size else self.features.scores[self.mapped])
        models = [spec.base for spec in manifest.models]
        return {"bundle": manifest.id, "models": models, **found, "map": points.round(3).tolist()}

    def compared(self, number: int, probabilities: Floats) -> Figures:
        """The macro-F1 of other probabilities for one target, and its gain over the text model's."""
        span, rows = self.scorer.spans[number], self._judged
        weights = self._manifest.weighted(np.ones(self.scorer.spans[-1].stop))[span]
        truth, ours = self.labels[rows, number], probabilities[rows] * weights
        samples, text = (
            resampled_macro_f1(truth, scores, self._users[rows])
            for scores in (ours, np.exp(self.features.scores[rows, span]) * weights)
        )
        return {
            "macro_f1": macro_f1(confusion(truth, ours)),
            "interval": interval(samples),
            "gain": interval(samples - text),
        }

    def _target(self, number: int, rows: Ints) -> Figures:
        span, classes = self.scorer.spans[number], self._manifest.targets[number].classes
        truth, probabilities = self.labels[rows, number], self._probabilities[rows, span]
        chosen, matrix = (
            self._weighted[rows, span].argmax(axis=1),
            confusion(truth, self._weighted[rows, span]),
        )
        sureness, shipped = (
            probabilities[np.arange(len(rows)), chosen],
            self.compared(number, self._probabilities[:, span]),
        )
        wrong = [at for at in np.argsort(-sureness, kind="stable") if chosen[at] != truth[at]][:_MISTAKES]
        names, values = effects(self.scorer, self.features.take(self.mapped), number)
        importance = sorted(
            zip(names, np.abs(values).mean(axis=0).tolist(), strict=True), key=lambda each: -each[1]
        )
        averages = {
            kind: metrics.precision_recall_fscore_support(truth, chosen, average=kind, zero_division=0)
            for kind in ("micro", "macro")
        }
        by_chance = float(matrix.sum(axis=0) @ matrix.sum(axis=1)) / len(rows) ** 2
        return {
            "interval": shipped["interval"],
            "averages": {
                kind: dict(zip(("precision", "recall", "f1"), map(float, each[:3]), strict=True))
                for kind, each in averages.items()
            },
            "majority_accuracy": float(np.bincount(truth).max() / len(rows)),
            "kappa": float(np.mean(truth == chosen) - by_chance) / (1 - by_chance) if by_chance < 1 else 0.0,
            "confusion": matrix.tolist(),
            "curves": {
                name: _curves(truth == k, probabilities[:, k])
                for k, name in enumerate(classes)
                if 0 < np.sum(truth == k) < len(rows)
            },
            "calibration": _calibration(sureness, chosen == truth),
            "stages": {
                "Text model": self.compared(number, np.exp(self.features.scores[:, span])),
                "As shipped": shipped,
            },
            "importance": [each for each in importance[:_IMPORTANT] if each[1]],
            "map_labels": self.labels[self.mapped, number].tolist(),
            "mistakes": [
                {
                    "text": self.events[rows[at]].text[:_QUOTED_CHARACTERS],
                    "truth": classes[truth[at]],
                    "predicted": classes[chosen[at]],
                    "probability": float(sureness[at]),
                }
                for at in wrong
            ],
        }


def _curves(positive: Any, scores: Floats) -> Figures:
    def thinned(x: Floats, y: Floats) -> Any:
        return np.c_[x, y][np.unique(np.linspace(0, len(x) - 1, _CURVE_POINTS).astype(int))].round(3).tolist()

    precision, recall, _ = metrics.precision_recall_curve(positive, scores)
    return {
        "roc": thinned(*metrics.roc_curve(positive, scores)[:2]),
        "roc_area": float(metrics.roc_auc_score(positive, scores)),
        "precision_recall": thinned(recall, precision),
        "precision_recall_area": float(metrics.average_precision_score(positive, scores)),
    }


def _calibration(sureness: Floats, right: Any) -> Figures:
    """In bins of equal size."""
    bins = np.array_split(np.argsort(sureness), np.clip(len(right) // 20, 1, _CALIBRATION_BINS))
    points = np.array([(sureness[each].mean(), right[each].mean()) for each in bins])
    return {"points": points.round(3).tolist(), "error": float(np.abs(points[:, 0] - points[:, 1]).mean())}


def _map(embedding: Floats) -> Floats:
    """t-SNE, scaled to the unit square."""
    if len(embedding) < 10:
        return np.empty((0, 2))
    tsne = TSNE(perplexity=min(30, len(embedding) // 4), init="random", max_iter=500, random_state=0)
    points = tsne.fit_transform(embedding).astype(np.float64)
    return (points - points.min(axis=0)) / np.ptp(points, axis=0).clip(1e-9)  # type: ignore[no-any-return]
