"""`bow`, `tfidf`, `keywords` and `title`: a class-balanced linear model over n-grams."""

from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse
from scipy.special import xlogy
from sklearn.linear_model import RidgeClassifier
from sklearn.svm import LinearSVC

from foldstream.arrays import Floats, Ints
from foldstream.manifest import Grams
from foldstream.quality import mean_macro_f1
from foldstream.terminal import progress
from foldstream_export.draft import Draft
from foldstream_export.kinds import Job, Trained, reads_characters, unspaced
from foldstream_export.kinds.ngram_tables import fit_vocabulary, write_table

_MOST_NGRAMS = 300_000
# Chosen n-grams fit their own rows too well, so they are held back harder.
_KEYWORD_STRENGTH = 4


class Trainer:
    def __init__(self, name: str, job: Job) -> None:
        self._name, self._job = name, job
        characters = ((1, 2) if unspaced(job) else (2, 3, 4, 5)) if reads_characters(name, job) else ()
        weighting: Any = "count" if name.startswith("bow") else "tfidf"
        self._grams = Grams(() if characters else (1, 2), characters, weighting, name.startswith("title"))

    def train(self, draft: Draft, kept: Path) -> Trained:
        corpus, splits = self._job.corpus, self._job.splits
        vocabulary = fit_vocabulary(corpus.texts(splits.fit), self._grams, _MOST_NGRAMS)
        matrix = vocabulary.matrix(corpus.all_texts)
        logits, curves = np.zeros((len(corpus.events), corpus.spans[-1].stop), np.float32), []
        with progress(self._name, len(splits.folds) + 1) as advance:
            for held in splits.folds:
                weights, biases = self._fit(matrix, np.setdiff1d(splits.fit, held))
                logits[held] = matrix[held] @ weights + biases
                curves.append([mean_macro_f1(corpus.labels[held], logits[held], corpus.spans)])
                advance(1)
            served = self._fit(matrix, splits.fit)
        return write_table(self._name, self._job, draft, vocabulary, served, logits, curves)

    def _fit(self, matrix: Any, rows: Ints) -> tuple[Floats, Floats]:
        corpus, recipe = self._job.corpus, self._job.recipe
        weights = np.zeros((matrix.shape[1], corpus.spans[-1].stop), np.float32)
        biases = np.full(weights.shape[1], -1.0)
        for span, labels in zip(corpus.spans, corpus.labels.T, strict=True):
            known = rows[labels[rows] >= 0]
            if len(set(labels[known])) < 2:
                continue
            inputs, scaling, strength = matrix[known], sparse.eye_array(matrix.shape[1]), 1.0
            if self._name.startswith("keywords"):
                scaling, strength = keywords(inputs, labels[known]), _KEYWORD_STRENGTH
                inputs = inputs @ scaling
            # In units of a row's squared length, so that one strength suits counts and TF-IDF.
            strength *= max(float((inputs.data**2).sum()) / len(known), 1e-3)
            model = (
                LinearSVC("l1", C=0.5 / np.sqrt(strength), class_weight="balanced", random_state=recipe.seed)
                if recipe.penalty == "l1"
                else RidgeClassifier(strength, class_weight="balanced", tol=1e-3)
            ).fit(inputs, labels[known])
            signs = np.array([-1, 1]) if len(model.classes_) == 2 else 1
            weights[:, span.start + model.classes_] = scaling @ np.atleast_2d(model.coef_).T * signs
            biases[span.start + model.classes_] = model.intercept_ * signs
        return weights, biases


def keywords(matrix: Any, labels: Ints) -> Any:
    """A sparse map to as many n-grams as there are rows: those that a G-test ties closest to the labels.

    Each is scaled by the root of its statistic, so the one clause about an aspect outweighs a long review.
    """
    classes = sparse.eye_array(labels.max() + 1, format="csr")[labels]
    seen = ((matrix > 0).T @ classes).toarray()
    expected = np.outer(seen.sum(axis=1), seen.sum(axis=0)) / max(seen.sum(), 1)
    statistic = (xlogy(seen, seen) - xlogy(seen, expected)).sum(axis=1).clip(0)
    kept = np.argsort(-statistic, kind="stable")[: len(labels)]
    return sparse.diags_array(np.sqrt(statistic, dtype=np.float32), format="csc")[:, kept]
