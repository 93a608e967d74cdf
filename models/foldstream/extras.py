"""Names the extra that a command needs, before an import can fail."""

from importlib.util import find_spec

from foldstream.errors import FoldstreamError

_MODULES = {
    "train": ("torch", "transformers", "optimum", "onnx", "sklearn", "jinja2"),
    "registry": ("confluent_kafka", "fastavro", "httpx"),
}


def require_extra(extra: str) -> None:
    if not all(map(find_spec, _MODULES[extra])):
        raise FoldstreamError(
            f'This needs the `{extra}` extra. In the checkout, run: pip install ".[{extra}]"'
        )
