"""The job without an encoder, as a foldstream worker or as a Quix Streams application."""

import math
import time
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import Any

import cyclopts

from foldstream.bundle import Bundle
from foldstream_stream.settings import Settings

app = cyclopts.App()


@app.command
def foldstream(bundle: Path, *, settings: Settings) -> None:
    from foldstream.scorer import Scorer
    from foldstream_stream.served import Model, Served
    from foldstream_stream.worker import Worker
    from tests.encoders import ChecksumModel

    opened = Bundle.open(bundle)
    _time_the_metrics()
    Worker(settings, Served(Model(ChecksumModel(opened.manifest), Scorer(opened)))).run()


def _time_the_metrics() -> None:
    """Runs differ by more than metrics cost, so they are timed within one. Nested calls count twice."""
    from prometheus_client import Counter, Gauge, Histogram

    from foldstream_stream import metrics
    from foldstream_stream.observer import Observer

    spent = [0.0]
    Gauge("metrics_cpu_seconds", "CPU spent on metrics").set_function(lambda: spent[0])

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **options: Any) -> Any:
            started, result = time.thread_time(), function(*arguments, **options)
            spent[0] += time.thread_time() - started
            return result

        return call

    hooks = [(Counter, "inc"), (Gauge, "set"), (Histogram, "observe"), (metrics, "count_commit")]
    hooks += [(kind, "labels") for kind in (Counter, Gauge, Histogram)]
    for owner, name in [*hooks, (Observer, "observe"), (Observer, "refresh")]:
        setattr(owner, name, timed(getattr(owner, name)))


@app.command
def quix(bundle: Path, *, settings: Settings, commit_every: int = 0) -> None:
    """A lighter job than foldstream's: six numbers in a row, no checks, and constant scores."""
    from quixstreams import Application

    manifest = Bundle.open(bundle).manifest
    schema, target = manifest.schema, manifest.targets[0]
    application = Application(
        broker_address=settings.brokers,
        consumer_group=settings.group_id,
        processing_guarantee="exactly-once",
        auto_offset_reset="earliest",
        state_dir=settings.state_dir,
        commit_every=commit_every,
        loglevel="ERROR",
    )

    def update(event: dict[str, Any], state: Any) -> dict[str, Any]:
        now, length = datetime.fromisoformat(event[str(schema.time)]).timestamp(), len(event[schema.text[0]])
        count, last, mean_gap, mean, recent, _ = state.get("row") or (0, now, 0.0, 0.0, length, None)
        gap, id = math.log1p(abs(now - last)), event[str(schema.id)]
        mean_gap, mean = mean_gap + (gap - mean_gap) / (count + 1), mean + (length - mean) / (count + 1)
        state.set("row", (count + 1, now, mean_gap, mean, 0.75 * recent + 0.25 * length, id))
        answer = {"label": target.classes[0], "probabilities": dict.fromkeys(target.classes, 0.333333)}
        user = event[str(schema.user)]
        return {
            "id": id,
            "user": user,
            "history": count,
            "model": manifest.id,
            "predictions": {target.name: answer},
        }

    frame = application.dataframe(application.topic(settings.input_topic))
    if not settings.keyed_by_user:
        frame = frame.group_by(schema.user, name="routed")
    frame.apply(update, stateful=True).to_topic(application.topic(settings.output_topic))
    application.run()


if __name__ == "__main__":
    app()
