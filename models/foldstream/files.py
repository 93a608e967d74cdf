"""Reads the named columns of a data file. Every command reads through here."""

import difflib
import gzip
import io
import sys
import zipfile
import zlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path, PurePath
from typing import Annotated

import msgspec
from cyclopts import Parameter

from foldstream.errors import BadEvent, FoldstreamError
from foldstream.schema import Record, decode_record, lookup
from foldstream.sheets import Sheet

DataPath = Annotated[
    Path,
    Parameter(
        help="A CSV, TSV, xlsx, JSON or Parquet file, compressed or not; - is standard input.",
        allow_leading_hyphen=True,
    ),
]
Encoding = Annotated[str, Parameter(help="The text encoding of data files, such as cp1252 or utf-16.")]
UTF_8 = "utf-8"
MAX_BYTES = 2 << 30


def read_records(
    path: Path,
    required: Sequence[str],
    optional: Sequence[str] = (),
    numeric: Sequence[str] = (),
    encoding: str = UTF_8,
) -> list[Record]:
    """Flat records of the named columns. `numeric` are those in which a comma may be a decimal one."""
    wanted = list(dict.fromkeys([*required, *optional]))
    columns: set[str] = set()
    try:
        records: list[Record] = []
        for record in _records(*_unpacked(path), wanted, numeric, encoding, columns):
            records.append({field: lookup(record, field) for field in wanted})
    except UnicodeError as error:
        raise FoldstreamError(
            f"{path} is not in {encoding} ({error}). Name its encoding, such as --encoding cp1252 or utf-16."
        ) from None
    except (
        OSError,
        EOFError,
        ValueError,
        LookupError,
        RecursionError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        raise FoldstreamError(f"{path}: {str(error).splitlines()[0]}") from None
    for field in required:
        if field not in columns and all(record[field] is None for record in records):
            raise FoldstreamError(f"{path} has no column {field!r}. {_suggest(field, columns)}")
    return records


def _unpacked(path: Path) -> tuple[str, bytes]:
    """The ending that tells the format, and the content."""
    if str(path) == "-":
        return "", sys.stdin.buffer.read()
    name = PurePath(path.name.lower())
    _check_size(path.stat().st_size)
    data = path.read_bytes()
    if name.suffix == ".gz":
        # Seeking measures the content without keeping it.
        _check_size(gzip.open(io.BytesIO(data)).seek(MAX_BYTES + 1))  # noqa: SIM115
        return PurePath(name.stem).suffix, gzip.decompress(data)
    if name.suffix in (".zip", ".xlsx", ".ods") and zipfile.is_zipfile(io.BytesIO(data)):
        _check_size(sum(member.file_size for member in zipfile.ZipFile(io.BytesIO(data)).infolist()))
    if name.suffix == ".zip":
        archive = zipfile.ZipFile(io.BytesIO(data))
        # macOS adds hidden companions to each file that it zips.
        members = [
            m for m in archive.namelist() if not m.endswith("/") and not PurePath(m).name.startswith(".")
        ]
        if len(members) != 1:
            raise ValueError(f"it holds {len(members)} files. Unzip it, and name one.")
        return PurePath(members[0].lower()).suffix, archive.read(members[0])
    return name.suffix, data


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise ValueError(
            f"it holds more than {MAX_BYTES >> 30} GiB. Split it, or send its rows through Kafka."
        )


def _records(
    suffix: str, data: bytes, wanted: Sequence[str], numeric: Sequence[str], encoding: str, columns: set[str]
) -> Iterator[Record]:
    if suffix in (".parquet", ".xlsx", ".xls", ".ods"):
        import polars as pl

        try:
            if suffix == ".parquet":
                columns.update(pl.read_parquet_schema(data))
                roots = columns & {part for field in wanted for part in (field, field.partition(".")[0])}
                yield from pl.read_parquet(data, columns=sorted(roots) or None).iter_rows(named=True)
                return
            cells = pl.read_excel(data, has_header=False, infer_schema_length=0, drop_empty_rows=False)
        except Exception as error:  # polars and its spreadsheet reader share no base class.
            raise ValueError(f"not a readable {suffix} file: {error}") from None
        sheet = Sheet.of_cells(cells.fill_null("").rows(), wanted)
    else:
        # Kept as UTF-8: one emoji makes Python spend four bytes on every character of a string.
        data = data.decode(encoding).removeprefix("\ufeff").encode()
        if suffix in (".json", ".jsonl", ".ndjson") or (not suffix and data.lstrip()[:1] in (b"{", b"[")):
            for record in _json_records(data):
                columns.update(record)
                yield record
            return
        lines = io.TextIOWrapper(io.BytesIO(data), UTF_8, newline="")
        sheet = Sheet.of_text(lines, wanted, "\t" if suffix == ".tsv" else ",")
    columns.update(sheet.columns)
    yield from sheet.records(numeric)


def _json_records(data: bytes) -> Iterator[Record]:
    """JSON Lines, or one array of objects."""
    is_array = data.lstrip().startswith(b"[")
    parts: Iterable[bytes | msgspec.Raw] = (
        msgspec.json.decode(data, type=list[msgspec.Raw]) if is_array else data.splitlines()
    )
    for number, part in enumerate(map(bytes, parts), 1):
        if part.strip():
            try:
                yield decode_record(part)
            except BadEvent as error:
                raise ValueError(f"{'item' if is_array else 'line'} {number}: {error}.") from None


def _suggest(field: str, columns: Collection[str]) -> str:
    if near := difflib.get_close_matches(field, columns):
        return f"Did you mean {' or '.join(map(repr, near))}?"
    return f"Its columns are: {', '.join(sorted(columns)[:30]) or 'none'}."
