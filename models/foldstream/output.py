"""A file's predictions, in the file's order, as JSON Lines or CSV."""

import csv
import io
import re
from collections.abc import Iterable, Iterator

import msgspec

from foldstream.bundle import Manifest
from foldstream.dataset import Dataset
from foldstream.scorer import Answers, Prediction, Scorer

_CHUNK = 4096
_NUMBER = re.compile(r"[-+]?\d+(\.\d+)?")


def in_file_order(scorer: Scorer, dataset: Dataset, answers: Answers) -> Iterator[list[Prediction]]:
    """A chunk at a time. A row that was rejected gets its reason."""
    place_of = {position: place for place, position in enumerate(dataset.positions)}
    for start in range(0, len(dataset.records), _CHUNK):
        positions = range(start, min(start + _CHUNK, len(dataset.records)))
        places = [place_of[position] for position in positions if position in place_of]
        scored = iter(scorer.predictions([dataset.events[place] for place in places], answers.take(places)))
        yield [
            next(scored) if at in place_of else {"row": at + 1, "error": str(dataset.rejected[at])}
            for at in positions
        ]


def as_json_lines(chunks: Iterable[list[Prediction]]) -> Iterator[bytes]:
    return map(msgspec.json.Encoder().encode_lines, chunks)


def as_csv(chunks: Iterable[list[Prediction]], manifest: Manifest) -> Iterator[bytes]:
    plain = ("id", "user", "history", "model", "truncated", "error")
    scored = [
        name for t in manifest.targets for name in (t.name, *(f"{t.name}:{each}" for each in t.classes))
    ]
    yield _lines([[*plain, *scored]])
    for chunk in chunks:
        rows = [[prediction.get(name) for name in plain] for prediction in chunk]
        for row, prediction in zip(rows, chunk, strict=True):
            for answer in prediction.get("predictions", {}).values():
                row += [answer["label"], *answer["probabilities"].values()]
            row += [None] * (len(plain) + len(scored) - len(row))
        yield _lines(rows)


def _lines(rows: Iterable[Iterable[object]]) -> bytes:
    csv.writer(text := io.StringIO()).writerows(map(_inert, row) for row in rows)
    return text.getvalue().encode()


def _inert(cell: object) -> object:
    """A spreadsheet would run a cell that starts like a formula; after an apostrophe it stays text."""
    risky = (
        isinstance(cell, str)
        and cell.startswith(("=", "+", "-", "@", "\t", "\r"))
        and not _NUMBER.fullmatch(cell)
    )
    return f"'{cell}" if risky else cell
