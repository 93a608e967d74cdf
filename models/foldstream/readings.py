"""What a text model says about a batch of texts."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from foldstream.arrays import Flags, Floats, Ints


class Reading(NamedTuple):
    scores: Floats
    """Log-probabilities, all targets' classes side by side."""
    extras: Floats
    """Further inputs for the stacker: embedding columns, then each model's scores if there are several."""
    depth: Ints
    """Layers run."""
    cut: Flags

    def take(self, rows: slice | Ints) -> "Reading":
        return Reading(self.scores[rows], self.extras[rows], self.depth[rows], self.cut[rows])

    @classmethod
    def plain(cls, scores: Floats) -> "Reading":
        """From a model without layers or an embedding."""
        count = len(scores)
        extras = np.empty((count, 0), np.float32)
        return cls(scores.astype(np.float32), extras, np.zeros(count, np.int32), np.zeros(count, bool))

    @classmethod
    def join(cls, parts: Sequence["Reading"]) -> "Reading":
        return parts[0] if len(parts) == 1 else cls(*map(np.concatenate, zip(*parts, strict=True)))


class TextModel(Protocol):
    @property
    def info(self) -> dict[str, str]:
        """The `graph` that runs, and its `device`."""

    def read(self, texts: Sequence[str]) -> Reading: ...
