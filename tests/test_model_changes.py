import functools
import json
import shutil
import threading
import time
from collections import Counter
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from foldstream import Classifier, FoldstreamError
from foldstream.bundle import Bundle
from foldstream_stream import synthetic
from tests.encoders import run
from tests.kafka import until
from tests.serving import Service, offline, variant


def point(link, folder):
    (draft := link.with_name("draft")).symlink_to(folder)
    draft.replace(link)


def test_bundles_are_swapped_under_load_and_a_broken_one_is_not(service, bundle, tmp_path):
    second, unfit = variant(bundle, tmp_path / "second"), variant(bundle, tmp_path / "unfit", user="client")
    (shutil.copytree(second, tmp_path / "broken") / "int8-1.onnx").write_bytes(b"broken")
    ids = {folder: Bundle.open(folder).manifest.id for folder in (bundle, second)}
    point(link := tmp_path / "current", bundle)
    service.start(link, "--partitions=2")
    posts, sent, done = list(synthetic.posts(30_000, seed=5)), [], threading.Event()

    def load():
        producer = service.kafka.producer()
        for post in posts:
            if done.wait(0.003):
                break
            producer.produce(service.input, json.dumps(post), post["user"])
            sent.append(post)
        producer.flush(60)

    sender = threading.Thread(target=load)
    sender.start()
    try:
        for folder, serving in [
            (tmp_path / "broken", bundle),
            (second, second),
            (unfit, second),
            (bundle, bundle),
        ]:
            point(link, folder)
            until(
                lambda f=folder, s=serving: service.metric("foldstream_bundle_rejected") == (f != s),
                "a verdict",
            )
            assert service.metric("foldstream_bundle_info", id=ids[serving]) == 1
            time.sleep(0.5)
    finally:
        done.set()
        sender.join()

    # The two share an encoder, so either would have left the same rows.
    wanted = {id: offline(folder, sent) for folder, id in ids.items()}
    found = service.predictions(len(sent))
    assert {each["model"] for each in found.values()} == set(ids.values())
    assert found == {post["id"]: wanted[found[post["id"]]["model"]][post["id"]] for post in sent}


def test_a_candidate_in_shadow_is_compared(service, bundle, posts, tmp_path, capsys):
    candidate = variant(bundle, tmp_path / "candidate")
    service.start(bundle, "--partitions=2")
    with Service(service.kafka, tmp_path) as shadow:
        shadow.input = service.input
        shadow.start(candidate, "--partitions=2")
        service.send(posts[:-1])
        proposed = shadow.predictions(len(posts) - 1)
    service.send(posts[-1:])
    current = service.predictions(len(posts))
    run("compare", service.output, shadow.output, f"--brokers={service.kafka.address}")
    result = json.loads(capsys.readouterr().out)
    pairs = Counter(
        tuple(each[id]["predictions"]["mood"]["label"] for each in (current, proposed)) for id in proposed
    )
    changes = {(each["from"], each["to"]): each["count"] for each in result["targets"]["mood"]["changes"]}
    assert (result["matched"], result["only_current"], result["only_candidate"]) == (len(posts) - 1, 1, 0)
    assert changes and changes == {pair: count for pair, count in pairs.items() if pair[0] != pair[1]}
    assert result["targets"]["mood"]["agreement"] == pytest.approx(1 - sum(changes.values()) / len(proposed))


def test_dead_letters_are_listed_and_sent_again_once(service, bundle, posts, tmp_path, capsys):
    command = "dead-letters", f"--brokers={service.kafka.address}", "--output-topic", service.output
    service.start(bundle, "--partitions=2")
    service.send([post | {"followers": "many"} for post in posts[:5]])
    service.kafka.wait_for(service.dead, 5)
    run(*command)
    reasons = [json.loads(line)["reason"] for line in capsys.readouterr().out.splitlines()]
    assert reasons == ["'followers' is not a number"] * 5

    service.stop()
    run(*command, "--resend")
    run(*command, "--resend")
    run(*command)
    assert capsys.readouterr().out == ""
    assert len(list(service.kafka.records(service.input))) == 10
    service.start(variant(bundle, tmp_path / "lenient", numbers=()))
    assert service.predictions(5).keys() == {post["id"] for post in posts[:5]}


def test_fetch_verifies_what_it_downloads(bundle, tmp_path):
    served, id, out = (
        shutil.copytree(bundle, tmp_path / "site" / "v1"),
        Bundle.open(bundle).manifest.id,
        tmp_path / "out",
    )
    handler = functools.partial(SimpleHTTPRequestHandler, directory=served.parent)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            url = f"http://127.0.0.1:{server.server_port}/v1?token=t"
            with pytest.raises(FoldstreamError, match=f"id is {id}"):
                run("fetch", url, "--out", out, "--id=0000")
            run("fetch", url, "--out", out, "--id", id)
            assert Classifier(out).manifest.id == id
            (served / "fp16.onnx").write_bytes(b"altered")
            with pytest.raises(FoldstreamError, match="checksum"):
                run("fetch", url, "--out", tmp_path / "other", "--id", id)
        finally:
            server.shutdown()
    assert {path.name for path in tmp_path.iterdir()} == {"site", "out"}
