import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from foldstream.bundle import Bundle
from foldstream_stream.broker import free_port
from tests.kafka import http
from tests.secured import PASSWORD
from tests.serving import offline, program

ROOT = Path(__file__).parent.parent
LEAST = {"image.repository": "example/foldstream", "kafka.brokers": "kafka:9092"}
LEAST |= {"kafka.inputTopic": "posts", "kafka.outputTopic": "moods"}
SECURED = {
    "kafka.securityProtocol": "SASL_SSL",
    "kafka.sasl.existingSecret": "login",
    "kafka.tls.caSecret": "ca",
}
EVERYTHING = dict.fromkeys(["gpu.enabled", "autoscaling.enabled", "monitoring.serviceMonitor"], True)
EVERYTHING |= {"monitoring.alerts": True, "monitoring.dashboard": True, "kafka.tls.clientSecret": "client"}
EVERYTHING |= SECURED | {"bundle.image": "example/bundle:1", "schemaRegistry.existingSecret": "registry"}


def helm(command, values):
    settings = [f"--set-json={name}={json.dumps(value)}" for name, value in (LEAST | values).items()]
    return subprocess.run(
        [program("helm"), *command, ROOT / "helm", *settings], capture_output=True, text=True
    )


def render(values):
    done = helm(["template", "moods", "--namespace=ml"], values)
    assert done.returncode == 0, done.stderr
    return {each["kind"]: each for each in yaml.safe_load_all(done.stdout) if each}


@pytest.mark.parametrize("values", [{"bundle.existingClaim": "models"}, EVERYTHING])
def test_the_chart_passes_lint(values):
    done = helm(["lint", "--strict"], values)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({}, "exactly one of"),
        ({"bundle.url": "https://example.com/b"}, "needs bundle.id"),
        ({"bundle.image": "b", "kafka.securityProtocol": "SASL_SSL"}, "existingSecret"),
        ({"bundle.image": "b", "kafka.broker": "misspelt"}, "broker"),
    ],
)
def test_wrong_values_are_named(values, message):
    done = helm(["template", "moods"], values)
    assert done.returncode and message in done.stderr


def test_each_switch_renders_its_part(tmp_path):
    objects = render(EVERYTHING | {"kafka.partitions": 4})
    pod = objects["StatefulSet"]["spec"]["template"]["spec"]
    (worker,) = pod["containers"]
    assert worker["image"].endswith("-cuda") and worker["resources"]["limits"]["nvidia.com/gpu"] == 1
    assert pod["tolerations"][0]["key"] == "nvidia.com/gpu"
    assert {mount["name"] for mount in worker["volumeMounts"]} == {
        "state",
        *(v["name"] for v in pod["volumes"]),
    }
    assert "replicas" not in objects["StatefulSet"]["spec"]
    assert objects["ScaledObject"]["spec"]["maxReplicaCount"] == 4
    assert objects["ScaledObject"]["spec"]["triggers"][0]["metadata"]["sasl"] == "scram_sha512"
    assert len(objects["TriggerAuthentication"]["spec"]["secretTargetRef"]) == 5
    assert json.loads(objects["ConfigMap"]["data"]["foldstream.json"])["panels"]
    assert (
        objects["ServiceMonitor"]["spec"]["selector"]["matchLabels"]
        == objects["Service"]["metadata"]["labels"]
    )
    (rules := tmp_path / "rules.yaml").write_text(yaml.safe_dump(objects["PrometheusRule"]["spec"]))
    assert 'job="moods-foldstream",namespace="ml"' in rules.read_text() and "job=~" not in rules.read_text()
    subprocess.run([program("promtool"), "check", "rules", rules], check=True)


def test_a_worker_starts_from_the_rendered_commands_and_environment(
    service, secured, bundle, posts, tmp_path
):
    service.port, service.log = free_port(), tmp_path / "log"
    values = {"bundle.url": bundle.as_uri(), "bundle.id": Bundle.open(bundle).manifest.id}
    values |= {"kafka.brokers": secured.sasl, "kafka.sasl.mechanism": "PLAIN", "kafka.partitions": 2}
    values |= {"kafka.inputTopic": service.input, "kafka.outputTopic": service.output}
    values |= {"options.http": f"127.0.0.1:{service.port}"}
    pod = render(SECURED | values)["StatefulSet"]["spec"]["template"]["spec"]
    (fetch,), (worker,) = pod["initContainers"], pod["containers"]
    mounts = tuple(mount["mountPath"] for mount in worker["volumeMounts"])
    for mount in mounts:
        (tmp_path / mount[1:]).mkdir()
    shutil.copy(secured.ca, tmp_path / "kafka-ca/ca.crt")
    secret = {"username": "admin", "password": PASSWORD}

    def mounted(value):
        option, equals, path = value.rpartition("=")
        return f"{option}{equals}{tmp_path}{path}" if path.startswith(mounts) else value

    env = {"PATH": str(Path(sys.executable).parent)}
    subprocess.run([*map(mounted, fetch["command"])], env=env, check=True)
    for each in worker["env"]:
        given = each.get("value") or secret[each["valueFrom"]["secretKeyRef"]["key"]]
        env[each["name"]] = mounted(given)
    with service.log.open("w") as log:
        service.process = subprocess.Popen([*map(mounted, worker["command"])], env=env, stderr=log)
    service.callback(service.process.kill)
    service.wait_until_ready()
    for probe in ("startupProbe", "livenessProbe", "readinessProbe"):
        assert http(service.port, worker[probe]["httpGet"]["path"])[0] == 200
    service.send(posts)
    assert service.predictions(len(posts)) == offline(bundle, posts)
    service.stop()


def test_the_dockerfiles_and_the_compose_file_pass_lint(bundle):
    for folder in ("stream", "export"):
        assert not subprocess.check_output(
            [program("dockerfile-utils"), "lint", ROOT / folder / "Dockerfile"]
        )
    command = [program("docker-compose"), "-f", ROOT / "stream/compose/compose.yaml", "config"]
    services = yaml.safe_load(subprocess.check_output(command, env=os.environ | {"BUNDLE": str(bundle)}))[
        "services"
    ]
    for each in services.values():
        assert all(Path(v["source"]).exists() for v in each.get("volumes", []) if v["type"] == "bind")
        assert all(port["host_ip"] == "127.0.0.1" for port in each.get("ports", []))
