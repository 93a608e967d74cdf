"""`foldstream fetch`: copies a bundle from a folder or a web server, and verifies it."""

import logging
import shutil
import tempfile
import urllib.parse
import urllib.request
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from foldstream.bundle import MANIFEST, Bundle
from foldstream.errors import FoldstreamError

log = logging.getLogger(__name__)


def fetch(url: str, /, *, out: Path, bundle_id: Annotated[str, Parameter(name="--id")]) -> None:
    """Download a bundle, and verify every file.

    Parameters
    ----------
    url
        The address of the bundle's folder: https, http or file. A query, such as a signature, is kept.
    out
        A new folder.
    bundle_id
        The id that the bundle must have. It is a hash of the manifest, which holds each file's checksum.
    """
    if out.exists():
        if Bundle.open(out).manifest.id != bundle_id:
            raise FoldstreamError(f"{out} holds another bundle. Name a new folder.")
        return
    base = urllib.parse.urlsplit(url)
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.parent) as scratch:
        (folder := Path(scratch) / "bundle").mkdir()

        def download(name: str) -> None:
            address = base._replace(path=f"{base.path.rstrip('/')}/{name}").geturl()
            try:
                with (
                    urllib.request.urlopen(address, timeout=60) as source,
                    (folder / name).open("wb") as file,
                ):
                    shutil.copyfileobj(source, file)
            except (OSError, ValueError) as error:
                # Not the address itself, which may hold a token.
                raise FoldstreamError(
                    f"Cannot fetch {name} from {base.hostname or base.path}: {error}"
                ) from None

        download(MANIFEST)
        bundle = Bundle.open(folder)
        if bundle.manifest.id != bundle_id:
            raise FoldstreamError(f"That bundle's id is {bundle.manifest.id}, not {bundle_id}.")
        for name in bundle.manifest.checksums:
            download(Path(name).name)
            bundle.file(name)
        folder.rename(out)
    log.info("Fetched bundle %s into %s.", bundle_id, out)
