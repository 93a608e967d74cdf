"""Prometheus metrics. Each is touched once per batch, not per event, and no label holds user data."""

import time
from collections.abc import Mapping, Sequence

from prometheus_client import Counter, Gauge, Histogram, Info

_SECONDS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60, 600)

BUNDLE = Info("foldstream_bundle", "The bundle, graph and device in use")
EVENTS = Counter("foldstream_events", "Committed input records", ["outcome"])
BUNDLE_REJECTED = Gauge(
    "foldstream_bundle_rejected", "1 while the bundle's folder holds one that is not usable"
)
EXITS = Counter("foldstream_exits", "Texts, by the layers that they ran", ["depth"])
CUT = Counter("foldstream_cut_texts", "Texts that ran past the token limit")
DRIFT = Gauge("foldstream_drift", "Population stability index against training", ["kind", "name"])
LABELLED = Gauge("foldstream_live_labels", "Late labels in the window", ["target"])
ACCURACY = Gauge("foldstream_live_accuracy", "Accuracy on the late labels in the window", ["target"])
MACRO_F1 = Gauge("foldstream_live_macro_f1", "Macro-F1 on the late labels in the window", ["target"])
BAD_LABELS = Counter("foldstream_bad_labels", "Records of the labels topic that could not be read")
LOST = Counter("foldstream_lost_offsets", "Offsets deleted by retention before they were read", ["topic"])
LAG = Gauge("foldstream_lag", "Offsets of this worker's partitions that are not committed yet", ["topic"])
PARTITIONS = Gauge("foldstream_partitions", "Partitions being served", ["topic"])
TABLE_ROWS = Gauge("foldstream_table_rows", "RocksDB's estimate of this worker's rows")
RECOVERED = Counter("foldstream_recovered_rows", "Changelog records applied in recovery")
RECOVERY_SECONDS = Gauge("foldstream_recovery_seconds", "From the last assignment until all of it was served")
STAGE_SECONDS = Histogram("foldstream_stage_seconds", "Time per batch", ["stage"], buckets=_SECONDS)
BATCH_SIZE = Histogram(
    "foldstream_batch_size", "Records per batch", ["work"], buckets=[4**n for n in range(7)]
)
LATENCY = Histogram(
    "foldstream_latency_seconds",
    "From the timestamp of a transaction's oldest input record to its commit",
    buckets=_SECONDS,
)
for _outcome in ("prediction", "dead_letter", "erasure"):
    EVENTS.labels(_outcome)


def count_commit(outcomes: Mapping[str, int], timestamps: Sequence[int]) -> None:
    for outcome, count in outcomes.items():
        EVENTS.labels(outcome).inc(count)
    if timestamps:
        LATENCY.observe(max(time.time() - min(timestamps) / 1000, 0))
