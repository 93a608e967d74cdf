"""Fits a target's stacker, keeping each group of features only where it does no harm."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import catboost
import numpy as np

from foldstream.arrays import Floats, Ints
from foldstream.exits import log_softmax
from foldstream.features import Features, Featuriser
from foldstream.manifest import Manifest
from foldstream.quality import user_numbers
from foldstream.stacker import stacker_inputs
from foldstream_export.kinds import Job
from foldstream_export.resampling import resampled_macro_f1
from foldstream_export.splits import Splits

EMBEDDING_COLUMNS = 16
_DEPTHS = (2, 4, 6)
_MOST_TREES = 400
# The share of resamples in which a stacker may fail to raise macro-F1.
_DOUBT = 0.05


class Trial(NamedTuple):
    columns: list[int]
    depth: int
    trees: int
    losses: Floats
    """By user, on the latest out-of-fold rows and the rows that make choices."""
    served_loss: float
    """On the latter alone. Only those went through the served encoder."""
    chosen: Floats
    """Weighted probabilities for all those rows. The highest is the label."""


@dataclass
class StackerSearch:
    features: Features
    names: Sequence[str]
    scores: Floats
    """The text model's log-probabilities for this target."""
    class_weights: Floats
    labels: Ints
    users: Ints
    splits: Splits
    seed: int
    threads: int

    @classmethod
    def of(cls, job: Job, features: Features, manifest: Manifest, target: int) -> "StackerSearch":
        span = job.corpus.spans[target]
        return cls(
            features,
            Featuriser(manifest).names,
            features.scores[:, span],
            manifest.weighted(np.ones(features.scores.shape[1]))[span],
            job.corpus.labels[:, target],
            user_numbers(job.corpus.events),
            job.splits,
            job.recipe.seed,
            job.threads,
        )

    def __post_init__(self) -> None:
        parts = (self.splits.fit, self.splits.earlier, self.splits.later, self.splits.choose)
        self._fit, self._earlier, later, self._choose = (rows[self.labels[rows] >= 0] for rows in parts)
        # Judged on later rows than were fitted, so that a feature which only tells the date shows up.
        self._later = np.concatenate([later, self._choose])
        self._later_users = np.unique_inverse(self.users[self._later]).inverse_indices

    def run(self) -> tuple[catboost.CatBoost, list[str]] | None:
        """The stacker and its features, or None where the text model does best alone."""
        if not self.possible:
            return None
        own, user = self.groups()
        embedding = self._columns("user:mean:embedding:") or self._columns("embedding:")
        best = alone = self._judge(None, [], 0)
        best = _better(best, self._try(own, _DEPTHS[1]))
        if user:
            best = _better(best, self._try(own + user, _DEPTHS[1]))
        if embedding:
            base = best.columns or own
            best = _better(best, self._try(base + self._important(base, embedding), _DEPTHS[1]))
        if not best.columns:
            return None
        for depth in _DEPTHS[::2]:
            best = _better(best, self._try(best.columns, depth))
        # Better probabilities can still choose worse labels, for rare classes above all.
        truth = self.labels[self._later]
        before, after = (resampled_macro_f1(truth, each.chosen, self._later_users) for each in (alone, best))
        if np.mean(after <= before) > _DOUBT:
            return None
        # What trees gain from the scores alone are the folds' quirks, which the served model does not share.
        bare = replace(self, features=self.features._replace(categories=self.features.categories[:, :0]))
        if not _clearly_gains(bare._try(self._columns("score:"), best.depth), best):
            return None
        return self._refit(best), [self.names[column] for column in best.columns]

    @property
    def possible(self) -> bool:
        return len(set(self.labels[self._earlier])) == self.scores.shape[1] and len(self._later) > 0

    def groups(self) -> tuple[list[int], list[int]]:
        """The event's own columns and its user's, both without embeddings."""
        plain = [at for at, name in enumerate(self.names) if not re.match(r"(user:\w+:)?embedding:", name)]
        user = set(self._columns("user:"))
        return [at for at in plain if at not in user], [at for at in plain if at in user]

    def scores_with(self, columns: list[int], rows: Ints) -> Floats:
        """What a stacker over these columns would say, whether or not it would be kept."""
        trial = self._try(columns, _DEPTHS[1])
        return self._scores(self._refit(trial) if trial.columns else None, columns, rows)

    def _refit(self, trial: Trial) -> catboost.CatBoost:
        return self._model(trial.depth, trial.trees).fit(self._pool(self._fit, trial.columns))

    def _columns(self, prefix: str) -> list[int]:
        return [column for column, name in enumerate(self.names) if name.startswith(prefix)]

    def _important(self, base: list[int], candidates: list[int]) -> list[int]:
        model = self._model(_DEPTHS[1], 100, rsm=0.2).fit(self._pool(self._earlier, base + candidates))
        importance = model.get_feature_importance()[len(base) : len(base) + len(candidates)]
        return sorted(candidates[place] for place in np.argsort(-importance)[:EMBEDDING_COLUMNS])

    def _try(self, columns: list[int], depth: int) -> Trial:
        fitted = self.features.take(self._earlier)
        inputs = np.nan_to_num(fitted.numbers[:, columns], nan=-np.inf), fitted.categories
        if all((each == each[0]).all() for each in inputs):  # CatBoost would refuse them.
            return self._judge(None, [], 0)
        model = self._model(depth, _MOST_TREES, early_stopping_rounds=40)
        model.fit(self._pool(self._earlier, columns), eval_set=self._pool(self._later, columns))
        return self._judge(model, columns, depth)

    def _judge(self, model: catboost.CatBoost | None, columns: list[int], depth: int) -> Trial:
        rows = self._later
        scores = self._scores(model, columns, rows)
        losses = -scores[np.arange(len(rows)), self.labels[rows]]
        by_user = np.bincount(self._later_users, losses).astype(float)
        served = float(losses[len(rows) - len(self._choose) :].sum())
        chosen = np.exp(scores) * self.class_weights
        return Trial(columns, depth, 0 if model is None else model.tree_count_, by_user, served, chosen)

    def _model(self, depth: int, trees: int, **options: float) -> catboost.CatBoost:
        return catboost.CatBoost(
            {
                "loss_function": "MultiClass",
                "classes_count": self.scores.shape[1],
                "depth": depth,
                "iterations": trees,
                "learning_rate": 0.05,
                "border_count": 64,
                # Combinations of categories cost a hash look-up each at serve time.
                "max_ctr_complexity": 1,
                "one_hot_max_size": 16,
                "random_seed": self.seed,
                "thread_count": self.threads,
                "allow_writing_files": False,
                "logging_level": "Silent",
                **options,
            }
        )

    def _inputs(self, rows: Ints, columns: list[int]) -> catboost.FeaturesData:
        return stacker_inputs(self.features.take(rows), columns)

    def _pool(self, rows: Ints, columns: list[int]) -> catboost.Pool:
        # Boosting from the text model's scores: trees learn only its mistakes, and no trees is no harm.
        return catboost.Pool(self._inputs(rows, columns), self.labels[rows], baseline=self.scores[rows])

    def _scores(self, model: catboost.CatBoost | None, columns: list[int], rows: Ints) -> Floats:
        scores = self.scores[rows]
        if model is not None and len(rows):
            scores = scores + model.predict(self._inputs(rows, columns), prediction_type="RawFormulaVal")
        return log_softmax(scores, [slice(None)])


def _better(best: Trial, trial: Trial) -> Trial:
    return trial if _clearly_gains(best, trial) and trial.served_loss <= best.served_loss else best


def _clearly_gains(before: Trial, after: Trial) -> bool:
    """A gain must pass its standard error: the number of trees was chosen on these very rows."""
    gains = before.losses - after.losses
    return bool(gains.mean() > gains.std() / np.sqrt(len(gains)))
