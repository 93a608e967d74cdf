"""What is done with records: routing them by user, or scoring them. No Kafka client is touched here."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import msgspec

from foldstream.aggregates import DAY, Expiry
from foldstream.bundle import Manifest
from foldstream.errors import BadEvent, FoldstreamError
from foldstream.readings import Reading, TextModel
from foldstream.schema import Event, Schema
from foldstream.scorer import Scorer
from foldstream_stream.metrics import STAGE_SECONDS
from foldstream_stream.records import Inbound, Outbox, key_hash, size
from foldstream_stream.settings import Settings
from foldstream_stream.table import TablePartition
from foldstream_stream.topics import Topic, Topics

# More than an id, a user and a source can add to a prediction, even when every character is escaped.
_PREDICTION_ROOM = 32 * 1024
_PROBABILITY_ROOM = 32


@dataclass
class Parsed:
    """One partition's records, sorted into kinds, in order."""

    records: list[Inbound] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    erasures: list[tuple[int, str, Inbound]] = field(default_factory=list)
    """Each with the number of events before it."""
    rejected: list[tuple[Inbound, str]] = field(default_factory=list)
    reading: Reading | None = None

    @classmethod
    def of(cls, records: Sequence[Inbound], schema: Schema, header_room: int) -> "Parsed":
        parsed = cls()
        for record in records:
            try:
                if record.headers:
                    if user := record.erased_user():
                        parsed.erasures.append((len(parsed.events), user, record))
                        continue
                    if size(None, None, record.headers) > header_room:
                        raise BadEvent("the headers would not fit beside a prediction")
                parsed.events.append(record.event(schema))
                parsed.records.append(record)
            except BadEvent as error:
                parsed.rejected.append((record, str(error)))
        return parsed

    @classmethod
    def join(cls, parts: Sequence["Parsed"]) -> "Parsed":
        whole = cls()
        for part in parts:
            whole.erasures += [(len(whole.events) + at, user, record) for at, user, record in part.erasures]
            whole.records += part.records
            whole.events += part.events
            whole.rejected += part.rejected
        readings = [part.reading for part in parts if part.reading]
        whole.reading = Reading.join(readings) if readings else None
        return whole

    def runs(self) -> list[tuple[slice, tuple[str, Inbound] | None]]:
        """Stretches of events, each with the erasure that follows it."""
        starts = [0, *(at for at, _, _ in self.erasures)]
        ends = [*((at, (user, record)) for at, user, record in self.erasures), (len(self.events), None)]
        return [(slice(start, end), erasure) for start, (end, erasure) in zip(starts, ends, strict=True)]


class Job(Protocol):
    name: str
    source: Topic

    def prepare(self, partitions: Sequence[Sequence[Any]]) -> list[Parsed]:
        """The work that needs no rows. It spans partitions, and runs off the event loop."""

    def finish(self, parsed: Parsed, table: TablePartition | None, outbox: Outbox) -> None:
        """The work for one partition's transaction."""


def _header_room(manifest: Manifest, topics: Topics) -> int:
    classes = sum(len(target.classes) for target in manifest.targets)
    largest = _PREDICTION_ROOM + 2 * len(msgspec.json.encode(manifest.targets)) + _PROBABILITY_ROOM * classes
    return max(topics.output.max_bytes - largest, topics.output.max_bytes // 4)


class Routing:
    name = "route"

    def __init__(self, manifest: Manifest, topics: Topics, routed: Topic) -> None:
        self.source, self._routed = topics.input, routed
        self._schema, self._header_room = manifest.schema, _header_room(manifest, topics)

    def prepare(self, partitions: Sequence[Sequence[Any]]) -> list[Parsed]:
        return [Parsed.of(Inbound.of(records), self._schema, self._header_room) for records in partitions]

    def finish(self, parsed: Parsed, table: TablePartition | None, outbox: Outbox) -> None:
        name, count, limit = self._routed.name, self._routed.partitions, self._routed.max_bytes
        for run, erasure in parsed.runs():
            users = zip([event.user for event in parsed.events[run]], parsed.records[run], strict=True)
            for user, record in [*users, erasure] if erasure else users:
                routed = (record.key, record.value, record.with_source())
                if size(*routed) > limit:
                    outbox.dead_letter(record, f"larger than the {limit} bytes that {name} takes")
                else:
                    spread = key_hash(user.encode()) if user else record.source.offset
                    outbox.records[name, spread % count].append(routed)


class Scoring:
    name = "score"

    def __init__(self, model: TextModel, scorer: Scorer, topics: Topics, settings: Settings) -> None:
        self.source = topics.routed or topics.input
        self._model, self._scorer, self._output = model, scorer, topics.output
        self._schema, self._header_room = scorer.manifest.schema, _header_room(scorer.manifest, topics)
        self._inbound = Inbound.of_routed if topics.routed else Inbound.of
        self._check_keys = topics.changelog is not None and topics.routed is None
        self._expire_days = settings.expire_days

    def prepare(self, partitions: Sequence[Sequence[Any]]) -> list[Parsed]:
        with STAGE_SECONDS.labels("parse").time():
            parts = [Parsed.of(self._inbound(each), self._schema, self._header_room) for each in partitions]
        if self._check_keys:
            for part in parts:
                _check_keys(part)
        if texts := [event.text for part in parts for event in part.events]:
            with STAGE_SECONDS.labels("encode").time():
                reading, start = self._model.read(texts), 0
            for part in parts:
                part.reading = reading.take(slice(start, start := start + len(part.events)))
        return parts

    def finish(self, parsed: Parsed, table: TablePartition | None, outbox: Outbox) -> None:
        expiry = Expiry(self._expire_days * DAY, time.time() + DAY) if self._expire_days else None
        rows = table.get({event.user for event in parsed.events if event.user}) if table else {}
        for run, erasure in parsed.runs():
            if parsed.reading and (events := parsed.events[run]):
                answers, new_rows = self._scorer.step(events, parsed.reading.take(run), rows, expiry)
                rows.update(new_rows)
                outbox.rows.update(new_rows)
                self._publish(self._scorer.predictions(events, answers), parsed.records[run], outbox)
            if erasure and table:
                rows[erasure[0]] = outbox.rows[erasure[0]] = None
                outbox.outcomes["erasure"] += 1
        if table and expiry:
            times = [event.time for event in parsed.events]
            for user in table.idle_users(times, self._scorer.featurise.layout, expiry):
                outbox.rows.setdefault(user, None)

    def _publish(self, predictions: list[dict[str, Any]], records: Sequence[Inbound], outbox: Outbox) -> None:
        encode, name, count = msgspec.json.encode, self._output.name, self._output.partitions
        for prediction, record in zip(predictions, records, strict=True):
            prediction["source"] = record.source
            key = prediction["user"] and prediction["user"].encode()
            spread = key_hash(key) if key else record.source.partition
            outbox.records[name, spread % count].append((key, encode(prediction), record.headers))
        outbox.outcomes["prediction"] += len(records)
        outbox.timestamps += [record.timestamp for record in records]


def _check_keys(parsed: Parsed) -> None:
    for record, event in zip(parsed.records, parsed.events, strict=True):
        if event.user and (record.key or b"").strip() != event.user.encode():
            source = record.source
            raise FoldstreamError(
                f"--keyed-by-user is set, but the key at offset {source.offset} of {source.topic}, partition "
                f"{source.partition}, is not that event's user. Start a new --group without --keyed-by-user."
            )
