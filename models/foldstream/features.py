"""The stacker's inputs. Training and serving both get them from here."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from foldstream.aggregates import DAY, NO_ID, Expiry, advance
from foldstream.arrays import Floats, Ints
from foldstream.bundle import Manifest
from foldstream.readings import Reading
from foldstream.rows import Layout
from foldstream.schema import Event
from foldstream.text_statistics import STATISTICS, text_statistics

Rows = Mapping[str, bytes | None]
# A count that grows for ever would act as a clock, and the stacker would learn dates from it.
COUNT_CAP = 100
# Tracked numbers are compressed and clipped, so one absurd value fades from a mean like any other.
_LARGEST_TRACKED = np.log1p(np.float32(1e12))
_LOWEST_SCORE = -10


class Features(NamedTuple):
    numbers: Floats
    categories: NDArray[np.object_]
    history: Ints
    """How many earlier events each event's user has."""


class Featuriser:
    def __init__(self, manifest: Manifest) -> None:
        self._schema = schema = manifest.schema
        scores = [f"score:{target.name}={name}" for target in manifest.targets for name in target.classes]
        measured = [f"text:{name}" for name in STATISTICS] + [f"meta:{name}" for name in schema.numbers]
        clock = ["time:gap", "time:hour_sin", "time:hour_cos"]
        model_free = [*clock, *measured]
        self.layout = Layout([*model_free, *(f"{name}@{manifest.encoder.id}" for name in scores)])

        own = [*scores, "score:depth", *measured, "time:hour"]
        own += [f"embedding:{column}" for column in manifest.encoder.embedding_columns]
        user = ["count", "scores_seen", "time:activity", "time:gap"]
        user += [f"{kind}:{name}" for kind in ("mean", "recent") for name in (*model_free, *scores)]
        self.names = [*own, *(f"user:{name}" for name in user if schema.user)]
        """The columns of `Features.numbers`."""

    def __call__(
        self, events: Sequence[Event], reading: Reading, rows: Rows, expiry: Expiry | None = None
    ) -> tuple[Features, dict[str, bytes]]:
        """The events' features, and the new rows of their users. `rows` is only read."""
        schema, count = self._schema, len(events)
        times = np.array([event.time for event in events])
        hours = times % DAY / 3600 if schema.time else np.full(count, np.nan)
        numbers = np.array([event.numbers for event in events], np.float32).reshape(count, -1)
        measured = np.hstack([text_statistics([event.text for event in events]), numbers])
        categories = np.array([event.categories for event in events], object).reshape(count, -1)
        columns = [reading.scores, reading.depth, measured, hours, reading.embedding]
        if not schema.user:
            return Features(_side_by_side(columns), categories, np.zeros(count, np.int64)), {}

        slot_of: dict[str | int, int] = {}
        # An event without a user gets a row of its own, which is not kept.
        slots = [slot_of.setdefault(event.user or place, len(slot_of)) for place, event in enumerate(events)]
        table = self.layout.decode([rows.get(user) if isinstance(user, str) else None for user in slot_of])
        ids = [xxh3_64_intdigest(event.id.encode()) if event.id else NO_ID for event in events]
        angles = hours * (np.pi / 12)
        compressed = np.copysign(np.minimum(np.log1p(np.abs(measured)), _LARGEST_TRACKED), measured)
        tracked = [
            hours,
            np.sin(angles),
            np.cos(angles),
            compressed,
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
        return Features(_side_by_side(columns), categories, after["count"].astype(np.int64) - 1), new_rows


def _side_by_side(columns: Sequence[np.ndarray]) -> Floats:
    return np.concatenate([c[:, None] if c.ndim == 1 else c for c in columns], axis=1, dtype=np.float32)
