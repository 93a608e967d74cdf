"""A pretrained Hugging Face encoder, served itself or through a student."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from foldstream.terminal import progress
from foldstream_export.budget import export_within_budget
from foldstream_export.checks import check_vocabulary
from foldstream_export.corpus import distinct_texts
from foldstream_export.distil import MOST_TEXTS, fit_exit_heads
from foldstream_export.draft import Draft
from foldstream_export.folds import FoldTrainer, start_torch
from foldstream_export.kinds import Job, Trained
from foldstream_export.mixing import fit_shifts
from foldstream_export.network import Network

_SHIFTING_TEXTS = 3000


class Trainer:
    def __init__(self, name: str, job: Job) -> None:
        start_torch(job)
        recipe = job.recipe
        extra = distinct_texts(recipe.unlabelled, recipe.text, recipe.encoding) if recipe.unlabelled else []
        self._job, self._name = job, recipe.student or name
        self._teacher = _load(name, job, extra, exits=False)[1] if recipe.student else None
        self._network, self._folds = _load(self._name, job, extra, exits=recipe.quality_budget > 0)

    def train(self, draft: Draft, kept: Path) -> Trained:
        folds = self._folds.run(kept, self._teacher.opinions(kept / "teacher") if self._teacher else ())
        corpus, fit = self._job.corpus, self._job.splits.fit
        sample = self._folds.examples.take(np.random.default_rng(0).permutation(fit)[:MOST_TEXTS])
        # Fine-tuning ends with some classes favoured by chance, even on the rows that it learnt from.
        tokens = sample.tokens[:_SHIFTING_TEXTS]
        with progress("Balancing classes", sum(map(len, tokens))) as advance:
            logits, _ = self._network.infer(tokens, advance)
        self._network.shift(fit_shifts(logits, sample.labels[:_SHIFTING_TEXTS], corpus.spans))
        folds.logits[fit] += fit_shifts(folds.logits[fit], corpus.labels[fit], corpus.spans)
        if self._network.heads and len(corpus.targets) == 1:
            # While the layers under them moved, the heads lagged. Fitted again, they settle texts earlier.
            fit_exit_heads(self._network, sample.tokens, epochs=3)
        trained = export_within_budget(self._network, self._name, folds, self._job, draft)
        if self._job.checkpoint:
            self._network.save(self._job.checkpoint, self._name, corpus.targets[0].classes)
        return trained


def _load(name: str, job: Job, extra: Sequence[str], *, exits: bool) -> tuple[Network, FoldTrainer]:
    corpus = job.corpus
    aspects = len(corpus.targets) > 1
    network = Network.pretrained(
        name, corpus.spans[-1].stop, job.recipe.max_tokens, exits=exits, aspects=aspects
    )
    if corpus.joining:
        network.tokenizer.enable_truncation(network.window)
    epochs = int(np.clip(round(16_000 / len(job.splits.fit)), 2, 4))
    folds = FoldTrainer(network, job, epochs, 1e-4 if network.width <= 512 else 5e-5, extra)
    check_vocabulary(name, network.tokenizer, folds.examples.tokens)
    return network, folds
