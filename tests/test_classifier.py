import csv
import json
import random
import shutil
import subprocess
import sys
from pathlib import Path

import msgspec
import pytest
from sklearn.metrics import accuracy_score, f1_score

from foldstream import BadEvent, Classifier, FoldstreamError, devices
from foldstream.bundle import Bundle
from foldstream.manifest import Manifest
from tests.encoders import run, write_posts


def predict(capsysbinary, *arguments):
    run("predict", *arguments)
    return [json.loads(line) for line in capsysbinary.readouterr().out.splitlines()]


def edit_manifest(bundle, folder, change):
    copy = shutil.copytree(bundle, folder / "copy")
    manifest = json.loads((copy / "manifest.json").read_text())
    change(manifest)
    (copy / "manifest.json").write_text(json.dumps(manifest))
    return copy


def test_a_prediction_has_the_published_form(bundle):
    classifier = Classifier(bundle)
    first, second, bare = classifier.predict(
        [
            {"id": 2**63, "user": 17, "text": "love the app"},
            {"user": "17", "text": "app " * 9999},
            "love the app",
        ]
    )
    mood = first.pop("predictions")["mood"]
    assert first == {"id": "9223372036854775808", "user": "17", "history": 0, "model": classifier.manifest.id}
    assert list(mood["probabilities"]) == ["negative", "neutral", "positive"]
    assert sum(mood["probabilities"].values()) == pytest.approx(1, abs=1e-5)
    assert mood["label"] == max(mood["probabilities"], key=mood["probabilities"].get)
    assert (second["history"], second["truncated"], bare["user"]) == (1, True, None)
    assert classifier.predict([]) == []


def test_one_at_a_time_equals_all_at_once(bundle, posts):
    classifier = Classifier(bundle, threads=1)
    assert [classifier.predict([post])[0] for post in posts] == Classifier(bundle, threads=2).predict(posts)


def test_a_bad_record_changes_no_row(bundle, posts):
    classifier = Classifier(bundle)
    with pytest.raises(BadEvent, match="Record 1: no text in 'text'"):
        classifier.predict([posts[0], {"user": "u1"}])
    assert classifier.rows == {}


def test_a_file_is_scored_in_time_order_and_answered_in_its_own(bundle, posts, tmp_path, capsysbinary):
    wanted = {each["id"]: each for each in Classifier(bundle).predict(posts)}
    shuffled = random.Random(0).sample(posts, len(posts))
    found = predict(capsysbinary, bundle, write_posts(tmp_path / "a.jsonl", shuffled))
    assert found == [wanted[post["id"]] for post in shuffled]


def test_history_warms_the_rows(bundle, posts, tmp_path, capsysbinary):
    earlier, later = (
        write_posts(tmp_path / "a.jsonl", posts[:300]),
        write_posts(tmp_path / "b.jsonl", posts[300:]),
    )
    assert (
        predict(capsysbinary, bundle, later, "--history", earlier) == Classifier(bundle).predict(posts)[300:]
    )


def test_a_bad_row_gets_an_error_line_and_costs_no_other(bundle, posts, tmp_path):
    data = write_posts(tmp_path / "a.jsonl", [posts[0], {"text": " "}, posts[1]])
    with pytest.raises(FoldstreamError, match=r"1 of 3 rows.*row 2: no text"):
        run("predict", bundle, data, "--out", tmp_path / "out.jsonl")
    first, bad, last = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    assert [first, last] == Classifier(bundle).predict(posts[:2])
    assert bad == {"row": 2, "error": "no text in 'text'"}
    with pytest.raises(FoldstreamError, match="overwrite"):
        run("predict", bundle, data, "--out", data)


def test_evaluate_agrees_with_scikit_learn(bundle, posts, posts_file, capsys):
    run("evaluate", bundle, posts_file, "--json")
    result = json.loads(capsys.readouterr().out)
    truth = [post["mood"] for post in posts]
    labels = [each["predictions"]["mood"]["label"] for each in Classifier(bundle).predict(posts)]
    assert result["rows"] == len(posts)
    assert result["targets"]["mood"]["macro_f1"] == pytest.approx(f1_score(truth, labels, average="macro"))
    assert result["targets"]["mood"]["accuracy"] == pytest.approx(accuracy_score(truth, labels))
    assert result["targets"]["mood"]["macro_f1"] > 0.7


def test_a_damaged_file_is_refused(bundle, tmp_path):
    copy = shutil.copytree(bundle, tmp_path / "copy")
    (copy / "int8-2.onnx").write_bytes(b"damaged")
    with pytest.raises(FoldstreamError, match=r"int8-2\.onnx .*checksum"):
        Classifier(copy, device="cpu")


@pytest.mark.parametrize("version", [1, 2])
def test_a_released_bundle_answers_as_it_did(tmp_path, version):
    shutil.unpack_archive(Path(__file__).parent / "released" / f"bundle-format-{version}.zip", tmp_path)
    stored = json.loads((tmp_path / "answers.json").read_text())
    found = Classifier(tmp_path / "bundle", device="cpu").predict(stored["posts"])
    for now, then in zip(found, stored["predictions"], strict=True):
        ours, theirs = (each.pop("predictions")["mood"]["probabilities"] for each in (now, then))
        assert now == then and ours == pytest.approx(theirs, abs=0.02)


def test_a_later_format_or_another_folder_is_refused(bundle, tmp_path):
    with pytest.raises(FoldstreamError, match="format 3"):
        Classifier(edit_manifest(bundle, tmp_path, lambda manifest: manifest.update(format=3)))
    with pytest.raises(FoldstreamError, match="not a bundle"):
        Classifier(tmp_path)


def test_a_graph_that_fails_its_probes_is_not_used(bundle, tmp_path):
    def spoil(manifest):
        manifest["models"][0]["graphs"]["int8"]["expected"].reverse()
        for probe in manifest["models"][0]["graphs"]["int8"]["expected"]:
            probe[:] = [row[1:] + row[:1] for row in probe]

    assert Classifier(bundle, device="cpu").encoder.info["graph"] == "int8"
    copy = edit_manifest(bundle, tmp_path, spoil)
    with pytest.raises(FoldstreamError, match="was changed"):
        Classifier(copy)
    Bundle.seal(copy, msgspec.json.decode((copy / "manifest.json").read_bytes(), type=Manifest))
    assert Classifier(copy, device="cpu").encoder.info["graph"] == "fp32"


@pytest.mark.skipif(devices.gpu_present(), reason="needs a machine without a GPU")
def test_an_unusable_gpu_is_an_error_and_not_a_slow_run(bundle, monkeypatch):
    with pytest.raises(FoldstreamError, match=r"CUDA cannot be used(.|\n)*--device cpu"):
        Classifier(bundle, device="cuda")
    monkeypatch.setattr(devices, "gpu_present", lambda: True)
    with pytest.raises(FoldstreamError, match="CUDA cannot be used"):
        Classifier(bundle)


def test_the_command_keeps_standard_output_for_results_and_needs_no_torch(bundle, posts, posts_file):
    script = "import sys; sys.modules['torch'] = None; from foldstream.cli import main; main()"
    command = [sys.executable, "-c", script, "predict", bundle, posts_file, "--device=cpu"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert [json.loads(line)["id"] for line in done.stdout.splitlines()] == [post["id"] for post in posts]
    assert "int8 graph on cpu" in done.stderr


def test_csv_output_keeps_formulas_as_text(bundle, posts, tmp_path):
    rows = [posts[0] | {"id": "-5", "user": "=1+1"}]
    run("predict", bundle, write_posts(tmp_path / "a.jsonl", rows), "--out", tmp_path / "out.csv")
    (found,) = csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
    mood = Classifier(bundle).predict(rows)[0]["predictions"]["mood"]
    assert (found["id"], found["user"], found["mood"]) == ("-5", "'=1+1", mood["label"])
    assert float(found["mood:neutral"]) == mood["probabilities"]["neutral"]
