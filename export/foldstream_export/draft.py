"""A bundle that is still being written."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from foldstream.bundle import Bundle
from foldstream.encoder import Encoder
from foldstream.manifest import EncoderSpec, GraphName, Manifest, TextSpec
from foldstream.schema import Schema, Target


@dataclass(frozen=True)
class Draft:
    folder: Path
    schema: Schema
    targets: tuple[Target, ...]
    threads: int
    prefix: str = ""
    """Keeps one text model's files apart from another's."""

    def path(self, name: str) -> Path:
        return self.folder / f"{self.prefix}{name}"

    def seal(self, *models: TextSpec, **fields: Any) -> Bundle:
        manifest = Manifest(schema=self.schema, targets=self.targets, models=models, **fields)
        return Bundle.seal(self.folder, manifest)

    def encoder(self, spec: EncoderSpec, graph: GraphName) -> Encoder:
        return Encoder(self.seal(spec), spec, graph, "cpu", self.threads)
