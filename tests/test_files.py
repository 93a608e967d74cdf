import gzip
import io
import zipfile
from pathlib import Path

import polars as pl
import pytest

from foldstream.dataset import Dataset
from foldstream.errors import FoldstreamError
from foldstream.files import read_records
from foldstream.schema import Schema

SCHEMA = Schema(("text",), "id", "user", "time", ("followers",), ("client",))
WRITERS = {
    "csv": pl.DataFrame.write_csv,
    "tsv": lambda frame, path: frame.write_csv(path, separator="\t"),
    "jsonl": pl.DataFrame.write_ndjson,
    "json": pl.DataFrame.write_json,
    "xlsx": pl.DataFrame.write_excel,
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
        ("a.xlsx", b"text\nhi\n", "not a readable .xlsx"),
        ("a.csv", b"id,text\n1,hi, there\n", "row 1 has 3 cells"),
        ("a.csv", b"id,text\n1,hi\nthere\n", "row 2 has 1 cells"),
        ("a.csv", b'id,text\n1,"hi\n2,there\n', "line 3: unexpected end"),
        ("a.csv", b"text,Id,ID\na,1,2\n", "2 columns are named 'id'"),
        ("a.csv", b"text;followers\nhi;1.234\n", "fraction or thousands"),
        ("a.tsv", b"text\tfollowers\nhi\t1,234\n", "fraction or thousands"),
        ("a.csv", b"text,time\nhi,46032.58\n", "day numbers"),
        ("a.csv", b"text,time\nhi,01/02/2024\n", "whether the day or the month comes first"),
        ("a.csv", "text\nhi\n".encode("utf-16"), "--encoding"),
        ("a.csv", b"text\ncaf\xe9\n", "--encoding"),
    ],
)
def test_an_unreadable_file_names_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(FoldstreamError, match=message):
        events(tmp_path / name)


CLEAN = "id,text,followers,time\n007,café,1234.5,2024-01-31T14:05\n8,b,2,2024-02-01T00:00\n"
SAVED = {
    "semicolons": "sep=;\nid;text;followers;time\n007;café;1.234,5;31.01.2024 14:05\n8;b;2;01.02.2024\n",
    "month first": CLEAN.replace("2024-01-31T14:05", "1/31/2024 2:05 PM").replace(
        "2024-02-01T00:00", "2/1/2024 12:00 AM"
    ),
    "a title and empty rows": "Posts, January\n\n" + CLEAN.replace("\n8", "\n,,,\n\n8"),
    "header case and spaces": CLEAN.replace("id,text", " ID ,Text"),
    "pipes": CLEAN.replace(",", "|"),
    "tabs": CLEAN.replace(",", "\t"),
    "spaces after commas": CLEAN.replace("café", '"café"').replace(",", ", "),
    "carriage returns": CLEAN.replace("\n", "\r"),
}


@pytest.fixture
def clean(tmp_path):
    (tmp_path / "clean.csv").write_text(CLEAN, encoding="utf-8")
    return events(tmp_path / "clean.csv")


@pytest.mark.parametrize("way", SAVED)
def test_a_file_as_people_save_it_reads_like_the_clean_one(tmp_path, clean, way):
    (tmp_path / "a.csv").write_bytes(SAVED[way].encode())
    assert events(tmp_path / "a.csv") == clean


def test_zip_standard_input_and_another_encoding(tmp_path, clean, monkeypatch):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("export/a.csv", CLEAN)
        archive.writestr("__MACOSX/export/._a.csv", "junk")
    assert events(tmp_path / "a.zip") == clean
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(CLEAN.encode("cp1252"))))
    assert [repr(event) for event in Dataset.read(Path("-"), SCHEMA, encoding="cp1252").events] == clean


@pytest.mark.parametrize("header", ["Tweet Created", "tweetCreated", "TWEET-CREATED"])
def test_a_header_may_join_its_words_otherwise(tmp_path, header):
    (tmp_path / "a.csv").write_text(f"text,{header}\nhi,5\n")
    assert read_records(tmp_path / "a.csv", ["tweet_created"]) == [{"tweet_created": "5"}]
