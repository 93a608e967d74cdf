"""Everything that `serve` can be told."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter, validators

from foldstream.errors import FoldstreamError
from foldstream_stream.cluster import Cluster

Count = Annotated[int, Parameter(validator=validators.Number(gte=1))]
Positive = Annotated[float, Parameter(validator=validators.Number(gt=0))]


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Connections(Cluster):
    """A cluster, and the registry for the schemas of its values."""

    schema_registry: str | None = None
    """A schema registry's URL. With it, values may be Avro or JSON Schema in Confluent's wire format."""
    schema_registry_auth: str | None = field(default=None, repr=False)
    """USER:PASSWORD, better given as FOLDSTREAM_SCHEMA_REGISTRY_AUTH."""
    schema_registry_ca: Path | None = None
    """A PEM file of authorities to trust for the registry."""


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Settings(Connections):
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
    output_format: Literal["json", "avro", "json-schema"] = "json"
    """The last two need a schema registry."""
    labels_topic: str | None = None
    """True labels that arrive later, for live accuracy."""
    log_format: Literal["text", "json"] = "text"
    """Neither holds users' text."""
    expire_days: Positive | None = None
    """Delete a user's row after this many days of event time without an event."""
    session_timeout: Positive = 10
    """Seconds after which a silent worker's partitions go to the others."""
    stall_timeout: Positive = 120
    """Seconds without progress after which the worker exits. /healthz fails after half of them."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.output_format != "json" and not self.schema_registry:
            raise FoldstreamError(f"--output-format {self.output_format} needs --schema-registry.")
        if self.input_topic in (self.output_topic, self.dead_topic):
            raise FoldstreamError(f"{self.input_topic} cannot be both read and written.")

    @property
    def group_id(self) -> str:
        return self.group or f"foldstream-{self.output_topic}"

    @property
    def dead_topic(self) -> str:
        return self.dead_topic_of(self.output_topic)

    @staticmethod
    def dead_topic_of(output_topic: str) -> str:
        return f"{output_topic}-dead"

    @property
    def routed_topic(self) -> str:
        return f"{self.group_id}-routed"

    @property
    def changelog_topic(self) -> str:
        return f"{self.group_id}-rows"
