"""How predictions and features were distributed in training, and how far a sample has drifted from that."""

import zlib
from collections.abc import Iterator, Sequence

import numpy as np

from foldstream.arrays import Floats
from foldstream.manifest import Distribution, Manifest
from foldstream.schema import Event, class_spans
from foldstream.text_statistics import STATISTICS, text_statistics

_DECILES = np.linspace(0.1, 0.9, 9)
# Categories are hashed, so that the bundle holds none of their values.
_CATEGORY_BINS = 16
# Keeps an empty bin from making the index infinite.
_SMALLEST_SHARE = 1e-3


def make_profile(
    manifest: Manifest, events: Sequence[Event], probabilities: Floats
) -> dict[str, Distribution]:
    profile = {}
    for name, values, bins in _quantities(manifest, events, probabilities):
        known = values[~np.isnan(values)]
        if bins or not len(known):
            edges = np.arange(bins - 1, dtype=np.float64)
        else:
            edges = np.unique(np.quantile(known, _DECILES, method="lower")).astype(np.float64)
        profile[name] = Distribution(edges.tolist(), _shares(values, edges).round(5).tolist())
    return profile


def drift(manifest: Manifest, events: Sequence[Event], probabilities: Floats) -> dict[str, float]:
    """Each quantity's population stability index: under 0.1 is stable, over 0.25 has shifted."""
    indices = {}
    for name, values, _ in _quantities(manifest, events, probabilities):
        if trained := manifest.profile.get(name):
            then = np.maximum(trained.shares, _SMALLEST_SHARE)
            now = np.maximum(_shares(values, np.array(trained.edges)), _SMALLEST_SHARE)
            indices[name] = float(((now - then) * np.log(now / then)).sum())
    return indices


def _quantities(
    manifest: Manifest, events: Sequence[Event], probabilities: Floats
) -> Iterator[tuple[str, Floats, int]]:
    """Names and values, with a number of bins where the values are bin numbers already."""
    for target, span in zip(manifest.targets, class_spans(manifest.targets), strict=True):
        yield f"class:{target.name}", probabilities[:, span].argmax(axis=1).astype(float), len(target.classes)
        yield f"confidence:{target.name}", probabilities[:, span].max(axis=1), 0
    for name, column in zip(STATISTICS, text_statistics([event.text for event in events]).T, strict=True):
        yield f"text:{name}", column, 0
    for place, name in enumerate(manifest.schema.numbers):
        yield f"meta:{name}", np.array([event.numbers[place] for event in events]), 0
    for place, name in enumerate(manifest.schema.categories):
        hashed = [zlib.crc32(event.categories[place].encode()) % _CATEGORY_BINS for event in events]
        yield f"meta:{name}", np.array(hashed, float), _CATEGORY_BINS


def _shares(values: Floats, edges: Floats) -> Floats:
    bins = np.where(np.isnan(values), len(edges) + 1, np.searchsorted(edges, values))
    return np.bincount(bins, minlength=len(edges) + 2) / len(values)
