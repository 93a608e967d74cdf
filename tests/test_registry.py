import json
import threading
from datetime import datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroDeserializer, AvroSerializer
from confluent_kafka.schema_registry.json_schema import JSONDeserializer, JSONSerializer
from confluent_kafka.serialization import MessageField, SerializationContext

from tests.encoders import run
from tests.kafka import until
from tests.serving import offline

FIELDS = {"id": "string", "user": "string", "text": "string", "followers": ["null", "long"]}
FIELDS |= {"client": ["null", "string"], "time": {"type": "long", "logicalType": "timestamp-millis"}}
POST = {"type": "record", "name": "Post", "fields": [{"name": n, "type": kind} for n, kind in FIELDS.items()]}


class Handler(BaseHTTPRequestHandler):
    """The two calls of Confluent's registry API that serializers need."""

    def do_POST(self):
        schema = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if "/versions" not in self.path:
            return self.reply(404, {"error_code": 40401, "message": "Subject not found"})
        self.server.schemas.append(schema)
        self.reply(200, {"id": len(self.server.schemas), **schema})

    def do_GET(self):
        number = self.path.split("?")[0].rpartition("/")[2]
        if number.isdigit() and 0 < int(number) <= len(self.server.schemas):
            return self.reply(200, self.server.schemas[int(number) - 1])
        self.reply(404, {"error_code": 40403, "message": "Schema not found"})

    def reply(self, status, body):
        if self.server.down:
            self.server.refused += 1
            status, body = 503, {"error_code": 50003, "message": "Unavailable"}
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def registry():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.schemas, server.down, server.refused = [], False, 0
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("form", ["avro", "json-schema"])
def test_confluents_serializers_feed_it_and_read_it_across_an_outage(
    service, registry, bundle, posts, form, capsys
):
    client, context = (
        SchemaRegistryClient({"url": registry.url}),
        SerializationContext(service.input, MessageField.VALUE),
    )
    if form == "avro":
        write, read = AvroSerializer(client, json.dumps(POST)), AvroDeserializer(client)
        values = [write(post | {"time": datetime.fromisoformat(post["time"])}, context) for post in posts]
    else:
        write = JSONSerializer('{"title": "Post", "type": "object"}', client)
        read = JSONDeserializer(None, schema_registry_client=client)
        values = [write(post, context) for post in posts]
    bad = [b"\0\0\0\0\x63unknown schema", values[0][:9]]
    service.start(bundle, f"--schema-registry={registry.url}", f"--output-format={form}", "--partitions=1")

    registry.down = True
    service.kafka.send(service.input, [*bad, *values])
    until(lambda: registry.refused >= 2, "a retry")
    assert not list(service.kafka.records(service.dead))
    registry.down = False

    context = SerializationContext(service.output, MessageField.VALUE)
    found = [read(message.value(), context) for message in service.kafka.wait_for(service.output, len(posts))]
    assert [each.pop("source")["offset"] for each in found] == list(range(2, 2 + len(posts)))
    assert {each.pop("truncated", False) for each in found} == {False}
    assert found == list(offline(bundle, posts).values())
    assert [letter.value() for letter in service.kafka.records(service.dead)] == bad
    run(
        "tail",
        f"--brokers={service.kafka.address}",
        f"--schema-registry={registry.url}",
        "--topic",
        service.output,
        "--to-end",
    )
    assert json.loads(capsys.readouterr().out.splitlines()[0])["id"] == posts[0]["id"]
