"""Writes the figures as JSON and as a page."""

import logging
from pathlib import Path
from typing import Any

import jinja2
import msgspec

from foldstream.errors import FoldstreamError

log = logging.getLogger(__name__)
_MARK = "foldstream-report-1"


def check_report(path: Path) -> None:
    """Only an earlier report is ever replaced."""
    if path.suffix.lower() not in (".html", ".htm"):
        raise FoldstreamError(f"--report {path}: the name must end in .html.")
    for each in (path, path.with_suffix(".json")):
        if each.exists():
            with each.open("rb") as file:
                if _MARK.encode() not in file.read(200):
                    raise FoldstreamError(f"The report would overwrite {each}. Choose another --report.")


def write_report(path: Path, figures: dict[str, Any]) -> None:
    figures = {"format": _MARK, **figures}
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["points"] = lambda share: f"{100 * share:.1f}"
    template = environment.from_string(Path(__file__).with_name("page.html.jinja").read_text("utf-8"))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(template.render(figures), "utf-8")
    path.with_suffix(".json").write_bytes(msgspec.json.encode(figures))
    log.info("Wrote the report to %s.", path)
