"""Fine-tunes the folds, then the encoder that is served. Each finished model is kept, for resuming."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from foldstream.arrays import Floats, Ints
from foldstream.quality import mean_macro_f1
from foldstream_export.finetune import Examples, Schedule, fine_tune
from foldstream_export.network import Network
from foldstream_export.splits import Splits

log = logging.getLogger(__name__)
# Epochs without a better macro-F1 after which a fold stops. Its best epoch is the one kept.
_PATIENCE = 2


@dataclass
class OutOfFold:
    """For every event, by exit: the output of the fold model that did not train on it."""

    logits: Floats
    embedding: Floats


@dataclass
class FoldTrainer:
    network: Network
    examples: Examples
    spans: Sequence[slice]
    schedule: Schedule
    seed: int
    folder: Path

    def run(self, splits: Splits) -> OutOfFold:
        """Leaves the served model's weights in `network`."""
        start, shape = self._weights(), (len(self.examples.tokens), len(self.network.depths))
        result = OutOfFold(
            np.zeros((*shape, self.network.config.num_labels), np.float32),
            np.zeros((*shape, self.network.config.hidden_size), np.float16),
        )
        average = {name: torch.zeros_like(weight) for name, weight in start.items()}
        for number, held in enumerate(splits.folds, 1):
            title, path = f"Fold {number}/{len(splits.folds)}", self.folder / f"fold-{number}.safetensors"
            if path.exists():
                log.info("%s was finished earlier.", title)
            else:
                self.network.load_state_dict(start)
                _save(self._fold(np.setdiff1d(splits.fit, held), held, self.seed + number, title), path)
            saved = load_file(path)
            result.logits[held], result.embedding[held] = saved["logits"].numpy(), saved["embedding"].numpy()
            for name, weight in average.items():
                weight += saved[name] / len(splits.folds)

        # The folds began with the same weights, so their average is a working model. Starting there, one
        # epoch on all folds does the work of several, and the embeddings stay close to each fold's.
        path = self.folder / "served.safetensors"
        if not path.exists():
            self.network.load_state_dict(average)
            refit = replace(self.schedule, epochs=1, rate=self.schedule.rate * 0.7)
            list(
                fine_tune(self.network, self.examples.take(splits.fit), self.spans, refit, self.seed, "Refit")
            )
            _save(self._weights(), path)
        self.network.load_state_dict(load_file(path))
        return result

    def _fold(self, rows: Ints, held: Ints, seed: int, title: str) -> dict[str, Tensor]:
        unseen = self.examples.take(held)
        best: dict[str, Tensor] = {}
        best_score, best_epoch = -1.0, 0
        for epoch in fine_tune(
            self.network, self.examples.take(rows), self.spans, self.schedule, seed, title
        ):
            logits, embedding = self.network.infer(unseen.tokens)
            score = mean_macro_f1(unseen.labels, logits[:, -1], self.spans)
            log.info("%s, epoch %d: macro-F1 %.1f", title, epoch, 100 * score)
            if score >= best_score:
                best_score, best_epoch = score, epoch
                best = self._weights() | {
                    "logits": torch.tensor(logits),
                    "embedding": torch.tensor(embedding),
                }
            elif epoch - best_epoch >= _PATIENCE:
                break
        return best

    def _weights(self) -> dict[str, Tensor]:
        return {name: weight.to("cpu", copy=True) for name, weight in self.network.state_dict().items()}


def _save(tensors: Mapping[str, Tensor], path: Path) -> None:
    # Renamed into place, so that a file that exists is whole.
    draft = path.with_suffix(".draft")
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, draft)
    draft.replace(path)
