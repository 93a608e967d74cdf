"""Which rows fit, which make choices, and which only report."""

import logging
from dataclasses import dataclass

import numpy as np
from sklearn.model_selection import GroupKFold, StratifiedKFold

from foldstream.arrays import Ints
from foldstream.errors import FoldstreamError
from foldstream_export.corpus import Corpus

log = logging.getLogger(__name__)
MIN_ROWS = 50
_USERS_PER_FOLD = 5


@dataclass
class Splits:
    """Places in the corpus's events."""

    fit: Ints
    """In time order, or shuffled where there is no time, so that its tail can stand for later rows."""
    choose: Ints
    report: Ints
    folds: list[Ints]
    """A partition of `fit`."""

    @classmethod
    def of(cls, corpus: Corpus, folds: int, seed: int) -> "Splits":
        rows = np.flatnonzero((corpus.labels >= 0).any(axis=1))
        if len(rows) < MIN_ROWS:
            raise FoldstreamError(f"Training needs at least {MIN_ROWS} labelled rows, and has {len(rows)}.")
        if not corpus.schema.time:
            # A file's own order may be anything, such as by label.
            rows = np.random.default_rng(seed).permutation(rows)
        part = int(np.clip(len(rows) // 20, min(50, len(rows) // 8), 5000))
        fit, choose, report = np.split(rows, [-2 * part, -part])
        for target, labels in zip(corpus.targets, corpus.labels[fit].T, strict=True):
            if absent := set(range(len(target.classes))) - set(labels.tolist()):
                raise FoldstreamError(
                    f"Class {target.classes[min(absent)]!r} of {target.name!r} occurs only among the "
                    f"{2 * part} latest rows, which are held out. Label more rows of it."
                )
        return cls(fit, choose, report, [fit[held] for held in _folds(corpus, fit, folds, seed)])


def _folds(corpus: Corpus, fit: Ints, folds: int, seed: int) -> list[Ints]:
    number_of: dict[str | int, int] = {}
    groups = [number_of.setdefault(corpus.events[row].user or int(row), len(number_of)) for row in fit]
    labels = corpus.labels[fit, 0]
    if corpus.schema.user and len(number_of) >= _USERS_PER_FOLD * folds:
        return [held for _, held in GroupKFold(folds).split(fit, labels, groups)]
    if corpus.schema.user:
        log.info("%d users are too few to group by, so folds are stratified by label.", len(number_of))
    return [held for _, held in StratifiedKFold(folds, shuffle=True, random_state=seed).split(fit, labels)]
