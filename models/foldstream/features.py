"""The stacker's inputs. Training and serving both get them from here."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from foldstream.aggregates import DAY, Expiry, advance
from foldstream.arrays import Floats, Ints
from foldstream.exits import log_softmax
from foldstream.joining import Joiner, id_hash
from foldstream.manifest import Manifest
from foldstream.readings import Reading
from foldstream.rows import Layout, Rows, Table
from foldstream.schema import Event, class_spans
from foldstream.text_statistics import STATISTICS, text_statistics

# A count that grows for ever would act as a clock, and the stacker would learn dates from it.
COUNT_CAP = 100
# Tracked numbers are compressed and clipped, so one absurd value fades from a mean like any other.
_LARGEST_TRACKED = np.log1p(np.float32(1e12))
_LOWEST_SCORE = -10
# A user's posts are alike, so the evidence in their mean levels off. This many give half of it.
_HALF_EVIDENCE = 8


class Features(NamedTuple):
    numbers: Floats
    categories: NDArray[np.object_]
    history: Ints
    """How many earlier events each event's user has."""
    scores: Floats
    """The log-probabilities that the stacker corrects."""

    def take(self, rows: Ints) -> "Features":
        return Features._make(array[rows] for array in self)

    @classmethod
    def join(cls, parts: Sequence["Features"]) -> "Features":
        return cls._make(map(np.concatenate, zip(*parts, strict=True)))


def evidence(posts: Floats | Ints) -> Floats:
    """From 0 for one post towards 1."""
    return ((posts - 1) / (posts + _HALF_EVIDENCE - 2))[:, None]


class Featuriser:
    def __init__(self, manifest: Manifest) -> None:
        self._manifest, schema = manifest, manifest.schema
        scores = [f"score:{name}" for name in manifest.score_names]
        embedding = [name for name in manifest.extra_names if name.startswith("embedding:")]
        self._tracked_extras = len(embedding) if manifest.level == "user" else 0
        learnt = [*embedding[: self._tracked_extras], *scores]
        measured = [f"text:{name}" for name in STATISTICS] + [f"meta:{name}" for name in schema.numbers]
        clock = ["time:gap", "time:hour_sin", "time:hour_cos"]
        model_free = [*clock, *measured]
        whose = "+".join(model.id for model in manifest.models)
        self.layout = Layout([*model_free, *(f"{name}@{whose}" for name in learnt)])

        own = [*scores, "score:depth", *measured, "time:hour", *manifest.extra_names]
        user = ["count", "scores_seen", "time:activity", "time:gap"]
        user += [f"{kind}:{name}" for kind in ("mean", "recent") for name in (*model_free, *learnt)]
        self.names = [*own, *(f"user:{name}" for name in user if schema.user)]
        """The columns of `Features.numbers`."""

    def __call__(
        self, events: Sequence[Event], reading: Reading, rows: Rows, expiry: Expiry | None = None
    ) -> tuple[Features, dict[str, bytes]]:
        """The events' features, and the new rows of their users. `rows` is only read."""
        manifest, schema, count = self._manifest, self._manifest.schema, len(events)
        times = np.array([event.time for event in events])
        hours = times % DAY / 3600 if schema.time else np.full(count, np.nan)
        numbers = np.array([event.numbers for event in events], np.float32).reshape(count, -1)
        measured = np.hstack([text_statistics([event.text for event in events]), numbers])
        categories = np.array([event.categories for event in events], object).reshape(count, -1)
        columns = [reading.scores, reading.depth, measured, hours, reading.extras]
        if not schema.user:
            return Features(_side_by_side(columns), categories, np.zeros(count, np.int64), reading.scores), {}

        slot_of: dict[str | int, int] = {}
        # An event without a user gets a row of its own, which is not kept.
        slots = [slot_of.setdefault(event.user or place, len(slot_of)) for place, event in enumerate(events)]
        table = self.layout.decode([rows.get(user) if isinstance(user, str) else None for user in slot_of])
        ids = list(map(id_hash, events))
        angles = hours * (np.pi / 12)
        compressed = np.copysign(np.minimum(np.log1p(np.abs(measured)), _LARGEST_TRACKED), measured)
        tracked = [
            hours,
            np.sin(angles),
            np.cos(angles),
            compressed,
            reading.extras[:, : self._tracked_extras],
            np.maximum(reading.scores, _LOWEST_SCORE),
        ]
        after, gaps = advance(
            table, np.array(slots), np.array(ids, np.uint64), times, _side_by_side(tracked), expiry
        )

        seen = after["seen"]
        columns += [np.minimum(after["count"], COUNT_CAP), np.minimum(seen[:, -1], COUNT_CAP)]
        columns += [
            after["activity"],
            gaps,
            *(np.where(seen > 0, after[k], np.nan) for k in ("mean", "recent")),
        ]
        encoded = zip(slot_of, self.layout.encode(table), strict=True)
        new_rows = {user: row for user, row in encoded if isinstance(user, str)}
        if manifest.joining:
            joiner = Joiner(rows, manifest.joining)
            joiner.texts(events)
            new_rows = {user: row + joiner.stored(user) for user, row in new_rows.items()}
        history = after["count"].astype(np.int64) - 1
        return Features(_side_by_side(columns), categories, history, self._scores(reading, after)), new_rows

    def _scores(self, reading: Reading, rows: Table) -> Floats:
        if not (pooling := self._manifest.pooling):
            return reading.scores
        # A retry of an event that an earlier bundle scored finds no mean.
        posts, classes = rows["seen"][:, -1], reading.scores.shape[1]
        means = np.where(posts[:, None] > 0, rows["mean"][:, -classes:], reading.scores)
        pooled = means + evidence(posts.clip(1)) * pooling([means])
        return log_softmax(pooled, class_spans(self._manifest.targets))


def _side_by_side(columns: Sequence[np.ndarray]) -> Floats:
    return np.concatenate([c[:, None] if c.ndim == 1 else c for c in columns], axis=1, dtype=np.float32)
