"""Which features pushed each prediction towards its label, or away from it."""

from typing import Any

import numpy as np

from foldstream.arrays import Floats
from foldstream.features import Features
from foldstream.scorer import Scorer

_STRONGEST = 5


def effects(scorer: Scorer, features: Features, number: int) -> tuple[list[str], Floats]:
    """For one target: names, and what each adds to the log-odds of the label against the runner-up."""
    manifest, span = scorer.manifest, scorer.spans[number]
    name = manifest.targets[number].name
    names, parts = (
        ["the user's texts" if manifest.level == "user" else "the text"],
        features.scores[:, span, None],
    )
    if stacker := scorer.stackers.get(name):
        names += [*manifest.stackers[name].features, *(f"meta:{each}" for each in manifest.schema.categories)]
        parts = np.concatenate([parts, stacker.contributions(features)], axis=2)
    ranked = np.argsort(-manifest.weighted(scorer.probabilities(features))[:, span], kind="stable")
    events = np.arange(len(ranked))
    return names, parts[events, ranked[:, 0]] - parts[events, ranked[:, 1]]


def explain(scorer: Scorer, features: Features) -> list[dict[str, list[dict[str, Any]]]]:
    """By event and target, the strongest features first."""
    explained: list[dict[str, list[dict[str, Any]]]] = [{} for _ in features.history]
    for number, target in enumerate(scorer.manifest.targets):
        names, values = effects(scorer, features, number)
        strongest = np.argsort(-np.abs(values), kind="stable")[:, :_STRONGEST].tolist()
        for event, places, row in zip(explained, strongest, values.round(4).tolist(), strict=True):
            event[target.name] = [{"feature": names[at], "effect": row[at]} for at in places if row[at]]
    return explained
