"""CatBoost's correction to the text model's scores for one target."""

from collections.abc import Sequence
from pathlib import Path

import catboost
import numpy as np

from foldstream.arrays import Floats
from foldstream.features import Features


def stacker_inputs(features: Features, columns: Sequence[int]) -> catboost.FeaturesData:
    # CatBoost reads a column-major array without copying it.
    numbers = np.asfortranarray(features.numbers[:, columns])
    return catboost.FeaturesData(numbers, features.categories if features.categories.size else None)


class Stacker:
    def __init__(self, path: Path, columns: Sequence[int]) -> None:
        self._model = catboost.CatBoost().load_model(str(path))
        self._columns = list(columns)

    def correction(self, features: Features) -> Floats:
        """To be added to the log-probabilities: the trees were boosted from those, not from zero."""
        inputs = self._pool(features)
        return np.asarray(self._model.predict(inputs, prediction_type="RawFormulaVal", thread_count=1))

    def contributions(self, features: Features) -> Floats:
        """SHAP values by event, class and input. The categories are the last inputs."""
        return np.asarray(self._model.get_feature_importance(self._pool(features), "ShapValues"))[..., :-1]

    def _pool(self, features: Features) -> catboost.Pool:
        return catboost.Pool(stacker_inputs(features, self._columns), thread_count=1)
