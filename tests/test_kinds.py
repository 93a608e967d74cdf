"""Each kind of text model, through `train`, `Classifier` and Kafka."""

import json

import numpy as np
import pytest
from sklearn.feature_extraction.text import TfidfVectorizer

from foldstream import Classifier, FoldstreamError
from foldstream.manifest import Grams
from foldstream_export.kinds.ngram_tables import fit_vocabulary
from foldstream_export.mixing import class_weights, fit_calibration, fit_mix
from foldstream_stream import synthetic
from tests.encoders import TINY, run, save_encoder, train, train_arguments, write_posts
from tests.serving import offline

TEXT_ONLY = ("--text=text", "--label=mood", "--id=id")
KINDS = ("bow", "tfidf:characters", "keywords", "title", "fasttext", "rnn", "rcnn:characters")
CLEAR = {
    "the app is terrible": "negative",
    "question about the refund": "neutral",
    "love the app": "positive",
}


def labels(bundle, texts):
    return [each["predictions"]["mood"]["label"] for each in Classifier(bundle).predict(texts)]


@pytest.mark.parametrize(
    "options", [*([f"--encoder={kind}"] for kind in KINDS), ["--encoder=tfidf", "--penalty=l1"]], ids=str
)
def test_each_kind_learns_and_ignores_batch_mates(tmp_path, posts, options):
    bundle = train(tmp_path, synthetic.posts(500), *TEXT_ONLY, *options, "--epochs=5", "--folds=2")
    assert labels(bundle, list(CLEAR)) == list(CLEAR.values())
    texts = [*(post["text"] for post in posts[:80]), "\u200b", "未知", "the app " * 3000]
    model = Classifier(bundle).encoder
    whole = model.read(texts)
    np.testing.assert_array_equal(np.concatenate([model.read([text]).scores for text in texts]), whole.scores)
    assert np.isfinite(whole.scores).all() and whole.cut.tolist() == [False] * 82 + [True]


def test_all_kinds_together_answer_on_kafka_as_offline(tmp_path, service, posts):
    encoders = [f"--encoder={kind}" for kind in (save_encoder(tmp_path / "encoder"), *KINDS)]
    bundle = train(tmp_path, synthetic.posts(400), *synthetic.COLUMNS, *encoders, "--epochs=2", "--folds=2")
    assert len(Classifier(bundle).manifest.blend.weights) == 1 + len(KINDS)
    assert labels(bundle, list(CLEAR)) == list(CLEAR.values())
    service.start(bundle)
    service.send(posts)
    assert service.predictions(len(posts)) == offline(bundle, posts)


def test_tfidf_equals_scikit_learn(posts):
    texts = [post["text"] for post in posts]
    theirs = TfidfVectorizer(token_pattern=r"\w+|[^\w\s]", ngram_range=(1, 2), min_df=2, sublinear_tf=True)
    wanted = theirs.fit_transform(texts)
    found = fit_vocabulary(texts, Grams((1, 2), (), "tfidf"), 10_000).matrix(texts)
    np.testing.assert_allclose((found @ found.T).toarray(), (wanted @ wanted.T).toarray(), atol=1e-5)


def test_title_reads_only_the_first_text_column(tmp_path):
    rows = [{"title": text, "body": "more words", "mood": mood} for text, mood in CLEAR.items()] * 40
    bundle = train(tmp_path, rows, "--text=title", "--text=body", "--label=mood", "--encoder=title")
    asked = [{"title": "love the app", "body": body} for body in (None, "the app is terrible " * 9)]
    first, second = (each["predictions"]["mood"] for each in Classifier(bundle).predict(asked))
    assert first == second and first["label"] == "positive"


def test_keywords_find_one_clue_in_a_long_text(tmp_path):
    draw = np.random.default_rng(0)
    rows = [
        {"text": " ".join([*(f"w{word}" for word in draw.integers(300, size=200)), mood]), "mood": mood}
        for mood in ["good", "bad"] * 150
    ]
    bundle = train(tmp_path, rows[:80], "--text=text", "--label=mood", "--encoder=keywords")
    assert labels(bundle, rows[80:]) == [row["mood"] for row in rows[80:]]


def test_calibration_finds_a_middle_class_between_its_neighbours():
    draw = np.random.default_rng(0)
    truth = draw.integers(3, size=3000)
    low, high = draw.normal(-3 * truth + 1.5), draw.normal(3 * truth - 4.5)
    logits = np.c_[low, draw.normal(size=3000) * 5, high]
    matrix, biases = fit_calibration(logits, truth[:, None], [slice(0, 3)])
    assert ((logits @ matrix + biases).argmax(axis=1) == truth).mean() > 0.9


def test_text_without_spaces_is_read_by_character(tmp_path):
    draw = np.random.default_rng(0)
    filler = list("今天我们去了这家店吃饭人很多")
    rows = [
        {"text": "".join(draw.choice(filler, 30)) + word + "".join(draw.choice(filler, 9)), "mood": mood}
        for word, mood in [("好吃", "good"), ("难吃", "bad")] * 60
    ]
    bundle = train(tmp_path, rows, "--text=text", "--label=mood", "--encoder=tfidf")
    assert labels(bundle, ["这家店真好吃啊", "这家店真难吃啊"]) == ["good", "bad"]


def test_word_vectors_set_the_width_and_a_wrong_file_is_named(tmp_path):
    vectors = tmp_path / "vectors.txt"
    options = (*TEXT_ONLY, "--encoder=rnn", "--epochs=1", "--folds=2", f"--vectors={vectors}")
    vectors.write_text("love 0.1 0.2\n")
    with pytest.raises(FoldstreamError, match="word2vec's text format"):
        train(tmp_path, synthetic.posts(100), *options)
    vectors.write_text("2 3\nlove 0.5 0.25 1\nunseen 1 1 1\n")
    import onnx

    graph = onnx.load(train(tmp_path, synthetic.posts(100), *options) / "fp32.onnx").graph
    table = next(
        onnx.numpy_helper.to_array(each) for each in graph.initializer if each.name == "words.weight"
    )
    assert np.abs(table - [0.5, 0.25, 1]).max(axis=1).min() < 0.05


def test_a_clue_past_the_encoders_limit_is_learnt_and_found(tmp_path):
    padding = "the app again " * 25
    rows = [{"text": padding + text, "mood": mood} for text, mood in CLEAR.items()]
    encoder = f"--encoder={save_encoder(tmp_path / 'encoder')}"
    bundle = train(tmp_path, rows * 100, "--text=text", "--label=mood", encoder, *TINY)
    model, texts = Classifier(bundle).encoder, [row["text"] for row in rows]
    assert model.spec.window_tokens < len(padding.split())
    assert labels(bundle, texts) == list(CLEAR.values()) and not model.read(texts).cut.any()


def test_a_student_is_served_in_its_teachers_place(tmp_path):
    student = save_encoder(tmp_path / "student", "distilbert")
    more = write_posts(
        tmp_path / "more.jsonl", ({"text": post["text"]} for post in synthetic.posts(300, seed=3))
    )
    run(
        *train_arguments(
            tmp_path,
            *TEXT_ONLY,
            "--folds=2",
            "--batch-size=8",
            f"--student={student}",
            f"--unlabelled={more}",
            posts=500,
        )
    )
    assert [spec.base for spec in Classifier(tmp_path / "bundle").manifest.models] == ["student"]
    assert labels(tmp_path / "bundle", list(CLEAR)) == list(CLEAR.values())


def test_a_mix_recovers_the_weights_that_made_the_labels():
    draw = np.random.default_rng(0)
    parts = draw.normal(size=(2, 20_000, 3))
    truth = (2 * parts[0] + [1, 0, -1] + draw.gumbel(size=(20_000, 3))).argmax(axis=1)
    mix = fit_mix(list(parts), truth[:, None], [slice(0, 3)])
    np.testing.assert_allclose(mix.weights, [[2] * 3, [0] * 3], atol=0.08)
    np.testing.assert_allclose(mix.biases, [1, 0, -1], atol=0.08)


@pytest.mark.parametrize(("rare", "weighted"), [(0.05, True), (0.5, False)])
def test_class_weights_are_used_only_where_a_rare_class_gains(rare, weighted):
    draw = np.random.default_rng(0)
    truth = (draw.random(5000) < rare).astype(int)
    odds = draw.normal(truth) - 0.5 + np.log(rare / (1 - rare))
    weights = class_weights(-np.logaddexp(0, np.c_[odds, -odds]), truth[:, None], [slice(0, 2)])
    assert weights[1] > 2 * weights[0] if weighted else weights == ()


def test_explanations_name_the_feature_that_decided(tmp_path, capsys):
    draw = np.random.default_rng(0)
    rows = [
        {"text": "the app again", "stars": (stars := draw.normal()), "mood": stars + draw.normal() > 0}
        for _ in range(600)
    ]
    bundle = train(tmp_path, rows, "--text=text", "--label=mood", "--meta=stars", "--encoder=bow")
    capsys.readouterr()
    run(
        "predict",
        bundle,
        write_posts(tmp_path / "a.jsonl", [rows[0] | {"stars": s} for s in (-2, 2)]),
        "--explain",
    )
    for line, label in zip(capsys.readouterr().out.splitlines(), ("false", "true"), strict=True):
        answer = json.loads(line)["predictions"]["mood"]
        assert (answer["label"], answer["explanation"][0]["feature"]) == (label, "meta:stars")
        assert answer["explanation"][0]["effect"] > 0
