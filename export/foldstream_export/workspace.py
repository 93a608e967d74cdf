"""The folder beside `--out` in which a bundle is built, so that it appears whole or not at all."""

import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from foldstream.errors import FoldstreamError

log = logging.getLogger(__name__)
_STAMP = "foldstream-run"


@dataclass
class Workspace:
    kept: Path
    """Survives an interruption, for a run with the same fingerprint."""
    bundle: Path
    """Becomes `--out`."""


def check_out(out: Path) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise FoldstreamError(f"{out} already holds something. Name a new folder, or remove this one.")


@contextmanager
def workspace(out: Path, fingerprint: str) -> Iterator[Workspace]:
    out = out.resolve()
    check_out(out)
    root = out.with_name(f"{out.name}.partial")
    stamp, space = root / _STAMP, Workspace(root / "kept", root / "bundle")
    if root.exists() and not stamp.exists():
        raise FoldstreamError(f"{root} is in the way: the bundle is built there. Move it, or change --out.")
    root.mkdir(parents=True, exist_ok=True)
    stamp.touch()
    try:
        lock = FileLock(root / "lock").acquire(blocking=False)
    except Timeout:
        raise FoldstreamError(f"Another run is building {out}.") from None
    with lock:
        if space.kept.exists() and stamp.read_text() != fingerprint:
            log.info("The interrupted run had other data or settings, so this one starts afresh.")
            shutil.rmtree(space.kept)
        stamp.write_text(fingerprint)
        shutil.rmtree(space.bundle, ignore_errors=True)
        space.kept.mkdir(exist_ok=True)
        space.bundle.mkdir()
        yield space
        space.bundle.replace(out)
        shutil.rmtree(root)
