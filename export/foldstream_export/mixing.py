"""Fits the few numbers that turn scores into calibrated probabilities, and those into labels."""

from collections.abc import Sequence

import numpy as np
from scipy.optimize import minimize

from foldstream.arrays import Floats, Ints
from foldstream.exits import log_softmax
from foldstream.manifest import Mix
from foldstream.quality import confusion, macro_f1

_LARGEST_WEIGHT = 20
# It keeps the bias of a class with hardly any rows finite.
_BIAS_PENALTY = 0.05
# A network's biases are seldom off by more than a half, and a rare class's few rows should not say otherwise.
_SHIFT_PENALTY = 2.0
_TILTS = np.linspace(0, 1.25, 11)
# Class weights let a label differ from the likeliest class, so they must gain this much macro-F1.
_WORTHWHILE = 0.01


def fit_mix(
    parts: Sequence[Floats],
    labels: Ints,
    spans: Sequence[slice],
    base: Floats | None = None,
    gate: Floats | None = None,
    penalty: float = _BIAS_PENALTY,
) -> Mix:
    """Minimises the log-loss of `base + gate * mix(parts)`, with a weight per part and target."""
    base = np.zeros_like(parts[0]) if base is None else base
    gate = np.ones((len(labels), 1)) if gate is None else gate
    weights, biases = np.zeros((len(parts), spans[-1].stop)), np.zeros(spans[-1].stop)
    for span, truth in zip(spans, labels.T, strict=True):
        known = truth >= 0
        stacked = np.array(parts, np.float64).reshape(-1, *base.shape)[:, known, span]
        bounds = [(0, _LARGEST_WEIGHT)] * len(parts) + [(None, None)] * stacked.shape[-1]
        arguments = stacked, np.eye(stacked.shape[-1])[truth[known]], base[known, span], gate[known], penalty
        fitted = minimize(_loss, np.zeros(len(bounds)), arguments, jac=True, bounds=bounds).x
        weights[:, span], biases[span] = fitted[: len(parts), None], fitted[len(parts) :]
    return Mix(weights.round(5).tolist(), biases.round(5).tolist())


def _loss(
    values: Floats, parts: Floats, wanted: Floats, base: Floats, gate: Floats, penalty: float
) -> tuple[float, Floats]:
    weights, biases = values[: len(parts)], values[len(parts) :]
    loss, errors = _log_loss(base + gate * (np.tensordot(weights, parts, 1) + biases), wanted)
    errors *= gate
    gradient = [np.tensordot(parts, errors), errors.sum(axis=0) + 2 * penalty * biases]
    return loss + penalty * (biases**2).sum(), np.concatenate(gradient)


def _log_loss(logits: Floats, wanted: Floats) -> tuple[float, Floats]:
    """With its gradient by logit."""
    scores = log_softmax(logits, [slice(None)])
    return -(wanted * scores).sum(), np.exp(scores) - wanted


def fit_shifts(logits: Floats, labels: Ints, spans: Sequence[slice]) -> Floats:
    """By exit and class: what to add to the logits, so that they expect each class as often as it occurs."""
    mixes = (fit_mix([], labels, spans, each, penalty=_SHIFT_PENALTY) for each in logits.swapaxes(0, 1))
    return np.array([mix.biases for mix in mixes], np.float32)


def fit_calibration(logits: Floats, labels: Ints, spans: Sequence[slice]) -> tuple[Floats, Floats]:
    """A matrix and biases that calibrate logits. Each class also hears the others of its target.

    That tells ordered classes apart: a review that sounds like one star and like five may have three.
    """
    mix = fit_mix([logits], labels, spans)
    matrix, biases = np.diag(mix.weights[0]), np.array(mix.biases)
    for span, truth in zip(spans, labels.T, strict=True):
        size, scaled = span.stop - span.start, logits[truth >= 0, span] @ matrix[span, span]
        arguments = scaled, biases[span], np.eye(size)[truth[truth >= 0]]
        fitted = minimize(_crossed_loss, np.zeros(size * (size + 1)), arguments, "L-BFGS-B", jac=True).x
        matrix[span, span] = matrix[span, span] @ (np.eye(size) + fitted[size:].reshape(size, size))
        biases[span] += fitted[:size]
    return matrix, biases


def _crossed_loss(values: Floats, logits: Floats, biases: Floats, wanted: Floats) -> tuple[float, Floats]:
    size = len(biases)
    loss, errors = _log_loss(
        logits + logits @ values[size:].reshape(size, size) + biases + values[:size], wanted
    )
    # The penalty grows with the matrix, so that many classes cannot fit noise.
    penalties = np.repeat([_BIAS_PENALTY, size**2 / 4], [size, size**2])
    gradient = np.concatenate([errors.sum(axis=0), (logits.T @ errors).ravel()])
    return loss + (penalties * values**2).sum(), gradient + 2 * penalties * values


def class_weights(scores: Floats, labels: Ints, spans: Sequence[slice]) -> tuple[float, ...]:
    """For each target, the power of its classes' rarity that gives the best macro-F1."""
    weights = np.ones(spans[-1].stop)
    for span, truth in zip(spans, labels.T, strict=True):
        probabilities = np.exp(scores[truth >= 0, span])
        sizes = np.bincount(truth[truth >= 0], minlength=span.stop - span.start) + 1
        trials = [(sizes.max() / sizes) ** tilt for tilt in _TILTS]
        found = [macro_f1(confusion(truth[truth >= 0], probabilities * trial)) for trial in trials]
        # Averaged with its neighbours, since a rare class's few rows make the curve jagged.
        best = int(np.convolve(np.pad(found, 1, "edge"), np.ones(3), "valid").argmax())
        if found[best] >= found[0] + _WORTHWHILE:
            weights[span] = trials[best]
    return tuple(weights.round(4).tolist()) if (weights != 1).any() else ()
