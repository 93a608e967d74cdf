import json

import pytest
from confluent_kafka import admin

from foldstream import FoldstreamError
from tests.encoders import run
from tests.secured import PASSWORD
from tests.serving import offline


@pytest.fixture(scope="module")
def scram(kafka, secured):
    credential = admin.ScramCredentialInfo(admin.ScramMechanism.SCRAM_SHA_512, 4096)
    change = admin.UserScramCredentialUpsertion("admin", credential, PASSWORD.encode())
    kafka.admin.alter_user_scram_credentials([change])["admin"].result()
    return secured.options(sasl_mechanism="SCRAM-SHA-512")


@pytest.mark.parametrize("login", ["scram", "mutual TLS"])
def test_the_main_job_runs_secured(service, secured, scram, bundle, posts, posts_file, capsysbinary, login):
    options = scram if login == "scram" else secured.mutual_options()
    service.start(bundle, *options, "--log-format=json", "--partitions=2")
    run("feed", bundle, posts_file, *options, "--topic", service.input)
    assert service.predictions(len(posts)) == offline(bundle, posts)
    run("tail", *options, "--topic", service.output, "--to-end")
    assert len(capsysbinary.readouterr().out.splitlines()) == len(posts)
    service.stop()
    log = service.log.read_text()
    assert [json.loads(line)["message"] for line in log.splitlines()][-1] == "Stopping."
    assert PASSWORD not in log and not any(post["text"] in log for post in posts)


def test_topics_made_in_advance_need_only_the_documented_rights(service, secured, bundle, posts):
    kafka, routed, rows = service.kafka, f"{service.group}-routed", f"{service.group}-rows"
    rights = {service.input: ["READ"], service.output: ["WRITE"], service.dead: ["WRITE"]}
    rights |= {routed: ["READ", "WRITE"], rows: ["READ", "WRITE"]}

    def allow(kind, name, operation, pattern="LITERAL"):
        return admin.AclBinding(kind, name, pattern, "User:worker", "*", operation, "ALLOW")

    bindings = [allow("GROUP", service.group, "READ")]
    bindings.append(allow("TRANSACTIONAL_ID", f"{service.group}:", "WRITE", "PREFIXED"))
    for topic, operations in rights.items():
        kafka.create(topic, 2, {"cleanup.policy": "compact"} if topic == rows else None)
        bindings += [allow("TOPIC", topic, operation) for operation in (*operations, "DESCRIBE_CONFIGS")]
    options = secured.options(sasl_username="worker")
    service.start(bundle, *options, wait=False)
    assert f"Cannot create the topic {service.input}: TopicAuthorizationFailed" in service.refusal()

    for created in kafka.admin.create_acls(bindings).values():
        created.result()
    service.start(bundle, *options)
    service.send([*posts, {"user": "u1"}])
    assert service.predictions(len(posts)) == offline(bundle, posts)
    assert len(kafka.wait_for(service.dead, 1)) == 1


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda s: s.options(sasl_password="wrong"), "refused the SASL login"),
        (
            lambda s: s.options(sasl_password="wrong", sasl_mechanism="SCRAM-SHA-512"),
            "refused the SASL login",
        ),
        (lambda s: s.options(sasl_mechanism="SCRAM-SHA-256"), "refused the SASL login"),
        (lambda s: s.options(ssl_ca=s.other_ca), "certificate verify failed"),
        (lambda s: s.options(ssl_ca=None), "certificate verify failed"),
        (lambda s: s.options(brokers=s.sasl.replace("127.0.0.1", "localhost")), "Hostname mismatch"),
        (lambda s: s.mutual_options(ssl_cert=s.other_client), "Check the --ssl options"),
        (lambda s: s.mutual_options(ssl_cert=None), "Check the --ssl options"),
        (lambda s: s.mutual_options(ssl_cert=s.ca), "Cannot load the TLS files"),
        (lambda s: s.options(security_protocol="SSL"), "go together"),
        (lambda s: s.options(security_protocol="SASL_PLAINTEXT"), "--ssl options need"),
    ],
)
def test_a_wrong_credential_is_named(kafka, secured, scram, mistake, message):
    with pytest.raises(FoldstreamError, match=message):
        run("tail", *mistake(secured), "--topic=any", "--to-end")


def test_a_worker_with_a_wrong_password_ends_with_one_line(service, secured, bundle):
    service.start(bundle, *secured.options(sasl_password="not-the-password"), wait=False)
    log = service.refusal()
    (line,) = [line for line in log.splitlines() if line.startswith("Error")]
    assert "refused the SASL login" in line and "not-the-password" not in log
