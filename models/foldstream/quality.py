"""Scores of predicted classes against true ones. Rows whose label is unknown do not count."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from foldstream.arrays import Floats, Ints
from foldstream.schema import Target, class_spans


def confusion(truth: Ints, scores: Floats) -> Ints:
    """Counts by true and predicted class."""
    known, classes = truth >= 0, scores.shape[1]
    cells = truth[known] * classes + scores[known].argmax(axis=1)
    return np.bincount(cells, minlength=classes**2).reshape(classes, classes)


def macro_f1(matrix: Ints | Floats) -> float:
    """The mean over the classes that occur or are predicted."""
    sizes = matrix.sum(axis=0) + matrix.sum(axis=1)
    return float((2 * matrix.diagonal()[sizes > 0] / sizes[sizes > 0]).mean()) if sizes.any() else 0.0


def mean_macro_f1(labels: Ints, scores: Floats, spans: Sequence[slice]) -> float:
    return float(
        np.mean([macro_f1(confusion(y, scores[:, s])) for y, s in zip(labels.T, spans, strict=True)])
    )


def summarise(labels: Ints, scores: Floats, targets: tuple[Target, ...]) -> dict[str, dict[str, Any]]:
    summary = {}
    for target, truth, span in zip(targets, labels.T, class_spans(targets), strict=True):
        matrix = confusion(truth, scores[:, span])
        right, actual, predicted = matrix.diagonal(), matrix.sum(axis=1), matrix.sum(axis=0)
        summary[target.name] = {
            "macro_f1": macro_f1(matrix),
            "accuracy": float(right.sum() / max(actual.sum(), 1)),
            "rows": int(actual.sum()),
            "classes": {
                name: {
                    "precision": float(right[k] / max(predicted[k], 1)),
                    "recall": float(right[k] / max(actual[k], 1)),
                    "f1": float(2 * right[k] / max(actual[k] + predicted[k], 1)),
                    "rows": int(actual[k]),
                }
                for k, name in enumerate(target.classes)
            },
        }
    return summary
