"""The report of `evaluate`."""

from pathlib import Path

import numpy as np
from msgspec.structs import replace

from foldstream.arrays import Floats, Ints
from foldstream.bundle import Bundle
from foldstream.dataset import Dataset
from foldstream.devices import choose_threads
from foldstream.encoder import Encoder
from foldstream.features import Features
from foldstream.manifest import EncoderSpec
from foldstream.readings import Reading
from foldstream.scorer import Scorer
from foldstream_export.report.figures import Sample
from foldstream_export.report.page import check_report, write_report


class Reporter:
    def __init__(self, path: Path) -> None:
        check_report(path)
        self._path = path
        self._chunks: list[Features] = []

    def watch(self, _: Reading, features: Features) -> None:
        self._chunks.append(features)

    def write(self, bundle: Bundle, scorer: Scorer, dataset: Dataset, labels: Ints) -> None:
        sample = Sample(scorer, dataset.events, labels, Features.join(self._chunks))
        embedding = embed(bundle, [dataset.events[row].text for row in sample.mapped])
        write_report(self._path, {"data": dataset.path.name, **sample.figures(embedding)})


def embed(bundle: Bundle, texts: list[str]) -> Floats:
    """The first encoder's last layer: at different exits, texts would cluster by exit. Empty without one."""
    for spec in bundle.manifest.models:
        if isinstance(spec, EncoderSpec):
            whole = replace(
                spec, exits=replace(spec.exits, thresholds=()), embedding_columns=tuple(range(spec.width))
            )
            return Encoder.load(bundle, whole, "cpu", choose_threads(None)).read(texts).extras
    return np.empty((len(texts), 0))
