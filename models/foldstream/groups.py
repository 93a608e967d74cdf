"""Texts that go through an encoder's stages together, so that a stage's weights stay in the cache."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from foldstream.arrays import Flags, Floats, Ints
from foldstream.devices import Device
from foldstream.manifest import EncoderSpec
from foldstream.sessions import Session
from foldstream.tokens import pad, split_windows

# On CPU a run's activations should stay in the core's cache; a GPU wants to be filled.
TOKENS_PER_RUN = {"cpu": 256, "cuda": 32_768}


@dataclass
class _Block:
    tensors: dict[str, np.ndarray]
    """The next stage's inputs."""
    rows: Ints
    """Those of their windows that go on."""

    def run(self, stage: Session, budget: int) -> list[dict[str, Floats]]:
        count, length = len(self.rows), next(iter(self.tensors.values())).shape[1]
        size, hidden, results = -(-count // -(-count * length // budget)), self.tensors.get("hidden"), []
        for at in range(0, count, size):
            rows = self.rows[at : at + size]
            results.append(stage.run({name: each[rows] for name, each in self.tensors.items()}))
            if (states := results[-1].pop("next_hidden", None)) is not None:
                # They overwrite the last stage's, since fresh memory costs more than the copy.
                hidden = np.empty((count, *states.shape[1:]), states.dtype) if hidden is None else hidden
                hidden[rows] = states
        if hidden is not None:
            self.tensors = {"hidden": hidden}
        return results


class Group:
    """On CPU a run holds windows of one length. That wastes nothing, and no sum depends on batch mates."""

    def __init__(
        self, tokens: Sequence[list[int]], places: list[int], spec: EncoderSpec, device: Device
    ) -> None:
        self.places, self._budget = np.array(places), TOKENS_PER_RUN[device]
        windows, self._counts = split_windows([tokens[place] for place in places], spec.window_tokens)
        alike = itertools.groupby(windows, len if device == "cpu" else bool)
        batches = (pad(list(each), spec.pad_id) for _, each in alike)
        self._blocks = [
            _Block({"input_ids": ids, "attention_mask": mask}, np.arange(len(ids))) for ids, mask in batches
        ]

    def run(self, stage: Session) -> tuple[Floats, Floats]:
        """Logits and embeddings, by text and exit."""
        results = [result for block in self._blocks for result in block.run(stage, self._budget)]
        logits, embedding = _joined(results, "logits"), _joined(results, "embedding")
        if len(logits) == len(self._counts):
            return logits, embedding
        # A soft maximum over each text's windows, so that what one says is not drowned by the others.
        starts = self._counts.cumsum() - self._counts
        pooled = np.logaddexp.reduceat(logits, starts) - np.log(self._counts, dtype=np.float32)[:, None, None]
        return pooled, embedding[starts]

    def keep(self, staying: Flags) -> None:
        windows, start = staying.repeat(self._counts), 0
        for block in self._blocks:
            block.rows = block.rows[windows[start : (start := start + len(block.rows))]]
        self._blocks = [block for block in self._blocks if len(block.rows)]
        self.places, self._counts = self.places[staying], self._counts[staying]


def _joined(parts: Sequence[dict[str, Floats]], name: str) -> Floats:
    return np.concatenate([part[name] for part in parts]) if parts[1:] else parts[0][name]
