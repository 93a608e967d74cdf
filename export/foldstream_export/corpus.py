"""The training file, read and checked before any long work."""

import hashlib
import logging
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import msgspec

from foldstream.arrays import Ints
from foldstream.dataset import Dataset
from foldstream.errors import FoldstreamError
from foldstream.files import read_records
from foldstream.joining import Joiner
from foldstream.manifest import Joining, Level
from foldstream.schema import Event, Record, Schema, Target, class_spans
from foldstream.values import as_category, as_number
from foldstream_export.recipe import Recipe

log = logging.getLogger(__name__)
MAX_CLASSES, MAX_TARGETS, MAX_CLASSES_IN_ALL = 1000, 200, 5000


@dataclass
class Corpus:
    schema: Schema
    targets: tuple[Target, ...]
    events: list[Event]
    labels: Ints
    """By event and target. An event without any label still counts toward its user's history."""
    level: Level
    joining: Joining | None

    def __post_init__(self) -> None:
        self.spans = class_spans(self.targets)
        self.all_texts = Joiner({}, self.joining).texts(self.events)
        """What the text models read."""

    @classmethod
    def read(cls, path: Path, recipe: Recipe) -> "Corpus":
        named = (*recipe.text, recipe.id, recipe.user, recipe.time, *recipe.meta, *recipe.label)
        inputs = (*recipe.text, *recipe.meta, *recipe.label)
        if repeated := [name for name, count in Counter(inputs).items() if count > 1]:
            raise FoldstreamError(f"{repeated[0]!r} is named twice among --text, --meta and --label.")
        if len(recipe.label) > MAX_TARGETS:
            raise FoldstreamError(f"There are {len(recipe.label)} labels; the limit is {MAX_TARGETS}.")
        records = read_records(
            path, [name for name in named if name], (), (*recipe.meta, *recipe.label), recipe.encoding
        )
        numbers = tuple(name for name in recipe.meta if _is_numeric(records, name))
        categories = tuple(name for name in recipe.meta if name not in numbers)
        schema = Schema(recipe.text, recipe.id, recipe.user, recipe.time, numbers, categories)
        dataset = Dataset.of(path, records, schema)
        dataset.require_clean()
        if recipe.meta:
            kinds = (f"{name} ({'number' if name in numbers else 'category'})" for name in recipe.meta)
            log.info("Metadata: %s.", ", ".join(kinds))
        targets = tuple(_target(dataset, name, recipe.folds) for name in recipe.label)
        if (classes := class_spans(targets)[-1].stop) > MAX_CLASSES_IN_ALL:
            raise FoldstreamError(
                f"The labels have {classes} classes in all; the limit is {MAX_CLASSES_IN_ALL}."
            )
        joining = Joining(recipe.window, recipe.window_days) if recipe.window > 1 else None
        return cls(
            schema, targets, dataset.events, dataset.labels(targets, recipe.level), recipe.level, joining
        )

    def digest(self) -> str:
        return hashlib.sha256(
            msgspec.msgpack.encode([self.targets, self.events, self.labels.tolist()])
        ).hexdigest()

    def texts(self, rows: Ints) -> list[str]:
        return [self.all_texts[row] for row in rows]

    def events_at(self, rows: Ints) -> list[Event]:
        return [self.events[row] for row in rows]


def distinct_texts(path: Path, columns: tuple[str, ...], encoding: str) -> list[str]:
    dataset = Dataset.read(path, Schema(columns), encoding=encoding)
    dataset.require_clean()
    return list(dict.fromkeys(event.text for event in dataset.events))


def _is_numeric(records: list[Record], name: str) -> bool:
    try:
        for record in records:
            as_number(record[name])
    except ValueError:
        return False
    return True


def _target(dataset: Dataset, column: str, folds: int) -> Target:
    spellings = Counter(dataset.label_names(column))
    if unlabelled := spellings.pop(None, 0):
        log.warning("%d rows have no %r; nothing is learnt about it from them.", unlabelled, column)
    # Labels that differ only in case are one class, under its commonest spelling.
    names: dict[str, str] = {}
    sizes: Counter[str] = Counter()
    for name, count in spellings.most_common():
        sizes[names.setdefault(as_category(name), str(name))] += count
    where = f"{dataset.path}: column {column!r}"
    if len(sizes) < 2:
        raise FoldstreamError(f"{where} needs at least two classes, and has {list(sizes) or 'none'}.")
    if len(sizes) > MAX_CLASSES:
        raise FoldstreamError(f"{where} has {len(sizes)} classes; the limit is {MAX_CLASSES}. Is it a label?")
    rarest, size = sizes.most_common()[-1]
    if size < folds:
        raise FoldstreamError(
            f"{where} has {size} rows of class {rarest!r}, too few for {folds} folds. "
            "Label more, merge the class with another, or remove those rows."
        )
    return Target(column, tuple(sorted(sizes)))
