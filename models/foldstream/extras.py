"""Names the extra that a command needs, before an import can fail."""

from importlib.util import find_spec

from foldstream.errors import FoldstreamError


def require_train_extra() -> None:
    if not all(map(find_spec, ("torch", "transformers", "optimum", "onnx", "sklearn"))):
        raise FoldstreamError('This needs the `train` extra. In the checkout, run: pip install ".[train]"')
