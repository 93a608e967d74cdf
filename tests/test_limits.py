"""Past a limit, input is refused quickly and in little memory."""

import gzip
import json
import resource
import subprocess
import sys

import pytest

from foldstream.files import MAX_BYTES
from foldstream.values import MAX_TEXT_LENGTH

_MEMORY = 1500 << 20
_LABELS = [f"--label=l{number}" for number in range(201)]
_ROWS = [{"text": "hi", "many": number} for number in range(1001)]


def lines(*records):
    return "".join(json.dumps(record) + "\n" for record in records).encode()


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.csv.gz", lambda: gzip.compress(bytes(MAX_BYTES // 64)) * 65, ["--label=a"], "more than 2 GiB"),
        ("a.jsonl", lambda: b'{"text":' + b"[" * 1_000_000, ["--label=a"], "nested too deeply"),
        (
            "a.jsonl",
            lambda: lines({"text": "a" * (MAX_TEXT_LENGTH + 1), "a": 1}),
            ["--label=a"],
            "longer than 1000000",
        ),
        ("a.jsonl", lambda: lines(*_ROWS), ["--label=many"], "1001 classes; the limit is 1000"),
        ("a.jsonl", lambda: lines(*_ROWS), _LABELS, "201 labels; the limit is 200"),
    ],
    ids=["size", "nesting", "text", "classes", "targets"],
)
def test_a_limit_is_named(tmp_path, name, content, options, message):
    (tmp_path / name).write_bytes(content())
    done = subprocess.run(
        [sys.executable, "-m", "foldstream", "train", name, "--out=bundle", "--text=text", *options],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=120,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY, _MEMORY)),
    )
    assert done.returncode == 1 and message in done.stderr and "Traceback" not in done.stderr
