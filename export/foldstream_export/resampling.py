"""How much a macro-F1 owes to chance."""

import numpy as np

from foldstream.arrays import Floats, Ints
from foldstream.quality import macro_f1

_RESAMPLES = 300


def resampled_macro_f1(truth: Ints, scores: Floats, users: Ints) -> Floats:
    """By bootstrap over users. The draws are the same for any scores, so differences are paired."""
    known, classes, draw = truth >= 0, scores.shape[1], np.random.default_rng(0)
    cells, count = truth[known] * classes + scores[known].argmax(axis=1), users.max() + 1
    weights = (np.bincount(draw.integers(count, size=count), minlength=count) for _ in range(_RESAMPLES))
    matrices = (np.bincount(cells, each[users[known]], classes**2) for each in weights)
    return np.array([macro_f1(matrix.reshape(classes, classes)) for matrix in matrices])


def interval(samples: Floats) -> list[float]:
    return [float(end) for end in np.quantile(samples, (0.025, 0.975))]
