"""A file's predictions, in the file's order, as JSON Lines or CSV."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

import msgspec

from foldstream.dataset import Dataset
from foldstream.manifest import Manifest
from foldstream.scorer import Answers, Prediction, Scorer

_CHUNK = 4096
_NUMBER = re.compile(r"[-+]?\d+(\.\d+)?")


def in_file_order(
    scorer: Scorer, dataset: Dataset, answers: Answers, explanations: Sequence[Mapping[str, object]] = ()
) -> Iterator[list[Prediction]]:
    """A chunk at a time. A row that was rejected gets its reason."""
    place_of = {position: place for place, position in enumerate(dataset.positions)}
    for start in range(0, len(dataset.records), _CHUNK):
        positions = range(start, min(start + _CHUNK, len(dataset.records)))
        places = [place_of[position] for position in positions if position in place_of]
        predictions = scorer.predictions([dataset.events[place] for place in places], answers.take(places))
        for prediction, place in zip(predictions, places if explanations else (), strict=False):
            for target, strongest in explanations[place].items():
                prediction["predictions"][target]["explanation"] = strongest
        scored = iter(predictions)
        yield [
            next(scored) if at in place_of else {"row": at + 1, "error": str(dataset.rejected[at])}
            for at in positions
        ]


def as_json_lines(chunks: Iterable[list[Prediction]]) -> Iterator[bytes]:
    return map(msgspec.json.Encoder().encode_lines, chunks)


def as_csv(chunks: Iterable[list[Prediction]], manifest: Manifest, *, explained: bool) -> Iterator[bytes]:
    plain = ("id", "user", "history", "model", "truncated", "error")
    scored = []
    for target in manifest.targets:
        scored += [target.name, *(f"{target.name}:{name}" for name in target.classes)]
        scored += [f"{target.name} explanation"] * explained
    yield _lines([[*plain, *scored]])
    for chunk in chunks:
        rows = [[prediction.get(name) for name in plain] for prediction in chunk]
        for row, prediction in zip(rows, chunk, strict=True):
            for answer in prediction.get("predictions", {}).values():
                row += [answer["label"], *answer["probabilities"].values()]
                if explained:
                    row.append("; ".join("{feature} {effect:+}".format_map(e) for e in answer["explanation"]))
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
