import json
import subprocess
import urllib.parse
from pathlib import Path

import jsonschema
import pytest
import yaml
from sklearn.metrics import accuracy_score, f1_score

from foldstream import Classifier
from foldstream.profile import drift
from foldstream_stream import synthetic
from foldstream_stream.broker import free_port
from tests.kafka import http, until
from tests.serving import program

ROOT = Path(__file__).parent.parent
ALERTS = ROOT / "helm/files/alerts.yaml"


def drift_of(bundle, posts):
    classifier = Classifier(bundle)
    events = [classifier.manifest.schema.event(post) for post in posts]
    return drift(classifier.manifest, events, classifier.answer(events).probabilities)


def test_drift_is_small_on_like_data_and_names_what_moved(bundle):
    posts = list(synthetic.posts(1200, seed=9))
    like = drift_of(bundle, posts)
    assert max(index for name, index in like.items() if name != "confidence:mood") < 0.1
    moved = drift_of(
        bundle,
        [post | {"client": "watch", "followers": None} for post in posts if post["mood"] == "negative"],
    )
    assert min(moved[name] for name in ("class:mood", "meta:client", "meta:followers")) > 0.25
    assert moved["text:links"] < 0.1


def test_the_alerts_fire_in_their_tests():
    rules = ROOT / "tests/alerts.test.yaml"
    done = subprocess.run([program("promtool"), "test", "rules", rules], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    for rule in yaml.safe_load(ALERTS.read_text())["groups"][0]["rules"]:
        assert rule["alert"] in rules.read_text()


def test_every_dashboard_query_has_data_in_a_real_prometheus(service, bundle, tmp_path):
    executable, port, labels = program("prometheus"), free_port(), f"{service.input}-labels"
    service.start(bundle, f"--labels-topic={labels}", "--partitions=2")
    scrape = {"job_name": "live", "static_configs": [{"targets": [f"127.0.0.1:{service.port}"]}]}
    config = {"global": {"scrape_interval": "500ms"}, "rule_files": [str(ALERTS)], "scrape_configs": [scrape]}
    (tmp_path / "prometheus.yml").write_text(yaml.safe_dump(config))
    paths = "--config.file=prometheus.yml", "--storage.tsdb.path=data"
    prometheus = subprocess.Popen(
        [executable, *paths, f"--web.listen-address=127.0.0.1:{port}"], cwd=tmp_path
    )
    service.callback(prometheus.wait)
    service.callback(prometheus.kill)

    posts = list(synthetic.posts(3000, seed=6))
    service.send(posts)
    found = service.predictions(len(posts))
    late = [json.dumps({"id": int(post["id"]), "label": post["mood"].upper()}) for post in posts[:300]]
    service.kafka.send(labels, [b"{oops", b'{"id": "unknown", "label": "neutral"}', *late, late[0]])

    def query(expression):
        # Each try also sends an event, so that rates have something to show.
        service.send([{"text": "the app " * 9999}])
        expression = expression.replace("$job", "live").replace("$__rate_interval", "1m")
        status, body = http(port, "/api/v1/query?" + urllib.parse.urlencode({"query": expression}))
        values = (
            [float(each["value"][1]) for each in json.loads(body)["data"]["result"]] if status == 200 else []
        )
        return [value for value in values if value == value]

    for panel in json.loads((ROOT / "helm/files/dashboard.json").read_text())["panels"]:
        for target in panel["targets"]:
            until(lambda target=target: query(target["expr"]), panel["title"], 30)
    until(lambda: query("foldstream_live_labels") == [300], "all labels")
    truth = [post["mood"] for post in posts[:300]]
    chosen = [found[post["id"]]["predictions"]["mood"]["label"] for post in posts[:300]]
    assert query("foldstream_live_accuracy") == [pytest.approx(accuracy_score(truth, chosen))]
    assert query("foldstream_live_macro_f1") == [pytest.approx(f1_score(truth, chosen, average="macro"))]
    assert query("foldstream_bad_labels_total") == [1]
    assert query("foldstream_cut_texts_total > 0")
    assert query("sum(foldstream_lost_offsets_total)") == [0] and query("process_start_time_seconds")

    schema = json.loads((ROOT / "stream/foldstream_stream/schemas/prediction.schema.json").read_text())
    validator = jsonschema.Draft7Validator(schema | {"additionalProperties": False})
    for message in service.kafka.records(service.output):
        validator.validate(json.loads(message.value()))
