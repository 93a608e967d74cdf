"""The bundle format: a folder of data files under a versioned manifest."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import msgspec

from foldstream.errors import FoldstreamError
from foldstream.schema import Schema, Target

FORMAT = 1
MANIFEST = "manifest.json"
TOKENIZER = "tokenizer.json"
GraphName = Literal["int8", "fp32", "fp16"]


class Graph(msgspec.Struct, frozen=True):
    stages: tuple[str, ...]
    """ONNX files, run one after another."""
    expected: list[list[list[float]]]
    """Probabilities for each probe text, exit and class."""


class Exits(msgspec.Struct, frozen=True):
    depths: tuple[int, ...]
    """Layers run before each head. The last head is the classifier's own."""
    temperatures: tuple[float, ...]
    thresholds: tuple[float, ...] = ()
    """One per head, or none. A text leaves at the first head that is that confident about every target."""


class EncoderSpec(msgspec.Struct, frozen=True):
    id: str
    """Changes with the weights, and so tells whose scores a user's row holds."""
    base: str
    pad_id: int
    exits: Exits
    probes: tuple[str, ...]
    graphs: dict[GraphName, Graph]
    cpu_graph: GraphName
    embedding_columns: tuple[int, ...] = ()


class StackerSpec(msgspec.Struct, frozen=True):
    file: str
    features: tuple[str, ...]


class Distribution(msgspec.Struct, frozen=True):
    edges: list[float]
    shares: list[float]
    """Of values up to each edge, above the last, and missing."""


class Manifest(msgspec.Struct, frozen=True, kw_only=True):
    format: int = FORMAT
    id: str = ""
    schema: Schema
    targets: tuple[Target, ...]
    encoder: EncoderSpec
    stackers: dict[str, StackerSpec] = {}
    """By target. A target without one is answered by the text model alone."""
    profile: dict[str, Distribution] = {}
    """Of the training data, to measure drift against."""
    checksums: dict[str, str] = {}


class _Version(msgspec.Struct):
    format: int


@dataclass(frozen=True)
class Bundle:
    folder: Path
    manifest: Manifest

    @classmethod
    def open(cls, folder: Path) -> "Bundle":
        try:
            data = (folder / MANIFEST).read_bytes()
            version = msgspec.json.decode(data, type=_Version).format
            if version != FORMAT:
                raise FoldstreamError(
                    f"{folder} has bundle format {version}, and this release reads {FORMAT}. "
                    "Upgrade foldstream."
                )
            manifest = msgspec.json.decode(data, type=Manifest)
        except (OSError, msgspec.DecodeError) as error:
            raise FoldstreamError(
                f"{folder} is not a bundle ({error}). Make one with `foldstream train` or `import`."
            ) from None
        if manifest.id != _digest(msgspec.json.decode(data)):
            raise FoldstreamError(
                f"{folder / MANIFEST} was changed after it was written. Copy the bundle again."
            )
        return cls(folder, manifest)

    @classmethod
    def seal(cls, folder: Path, manifest: Manifest) -> "Bundle":
        """Writes the manifest, with checksums of the files that it names and an id made from all of it."""
        names = [TOKENIZER, *(stacker.file for stacker in manifest.stackers.values())]
        names += [stage for graph in manifest.encoder.graphs.values() for stage in graph.stages]
        manifest = msgspec.structs.replace(manifest, checksums={n: checksum(folder / n) for n in names})
        manifest = msgspec.structs.replace(manifest, id=_digest(msgspec.to_builtins(manifest)))
        (folder / MANIFEST).write_bytes(msgspec.json.format(msgspec.json.encode(manifest)))
        return cls(folder, manifest)

    def file(self, name: str) -> Path:
        """The path of one of the bundle's files, once its checksum has been verified."""
        path = self.folder / name
        if (
            Path(name).name != name
            or not path.is_file()
            or checksum(path) != self.manifest.checksums.get(name)
        ):
            raise FoldstreamError(f"{path} is missing or does not match its checksum. Copy the bundle again.")
        return path


def _digest(manifest: dict[str, Any]) -> str:
    """Of the manifest as stored, so that fields added by later releases leave old ids valid."""
    return hashlib.sha256(json.dumps(manifest | {"id": ""}, sort_keys=True).encode()).hexdigest()[:16]


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
