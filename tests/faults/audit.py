"""Accounts for every input record, and compares outputs and rows with a replay in the routed order."""

import json
from collections import Counter, defaultdict, deque
from dataclasses import dataclass

import numpy as np

from foldstream.bundle import Bundle
from foldstream.errors import BadEvent
from foldstream.rows import RECENT_IDS
from foldstream.schema import decode_record
from foldstream.scorer import Scorer
from foldstream_stream.lineage import RESERVED
from foldstream_stream.records import SOURCE
from tests.encoders import ChecksumModel


@dataclass
class Findings:
    inputs: int
    dead_letters: int
    lost: int
    """Inputs without a prediction or dead letter."""
    duplicated: int
    """Answers beyond the first, and answers to records that were never committed."""
    wrong: int
    """Answers that differ from the replay's."""
    miscounted: int
    """Rows that differ from the replay's, or from a plain count of their user's events."""

    @property
    def clean(self):
        return not (self.lost or self.duplicated or self.wrong or self.miscounted)


def _source(message):
    _, partition, offset, _ = dict(message.headers())[SOURCE].split()
    return int(partition), int(offset)


def audit(kafka, folder, settings):
    bundle = Bundle.open(folder)
    scorer, model = Scorer(bundle), ChecksumModel(bundle.manifest)

    events = {}
    for message in kafka.records(settings.input_topic):
        try:
            event = bundle.manifest.schema.event(
                decode_record(message.value()), message.timestamp()[1] / 1000
            )
        except BadEvent:
            event = None
        events[message.partition(), message.offset()] = event
    order = (
        events
        if settings.keyed_by_user
        else dict.fromkeys(map(_source, kafka.records(settings.routed_topic)))
    )
    order = [source for source in order if events.get(source)]

    expected, rows = {}, {}
    for start in range(0, len(order), 5000):
        sources = order[start : start + 5000]
        batch = [events[source] for source in sources]
        answers, new_rows = scorer.step(batch, model.read([event.text for event in batch]), rows)
        rows.update(new_rows)
        expected.update(zip(sources, map(json.dumps, scorer.predictions(batch, answers)), strict=True))

    answered, wrong = Counter(), 0
    for message in kafka.records(settings.output_topic):
        prediction = json.loads(message.value())
        source = prediction.pop("source")
        source = source["partition"], source["offset"]
        answered[source] += 1
        wrong += json.dumps(prediction) != expected.get(source)
    dead = [_source(message) for message in kafka.records(settings.dead_topic)]
    answered.update(dead)
    wrong += sum(events.get(source) is not None for source in dead)

    changelog = (
        each for each in kafka.records(settings.changelog_topic) if not each.key().startswith(RESERVED)
    )
    table = {message.key().decode(): message.value() for message in changelog}
    counts = _plain_counts(events[source] for source in order)
    users = list(table.keys() | rows.keys())
    stored = scorer.featurise.layout.decode([table.get(user) for user in users])["count"]
    differs = np.array([table.get(user) != rows.get(user) for user in users])
    return Findings(
        inputs=len(events),
        dead_letters=len(dead),
        lost=len(events.keys() - answered.keys()),
        duplicated=sum(count - (source in events) for source, count in answered.items()),
        wrong=wrong,
        miscounted=int((differs | (stored != [counts[user] for user in users])).sum()),
    )


def _plain_counts(events):
    counts, recent = Counter(), defaultdict(lambda: deque(maxlen=RECENT_IDS))
    for event in events:
        if event.id is None or event.id not in recent[event.user]:
            counts[event.user] += 1
            recent[event.user].append(event.id)
    return counts
