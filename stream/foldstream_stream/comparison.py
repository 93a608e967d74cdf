"""Compares two topics of predictions for the same input, such as a candidate's in shadow."""

from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Callable
from typing import Any

from foldstream.errors import BadEvent, FoldstreamError
from foldstream.schema import Record
from foldstream_stream.cluster import Cluster
from foldstream_stream.tailing import committed_records

Decode = Callable[[bytes | None], Record]
Answers = dict[str, tuple[str, float]]
"""By target: the label, and its probability."""


async def compare(cluster: Cluster, current: str, candidate: str, decode: Decode) -> dict[str, Any]:
    """Matches predictions by their input record. The candidate's are held in memory."""
    proposed = {source: answers async for source, answers in _answers(cluster, candidate, decode)}
    pairs: dict[str, Counter[tuple[str, str]]] = defaultdict(Counter)
    gains: dict[str, float] = defaultdict(float)
    matched = unmatched = 0
    async for source, answers in _answers(cluster, current, decode):
        if (others := proposed.pop(source, None)) is None:
            unmatched += 1
            continue
        matched += 1
        for target in answers.keys() & others.keys():
            pairs[target][answers[target][0], others[target][0]] += 1
            gains[target] += others[target][1] - answers[target][1]
    targets = {
        target: {
            "agreement": sum(count for (old, new), count in counts.items() if old == new) / counts.total(),
            "confidence_change": gains[target] / counts.total(),
            "changes": [
                {"from": old, "to": new, "count": n} for (old, new), n in counts.most_common() if old != new
            ],
        }
        for target, counts in pairs.items()
    }
    return {
        "matched": matched,
        "only_current": unmatched,
        "only_candidate": len(proposed),
        "targets": targets,
    }


async def _answers(
    cluster: Cluster, topic: str, decode: Decode
) -> AsyncIterator[tuple[tuple[Any, ...], Answers]]:
    async for records in committed_records(cluster, topic, follow=False):
        for record in records:
            try:
                prediction = decode(record.value)
                source = tuple(prediction["source"][part] for part in ("topic", "partition", "offset"))
                found = prediction["predictions"].items()
            except (BadEvent, KeyError):
                raise FoldstreamError(
                    f"Offset {record.offset} of {topic} is no prediction. For Avro, pass --schema-registry."
                ) from None
            yield (
                source,
                {name: (each["label"], each["probabilities"][each["label"]]) for name, each in found},
            )
