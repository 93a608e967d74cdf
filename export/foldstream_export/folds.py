"""Trains the folds, then the model that is served. Each finished model is kept, for resuming."""

import ctypes
import logging
import platform
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from foldstream.arrays import Floats, Ints
from foldstream.dataset import UNKNOWN
from foldstream.devices import choose_device
from foldstream.errors import FoldstreamError
from foldstream.exits import log_softmax
from foldstream.quality import mean_macro_f1
from foldstream_export.finetune import Examples, Schedule, fine_tune
from foldstream_export.kinds import Job
from foldstream_export.learner import Learner

log = logging.getLogger(__name__)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@dataclass
class OutOfFold:
    """For every event, by exit: the output of the fold model that did not train on it."""

    logits: Floats
    embedding: Floats
    curves: list[list[float]]
    """Macro-F1 by fold and epoch."""


def start_torch(job: Job) -> None:
    if choose_device(job.recipe.device) == "cuda" and not torch.cuda.is_available():
        raise FoldstreamError("torch cannot use CUDA. Check the NVIDIA driver, or pass --device cpu.")
    torch.set_num_threads(job.threads)
    torch.manual_seed(job.recipe.seed)
    # glibc hands each step's activations back to the kernel, and faulting them in again costs a tenth.
    if platform.libc_ver()[0] == "glibc":
        for setting in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(setting, 1 << 30)


class FoldTrainer:
    def __init__(
        self, network: Learner, job: Job, epochs: int, rate: float, extra: Sequence[str] = ()
    ) -> None:
        """The recipe overrides `epochs` and `rate`. `extra` texts have no labels."""
        corpus, recipe = job.corpus, job.recipe
        self.network, self._job = network, job
        labels = np.pad(corpus.labels, ((0, len(extra)), (0, 0)), constant_values=UNKNOWN)
        self.examples = Examples(network.tokens([*corpus.all_texts, *extra]), labels)
        self._schedule = Schedule(recipe.epochs or epochs, recipe.learning_rate or rate, recipe.batch_size)

    def opinions(self, kept: Path) -> list[Floats]:
        """Each fold model's probabilities for every example, for a student to learn from."""
        opinions = []
        for number, saved in enumerate(self._folds(kept), 1):
            if not (path := kept / f"opinions-{number}.safetensors").exists():
                self.network.load_state_dict(saved, strict=False)
                _save({"logits": torch.tensor(self.network.infer(self.examples.tokens)[0][:, -1])}, path)
            opinions.append(np.exp(log_softmax(load_file(path)["logits"].numpy(), self._job.corpus.spans)))
        return opinions

    def run(self, kept: Path, opinions: Sequence[Floats] = ()) -> OutOfFold:
        """Leaves the served model's weights in `network`."""
        network, splits, start = self.network, self._job.splits, self._weights()
        shape = len(self.examples.tokens), len(network.depths)
        result = OutOfFold(
            np.zeros((*shape, network.classes), np.float32), np.zeros((*shape, network.width), np.float16), []
        )
        average = {name: torch.zeros_like(weight) for name, weight in start.items()}
        for held, saved in zip(splits.folds, self._folds(kept, opinions), strict=True):
            result.logits[held], result.embedding[held] = saved["logits"].numpy(), saved["embedding"].numpy()
            result.curves.append(saved["curve"].tolist())
            for name, weight in average.items():
                weight += saved[name] / len(splits.folds)

        if not (path := kept / "served.safetensors").exists():
            if network.pretrained_weights():
                # The folds began with the same weights, so their average is a working model. From there, one
                # epoch on all folds does the work of several, and the embeddings stay close to each fold's.
                start, rate = average, self._schedule.rate * 0.7
                refit = replace(self._schedule, epochs=1, rate=rate, nudged=network.frozen_words())
            else:
                best = [np.argmax(curve) + 1 for curve in result.curves]
                refit = replace(
                    self._schedule, epochs=min(int(1.3 * np.mean(best)) + 1, self._schedule.epochs)
                )
            network.load_state_dict(start)
            examples = self._learnt(splits.fit, np.mean(opinions, axis=0) if opinions else None)
            list(fine_tune(network, examples, self._job.corpus.spans, refit, self._job.recipe.seed, "Refit"))
            _save(self._weights(), path)
        network.load_state_dict(load_file(path))
        return result

    def _folds(self, kept: Path, opinions: Sequence[Floats] = ()) -> Iterator[dict[str, Tensor]]:
        splits, start = self._job.splits, self._weights()
        kept.mkdir(parents=True, exist_ok=True)
        self.network.to(choose_device(self._job.recipe.device))
        for number, held in enumerate(splits.folds, 1):
            title, path = f"Fold {number}/{len(splits.folds)}", kept / f"fold-{number}.safetensors"
            if path.exists():
                log.info("%s was finished earlier.", title)
            else:
                self.network.load_state_dict(start)
                # A student's fold learns from the teacher that did not see the held rows either.
                examples = self._learnt(
                    np.setdiff1d(splits.fit, held), opinions[number - 1] if opinions else None
                )
                _save(
                    self._fold(examples, self.examples.take(held), self._job.recipe.seed + number, title),
                    path,
                )
            yield load_file(path)

    def _learnt(self, rows: Ints, opinions: Floats | None) -> Examples:
        corpus = self._job.corpus
        if corpus.joining:
            # Neighbouring windows share all but one post, so a sample holds nearly all there is to learn.
            size = max(len(rows) * 2 // corpus.joining.posts, min(len(rows), 1000))
            rows = np.random.default_rng(self._job.recipe.seed).permutation(rows)[:size]
        if opinions is not None:
            rows = np.concatenate([rows, np.arange(len(corpus.events), len(opinions))])
        return replace(self.examples, opinions=opinions).take(rows)

    def _fold(self, examples: Examples, unseen: Examples, seed: int, title: str) -> dict[str, Tensor]:
        spans, patience = self._job.corpus.spans, max(2, self._schedule.epochs // 4)
        best: dict[str, Tensor] = {}
        curve: list[float] = []
        for epoch in fine_tune(self.network, examples, spans, self._schedule, seed, title):
            logits, embedding = self.network.infer(unseen.tokens)
            curve.append(mean_macro_f1(unseen.labels, logits[:, -1], spans))
            log.info("%s, epoch %d: macro-F1 %.1f", title, epoch, 100 * curve[-1])
            if curve[-1] == max(curve):
                best = self._weights() | {
                    "logits": torch.tensor(logits),
                    "embedding": torch.tensor(embedding),
                }
            elif max(curve[-patience:]) < max(curve):
                break
        return best | {"curve": torch.tensor(curve)}

    def _weights(self) -> dict[str, Tensor]:
        return {name: weight.to("cpu", copy=True) for name, weight in self.network.state_dict().items()}


def _save(tensors: Mapping[str, Tensor], path: Path) -> None:
    # Renamed into place, so that a file that exists is whole.
    draft = path.with_suffix(".draft")
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, draft)
    draft.replace(path)
