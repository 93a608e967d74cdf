import gzip

import polars as pl
import pytest

from foldstream.dataset import Dataset
from foldstream.errors import FoldstreamError
from foldstream.schema import Schema

SCHEMA = Schema(("text",), "id", "user", "time", ("followers",), ("client",))
WRITERS = {
    "csv": pl.DataFrame.write_csv,
    "tsv": lambda frame, path: frame.write_csv(path, separator="\t"),
    "jsonl": pl.DataFrame.write_ndjson,
    "parquet": pl.DataFrame.write_parquet,
}


def events(path, schema=SCHEMA):
    return [repr(event) for event in Dataset.read(path, schema).events]


@pytest.mark.parametrize("gzipped", [False, True])
@pytest.mark.parametrize("suffix", WRITERS)
def test_every_format_gives_the_same_events(tmp_path, posts, posts_file, suffix, gzipped):
    path = tmp_path / f"posts.{suffix}"
    WRITERS[suffix](pl.DataFrame(posts), path)
    if gzipped:
        (path := tmp_path / f"{path.name}.gz").write_bytes(gzip.compress(path.with_suffix("").read_bytes()))
    assert events(path) == events(posts_file)


def test_cells_stay_as_they_were_written(tmp_path):
    path = tmp_path / "a.csv"
    path.write_bytes('\ufeffid,text\r\n007,NA\r\n18446744073709551615,"a,\nb"\r\n3,123\r\n'.encode())
    found = [(event.id, event.text) for event in Dataset.read(path, Schema(("text",), "id")).events]
    assert found == [("007", "NA"), ("18446744073709551615", "a,\nb"), ("3", "123")]


def test_events_are_in_time_order_and_a_missing_time_is_that_of_the_row_before(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("text,time\na,30\nb,\nc,10\nd,30\n")
    dataset = Dataset.read(path, Schema(("text",), time="time"))
    assert [(event.text, event.time) for event in dataset.events] == [
        ("c", 10),
        ("a", 30),
        ("b", 30),
        ("d", 30),
    ]
    assert dataset.positions == [2, 0, 1, 3]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"id,texts\n1,hi\n", "no column 'text'. Did you mean 'texts'"),
        ("a.jsonl", b'{"text": "hi"}\n{oops\n', "line 2: not JSON"),
        ("a.csv.gz", b"text\nhi\n", "Not a gzipped file"),
        ("a.doc", b"text\nhi\n", "expected a .csv"),
        ("a.csv", b"text\ncaf\xe9\n", "(?i)utf-8"),
    ],
)
def test_an_unreadable_file_names_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(FoldstreamError, match=message):
        events(tmp_path / name)
