"""How values are read and predictions written."""

from collections.abc import Callable
from typing import NamedTuple

import msgspec

from foldstream.extras import require_extra
from foldstream.schema import Record, decode_record
from foldstream.scorer import Prediction
from foldstream_stream.settings import Connections


class Codec(NamedTuple):
    decode: Callable[[bytes | None], Record]
    encode: Callable[[Prediction], bytes]


def open_codec(connections: Connections, output_format: str = "json", output_topic: str = "") -> Codec:
    """For an output format with a schema, this blocks until the registry answers."""
    if not connections.schema_registry:
        return Codec(decode_record, msgspec.json.encode)
    require_extra("registry")
    from foldstream_stream.registry import Registry

    registry = Registry(connections)
    return Codec(registry.decode, registry.encoder(output_format, output_topic))
