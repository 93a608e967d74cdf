"""Everything that `serve` can be told."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter, validators

from foldstream.errors import FoldstreamError

Count = Annotated[int, Parameter(validator=validators.Number(gte=1))]
Positive = Annotated[float, Parameter(validator=validators.Number(gt=0))]


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Cluster:
    brokers: str
    """HOST:PORT, or several with commas between."""

    def client_options(self) -> dict[str, Any]:
        """For every Kafka client that foldstream opens."""
        return {"bootstrap_servers": [address.strip() for address in self.brokers.split(",")]}


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Settings(Cluster):
    input_topic: str
    """Events, as JSON objects."""
    output_topic: str
    """Predictions. Dead letters go to this name plus -dead."""
    group: str | None = None
    """The consumer group, which also names the internal topics. By default foldstream-OUTPUT_TOPIC."""
    keyed_by_user: bool = False
    """The input's keys are its users, so it need not be routed."""
    partitions: Count = 8
    """Partitions of the topics that are created."""
    state_dir: Path | None = None
    """Where the table's local copy is kept. By default in the user's state folder."""
    http: str = "127.0.0.1:8066"
    """HOST:PORT for /metrics, /healthz and /readyz."""
    expire_days: Positive | None = None
    """Delete a user's row after this many days of event time without an event."""
    session_timeout: Positive = 10
    """Seconds after which a silent worker's partitions go to the others."""
    stall_timeout: Positive = 120
    """Seconds without progress after which the worker exits. /healthz fails after half of them."""

    def __post_init__(self) -> None:
        if self.input_topic in (self.output_topic, self.dead_topic):
            raise FoldstreamError(f"{self.input_topic} cannot be both read and written.")

    @property
    def group_id(self) -> str:
        return self.group or f"foldstream-{self.output_topic}"

    @property
    def dead_topic(self) -> str:
        return f"{self.output_topic}-dead"

    @property
    def routed_topic(self) -> str:
        return f"{self.group_id}-routed"

    @property
    def changelog_topic(self) -> str:
        return f"{self.group_id}-rows"
