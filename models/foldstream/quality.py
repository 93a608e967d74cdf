"""Scores of predicted classes against true ones. Rows whose label is unknown do not count."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from foldstream.arrays import Floats, Ints
from foldstream.manifest import Manifest
from foldstream.schema import Event, Target, class_spans

_POSTS_SEEN = (1, 2, 5, 10, 20, 50)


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


def user_numbers(events: Sequence[Event]) -> Ints:
    """An event without a user counts as a user of its own."""
    number_of: dict[str | int, int] = {}
    return np.array([number_of.setdefault(each.user or at, len(number_of)) for at, each in enumerate(events)])


def last_of_each_user(events: Sequence[Event], most_posts: float = np.inf) -> Ints:
    """The place of each user's last event among their first `most_posts`."""
    last: dict[int, int] = {}
    seen: Counter[int] = Counter()
    for place, user in enumerate(user_numbers(events).tolist()):
        seen[user] += 1
        if seen[user] <= most_posts:
            last[user] = place
    return np.array(list(last.values()))


def judged_rows(manifest: Manifest, events: Sequence[Event]) -> Ints:
    """The events whose answers are scored: all, or each user's last where labels belong to users."""
    return last_of_each_user(events) if manifest.level == "user" else np.arange(len(events))


def evaluation(
    manifest: Manifest, events: Sequence[Event], labels: Ints, probabilities: Floats
) -> dict[str, Any]:
    def figures(rows: Ints) -> dict[str, dict[str, Any]]:
        return summarise(labels[rows], weighted[rows], manifest.targets)

    weighted, judged = manifest.weighted(probabilities), judged_rows(manifest, events)
    targets = figures(judged)
    if manifest.level == "post":
        return {"rows": len(events), "targets": targets}
    for posts in _POSTS_SEEN:
        for name, found in figures(last_of_each_user(events, posts)).items():
            targets[name].setdefault("macro_f1_by_posts_seen", {})[str(posts)] = found["macro_f1"]
    return {"rows": len(events), "users": len(judged), "targets": targets}
