"""A file's records as events, in the order in which they are scored."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from foldstream.arrays import Ints
from foldstream.dates import to_iso
from foldstream.errors import BadEvent, FoldstreamError, NoText
from foldstream.files import UTF_8, read_records
from foldstream.manifest import Level
from foldstream.schema import Event, Record, Schema, Target, read_field
from foldstream.values import as_category, as_class

log = logging.getLogger(__name__)
UNKNOWN = -1


@dataclass
class Dataset:
    path: Path
    records: list[Record]
    """In file order."""
    events: list[Event]
    """In time order, ties in file order."""
    positions: list[int]
    """Each event's place in `records`."""
    rejected: dict[int, BadEvent]

    @classmethod
    def read(cls, path: Path, schema: Schema, labels: Sequence[str] = (), encoding: str = UTF_8) -> "Dataset":
        records = read_records(
            path, [*schema.text, *labels], schema.fields, [*schema.numbers, *labels], encoding
        )
        for field in schema.fields:
            if field != schema.id and records and all(record[field] is None for record in records):
                log.warning("%s has no values for %r; they count as missing.", path, field)
        return cls.of(path, records, schema)

    @classmethod
    def of(cls, path: Path, records: list[Record], schema: Schema) -> "Dataset":
        if column := schema.time:
            try:
                iso = to_iso([record[column] for record in records])
            except ValueError as error:
                raise FoldstreamError(f"{path}: column {column!r} {error}.") from None
            if iso:
                records = [{**each, column: iso.get(str(each[column]), each[column])} for each in records]
        events: dict[int, Event] = {}
        rejected: dict[int, BadEvent] = {}
        for position, record in enumerate(records):
            try:
                events[position] = schema.event(record)
            except BadEvent as error:
                rejected[position] = error.with_traceback(None)
        # A file has no Kafka timestamp to fall back on, so a missing time is that of the row before.
        time = next((event.time for event in events.values() if not math.isnan(event.time)), math.nan)
        positions = list(events)
        if not math.isnan(time):
            for event in events.values():
                time = event.time = time if math.isnan(event.time) else event.time
            positions.sort(key=lambda position: events[position].time)
        return cls(path, records, [events[position] for position in positions], positions, rejected)

    def problem(self, position: int, reason: object) -> str:
        return f"{self.path}, row {position + 1}: {reason}."

    def require_clean(self) -> None:
        """Stops at a malformed value. Rows without text are left out, and counted aloud."""
        for position, error in self.rejected.items():
            if not isinstance(error, NoText):
                raise FoldstreamError(self.problem(position, error))
        if self.rejected:
            first = self.problem(*next(iter(self.rejected.items())))
            log.warning("%d rows without text are left out. The first: %s", len(self.rejected), first)
        if not self.events:
            raise FoldstreamError(f"{self.path} has no rows with text.")

    def label_names(self, column: str) -> list[str | None]:
        names = []
        for position in self.positions:
            try:
                names.append(read_field(self.records[position], column, as_class))
            except BadEvent as error:
                raise FoldstreamError(self.problem(position, error)) from None
        return names

    def labels(self, targets: Sequence[Target], level: Level = "post") -> Ints:
        """Class numbers, one column per target. An empty cell is UNKNOWN."""
        labels = np.full((len(self.events), len(targets)), UNKNOWN)
        for column, target in enumerate(targets):
            numbers = {as_category(name): number for number, name in enumerate(target.classes)}
            for row, name in enumerate(self.label_names(target.name)):
                if name is None:
                    continue
                if as_category(name) not in numbers:
                    reason = f"{target.name!r} is {name!r}, but the classes are {', '.join(target.classes)}"
                    raise FoldstreamError(self.problem(self.positions[row], reason))
                labels[row, column] = numbers[as_category(name)]
            if level == "user":
                self._spread_over_users(labels[:, column], target)
        return labels

    def _spread_over_users(self, labels: Ints, target: Target) -> None:
        """A label on any of a user's rows holds for all of them."""
        known: dict[str | int, int] = {}
        for row in np.flatnonzero(labels != UNKNOWN).tolist():
            if (first := known.setdefault(self.events[row].user or row, labels[row])) != labels[row]:
                reason = (
                    f"{target.name!r} is {target.classes[labels[row]]!r}, but {target.classes[first]!r} in "
                    "another of this user's rows. With --level user, a user has one label"
                )
                raise FoldstreamError(self.problem(self.positions[row], reason))
        labels[:] = [known.get(event.user or row, UNKNOWN) for row, event in enumerate(self.events)]
