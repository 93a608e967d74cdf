"""What is done with records: routing them by user, or scoring them. No Kafka client is touched here."""

import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from foldstream.aggregates import DAY, Expiry
from foldstream.errors import FoldstreamError
from foldstream.joining import Joiner, without_old_posts
from foldstream.rows import Rows, last_active
from foldstream.scorer import Scorer
from foldstream_stream.codec import Codec
from foldstream_stream.metrics import STAGE_SECONDS
from foldstream_stream.observer import Scored
from foldstream_stream.parsing import Parsed
from foldstream_stream.records import Inbound, Outbox, key_hash, size
from foldstream_stream.served import Served
from foldstream_stream.settings import Settings
from foldstream_stream.table import TablePartition
from foldstream_stream.topics import Topic, Topics


class Work(NamedTuple):
    """Prepared records of one partition, and that partition's rows."""

    parsed: Parsed
    table: TablePartition | None


class Job(Protocol):
    name: str
    source: Topic

    def prepare(self, partitions: Sequence[Sequence[Any]]) -> list[Parsed]:
        """The work that needs no rows. It spans partitions, and runs off the event loop."""

    def finish(self, work: Sequence[Work], outbox: Outbox) -> None:
        """The work for one transaction. It is all for one model, and in order within each partition."""


class Routing:
    name = "route"

    def __init__(self, served: Served, codec: Codec, topics: Topics, routed: Topic) -> None:
        self.source, self._routed = topics.input, routed
        self._served, self._codec, self._topics = served, codec, topics

    def prepare(self, partitions: Sequence[Sequence[Any]]) -> list[Parsed]:
        model = self._served.model
        return [Parsed.of(Inbound.of(records), model, self._codec, self._topics) for records in partitions]

    def finish(self, work: Sequence[Work], outbox: Outbox) -> None:
        name, count, limit = self._routed.name, self._routed.partitions, self._routed.max_bytes
        parsed = Parsed.join([each.parsed for each in work])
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

    def __init__(self, served: Served, codec: Codec, topics: Topics, settings: Settings) -> None:
        self.source = topics.routed or topics.input
        self._served, self._codec, self._topics = served, codec, topics
        self._inbound = Inbound.of_routed if topics.routed else Inbound.of
        self._check_keys = topics.changelog is not None and topics.routed is None
        self._expire_days = settings.expire_days

    def prepare(self, partitions: Sequence[Sequence[Any]]) -> list[Parsed]:
        model = self._served.model
        with STAGE_SECONDS.labels("parse").time():
            parts = [Parsed.of(self._inbound(each), model, self._codec, self._topics) for each in partitions]
        if self._check_keys:
            for part in parts:
                _check_keys(part)
        if not model.manifest.joining:
            _read(parts, [event.text for part in parts for event in part.events])
        return parts

    def finish(self, work: Sequence[Work], outbox: Outbox) -> None:
        by_table = defaultdict(list)
        for parsed, table in work:
            by_table[table].append(parsed)
        parts = {table: Parsed.join(each) for table, each in by_table.items()}
        rows = {table: table.rows_of(parsed.users()) for table, parsed in parts.items() if table}
        all_rows = {user: row for each in rows.values() for user, row in each.items()}
        if len(all_rows) < sum(map(len, rows.values())):
            # Producers put one user in two partitions. Each has its own row, so they cannot share a step.
            for table, parsed in parts.items():
                self.finish([Work(parsed, table)], outbox)
            return
        whole = Parsed.join(list(parts.values()))
        scorer = whole.model.scorer
        expiry = Expiry(self._expire_days * DAY, time.time() + DAY) if self._expire_days else None
        self._score(whole, all_rows, expiry, outbox)
        for table, users in rows.items():
            changed = outbox.rows[table.changelog] = {user: all_rows[user] for user in users}
            if expiry or scorer.manifest.joining:
                clock, swept = table.sweep([event.time for event in parts[table].events])
                for user, row in _aged(swept, clock, scorer, expiry).items():
                    changed.setdefault(user, row)

    def _score(
        self, parsed: Parsed, rows: dict[str, bytes | None], expiry: Expiry | None, outbox: Outbox
    ) -> None:
        """Brings `rows` up to date."""
        scorer = parsed.model.scorer
        for run, erasure in parsed.runs():
            if parsed.reading and (events := parsed.events[run]):
                reading = parsed.reading.take(run)
                answers, new_rows = scorer.step(events, reading, rows, expiry)
                outbox.scored.append(Scored(scorer.manifest, events, reading, answers.probabilities))
                rows.update(new_rows)
                self._publish(scorer.predictions(events, answers), parsed.records[run], outbox)
            if erasure and erasure[0] in rows:
                rows[erasure[0]] = None
                outbox.outcomes["erasure"] += 1

    def _publish(self, predictions: list[dict[str, Any]], records: Sequence[Inbound], outbox: Outbox) -> None:
        encode, name, count = self._codec.encode, self._topics.output.name, self._topics.output.partitions
        for prediction, record in zip(predictions, records, strict=True):
            prediction["source"] = record.source
            key = prediction["user"] and prediction["user"].encode()
            spread = key_hash(key) if key else record.source.partition
            outbox.records[name, spread % count].append((key, encode(prediction), record.headers))
        outbox.outcomes["prediction"] += len(records)
        outbox.timestamps += [record.timestamp for record in records]


def _aged(rows: dict[str, bytes], clock: float, scorer: Scorer, expiry: Expiry | None) -> Rows:
    """The rows that time has changed: old posts leave them, and idle ones are deleted."""
    changed: dict[str, bytes | None] = {}
    if joining := scorer.manifest.joining:
        trimmed = ((user, without_old_posts(row, clock, joining)) for user, row in rows.items())
        changed |= {user: row for user, row in trimmed if row != rows[user]}
    if expiry:
        idle = clock - last_active(scorer.featurise.layout.decode([*rows.values()])) > expiry.idle
        changed |= {user: None for user, expired in zip(rows, idle, strict=True) if expired}
    return changed


def read_joined(parts: Sequence[Parsed], tables: Sequence[Rows]) -> None:
    """The rest of `Scoring.prepare` for a bundle that joins posts, given each part's users' rows."""
    texts = []
    for part, rows in zip(parts, tables, strict=True):
        joiner = Joiner(rows, part.model.manifest.joining)
        for run, erasure in part.runs():
            texts += joiner.texts(part.events[run])
            if erasure:
                joiner.forget(erasure[0])
    _read(parts, texts)


def _read(parts: Sequence[Parsed], texts: Sequence[str]) -> None:
    if texts:
        with STAGE_SECONDS.labels("encode").time():
            reading, start = parts[0].model.text.read(texts), 0
        for part in parts:
            part.reading = reading.take(slice(start, start := start + len(part.events)))


def _check_keys(parsed: Parsed) -> None:
    for record, event in zip(parsed.records, parsed.events, strict=True):
        if event.user and record.key != event.user.encode():
            source = record.source
            raise FoldstreamError(
                f"--keyed-by-user is set, but the key at offset {source.offset} of {source.topic}, partition "
                f"{source.partition}, is not that event's user. Start a new --group without --keyed-by-user."
            )
