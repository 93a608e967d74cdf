"""Fits a target's stacker, keeping each group of features only where it does no harm."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import catboost
import numpy as np

from foldstream.arrays import Floats, Ints
from foldstream.exits import log_softmax
from foldstream.features import Features
from foldstream.stacker import stacker_inputs
from foldstream_export.calibration import log_loss
from foldstream_export.splits import Splits

log = logging.getLogger(__name__)
EMBEDDING_COLUMNS = 16
_DEPTHS = (2, 4, 6)
_LATER_SHARE = 0.25
_MOST_TREES = 400


class Trial(NamedTuple):
    columns: list[int]
    depth: int
    trees: int
    loss: float
    """On the latest out-of-fold rows and the rows that make choices."""
    served_loss: float
    """On the latter alone. Only those went through the served encoder."""


@dataclass
class StackerSearch:
    features: Features
    names: Sequence[str]
    scores: Floats
    """The text model's log-probabilities for this target."""
    labels: Ints
    splits: Splits
    seed: int
    threads: int

    def __post_init__(self) -> None:
        self._fit, self._choose = (
            rows[self.labels[rows] >= 0] for rows in (self.splits.fit, self.splits.choose)
        )
        # Judged on later rows than were fitted, so that a feature which only tells the date shows up.
        self._earlier, later = np.split(self._fit, [int(len(self._fit) * (1 - _LATER_SHARE))])
        self._later = np.concatenate([later, self._choose])

    def run(self) -> tuple[catboost.CatBoost, list[str]] | None:
        """The stacker and its features, or None where the text model does best alone."""
        if len(set(self.labels[self._earlier])) < self.scores.shape[1]:
            return None
        embedding, user = (self._columns(prefix) for prefix in ("embedding:", "user:"))
        own = [column for column in range(len(self.names)) if column not in {*embedding, *user}]
        best = Trial([], 0, 0, self._loss(None, [], self._later), self._loss(None, [], self._choose))
        best = _better(best, self._try(own, _DEPTHS[1]))
        if user:
            best = _better(best, self._try(own + user, _DEPTHS[1]))
        base = best.columns or own
        best = _better(best, self._try(base + self._important(base, embedding), _DEPTHS[1]))
        if not best.columns:
            return None
        for depth in _DEPTHS[::2]:
            best = _better(best, self._try(best.columns, depth))
        model = self._model(best.depth, best.trees).fit(self._pool(self._fit, best.columns))
        return model, [self.names[column] for column in best.columns]

    def _columns(self, prefix: str) -> list[int]:
        return [column for column, name in enumerate(self.names) if name.startswith(prefix)]

    def _important(self, base: list[int], candidates: list[int]) -> list[int]:
        model = self._model(_DEPTHS[1], 100, rsm=0.2).fit(self._pool(self._earlier, base + candidates))
        importance = model.get_feature_importance()[len(base) : len(base) + len(candidates)]
        return sorted(candidates[place] for place in np.argsort(-importance)[:EMBEDDING_COLUMNS])

    def _try(self, columns: list[int], depth: int) -> Trial:
        model = self._model(depth, _MOST_TREES, early_stopping_rounds=40)
        model.fit(self._pool(self._earlier, columns), eval_set=self._pool(self._later, columns))
        losses = (self._loss(model, columns, rows) for rows in (self._later, self._choose))
        return Trial(columns, depth, model.tree_count_, *losses)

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
        return stacker_inputs(Features._make(array[rows] for array in self.features), columns)

    def _pool(self, rows: Ints, columns: list[int]) -> catboost.Pool:
        # Boosting from the text model's scores: trees learn only its mistakes, and no trees is no harm.
        return catboost.Pool(self._inputs(rows, columns), self.labels[rows], baseline=self.scores[rows])

    def _loss(self, model: catboost.CatBoost | None, columns: list[int], rows: Ints) -> float:
        scores, spans = self.scores[rows], [slice(0, self.scores.shape[1])]
        if model is not None and len(rows):
            scores = scores + model.predict(self._inputs(rows, columns), prediction_type="RawFormulaVal")
        return log_loss(self.labels[rows, None], log_softmax(scores, spans), spans)


def _better(best: Trial, trial: Trial) -> Trial:
    log.debug("%d features, depth %d, %d trees: %.4f, %.4f", len(trial.columns), *trial[1:])
    return trial if trial.loss < best.loss and trial.served_loss <= best.served_loss else best
