import pytest

from foldstream_stream.settings import Settings
from tests.faults.harness import Harness
from tests.faults.workers import STEPS, WorkerProcess
from tests.kafka import http, until


def test_routed_input_is_exactly_once_under_every_fault(bundle, tmp_path):
    with Harness(bundle, tmp_path, seed=1, spare_markers=True) as harness:
        findings = harness.run(list(harness.faults), rate=200, events=5000, users=500)
    assert findings.clean, findings
    assert findings.inputs > 5000 and findings.dead_letters > 100


def test_keyed_input_is_exactly_once_at_each_step_of_the_commit(bundle, tmp_path):
    faults = [*(f"fail: {step}" for step in STEPS), "freeze before the commit"]
    with Harness(bundle, tmp_path, seed=2, keyed=True) as harness:
        findings = harness.run(faults, rate=200, events=2000, users=500)
    assert findings.clean, findings


def test_the_audit_fails_without_transactions(bundle, tmp_path):
    with Harness(bundle, tmp_path, seed=3, keyed=True, transactional=False) as harness:
        findings = harness.run(["fail: before the commit"] * 2, rate=400, events=1000, users=500)
    assert findings.duplicated > 0
    assert not findings.clean


@pytest.mark.parametrize("fault", ["raise", "hang"])
def test_a_worker_that_cannot_go_on_ends(kafka, bundle, tmp_path, fault):
    topics = {"input_topic": f"{fault}-in", "output_topic": f"{fault}-out", "partitions": 1}
    settings = Settings(brokers=kafka.address, state_dir=tmp_path, stall_timeout=6, **topics)
    worker = WorkerProcess(bundle, settings, tmp_path / "log", order=fault)
    try:
        until(lambda: worker.ready, "readiness")
        kafka.send(settings.input_topic, [b'{"text": "hi"}'])
        if fault == "hang":
            until(lambda: http(worker.port, "/healthz")[0] == 503, "an unhealthy worker")
        worker.process.join(30)
        assert worker.process.exitcode == 1
        assert ("stalled" if fault == "hang" else "injected") in (tmp_path / "log").read_text()
    finally:
        worker.end()
