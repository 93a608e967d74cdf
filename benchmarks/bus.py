"""Worker CPU per event without the encoder, beside Quix Streams; then memory and recovery at scale."""

import shutil
import statistics
import subprocess
import sys
import time
import uuid
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import cyclopts

from benchmarks import traffic
from benchmarks.processes import cpu_seconds, megabytes, pinned
from foldstream_stream.broker import free_port
from tests.kafka import Kafka, http, metric, until

app = cyclopts.App()
CONTENDERS = {
    "foldstream, features and CatBoost": ["foldstream"],
    "Quix Streams, commit every 4,096 events": ["quix", "--commit-every=4096"],
    "Quix Streams, commit every 5 s": ["quix"],
}


@contextmanager
def _worker(kafka: Kafka, folder: Path, bundle: Path, group: str, *arguments: str) -> Iterator[int]:
    command = [sys.executable, "-m", "benchmarks.bus_workers", *arguments, str(bundle), f"--group={group}"]
    command += [f"--brokers={kafka.address}", "--input-topic=in", f"--output-topic={group}-out"]
    with pinned(traffic.WORKER_CORE):
        process = subprocess.Popen([*command, f"--state-dir={folder / 'state'}"])
    try:
        yield process.pid
    finally:
        process.terminate()
        process.wait()


def _progress(kafka: Kafka, group: str, *, keyed: bool, total: int) -> Iterator[int]:
    """Yields whenever more has been scored. A routed topic's few transaction markers count too."""
    done = 0
    while done < total:
        before = done

        def more(before: int = before) -> int:
            offsets = traffic.committed(kafka, group, "in" if keyed else "routed")
            return offsets if offsets > before else 0

        yield (done := until(more, "progress"))


@app.command
def cpu(
    bundle: Path,
    data: Path,
    *,
    events: int = 200_000,
    users: int = 100_000,
    rounds: int = 3,
    peers: bool = True,
) -> None:
    """One worker on one core drains a backlog. Time counts from its first commit to its last."""
    results, shares, port = defaultdict(list), [], free_port()
    contenders = {name: each for name, each in CONTENDERS.items() if peers or each[0] == "foldstream"}
    with traffic.cluster(traffic.BROKER_CORE) as (kafka, folder), pinned(traffic.BROKER_CORE):
        kafka.create("in", traffic.PARTITIONS)
        kafka.send("in", traffic.events(bundle, data, events, users), partitioner="murmur2_random")
        for _ in range(rounds):
            for keyed in (True, False):
                for name, arguments in contenders.items():
                    group = uuid.uuid4().hex
                    options = [f"--http=127.0.0.1:{port}", *["--keyed-by-user"] * keyed]
                    kafka.create(f"{group}-out", traffic.PARTITIONS)
                    with _worker(kafka, folder, bundle, group, *arguments, *options) as pid:
                        until(lambda group=group: traffic.committed(kafka, group, "in"), "the first commit")
                        # In routed mode an event is half done once it has been routed.
                        done = traffic.committed(kafka, group, "") / (1 if keyed else 2)
                        assert done < events, "All were done by the first commit. Use more --events."
                        started, used = time.monotonic(), cpu_seconds(pid)
                        list(_progress(kafka, group, keyed=keyed, total=events))
                        seconds, used = time.monotonic() - started, cpu_seconds(pid) - used
                        if arguments[0] == "foldstream":
                            shares.append(metric(port, "metrics_cpu_seconds") / used)
                    results[name, keyed].append((1e6 * used / (events - done), (events - done) / seconds))
    print(f"| Worker | Keyed, µs | Keyed, events/s | Routed, µs | Routed, events/s |\n{'|---' * 5}|")
    for name in contenders:
        medians = [
            statistics.median(run)
            for keyed in (True, False)
            for run in zip(*results[name, keyed], strict=True)
        ]
        print("| {} | {:.1f} | {:,.0f} | {:.1f} | {:,.0f} |".format(name, *medians))
    print(f"Metrics took at most {max(shares):.1%} of a foldstream worker's CPU.")


@app.command
def memory(bundle: Path, data: Path, *, events: int = 1_000_000) -> None:
    """A routed backlog in which every event has a new user; then restarts, with and without local state."""
    port, group = free_port(), "memory"
    arguments = "foldstream", f"--http=127.0.0.1:{port}"
    with traffic.cluster(traffic.BROKER_CORE) as (kafka, folder), pinned(traffic.BROKER_CORE):
        kafka.create("in", traffic.PARTITIONS)
        kafka.send("in", traffic.events(bundle, data, events, events))
        peaks: dict[int, float] = defaultdict(float)
        with _worker(kafka, folder, bundle, group, *arguments) as pid:
            for done in _progress(kafka, group, keyed=False, total=events):
                tenth = min(10 * done // events, 9)
                peaks[tenth] = max(peaks[tenth], megabytes(pid))
            until(lambda: metric(port, "foldstream_events_total", outcome="prediction") == events, "the end")
        print("Most MB in each tenth of the backlog:", *(f"{peak:.0f}" for peak in peaks.values()))
        for state in ("kept", "deleted"):
            if state == "deleted":
                shutil.rmtree(folder / "state")
            with _worker(kafka, folder, bundle, group, *arguments) as pid:
                until(lambda: http(port, "/readyz")[0] == 200, "recovery", 600)
                rows, seconds = (
                    metric(port, "foldstream_recovered_rows_total"),
                    metric(port, "foldstream_recovery_seconds"),
                )
                print(f"State {state}: {rows:,.0f} rows in {seconds:.1f} s, at {megabytes(pid):.0f} MB")


if __name__ == "__main__":
    app()
