"""How long each interface takes, and how `predict` and `train` grow with their input."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import cyclopts
import polars as pl

from benchmarks import traffic
from benchmarks.processes import peak_megabytes
from foldstream import Classifier
from foldstream.bundle import Bundle
from tests.serving import Service

app = cyclopts.App()


def _command(*arguments: object) -> float:
    """Returns its peak memory in MB."""
    command = [sys.executable, "-m", "foldstream", *map(str, arguments)]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    # Polled, since the peak that the kernel reports at a child's end includes its parent's.
    peak = 0.0
    while process.poll() is None:
        with suppress(IndexError):  # It has just ended.
            peak = peak_megabytes(process.pid)
        time.sleep(0.005)
    assert not process.returncode, command
    return peak


def _show(name: str, work: Callable[[], object], rounds: int = 1) -> None:
    seconds = []
    for _ in range(rounds):
        started, result = time.perf_counter(), work()
        seconds.append(time.perf_counter() - started)
    megabytes = f"{result:.0f}" if isinstance(result, float) else ""
    print(f"| {name} | {statistics.median(seconds):.3g} | {megabytes} |", flush=True)


def _copies(data: Path, bundle: Path, rows: int, path: Path) -> Path:
    """The file again and again, with new ids and users."""
    schema, table = Bundle.open(bundle).manifest.schema, pl.read_csv(data, infer_schema=False)
    copies = (
        table.with_columns(pl.col(schema.id, schema.user) + f"-{n}") for n in range(-(-rows // len(table)))
    )
    pl.concat(copies).head(rows).write_csv(path)
    return path


@app.command
def usual(bundle: Path, data: Path) -> None:
    """Also checks that the file's predictions through Kafka are `predict`'s."""
    with traffic.cluster([0, 1]) as (kafka, folder), Service(kafka, folder) as service:
        ten, classifier = _copies(data, bundle, 10, folder / "ten.csv"), Classifier(bundle)
        time.sleep(10)  # For the broker to settle.
        _show("`--help`", lambda: _command("--help"), 15)
        _show("Loading a bundle, after the imports", lambda: Classifier(bundle), 5)
        _show("One text through `Classifier`", lambda: classifier.predict(["My flight is late again"]), 200)
        _show("`predict`, 10 rows", lambda: _command("predict", bundle, ten), 15)
        _show("`predict`, the file", lambda: _command("predict", bundle, data, "--out", folder / "out.jsonl"))
        _show("`predict --explain`", lambda: _command("predict", bundle, data, "--explain"))
        _show(
            "`evaluate --report`", lambda: _command("evaluate", bundle, data, "--report", folder / "a.html")
        )
        _show("A new worker, until it is ready", lambda: service.start(bundle))
        _show(
            "`feed`",
            lambda: _command("feed", bundle, data, "--brokers", kafka.address, "--topic", service.input),
        )
        wanted = {
            each["id"]: each for each in map(json.loads, (folder / "out.jsonl").read_text().splitlines())
        }
        found = service.predictions(len(wanted))
        same = sum(found[id] == each for id, each in wanted.items())
        print(f"{same} of {len(wanted)} predictions are identical on Kafka.")


@app.command
def training(data: Path, recipe: Path, *, rows: int = 1000) -> None:
    """Each stage of `train` on the file's first rows, timed by the log line that ends it."""
    ends = {
        "Training ": "Reading, checks and loading the encoder",
        ", epoch ": "The folds",
        "graph's probabilities": "The refit, and exporting and checking graphs",
        "Wrote bundle": "Exits, stacker and scores",
    }
    with tempfile.TemporaryDirectory() as name:
        pl.read_csv(data, infer_schema=False).head(rows).write_csv(table := Path(name) / "a.csv")
        arguments = "-m", "foldstream", "train", table, "--recipe", recipe, "--out", Path(name) / "bundle"
        started, ended = time.perf_counter(), {}
        with subprocess.Popen([sys.executable, *arguments], stderr=subprocess.PIPE, text=True) as process:
            for line in process.stderr or ():
                ended |= {stage: time.perf_counter() for mark, stage in ends.items() if mark in line}
        assert not process.returncode
    for stage, moment in {**ended, "The report": time.perf_counter()}.items():
        print(f"| {stage} | {moment - started:.1f} |")
        started = moment


@app.command
def growth(bundle: Path, data: Path, recipe: Path) -> None:
    """With `tfidf`, so that the encoder's steady cost hides nothing."""
    size = len(pl.read_csv(data, infer_schema=False))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for rows in (size, 10 * size):
            table = _copies(data, bundle, rows, folder / "a.csv")
            arguments = "train", table, "--recipe", recipe, "--encoder=tfidf", "--out", folder / str(rows)
            _show(f"`train`, {rows:,} rows", lambda arguments=arguments: _command(*arguments))
        for rows in (100_000, 1_000_000):
            arguments = "predict", folder / str(size), _copies(data, bundle, rows, folder / "a.csv")
            _show(f"`predict`, {rows:,} rows", lambda arguments=arguments: _command(*arguments))


if __name__ == "__main__":
    app()
