"""Which fields of a record a bundle reads, and the event that it makes of them."""

import math
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import msgspec

from foldstream.errors import BadEvent, NoText
from foldstream.values import as_category, as_class, as_name, as_number, as_text, as_time

Record = Mapping[str, Any]
T = TypeVar("T")


class Event(msgspec.Struct, gc=False):
    text: str
    id: str | None
    user: str | None
    time: float
    numbers: list[float]
    categories: list[str]


class Target(msgspec.Struct, frozen=True):
    name: str
    classes: tuple[str, ...]


class Schema(msgspec.Struct, frozen=True):
    text: tuple[str, ...]
    id: str | None = None
    user: str | None = None
    time: str | None = None
    numbers: tuple[str, ...] = ()
    categories: tuple[str, ...] = ()

    @property
    def fields(self) -> list[str]:
        named = (*self.text, self.id, self.user, self.time, *self.numbers, *self.categories)
        return list(dict.fromkeys(name for name in named if name))

    def event(self, record: Record, default_time: float = math.nan) -> Event:
        """Raises BadEvent with a reason that names the field and never quotes its value."""
        parts = [read_field(record, name, as_text).strip() for name in self.text]
        text = parts[0] if len(parts) == 1 else "\n".join(filter(None, parts))
        if not text:
            raise NoText(f"no text in {' or '.join(map(repr, self.text))}")
        time = read_field(record, self.time, as_time) if self.time else math.nan
        return Event(
            text,
            read_field(record, self.id, as_name) if self.id else None,
            read_field(record, self.user, as_class) if self.user else None,
            default_time if math.isnan(time) else time,
            [read_field(record, name, as_number) for name in self.numbers],
            [read_field(record, name, as_category) for name in self.categories],
        )


def lookup(record: Record, name: str) -> Any:
    """A dotted name reaches into nested objects, unless a field has that very name."""
    value = record.get(name)
    if value is None and "." in name:
        outer, _, inner = name.partition(".")
        if isinstance(nested := record.get(outer), Mapping):
            return lookup(nested, inner)
    return value


def read_field(record: Record, name: str, convert: Callable[[object], T]) -> T:
    value = record.get(name)
    try:
        return convert(lookup(record, name) if value is None else value)
    except ValueError as error:
        raise BadEvent(f"{name!r} {error}") from None


def decode_record(data: bytes | None) -> Record:
    if not data:
        raise BadEvent("the value is empty")
    try:
        record = msgspec.json.decode(data)
    except UnicodeDecodeError:
        raise BadEvent("not UTF-8") from None
    except RecursionError:
        raise BadEvent("nested too deeply") from None
    except msgspec.DecodeError as error:
        raise BadEvent(f"not JSON ({error})") from None
    if not isinstance(record, dict):
        raise BadEvent("not a JSON object")
    return record


def class_spans(targets: tuple[Target, ...]) -> list[slice]:
    """Each target's columns in an array that holds all targets' classes side by side."""
    spans, start = [], 0
    for target in targets:
        spans.append(slice(start, start + len(target.classes)))
        start += len(target.classes)
    return spans
