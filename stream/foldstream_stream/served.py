"""The bundle that is being served, and its replacement when the folder changes."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from foldstream.errors import FoldstreamError
from foldstream.manifest import Manifest
from foldstream.readings import TextModel
from foldstream.scorer import Scorer
from foldstream_stream import metrics

log = logging.getLogger(__name__)
_POLL_SECONDS = 2


@dataclass(frozen=True, eq=False)
class Model:
    """A batch keeps the model that read it, so no prediction mixes two bundles."""

    text: TextModel
    scorer: Scorer

    @property
    def manifest(self) -> Manifest:
        return self.scorer.manifest


class Served:
    def __init__(self, model: Model) -> None:
        self._use(model)

    async def watch(self, path: Path, tried: object, load: Callable[[Path], Model]) -> None:
        """`tried` is the folder's signature from just before the first model was loaded."""
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            if (found := await asyncio.to_thread(signature, path)) != tried:
                tried = found
                await self._replace(path, load)

    async def _replace(self, path: Path, load: Callable[[Path], Model]) -> None:
        old = self.model.manifest
        try:
            model = await asyncio.to_thread(load, path.resolve())
            if (user := model.manifest.schema.user) != old.schema.user:
                raise FoldstreamError(
                    f"its user column is {user!r}, not {old.schema.user!r}. Start a new --group."
                )
        except Exception as error:  # Whatever is wrong with the new bundle, the old one is sound.
            log.error("Still serving %s. The bundle in %s is not usable: %s", old.id, path, error)
            metrics.BUNDLE_REJECTED.set(1)
            return
        self._use(model)
        log.info("Bundle %s has replaced %s.", model.manifest.id, old.id)

    def _use(self, model: Model) -> None:
        self.model = model
        metrics.BUNDLE.info({"id": model.manifest.id, **model.text.info})
        metrics.BUNDLE_REJECTED.set(0)


def signature(path: Path) -> object:
    """Changes when a link moves or any file is written, so a copy caught half-way is tried again."""
    try:
        return sorted(
            (file, file.stat().st_size, file.stat().st_mtime_ns) for file in path.resolve().iterdir()
        )
    except OSError:
        return None
