"""Which rows fit, which make choices, and which only report."""

import logging
from dataclasses import dataclass, replace

import numpy as np
from sklearn.model_selection import GroupKFold, StratifiedKFold

from foldstream.arrays import Ints
from foldstream.errors import FoldstreamError
from foldstream.quality import user_numbers
from foldstream_export.corpus import Corpus

log = logging.getLogger(__name__)
FEWEST = {"post": 50, "user": 24}
"""Labelled rows, or users."""
_USERS_PER_FOLD = 5
_LATER_SHARE = 0.25


@dataclass
class Splits:
    """Places in the corpus's events. Where labels belong to users, no two parts share a user."""

    earlier: Ints
    later: Ints
    """The stacker's trials fit the earlier rows and are judged on these. Without a time, it is chance."""
    choose: Ints
    report: Ints
    folds: list[Ints]
    """A partition of `fit`."""

    @property
    def fit(self) -> Ints:
        return np.concatenate([self.earlier, self.later])

    @classmethod
    def of(cls, corpus: Corpus, folds: int, seed: int) -> "Splits":
        rows, fewest = np.flatnonzero((corpus.labels >= 0).any(axis=1)), FEWEST[corpus.level]
        by_user = corpus.level == "user"
        units = user_numbers(corpus.events_at(rows)) if by_user else np.arange(len(rows))
        count, kind = units.max(initial=-1) + 1, "users" if by_user else "rows"
        if count < fewest:
            raise FoldstreamError(f"Training needs at least {fewest} labelled {kind}, and has {count}.")
        if by_user or not corpus.schema.time:
            # A file's own order may be anything, such as by label.
            units = np.random.default_rng(seed).permutation(count)[units]
        part = int(np.clip(count // 20, min(fewest, count // 8), 5000))
        ends = [int((count - 2 * part) * (1 - _LATER_SHARE)), count - 2 * part, count - part]
        parts = np.searchsorted(ends, units, side="right")
        earlier, later, choose, report = (rows[parts == number] for number in range(4))
        fit = np.concatenate([earlier, later])
        for target, labels in zip(corpus.targets, corpus.labels[fit].T, strict=True):
            if absent := set(range(len(target.classes))) - set(labels.tolist()):
                raise FoldstreamError(
                    f"Class {target.classes[min(absent)]!r} of {target.name!r} occurs only among the "
                    f"{2 * part} {kind} that are held out. Label more {kind} of it."
                )
        return cls(earlier, later, choose, report, [fit[held] for held in _folds(corpus, fit, folds, seed)])

    def thinned(self, kept: Ints) -> "Splits":
        """With only these among the rows that fit."""
        earlier, later, *folds = (
            np.intersect1d(part, kept) for part in (self.earlier, self.later, *self.folds)
        )
        return replace(self, earlier=earlier, later=later, folds=folds)


def _folds(corpus: Corpus, fit: Ints, folds: int, seed: int) -> list[Ints]:
    groups, labels = user_numbers(corpus.events_at(fit)), corpus.labels[fit, 0]
    users = groups.max() + 1
    if corpus.level == "user" and users < folds:
        raise FoldstreamError(f"{users} users are left to fit, too few for {folds} folds.")
    if corpus.level == "user" or (corpus.schema.user and users >= _USERS_PER_FOLD * folds):
        return [held for _, held in GroupKFold(folds).split(fit, labels, groups)]
    if corpus.schema.user:
        log.info("%d users are too few to group by, so folds are stratified by label.", users)
    return [held for _, held in StratifiedKFold(folds, shuffle=True, random_state=seed).split(fit, labels)]
