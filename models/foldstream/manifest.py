"""What a bundle's manifest says."""

from collections.abc import Sequence
from typing import Literal

import msgspec
import numpy as np

from foldstream.arrays import Floats
from foldstream.schema import Schema, Target

FORMAT = 2
"""Format 1 is the same without `Grams.title`."""
GraphName = Literal["int8", "fp32", "fp16", "packed"]
Level = Literal["post", "user"]


class Graph(msgspec.Struct, frozen=True):
    stages: tuple[str, ...]
    """ONNX files, run one after another."""
    expected: list[list[list[float]]]
    """Probabilities for each probe text, exit and class."""


class Exits(msgspec.Struct, frozen=True):
    depths: tuple[int, ...]
    """Layers run before each head. The last head is the classifier's own."""
    temperatures: tuple[float, ...]
    thresholds: tuple[float, ...] = ()
    """One per head, or none. A text leaves at the first head that is that confident about every target."""


class EncoderSpec(msgspec.Struct, frozen=True, kw_only=True, tag="encoder"):
    id: str
    """Changes with the weights, and so tells whose scores a user's row holds."""
    base: str
    tokenizer: str
    pad_id: int
    window_tokens: int
    """The most that the graph reads at once. A longer text is read in windows."""
    width: int
    exits: Exits
    probes: tuple[str, ...]
    graphs: dict[GraphName, Graph]
    cpu_graph: GraphName
    embedding_columns: tuple[int, ...] = ()

    @property
    def files(self) -> list[str]:
        return [self.tokenizer, *(stage for graph in self.graphs.values() for stage in graph.stages)]


class Grams(msgspec.Struct, frozen=True):
    words: tuple[int, ...]
    """The lengths of the n-grams that are counted."""
    characters: tuple[int, ...]
    weighting: Literal["count", "tfidf", "mean"]
    title: bool = False
    """Whether only the first line is read."""


class NgramSpec(msgspec.Struct, frozen=True, kw_only=True, tag="ngrams"):
    id: str
    base: str
    file: str
    grams: Grams
    embedding_columns: tuple[int, ...] = ()

    @property
    def files(self) -> list[str]:
        return [self.file]


TextSpec = EncoderSpec | NgramSpec


class Mix(msgspec.Struct, frozen=True):
    """A weighted sum of several arrays of scores."""

    weights: list[list[float]]
    """By array and class."""
    biases: list[float]

    def __call__(self, parts: Sequence[Floats]) -> Floats:
        terms = (part * np.array(weights) for part, weights in zip(parts, self.weights, strict=True))
        return sum(terms, np.array(self.biases))


class Joining(msgspec.Struct, frozen=True):
    """The text models read a user's last `posts` posts as one text, leaving out those older than `days`."""

    posts: int
    days: float


class StackerSpec(msgspec.Struct, frozen=True):
    file: str
    features: tuple[str, ...]


class Distribution(msgspec.Struct, frozen=True):
    edges: list[float]
    shares: list[float]
    """Of values up to each edge, above the last, and missing."""


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    id: str = ""
    schema: Schema
    targets: tuple[Target, ...]
    level: Level = "post"
    joining: Joining | None = None
    models: tuple[TextSpec, ...]
    blend: Mix | None = None
    """Makes one score of several models' scores."""
    pooling: Mix | None = None
    """Set where a user's mean score stands in for the post's. It says how much a long history adds."""
    class_weights: tuple[float, ...] = ()
    """Rare classes' probabilities are multiplied by these when the label is chosen."""
    stackers: dict[str, StackerSpec] = {}
    """By target. A target without one is answered by the text model alone."""
    profile: dict[str, Distribution] = {}
    """Of the training data, to measure drift against."""
    checksums: dict[str, str] = {}

    @property
    def score_names(self) -> list[str]:
        return [f"{target.name}={name}" for target in self.targets for name in target.classes]

    @property
    def extra_names(self) -> list[str]:
        """The columns of `Reading.extras`."""
        models = list(enumerate(self.models, 1))
        names = [f"embedding:{n}.{column}" for n, model in models for column in model.embedding_columns]
        return names + [f"model:{n}:{name}" for n, _ in models for name in self.score_names if self.blend]

    def weighted(self, probabilities: Floats) -> Floats:
        """Each target's label is the class for which this is highest."""
        return probabilities * np.array(self.class_weights) if self.class_weights else probabilities
