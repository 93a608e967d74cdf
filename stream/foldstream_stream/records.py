"""What a Kafka record means on the way in, and what is written on the way out."""

import functools
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import msgspec
from aiokafka.partitioner import murmur2

from foldstream.errors import BadEvent
from foldstream.values import as_class
from foldstream_stream.observer import Scored
from foldstream_stream.topics import Topic

SOURCE = "foldstream.source"
REASON = "foldstream.reason"
TRUNCATED = "foldstream.truncated"
ERASE = "foldstream.erase"

Headers = Sequence[tuple[str, bytes | None]]
Outgoing = tuple[bytes | None, bytes | None, Headers]
# Framing around one record alone in its batch, and around each header, with room to spare.
_RECORD_FRAMING, _HEADER_FRAMING = 128, 12


class Source(msgspec.Struct, gc=False):
    topic: str
    partition: int
    offset: int


def parse_source(header: bytes) -> tuple[Source, int]:
    """Where a routed record or dead letter came from, and its timestamp there."""
    topic, partition, offset, timestamp = header.split(b" ")
    return Source(topic.decode(), int(partition), int(offset)), int(timestamp)


class Inbound(msgspec.Struct, gc=False):
    """An input record, whether it was read from the input topic or from the routed one."""

    key: bytes | None
    value: bytes | None
    headers: Headers
    source: Source
    timestamp: int

    @classmethod
    def of(cls, records: Sequence[Any]) -> list["Inbound"]:
        return [
            cls(
                each.key,
                each.value,
                each.headers,
                Source(each.topic, each.partition, each.offset),
                each.timestamp,
            )
            for each in records
        ]

    @classmethod
    def of_routed(cls, records: Sequence[Any]) -> list["Inbound"]:
        return [
            cls(each.key, each.value, each.headers[:-1], *parse_source(each.headers[-1][1]))
            for each in records
        ]

    def with_source(self) -> Headers:
        """The timestamp travels here too: on the record, an old one would have retention delete it."""
        source = self.source
        return [
            *self.headers,
            (SOURCE, f"{source.topic} {source.partition} {source.offset} {self.timestamp}".encode()),
        ]

    def erased_user(self) -> str | None:
        """The user, if this record is a request to erase one."""
        if self.value or all(name != ERASE for name, _ in self.headers):
            return None
        try:
            return as_class((self.key or b"").decode())
        except ValueError:
            raise BadEvent("the key of a request to erase is not a user") from None


@functools.lru_cache(maxsize=1 << 17)
def key_hash(key: bytes) -> int:
    """As Java's default partitioner has it, so that predictions can be joined with other topics."""
    return int(murmur2(key) & 0x7FFFFFFF)


class Outbox:
    """The records of one transaction."""

    def __init__(self, dead: Topic) -> None:
        self.records: dict[tuple[str, int], list[Outgoing]] = defaultdict(list)
        self.rows: dict[tuple[str, int], dict[str, bytes | None]] = defaultdict(dict)
        """Changed rows, by changelog partition. None deletes one."""
        self.outcomes: Counter[str] = Counter()
        self.timestamps: list[int] = []
        """Of the input records that got a prediction."""
        self.scored: list[Scored] = []
        self._dead = dead

    def dead_letter(self, record: Inbound, reason: str) -> None:
        key, value, limit = record.key, record.value, self._dead.max_bytes
        headers = [*record.with_source(), (REASON, reason.encode())]
        if size(key, value, headers) > limit:
            # The source header still leads to the whole record.
            headers = [*headers[-2:], (TRUNCATED, str(len(value or b"")).encode())]
            key = key and key[: limit // 4]
            value = value and value[: max(limit - size(key, None, headers), 0)]
        self.records[self._dead.name, record.source.partition % self._dead.partitions].append(
            (key, value, headers)
        )
        self.outcomes["dead_letter"] += 1


def size(key: bytes | None, value: bytes | None, headers: Headers) -> int:
    total = _RECORD_FRAMING + len(key or b"") + len(value or b"")
    for name, content in headers:
        total += _HEADER_FRAMING + len(name.encode()) + len(content or b"")
    return total
