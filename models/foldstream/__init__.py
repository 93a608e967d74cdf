"""Load a bundle and score records in process."""

from typing import TYPE_CHECKING, Any

from foldstream.errors import BadEvent, FoldstreamError

if TYPE_CHECKING:
    from foldstream.classifier import Classifier

__all__ = ["BadEvent", "Classifier", "FoldstreamError"]


def __getattr__(name: str) -> Any:
    # Lazy, so that `foldstream --help` does not load ONNX Runtime.
    if name == "Classifier":
        from foldstream.classifier import Classifier

        return Classifier
    raise AttributeError(name)
