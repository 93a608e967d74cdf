"""Chooses how confident each exit must be."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
from msgspec.structs import replace
from scipy.special import expit

from foldstream.arrays import Floats
from foldstream.exits import NEVER, confidence, exit_scores, take_exits
from foldstream.manifest import Exits

# What one wrong answer is worth, in passes through the whole encoder. From cautious to bold.
_PRICES = np.geomspace(2000, 2, 50)
# The last layer computes one token's row, but keys and values for all.
_LAST_LAYER_SAVING = 0.8
_ROUNDS = 3
# The confidence that the worst head needs. From cautious to bold.
_LOG_ODDS = np.linspace(10, 0, 101)


def boldest_exits(
    logits: Floats,
    exits: Exits,
    spans: Sequence[slice],
    acceptable: Callable[[Floats], bool],
    tilt: Floats | float = 0.0,
) -> Exits:
    """Lowers the price of a mistake until the scores that result are first unacceptable.

    A late exit may be less sure than an early one, since the layers after it would change little. That
    saves a fifth more layers than one threshold for all, at the same quality.
    `tilt` holds the classes' log-weights.
    """
    if len(exits.depths) == 1:
        return exits
    scores = exit_scores(logits, exits, spans)
    sureness, regret = confidence(scores, spans), _regret(scores + tilt, spans)
    work = np.array([*exits.depths[:-1], exits.depths[-1] - _LAST_LAYER_SAVING]) / exits.depths[-1]
    trials = (_cheapest(sureness, work + price * regret) for price in _PRICES)
    return _last_acceptable(logits, exits, spans, acceptable, trials)


def tightened(
    logits: Floats, exits: Exits, spans: Sequence[slice], acceptable: Callable[[Floats], bool]
) -> Exits:
    """Raises thresholds no further than needed. Being one choice, it takes few texts.

    The further a head's probabilities are from the last head's, the surer it must be.
    """
    if not exits.thresholds:
        return exits
    probabilities = np.exp(exit_scores(logits, exits, spans))
    distances = np.abs(probabilities - probabilities[:, -1:]).sum(axis=2).mean(axis=0)[:-1]
    floors = expit(np.outer(_LOG_ODDS, distances / (distances.max() + 1e-12))).round(6)
    trials = [(*np.maximum(exits.thresholds[:-1], each).tolist(), 0.0) for each in floors]
    return _last_acceptable(logits, exits, spans, acceptable, [*trials, exits.thresholds])


def _last_acceptable(
    logits: Floats,
    exits: Exits,
    spans: Sequence[slice],
    acceptable: Callable[[Floats], bool],
    trials: Iterable[tuple[float, ...]],
) -> Exits:
    """Tries ever bolder thresholds. If even the first fail, no text leaves early."""
    safe = replace(exits, thresholds=())
    for thresholds in trials:
        bolder = replace(exits, thresholds=thresholds)
        if not acceptable(take_exits(logits, bolder, spans)[0]):
            break
        safe = bolder
    return safe


def _regret(scores: Floats, spans: Sequence[slice]) -> Floats:
    """By text and exit: how much less likely its answer is than the last head's, in the last head's view."""
    regrets = []
    for span in spans:
        final = np.exp(scores[:, -1, span])
        chosen = np.take_along_axis(final, scores[..., span].argmax(axis=-1), axis=1)
        regrets.append((final.max(axis=1, keepdims=True) - chosen) / final.sum(axis=1).mean())
    return np.mean(regrets, axis=0)  # type: ignore[no-any-return]


def _cheapest(sureness: Floats, costs: Floats) -> tuple[float, ...]:
    """Sets each threshold in turn, from the last exit back, to the best for the texts that reach it."""
    thresholds = np.full(costs.shape[1], NEVER)
    thresholds[-1] = 0
    for _ in range(_ROUNDS):
        onward = costs[:, -1]
        for exit in reversed(range(len(thresholds) - 1)):
            arriving = np.flatnonzero((sureness[:, :exit] < thresholds[:exit]).all(axis=1))
            arriving = arriving[np.argsort(-sureness[arriving, exit])]
            savings = np.append(0, np.cumsum((onward - costs[:, exit])[arriving]))
            thresholds[exit] = np.append(NEVER, sureness[arriving, exit])[savings.argmax()]
            onward = np.where(sureness[:, exit] >= thresholds[exit], costs[:, exit], onward)
    return tuple((np.floor(thresholds * 1e6) / 1e6).tolist())
