"""Loads a bundle's text models, and blends them if there are several."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from foldstream.bundle import Bundle
from foldstream.devices import Device
from foldstream.encoder import Encoder
from foldstream.exits import log_softmax
from foldstream.manifest import EncoderSpec, GraphName, Manifest, TextSpec
from foldstream.readings import Reading, TextModel
from foldstream.schema import class_spans


def load_text_model(
    bundle: Bundle, device: Device, threads: int, graph: GraphName | None = None
) -> TextModel:
    def load(spec: TextSpec) -> TextModel:
        if isinstance(spec, EncoderSpec):
            return Encoder.load(bundle, spec, device, threads, graph)
        from foldstream.ngrams import NgramModel  # SciPy is slow to import.

        return NgramModel(bundle, spec)

    members = [load(spec) for spec in bundle.manifest.models]
    return Ensemble(bundle.manifest, members) if members[1:] else members[0]


@dataclass
class Ensemble:
    manifest: Manifest
    members: Sequence[TextModel]

    @property
    def info(self) -> dict[str, str]:
        return {key: "+".join(each.info[key] for each in self.members) for key in ("graph", "device")}

    def read(self, texts: Sequence[str]) -> Reading:
        return blend(self.manifest, [member.read(texts) for member in self.members])


def blend(manifest: Manifest, readings: Sequence[Reading]) -> Reading:
    if not manifest.blend:
        return readings[0]
    scores, extras, depths, cuts = zip(*readings, strict=True)
    blended = log_softmax(manifest.blend(scores), class_spans(manifest.targets)).astype(np.float32)
    return Reading(blended, np.hstack([*extras, *scores]), np.max(depths, axis=0), np.any(cuts, axis=0))
