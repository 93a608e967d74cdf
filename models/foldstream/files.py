"""Reads the named columns of a data file."""

import codecs
import difflib
import gzip
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

import polars as pl

from foldstream.errors import BadEvent, FoldstreamError
from foldstream.schema import Record, decode_record, lookup

_TABLES: dict[str, Callable[[bytes], pl.DataFrame]] = {
    # Every cell is read as a string, so that ids keep their zeros and "NA" stays a text.
    ".csv": lambda data: pl.read_csv(data, infer_schema=False),
    ".tsv": lambda data: pl.read_csv(data, infer_schema=False, separator="\t"),
    ".parquet": pl.read_parquet,
}
_JSON_LINES = (".jsonl", ".ndjson", ".json")


def read_records(path: Path, required: Sequence[str], optional: Sequence[str] = ()) -> list[Record]:
    """Flat records of the named columns. A missing required column is an error."""
    name = path.name.lower()
    suffix = Path(name.removesuffix(".gz")).suffix
    if suffix not in _TABLES and suffix not in _JSON_LINES:
        raise FoldstreamError(f"{path}: expected a .csv, .tsv, .jsonl or .parquet file, gzipped or not.")
    try:
        data = gzip.decompress(path.read_bytes()) if name.endswith(".gz") else path.read_bytes()
        frame = _TABLES[suffix](data) if suffix in _TABLES else None
    except (OSError, EOFError, pl.exceptions.PolarsError) as error:
        raise FoldstreamError(f"{path}: {str(error).splitlines()[0]}") from None

    wanted = list(dict.fromkeys([*required, *optional]))
    if frame is None:
        columns: set[str] = set()
        source = _json_lines(path, data, columns)
    else:
        columns = set(frame.columns)
        roots = columns & {part for field in wanted for part in (field, field.partition(".")[0])}
        source = frame.select(pl.selectors.by_name(roots)).iter_rows(named=True)
    records: list[Record] = [{field: lookup(record, field) for field in wanted} for record in source]
    for field in required:
        if field not in columns and all(record[field] is None for record in records):
            raise FoldstreamError(f"{path} has no column {field!r}. {_suggest(field, columns)}")
    return records


def _json_lines(path: Path, data: bytes, columns: set[str]) -> Iterator[Record]:
    for number, line in enumerate(data.removeprefix(codecs.BOM_UTF8).splitlines(), 1):
        if line.strip():
            try:
                record = decode_record(line)
            except BadEvent as error:
                raise FoldstreamError(f"{path}, line {number}: {error}.") from None
            columns.update(record)
            yield record


def _suggest(field: str, columns: Collection[str]) -> str:
    if near := difflib.get_close_matches(field, columns):
        return f"Did you mean {' or '.join(map(repr, near))}?"
    return f"Its columns are: {', '.join(sorted(columns)[:30]) or 'none'}."
