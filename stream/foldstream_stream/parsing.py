"""One partition's records, sorted into events, erasures and rejects."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import msgspec

from foldstream.errors import BadEvent
from foldstream.manifest import Manifest
from foldstream.readings import Reading
from foldstream.schema import Event
from foldstream_stream.codec import Codec
from foldstream_stream.records import Inbound, size
from foldstream_stream.served import Model
from foldstream_stream.topics import Topics

# More than an id, a user and a source can add to a prediction, even when every character is escaped.
_PREDICTION_ROOM = 32 * 1024
_PROBABILITY_ROOM = 32


@dataclass
class Parsed:
    model: Model
    """The one whose schema read the records, and which must therefore score them."""
    records: list[Inbound] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    erasures: list[tuple[int, str, Inbound]] = field(default_factory=list)
    """Each with the number of events before it."""
    rejected: list[tuple[Inbound, str]] = field(default_factory=list)
    reading: Reading | None = None

    @classmethod
    def of(cls, records: Sequence[Inbound], model: Model, codec: Codec, topics: Topics) -> "Parsed":
        parsed, schema, decode = cls(model), model.manifest.schema, codec.decode
        header_room = _header_room(model.manifest, topics.output.max_bytes)
        for record in records:
            try:
                if record.headers:
                    if user := record.erased_user():
                        parsed.erasures.append((len(parsed.events), user, record))
                        continue
                    if size(None, None, record.headers) > header_room:
                        raise BadEvent("the headers would not fit beside a prediction")
                parsed.events.append(schema.event(decode(record.value), record.timestamp / 1000))
                parsed.records.append(record)
            except BadEvent as error:
                parsed.rejected.append((record, str(error)))
        return parsed

    @classmethod
    def join(cls, parts: Sequence["Parsed"]) -> "Parsed":
        """Without their rejects."""
        whole = cls(parts[0].model)
        for part in parts:
            whole.erasures += [(len(whole.events) + at, user, record) for at, user, record in part.erasures]
            whole.records += part.records
            whole.events += part.events
        readings = [part.reading for part in parts if part.reading]
        whole.reading = Reading.join(readings) if readings else None
        return whole

    def users(self) -> set[str]:
        return {event.user for event in self.events if event.user} | {user for _, user, _ in self.erasures}

    def runs(self) -> list[tuple[slice, tuple[str, Inbound] | None]]:
        """Stretches of events, each with the erasure that follows it."""
        starts = [0, *(at for at, _, _ in self.erasures)]
        ends = [*((at, (user, record)) for at, user, record in self.erasures), (len(self.events), None)]
        return [(slice(start, end), erasure) for start, (end, erasure) in zip(starts, ends, strict=True)]


def _header_room(manifest: Manifest, limit: int) -> int:
    classes = sum(len(target.classes) for target in manifest.targets)
    largest = _PREDICTION_ROOM + 2 * len(msgspec.json.encode(manifest.targets)) + _PROBABILITY_ROOM * classes
    return max(limit - largest, limit // 4)
