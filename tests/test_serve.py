import json
import re
import shutil
import subprocess
import sys
import time

import pytest
from confluent_kafka import TopicPartition
from confluent_kafka.admin import NewPartitions

from foldstream_stream import synthetic
from foldstream_stream.broker import free_port
from tests.encoders import run, write_posts
from tests.faults.load import BAD, NEAR_THE_LIMIT
from tests.kafka import http, until
from tests.serving import offline, variant


@pytest.mark.parametrize("options", [(), ("--keyed-by-user",)])
def test_online_equals_offline(service, bundle, posts, tmp_path, capsysbinary, options):
    rows = [post | {"time": None} if number % 50 == 7 else post for number, post in enumerate(posts[::-1])]
    data, cluster = write_posts(tmp_path / "a.jsonl", rows), f"--brokers={service.kafka.address}"
    run("feed", bundle, data, cluster, "--topic", service.input)
    service.start(bundle, *options)
    found = service.predictions(len(posts))
    run("predict", bundle, data)
    assert found == {each["id"]: each for each in map(json.loads, capsysbinary.readouterr().out.splitlines())}

    run("tail", cluster, "--topic", service.output, "--to-end")
    tailed = [json.loads(line) for line in capsysbinary.readouterr().out.splitlines()]
    inputs = {
        (m.partition(), m.offset()): json.loads(m.value())["id"] for m in service.kafka.records(service.input)
    }
    assert {(each["source"]["partition"], each["source"]["offset"]): each["id"] for each in tailed} == inputs
    assert service.metric("foldstream_events_total", outcome="prediction") == len(posts)
    assert service.metric("foldstream_bundle_info", graph="int8", device="cpu") == 1
    assert http(service.port, "/healthz") == (200, "ok\n")
    assert http(service.port, "/table/rows/u1")[0] == 404
    until(lambda: service.kafka.lag(service.group, service.input) == 0, "the group's lag to reach zero")
    service.stop()


@pytest.mark.parametrize("options", [(), ("--keyed-by-user",)])
def test_bad_records_become_dead_letters_and_spare_their_batch(service, bundle, posts, capsysbinary, options):
    kafka, trace = service.kafka, [("trace", b"abc")]
    kafka.create(service.input, 1)
    bad = [*BAD.values(), NEAR_THE_LIMIT]
    records = []
    for post, value in zip(posts, bad, strict=False):
        records += [
            {"value": value, "key": b"k", "headers": trace},
            {"value": json.dumps(post), "key": post["user"], "headers": trace},
        ]
    kafka.send(service.input, records)
    service.start(bundle, *options)

    assert service.predictions(len(bad)) == offline(bundle, posts[: len(bad)])
    for message in kafka.records(service.output):
        assert (message.key().decode(), message.headers()) == (json.loads(message.value())["user"], trace)
    dead = kafka.wait_for(service.dead, len(bad))
    assert [(each.key(), each.value(), each.headers()[0]) for each in dead] == [
        (b"k", v, trace[0]) for v in bad
    ]
    run("tail", f"--brokers={kafka.address}", "--topic", service.dead, "--to-end")
    letters = [json.loads(line) for line in capsysbinary.readouterr().out.splitlines()]
    assert [each["source"]["offset"] for each in letters] == list(range(0, len(records), 2))
    assert letters[list(BAD).index("no text")]["reason"] == "no text in 'text'"


def test_records_too_large_for_the_next_topic_are_cut_dead_letters(service, bundle, posts):
    kafka = service.kafka
    kafka.create(service.input, 1)
    huge = json.dumps(posts[0] | {"text": "a " * 2_000_000})
    heavy = {"value": json.dumps(posts[1]), "headers": [("blob", b"h" * 1_040_000)]}
    kafka.send(service.input, [huge, heavy, json.dumps(posts[2])], compression_type="gzip")
    service.start(bundle)
    assert list(service.predictions(1)) == [posts[2]["id"]]
    letters = {dict(m.headers())["foldstream.source"].split()[2]: m for m in kafka.wait_for(service.dead, 2)}
    assert dict(letters[b"0"].headers())["foldstream.truncated"] == str(len(huge)).encode()
    assert huge.encode().startswith(letters[b"0"].value())
    assert letters[b"1"].value() == heavy["value"].encode()


def test_sigterm_under_load_exits_0_and_a_restart_goes_on(service, bundle):
    posts = list(synthetic.posts(20_000, seed=4))
    service.kafka.create(service.input, 3)
    service.send(posts)
    service.start(bundle)
    until(lambda: service.metric("foldstream_events_total", outcome="prediction"), "the first commit")
    service.stop()
    assert len(list(service.kafka.records(service.output))) < len(posts)
    service.start(bundle)
    assert service.predictions(len(posts)) == offline(bundle, posts)


def test_a_bundle_without_a_user_needs_no_internal_topic(service, bundle, posts, tmp_path):
    plain = variant(bundle, tmp_path / "plain", user=None)
    config = tmp_path / "serve.toml"
    config.write_text(f'input-topic = "{service.input}"\noutput-topic = "unused"\nstate_dir = "{tmp_path}"\n')
    env = {"FOLDSTREAM_BROKERS": service.kafka.address, "FOLDSTREAM_OUTPUT_TOPIC": service.output}
    service.launch(plain, "--config", config, env=env)
    service.wait_until_ready()
    service.send(posts)
    assert service.predictions(len(posts)) == offline(plain, posts)
    assert not service.kafka.partitions(f"{service.group}-routed")


@pytest.mark.parametrize("options", [(), ("--keyed-by-user",)])
def test_history_warms_rows_once_and_an_erased_user_stays_erased(service, bundle, posts, tmp_path, options):
    history = "--history", write_posts(tmp_path / "history.jsonl", posts[:300])
    service.start(bundle, *options, *history)
    service.send(posts[300:])
    assert service.predictions(100) == dict(list(offline(bundle, posts).items())[300:])

    run("erase", "u1", f"--brokers={service.kafka.address}", "--input-topic", service.input)
    until(lambda: service.metric("foldstream_events_total", outcome="erasure") == 8, "the erasure")
    assert "u1" not in service.rows() and "u2" in service.rows()
    service.stop()
    shutil.rmtree(tmp_path / "state")
    service.start(bundle, *options, *history)
    service.send([{"id": user, "user": user, "text": "back"} for user in ("u1", "u2")])
    found = service.predictions(102)
    assert found["u1"]["history"] == 0
    assert found["u2"]["history"] == sum(post["user"] == "u2" for post in posts)


def test_a_user_in_two_partitions_has_a_row_in_each(service, bundle, posts):
    ours = [post | {"user": "u"} for post in posts[:40]]
    service.kafka.create(service.input, 2)
    records = [{"value": json.dumps(post), "key": "u", "partition": n % 2} for n, post in enumerate(ours)]
    service.kafka.send(service.input, records)
    service.start(bundle, "--keyed-by-user")
    assert service.predictions(len(ours)) == offline(bundle, ours[::2]) | offline(bundle, ours[1::2])


def test_recovery_waits_for_rows_behind_an_open_transaction(service, bundle, posts, tmp_path):
    kafka = service.kafka
    service.start(bundle, "--partitions=1")
    stranger = kafka.producer(transactional_id=service.input)
    stranger.init_transactions(60)
    stranger.begin_transaction()
    stranger.produce(f"{service.group}-rows", b"never committed", b"u1")
    stranger.flush(60)
    service.send(posts[:200])
    service.predictions(200)
    service.stop()
    shutil.rmtree(tmp_path / "state")
    service.send(posts[200:])
    service.start(bundle, wait=False)
    until(lambda: "foldstream_lost_offsets_total{" in http(service.port, "/metrics")[1], "the takeover")
    time.sleep(2)
    assert http(service.port, "/readyz")[0] == 503
    stranger.abort_transaction(60)
    assert service.predictions(len(posts)) == offline(bundle, posts)


def test_a_takeover_waits_for_an_offset_that_fencing_does_not_settle(service, bundle, posts):
    kafka = service.kafka
    kafka.create(service.input, 1)
    service.send(posts[:30])
    # As a broker that crashed leaves it: the transaction will commit, and no worker can fence it.
    stranger, consumer = kafka.producer(transactional_id=service.input), kafka.consumer(service.group)
    stranger.init_transactions(60)
    stranger.begin_transaction()
    reached = [TopicPartition(service.input, 0, 20)]
    stranger.send_offsets_to_transaction(reached, consumer.consumer_group_metadata(), 60)
    consumer.close()
    service.start(bundle, "--keyed-by-user", wait=False)
    until(lambda: re.search("Waiting for a transaction|Serving", service.log.read_text()), "the takeover")
    stranger.commit_transaction(60)
    assert service.predictions(10) == offline(bundle, posts[20:30])


def test_idle_rows_expire_by_event_time(service, bundle):
    service.start(bundle, "--expire-days=1", "--partitions=1")
    start = time.time() - 10 * 86_400

    def post(id, user, days):
        return {"id": id, "user": user, "text": "hi", "time": start + days * 86_400}

    service.send(
        [post("a", "gone", 0), post("b", "returns", 0), post("c", "returns", 2), post("d", "odd", 9e3)]
    )
    assert service.predictions(4)["c"]["history"] == 0
    assert service.rows() == {"gone", "returns", "odd"}
    service.send([post(str(number), "busy", 2.5) for number in range(150)])
    service.predictions(154)
    assert service.rows() == {"returns", "odd", "busy"}


def test_a_retrained_bundle_takes_the_rows_over_and_an_unfit_one_is_refused(service, bundle, posts, tmp_path):
    service.start(bundle)
    service.send(posts[:300])
    service.predictions(300)
    service.stop()
    service.start(variant(bundle, tmp_path / "by-client", user="client"), wait=False)
    assert (
        "user column 'user', and this worker has 'client'. To go on, start a new --group" in service.refusal()
    )
    service.start(bundle, "--keyed-by-user", wait=False)
    assert "keyed by user False" in service.refusal()

    service.start(variant(bundle, tmp_path / "retrained", "another", numbers=()))
    service.send(posts[300:])
    histories = {id: each["history"] for id, each in service.predictions(400).items()}
    assert histories == {id: each["history"] for id, each in offline(bundle, posts).items()}


def test_keyed_by_user_stops_at_other_keys_and_at_new_partitions(service, bundle, posts):
    kafka = service.kafka
    service.start(bundle, "--keyed-by-user", "--partitions=2")
    kafka.send(service.input, [{"value": json.dumps(posts[0]), "key": posts[0]["id"]}])
    assert "is not that event's user" in service.refusal()
    assert not list(kafka.records(service.output))
    kafka.admin.create_partitions([NewPartitions(service.input, 3)])[service.input].result()
    service.start(bundle, "--keyed-by-user", wait=False)
    assert "has 3 partitions and the table" in service.refusal()


def test_lost_offsets_are_reported_and_forgotten_offsets_are_refused(service, bundle, posts):
    admin = service.kafka.admin
    service.start(bundle, "--partitions=1")
    service.stop()
    service.send(posts[:10])
    for deletion in admin.delete_records([TopicPartition(service.input, 0, 7)]).values():
        deletion.result()
    service.start(bundle)
    assert len(service.predictions(3)) == 3
    assert service.metric("foldstream_lost_offsets_total", topic=service.input) == 7
    assert "Offsets 0 to 6" in service.log.read_text()
    service.stop()

    admin.delete_consumer_groups([service.group])[service.group].result()
    service.start(bundle, wait=False)
    assert "has rows but no offsets" in service.refusal()


def test_without_a_broker_a_worker_is_unready_then_unhealthy_then_gone(service, bundle):
    topics = "--input-topic=a", "--output-topic=b"
    service.launch(bundle, f"--brokers=127.0.0.1:{free_port()}", *topics, "--stall-timeout=3")
    until(lambda: http(service.port, "/readyz")[0] == 503, "an unready worker")
    until(lambda: http(service.port, "/healthz")[0] == 503, "an unhealthy worker")
    assert "No Kafka broker answers" in service.refusal()


def test_kafka_without_java_says_what_to_install(tmp_path):
    script = (
        "import cjdk, sys\n"
        "def offline(**_): raise OSError('no network')\n"
        "cjdk.java_home = offline\n"
        "from foldstream.cli import main; main()"
    )
    command = [sys.executable, "-c", script, "kafka", f"--port={free_port()}"]
    done = subprocess.run(command, env={"PATH": str(tmp_path)}, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1
    assert "Java 17" in done.stderr and "apt install default-jre-headless" in done.stderr
