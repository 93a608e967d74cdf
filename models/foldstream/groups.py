"""Texts that go through an encoder's stages together, so that a stage's weights stay in the cache."""

import itertools
from collections.abc import Sequence

import numpy as np

from foldstream.arrays import Flags, Floats
from foldstream.devices import Device
from foldstream.manifest import EncoderSpec
from foldstream.sessions import Session
from foldstream.tokens import pad, split_windows

# On CPU a run's activations should stay in the core's cache; a GPU wants to be filled.
TOKENS_PER_RUN = {"cpu": 256, "cuda": 32_768}


class Group:
    """On CPU a run holds windows of one length. That wastes nothing, and no sum depends on batch mates."""

    def __init__(
        self, tokens: Sequence[list[int]], places: list[int], spec: EncoderSpec, device: Device
    ) -> None:
        self.places, self._budget = np.array(places), TOKENS_PER_RUN[device]
        windows, self._counts = split_windows([tokens[place] for place in places], spec.window_tokens)
        alike = itertools.groupby(windows, len if device == "cpu" else bool)
        batches = (pad(list(each), spec.pad_id) for _, each in alike)
        self._blocks: list[dict[str, np.ndarray]] = [
            {"input_ids": ids, "attention_mask": mask} for ids, mask in batches
        ]

    def run(self, stage: Session) -> tuple[Floats, Floats]:
        """Logits and embeddings, by text and exit."""
        results, blocks = [], []
        for block in self._blocks:
            count, length = next(iter(block.values())).shape[:2]
            size = -(-count // -(-count * length // self._budget))
            parts = [
                stage.run({name: each[at : at + size] for name, each in block.items()})
                for at in range(0, count, size)
            ]
            results += parts
            if "next_hidden" in parts[0]:
                blocks.append({"hidden": _joined(parts, "next_hidden")})
        self._blocks = blocks
        logits, embedding = _joined(results, "logits"), _joined(results, "embedding")
        if len(logits) == len(self._counts):
            return logits, embedding
        # A soft maximum over each text's windows, so that what one says is not drowned by the others.
        starts = self._counts.cumsum() - self._counts
        pooled = np.logaddexp.reduceat(logits, starts) - np.log(self._counts, dtype=np.float32)[:, None, None]
        return pooled, embedding[starts]

    def keep(self, staying: Flags) -> None:
        windows, blocks, start = staying.repeat(self._counts), [], 0
        for block in self._blocks:
            hidden = block["hidden"]
            if len(hidden := hidden[windows[start : (start := start + len(hidden))]]):
                blocks.append({"hidden": hidden})
        self._blocks, self.places, self._counts = blocks, self.places[staying], self._counts[staying]


def _joined(parts: Sequence[dict[str, Floats]], name: str) -> Floats:
    return np.concatenate([part[name] for part in parts]) if parts[1:] else parts[0][name]
