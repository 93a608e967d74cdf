"""Avro and JSON Schema in Confluent's wire format: a zero byte, a schema's id, then the data."""

import io
import json
import logging
import time
from collections.abc import Callable
from importlib.resources import files
from typing import Any, TypeVar

import fastavro
import httpx
import msgspec
from confluent_kafka.schema_registry import Schema, SchemaRegistryClient, SchemaRegistryError
from confluent_kafka.schema_registry.avro import AvroDeserializer

from foldstream.errors import BadEvent, FoldstreamError
from foldstream.schema import Record, decode_record
from foldstream.scorer import Prediction
from foldstream_stream.settings import Connections

log = logging.getLogger(__name__)
T = TypeVar("T")
_MAGIC, _HEADER = b"\0", 5
_SCHEMA_NOT_FOUND = 40403
_TRY_LATER = (408, 429)
_OUTPUT_SCHEMAS = {"avro": ("prediction.avsc", "AVRO"), "json-schema": ("prediction.schema.json", "JSON")}


class Registry:
    def __init__(self, settings: Connections) -> None:
        options: dict[str, Any] = {"url": settings.schema_registry, "max.retries": 0, "timeout": 10}
        if settings.schema_registry_auth:
            options["basic.auth.user.info"] = settings.schema_registry_auth
        if settings.schema_registry_ca:
            options["ssl.ca.location"] = str(settings.schema_registry_ca)
        self._client = SchemaRegistryClient(options)
        self._avro = AvroDeserializer(self._client)

    def decode(self, data: bytes | None) -> Record:
        """Plain JSON never starts with a zero byte, so a topic may hold both."""
        if not data or not data.startswith(_MAGIC) or len(data) <= _HEADER:
            return decode_record(data)
        kind = _patiently(lambda: self._client.get_schema(int.from_bytes(data[1:_HEADER]))).schema_type
        if kind == "JSON":
            return decode_record(data[_HEADER:])
        if kind not in ("AVRO", None):
            raise BadEvent(f"its schema is {kind}, not Avro or JSON Schema")
        try:
            record = _patiently(lambda: self._avro(data))
        except FoldstreamError:
            raise
        except Exception:  # Damaged Avro raises whatever its bytes happen to lead to.
            raise BadEvent("not valid Avro for its schema") from None
        if not isinstance(record, dict):
            raise BadEvent("not an Avro record")
        return record

    def encoder(self, form: str, topic: str) -> Callable[[Prediction], bytes]:
        """The schema is registered now, so that writing never waits for the registry."""
        if form == "json":
            return msgspec.json.encode
        name, kind = _OUTPUT_SCHEMAS[form]
        text = (files("foldstream_stream") / "schemas" / name).read_text()
        header: bytes = _MAGIC + _patiently(
            lambda: self._client.register_schema(f"{topic}-value", Schema(text, kind))
        ).to_bytes(4)
        if kind == "JSON":
            return lambda prediction: header + msgspec.json.encode(prediction)
        schema = fastavro.parse_schema(json.loads(text))

        def as_avro(prediction: Prediction) -> bytes:
            fastavro.schemaless_writer(body := io.BytesIO(), schema, msgspec.to_builtins(prediction))
            return header + body.getvalue()

        return as_avro


def _patiently(call: Callable[[], T]) -> T:
    """An outage is no fault of the record, so it is waited out. The watchdog sets the deadline."""
    while True:
        try:
            return call()
        except httpx.TransportError as error:
            problem = str(error) or type(error).__name__
        except SchemaRegistryError as error:
            if error.error_code == _SCHEMA_NOT_FOUND:
                raise BadEvent("its schema id is not in the registry") from None
            if error.http_status_code < 500 and error.http_status_code not in _TRY_LATER:
                raise FoldstreamError(f"The schema registry refused a request: {error}") from None
            problem = f"HTTP {error.http_status_code}"
        log.warning("The schema registry does not answer (%s). Trying again.", problem)
        time.sleep(1)
