"""How well scores fit labels, and the temperatures that make them fit best."""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import minimize_scalar

from foldstream.arrays import Floats, Ints
from foldstream.exits import confidence, log_softmax
from foldstream.quality import macro_f1


def log_loss(labels: Ints, scores: Floats, spans: Sequence[slice]) -> float:
    """The mean over known labels, given log-probabilities."""
    rows, targets = np.nonzero(labels >= 0)
    columns = np.array([span.start for span in spans])[targets] + labels[rows, targets]
    return float(-scores[rows, columns].sum() / max(len(rows), 1))


def calibrate(logits: Floats, labels: Ints, spans: Sequence[slice]) -> tuple[float, ...]:
    """One temperature per exit, so that a confidence means the same at every exit and in every model."""

    def loss(temperature: float, exit: int) -> float:
        return log_loss(labels, log_softmax(logits[:, exit] / temperature, spans), spans)

    # The bounds keep a few rows that happen to be all right, or all wrong, from going to extremes.
    fits = [minimize_scalar(loss, bounds=(0.5, 3.0), args=(exit,)) for exit in range(logits.shape[1])]
    return tuple(round(float(fit.x), 3) for fit in fits)


def expected_cost(reference: Floats, scores: Floats, spans: Sequence[slice]) -> float:
    """The macro-F1 that `scores` would lose, were labels drawn from the calibrated `reference`.

    int8 flips a handful of held-out labels, too few to count by: which way they fall is luck.
    """

    def expected(span: slice, chosen: Floats) -> float:
        picks = np.eye(span.stop - span.start)[chosen[:, span].argmax(axis=1)]
        return macro_f1(np.exp(reference[:, span]).T @ picks)

    return float(np.mean([expected(span, reference) - expected(span, scores) for span in spans]))


def rounding_cost(
    exact: Floats, rounded: Floats, others: Floats, spans: Sequence[slice], tilt: Floats
) -> float:
    """The expected cost of the errors seen on a few texts, each lent to `others` that are about as sure.

    On the few alone, one flip of a rare class would seem to cost most of a quality budget. Each error
    is lent in both directions, since which classes a few errors favour is luck too.
    `tilt` holds the log-weights with which labels are chosen.
    """
    errors = (rounded - exact)[confidence(exact, spans).argsort()]
    others = others[confidence(others, spans).argsort()]
    lent = errors[np.arange(len(others)) * len(errors) // len(others)]
    costs = [expected_cost(others, others + tilt + sign * lent, spans) for sign in (1, -1, 0)]
    return (costs[0] + costs[1]) / 2 - costs[2]
