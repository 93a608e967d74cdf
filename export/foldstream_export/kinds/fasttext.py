"""`fasttext`: the mean of a vector for each word, word pair and subword, then a linear layer."""

import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from msgspec.structs import replace
from torch import Tensor, nn

from foldstream.manifest import Grams
from foldstream.ngrams import Vocabulary
from foldstream_export.draft import Draft
from foldstream_export.folds import FoldTrainer, start_torch
from foldstream_export.kinds import Job, Trained, reads_characters, unspaced
from foldstream_export.kinds.ngram_tables import fit_vocabulary, write_table
from foldstream_export.learner import Learner

_MOST_NGRAMS = 100_000


class Bag(Learner):
    def __init__(self, vocabulary: Vocabulary, classes: int) -> None:
        super().__init__()
        self.pad_id, self.window, self.depths = len(vocabulary.keys), sys.maxsize, (1,)
        self.classes, self.width = classes, int(np.clip(classes, 16, 64))
        self._counting = vocabulary._replace(grams=replace(vocabulary.grams, weighting="count"))
        self.vectors = nn.EmbeddingBag(self.pad_id + 1, self.width, mode="mean", padding_idx=self.pad_id)
        nn.init.zeros_(self.vectors.weight)
        self.classify = nn.Linear(self.width, classes)

    def tokens(self, texts: Sequence[str]) -> list[list[int]]:
        counts = self._counting.matrix(texts)
        rows = zip(
            *(np.split(each, counts.indptr[1:-1]) for each in (counts.indices, counts.data)), strict=True
        )
        return [[self.pad_id, *columns.repeat(times.astype(int)).tolist()] for columns, times in rows]

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> dict[str, Tensor]:
        mean = self.vectors(input_ids)[:, None]
        return {"logits": self.classify(mean), "embedding": mean}


class Trainer:
    def __init__(self, name: str, job: Job) -> None:
        start_torch(job)
        self._name, self._job = name, job
        words = () if reads_characters(name, job) else (1, 2)
        self._grams = Grams(words, (1, 2, 3) if unspaced(job) else (4, 5), "mean")

    def train(self, draft: Draft, kept: Path) -> Trained:
        job, fit = self._job, self._job.splits.fit
        vocabulary = fit_vocabulary(job.corpus.texts(fit), self._grams, _MOST_NGRAMS)
        bag = Bag(vocabulary, job.corpus.spans[-1].stop)
        folds = FoldTrainer(bag, job, int(np.clip(20_000 / len(fit), 3, 20)), 2e-2).run(kept)
        # Both steps are linear, so serving needs only their product.
        weights = bag.vectors.weight[:-1] @ bag.classify.weight.T
        served = weights.numpy(force=True), bag.classify.bias.numpy(force=True)
        return write_table(self._name, job, draft, vocabulary, served, folds.logits[:, -1], folds.curves)
