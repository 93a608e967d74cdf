"""A table of text cells as people save it. The columns that are wanted tell where the header is."""

import csv
import itertools
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from foldstream.schema import Record

log = logging.getLogger(__name__)
_SEPARATORS = ",;\t|"
_TITLE_LINES = 30
_DECIMAL_COMMA = re.compile(r"[-+]?(\d+|\d{1,3}(\.\d{3})+),\d+([eE][-+]?\d+)?")
_GROUPED = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
csv.field_size_limit(1 << 30)
Cells = Sequence[str]


@dataclass
class Sheet:
    header: Cells
    rows: Iterable[Cells]
    wanted: Sequence[str]
    separator: str = ""

    @classmethod
    def of_cells(cls, rows: Sequence[Cells], wanted: Sequence[str]) -> "Sheet":
        at = max(range(len(rows[:_TITLE_LINES])), key=lambda row: len(_places(rows[row], wanted)), default=0)
        return cls(rows[at] if rows else (), rows[at + 1 :], wanted)

    @classmethod
    def of_text(cls, lines: Iterator[str], wanted: Sequence[str], usual: str) -> "Sheet":
        head = list(itertools.islice(lines, _TITLE_LINES)) or [""]

        def split(at: int, separator: str) -> Cells:
            return next(csv.reader([head[at]], delimiter=separator, skipinitialspace=True), [])

        def fit(choice: tuple[int, str]) -> tuple[int, int, int]:
            return len(_places(split(*choice), wanted)), -choice[0], len(split(*choice))

        at, separator = max(itertools.product(range(len(head)), usual + _SEPARATORS), key=fit)
        body = itertools.chain(head[at + 1 :], lines)
        spaced = f"{separator} " in head[at]
        return cls(split(at, separator), _parse(body, separator, spaced, at + 1), wanted, separator)

    @property
    def columns(self) -> set[str]:
        return {*(name.strip() for name in self.header), *_places(self.header, self.wanted)}

    def records(self, numeric: Sequence[str]) -> list[Record]:
        places, width = _places(self.header, self.wanted), len(self.header)
        for name, found in places.items():
            if len(found) > 1:
                raise ValueError(f"{len(found)} columns are named {name!r}. Rename all but one.")
        records: list[dict[str, str | None]] = []
        empty = 0
        for cells in self.rows if places else ():
            if not "".join(cells).strip():
                empty += 1
            elif any(cells[width:]) or len(cells) <= max(places.values())[0]:
                raise ValueError(
                    f"row {len(records) + 1} has {len(cells)} cells, and the header has {width}. A cell that "
                    f"holds {self.separator!r} or a line break must be in double quotes."
                )
            else:
                records.append({name: cells[at] or None for name, (at,) in places.items()})
        if empty:
            log.info("%d empty rows are left out.", empty)
        if self.separator not in ("", ","):
            for name in places.keys() & numeric:
                _read_decimal_commas(records, name, self.separator)
        return list(records)


def _places(header: Cells, wanted: Sequence[str]) -> dict[str, list[int]]:
    """Exact names first, and otherwise regardless of case and of how words are joined."""
    places = {}
    for name in wanted:
        exact = [at for at, cell in enumerate(header) if cell == name]
        loose = [at for at, cell in enumerate(header) if _plain(cell) == _plain(name)]
        if loose:
            places[name] = exact or loose
    return places


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]", "", name).casefold()


def _parse(lines: Iterable[str], separator: str, spaced: bool, skipped: int) -> Iterator[Cells]:
    reader = csv.reader(lines, delimiter=separator, strict=True, skipinitialspace=spaced)
    try:
        yield from reader
    except csv.Error as error:
        raise ValueError(
            f"line {skipped + reader.line_num}: {error}. A cell that starts with a double quote must end "
            "with one, and have those inside it doubled."
        ) from None


def _read_decimal_commas(records: list[dict[str, str | None]], name: str, separator: str) -> None:
    marked = {cell for record in records if (cell := (record[name] or "").strip()) and set(cell) & {",", "."}}
    commas = {cell for cell in marked if _DECIMAL_COMMA.fullmatch(cell)}
    grouped = {cell for cell in marked if _GROUPED.fullmatch(cell)}
    # Semicolons go with decimal commas, and so with points between thousands; tabs and pipes with either.
    if marked and marked == grouped and (separator == ";") != (commas == marked):
        raise ValueError(
            f"in column {name!r}, {min(marked)} may be a fraction or thousands. Save numbers without "
            "separators between thousands, or save the file with commas between cells."
        )
    for record in records if commas else ():
        if (cell := (record[name] or "").strip()) in commas or cell in grouped:
            record[name] = cell.replace(".", "").replace(",", ".")
