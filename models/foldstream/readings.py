"""What a text model says about a batch of texts."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from foldstream.arrays import Flags, Floats, Ints


class Reading(NamedTuple):
    scores: Floats
    """Log-probabilities, all targets' classes side by side."""
    embedding: Floats
    depth: Ints
    """Layers run."""
    cut: Flags

    def take(self, rows: slice | Ints) -> "Reading":
        return Reading(self.scores[rows], self.embedding[rows], self.depth[rows], self.cut[rows])

    @classmethod
    def join(cls, parts: Sequence["Reading"]) -> "Reading":
        return parts[0] if len(parts) == 1 else cls(*map(np.concatenate, zip(*parts, strict=True)))


class TextModel(Protocol):
    def read(self, texts: Sequence[str]) -> Reading: ...
