"""The exit policy. It looks at one text's own scores, never at load or batch mates."""

import functools
from collections.abc import Sequence

import numpy as np

from foldstream.arrays import Flags, Floats, Ints
from foldstream.manifest import Exits

NEVER = 2.0


def log_softmax(logits: Floats, spans: Sequence[slice]) -> Floats:
    """Log-probabilities along the last axis, for each target by itself."""
    scores = np.array(logits, dtype=np.float64, order="C")
    for span in spans:
        part = scores[..., span]
        part -= part.max(axis=-1, keepdims=True)
        part -= np.log(np.exp(part).sum(axis=-1, keepdims=True))
    return scores


def exit_scores(logits: Floats, exits: Exits, spans: Sequence[slice], first: int = 0) -> Floats:
    """Calibrated log-probabilities from logits by text, exit (from `first` on) and class."""
    temperatures = np.array(exits.temperatures[first : first + logits.shape[1]])
    return log_softmax(logits / temperatures[:, None], spans)


def confidence(scores: Floats, spans: Sequence[slice]) -> Floats:
    """The top class's probability, for the target where that is lowest."""
    return np.exp(functools.reduce(np.minimum, (scores[..., span].max(axis=-1) for span in spans)))  # type: ignore[no-any-return]


def settled(scores: Floats, exits: Exits, spans: Sequence[slice], first: int = 0) -> Flags:
    """By text and exit: whether the text may leave there."""
    thresholds = exits.thresholds or (NEVER,) * (len(exits.depths) - 1) + (0.0,)
    return confidence(scores, spans) >= thresholds[first : first + scores.shape[1]]


def take_exits(logits: Floats, exits: Exits, spans: Sequence[slice]) -> tuple[Floats, Ints]:
    """Given every exit's logits: each text's log-probabilities, and the exit that it takes."""
    scores = exit_scores(logits, exits, spans)
    taken = settled(scores, exits, spans).argmax(axis=1)
    return scores[np.arange(len(taken)), taken], taken
