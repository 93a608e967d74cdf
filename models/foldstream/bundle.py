"""The bundle format: a folder of data files under a versioned manifest."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from foldstream.errors import FoldstreamError
from foldstream.manifest import FORMAT, Manifest

MANIFEST = "manifest.json"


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
            if not 1 <= version <= FORMAT:
                raise FoldstreamError(
                    f"{folder} has bundle format {version}, and this release reads up to {FORMAT}. "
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
        names = [name for model in manifest.models for name in model.files]
        names += [stacker.file for stacker in manifest.stackers.values()]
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
