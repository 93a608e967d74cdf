"""A lane is one owned partition: its rows, and how far its records have come."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from aiokafka import TopicPartition

from foldstream_stream.jobs import Job
from foldstream_stream.parsing import Parsed
from foldstream_stream.table import TablePartition


class Part(NamedTuple):
    """What one fetch brought from one partition: offsets `start` up to `end`, markers included."""

    lane: "Lane"
    records: Sequence[Any]
    start: int
    end: int


@dataclass(eq=False)
class Lane:
    source: TopicPartition
    job: Job
    submit: Callable[[Part, Parsed], None]
    """Hands prepared work over to be committed."""
    table: TablePartition | None = None
    committed: int = 0
    submitted: int = 0
    """Offsets."""
    unprepared: int = 0
    uncommitted: int = 0
    """Counts of fetched records."""
    closed: bool = False
