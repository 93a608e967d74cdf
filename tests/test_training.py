import numpy as np
import onnx
import pytest
import transformers
from tokenizers import Tokenizer

from foldstream import Classifier, FoldstreamError
from foldstream.bundle import Bundle
from foldstream.exits import log_softmax, take_exits
from foldstream.features import Features
from foldstream.manifest import Exits
from foldstream_export import budget, folds
from foldstream_export.budget import thresholds_within
from foldstream_export.calibration import expected_cost, rounding_cost
from foldstream_export.checks import check_leaks
from foldstream_export.corpus import Corpus
from foldstream_export.mixing import fit_shifts
from foldstream_export.network import Network
from foldstream_export.recipe import Recipe
from foldstream_export.splits import Splits
from foldstream_export.stacking import StackerSearch
from foldstream_export.thresholds import boldest_exits, tightened
from foldstream_stream import synthetic
from tests.encoders import run, save_encoder, train_arguments, write_posts

TEXT_ONLY = ("--text=text", "--label=mood")


def corpus(tmp_path, posts, **options):
    recipe = Recipe(text=("text",), label=("mood",), **options)
    return Corpus.read(write_posts(tmp_path / "a.jsonl", posts), recipe)


def test_the_stacker_uses_history_where_only_history_can_tell(bundle, posts):
    manifest = Bundle.open(bundle).manifest
    assert any(name.startswith("user:mean:score") for name in manifest.stackers["mood"].features)
    assert (manifest.schema.numbers, manifest.schema.categories) == (("followers",), ("client",))
    assert {path.suffix for path in bundle.iterdir()} == {".json", ".onnx", ".cbm"}
    assert not bundle.with_name("bundle.partial").exists()


def test_folds_share_no_user_and_the_latest_rows_are_held_out(tmp_path, posts):
    read = corpus(tmp_path, posts[::-1], user="user", time="time")
    splits = Splits.of(read, 3, 0)
    users = [{read.events[row].user for row in fold} for fold in splits.folds]
    assert sum(map(len, users)) == len(set.union(*users))
    assert sorted(np.concatenate(splits.folds)) == sorted(splits.fit)
    times = [[read.events[row].time for row in part] for part in (splits.fit, splits.choose, splits.report)]
    assert max(times[0]) < min(times[1]) and max(times[1]) < min(times[2])


def test_a_file_sorted_by_label_with_few_users_is_stratified(tmp_path):
    read = corpus(tmp_path, sorted(synthetic.posts(400, users=3), key=lambda post: post["mood"]), user="user")
    splits = Splits.of(read, 3, 0)
    assert all(len(set(read.labels[part, 0])) == 3 for part in (splits.choose, splits.report, *splits.folds))


def test_spellings_of_a_label_are_one_class(tmp_path):
    labels = [5, 5.0, "5", "Good", "Good", " good ", None]
    read = corpus(tmp_path, [{"text": "hi", "mood": label} for label in labels])
    assert read.targets[0].classes == ("5", "Good")
    assert read.labels[:, 0].tolist() == [0, 0, 0, 1, 1, 1, -1]


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({}, ("--text=txt", "--label=mood"), "no column 'txt'. Did you mean 'text'"),
        ({}, (*TEXT_ONLY, "--meta=mood"), "'mood' is named twice"),
        ({"mood": "rare"}, TEXT_ONLY, "1 rows of class 'rare', too few for 3 folds"),
        ({"time": "soon"}, (*TEXT_ONLY, "--time=time"), "row 1: 'time' is not a time"),
        ({"same": "x"}, ("--text=text", "--label=same"), "at least two classes"),
        ({}, (*TEXT_ONLY, "--encoder=/no/such/folder"), "Cannot load the encoder"),
    ],
)
def test_mistakes_are_named_before_any_work(tmp_path, posts, change, options, message):
    data = write_posts(tmp_path / "a.jsonl", [posts[0] | change, *posts[1:]])
    with pytest.raises(FoldstreamError, match=message):
        run("train", data, "--out", tmp_path / "bundle", *options)
    assert list(tmp_path.iterdir()) == [data]


def test_out_is_never_overwritten(tmp_path, posts_file):
    (tmp_path / "thesis.txt").write_text("mine")
    with pytest.raises(FoldstreamError, match="already holds something"):
        run("train", posts_file, "--out", tmp_path, *TEXT_ONLY)


def test_an_interrupted_run_resumes_and_ends_with_the_same_encoder(tmp_path, monkeypatch):
    titles, fine_tune = [], folds.fine_tune

    def interrupted_once(*arguments):
        titles.append(arguments[-1])
        if len(titles) == 2:
            raise KeyboardInterrupt
        return fine_tune(*arguments)

    monkeypatch.setattr(folds, "fine_tune", interrupted_once)
    arguments = train_arguments(tmp_path, *TEXT_ONLY, "--epochs=1", "--folds=2", posts=200)
    with pytest.raises((KeyboardInterrupt, SystemExit)):
        run(*arguments)
    assert not (tmp_path / "bundle").exists()
    run(*arguments)
    assert titles == ["Fold 1/2", "Fold 2/2", "Fold 2/2", "Refit"]
    resumed = Bundle.open((tmp_path / "bundle").rename(tmp_path / "resumed")).manifest
    run(*arguments)
    assert Bundle.open(tmp_path / "bundle").manifest.models == resumed.models


@pytest.mark.parametrize("family", ["distilbert", "roberta"])
def test_several_labels_train_from_a_recipe_file(tmp_path, family, capsys):
    rows = [
        post | {"tagged": None if number % 5 == 0 else "#" in post["text"]}
        for number, post in enumerate(synthetic.posts(900))
    ]
    encoder = save_encoder(tmp_path / "encoder", family)
    recipe = tmp_path / "recipe.toml"
    recipe.write_text(
        f'text = ["text"]\nlabel = ["mood", "tagged"]\nencoder = "{encoder}"\n'
        "folds = 2\nlearning-rate = 3e-3\nthreads = 1\nepochs = 1\n"
    )
    run(
        "train",
        write_posts(tmp_path / "a.jsonl", rows),
        "--out",
        tmp_path / "b",
        "--recipe",
        recipe,
        "--epochs=4",
    )
    table = capsys.readouterr().out
    assert all(table.count(stage) == 2 for stage in ("Text model alone", "With the stacker", "As shipped"))
    found = Classifier(tmp_path / "b").predict(["love the app #shop", "love the app"])
    assert [each["predictions"]["tagged"]["label"] for each in found] == ["true", "false"]
    assert list(found[0]["predictions"]) == ["mood", "tagged"]


def test_cuda_without_a_gpu_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(folds.torch.cuda, "is_available", lambda: False)
    with pytest.raises(FoldstreamError, match="--device cpu"):
        run(*train_arguments(tmp_path, *TEXT_ONLY, "--device=cuda", posts=100))


def test_a_stacker_is_left_out_where_it_would_harm_later_rows():
    draw = np.random.default_rng(0)
    labels = draw.integers(2, size=1000)
    # The feature gives the label away at first, and misleads on the latest rows.
    leak = np.where(np.arange(1000) < 900, labels, 1 - labels).astype(np.float32)
    scores = np.log(np.where(np.eye(2)[labels ^ (draw.random(1000) < 0.3)] > 0, 0.7, 0.3))
    assert not stacker_for(scores, leak, labels, np.ones(2))
    assert stacker_for(scores, labels, labels, np.ones(2))


def test_a_stacker_is_left_out_where_its_better_probabilities_choose_worse_labels():
    draw = np.random.default_rng(0)
    signal, hint = draw.normal(size=(2, 4000))
    labels = (draw.random(4000) < 0.2 / (1 + np.exp(-signal - 2 * hint))).astype(int)
    # Far too ready to name the rare class. Corrected, it would never name it.
    scores = -np.logaddexp(0, np.c_[signal - 1, 1 - signal])
    assert not stacker_for(scores, hint, labels, np.ones(2))
    assert stacker_for(scores, hint, labels, np.array([1, 6]))


def test_a_stacker_whose_gain_in_labels_could_be_chance_is_left_out():
    kept = []
    for draw in map(np.random.default_rng, range(6)):
        signal, hint = draw.normal(size=(2, 3000))
        # The hint says how far to trust the text, and never which way.
        labels = (signal * np.where(hint > 0, 5, 0.5) + draw.logistic(size=3000) > 0).astype(int)
        kept.append(bool(stacker_for(-np.logaddexp(0, np.c_[signal, -signal]), hint, labels, np.ones(2))))
    assert not any(kept)


def test_a_stacker_must_do_more_than_recalibrate_the_folds():
    kept = []
    for draw in map(np.random.default_rng, range(4)):
        signal, hint, noise = draw.normal(size=(3, 2000))
        labels = (signal + hint + draw.logistic(size=2000) > 0).astype(int)
        biased = -np.logaddexp(0, np.c_[signal - 1, 1 - signal])
        kept.append([bool(stacker_for(biased, each, labels, np.ones(2))) for each in (hint, noise)])
    with_hint, with_noise = np.sum(kept, axis=0)
    # Noise passes a bar of one standard error about one time in five.
    assert with_hint == 4 and with_noise <= 1


def test_a_category_alone_earns_a_stacker_and_constant_features_do_not():
    labels, scores, missing = np.arange(400) % 2, np.log(np.full((400, 2), 0.5)), np.full(400, np.nan)
    assert stacker_for(scores, missing, labels, np.ones(2), np.array(["a", "b"], object)[labels, None])
    assert not stacker_for(scores, missing, labels, np.ones(2))


def stacker_for(scores, hint, labels, weights, categories=None):
    numbers, rows = np.c_[scores[:, 0], hint].astype(np.float32), np.arange(len(labels))
    categories = np.empty((len(rows), 0), object) if categories is None else categories
    features = Features(numbers, categories, 0 * rows, scores)
    splits = Splits(*np.split(rows, (len(rows) * np.array([0.675, 0.9, 0.95])).astype(int)), [])
    return StackerSearch(
        features, ["score:a", "meta:hint"], scores, weights, labels, rows, splits, 0, 1
    ).run()


@pytest.mark.parametrize("seed", range(5))
def test_shifts_undo_a_bias_of_each_exit_and_target(seed):
    draw, spans = np.random.default_rng(seed), [slice(0, 3), slice(3, 5)]
    true = draw.normal(0, 1.5, (6000, 1, 5))
    labels = np.stack(
        [(true[:, 0] + draw.gumbel(size=(6000, 5)))[:, s].argmax(axis=1) for s in spans], axis=1
    )
    labels[::3, 1] = -1
    biased = true + draw.uniform(-0.8, 0.8, (2, 5))
    found = log_softmax(biased + fit_shifts(biased, labels, spans), spans)
    assert np.abs(found - log_softmax(true, spans)).max() < 0.15


def test_a_class_that_the_sample_lacks_is_not_shifted_out_of_reach():
    logits, labels = np.tile([[[0.0, 0.0, -6.0]]], (3000, 1, 1)), np.arange(3000)[:, None] % 2
    assert np.ptp(fit_shifts(logits, labels, [slice(0, 3)])) < 1


@pytest.mark.parametrize(
    ("points", "graph", "sizes"),
    [([0.4, 0.1], "int8", {16, 18}), ([0.4] * 4, "int8", {64}), ([0.6] * 4, "fp32", {64})],
)
def test_pruning_and_then_int8_are_given_up_where_they_cost_too_much(
    tmp_path, monkeypatch, points, graph, sizes
):
    costs = (each / 100 for each in points)
    monkeypatch.setattr(budget, "_FIRST_PRICE", 1e9)
    monkeypatch.setattr(budget, "rounding_cost", lambda *_: next(costs))
    run(*train_arguments(tmp_path, *TEXT_ONLY, "--epochs=1", "--folds=2", posts=200))
    assert Classifier(tmp_path / "bundle", device="cpu").encoder.info["graph"] == graph
    weights = onnx.load(tmp_path / "bundle" / "int8-1.onnx").graph.initializer
    assert {size for each in weights if each.data_type == each.INT8 for size in each.dims} == {32, *sizes}


def test_the_exit_threshold_stops_where_the_budget_does():
    early = np.log([[0.95, 0.05], [0.855, 0.145], [0.6, 0.4]])
    logits, spans = np.stack([early, np.log([[0.9, 0.1], [0.1, 0.9], [0.9, 0.1]])], axis=1), [slice(0, 2)]
    exits = boldest_exits(
        logits,
        Exits((1, 3), (1.0, 1.0)),
        spans,
        lambda s: s.argmax(axis=1).tolist() == [0, 1, 0],
    )
    assert exits.thresholds == pytest.approx((0.95, 0), abs=1e-5)
    assert take_exits(logits, exits, spans)[1].tolist() == [0, 1, 1]


def test_tightening_asks_most_of_the_heads_that_are_furthest_from_the_last():
    draw, spans = np.random.default_rng(0), [slice(0, 3)]
    logits = draw.normal(0, 2, (2000, 1, 3)) + draw.normal(size=(2000, 4, 3)) * np.c_[[2, 1, 0.2, 0]]
    bold, labels = Exits((1, 2, 3, 4), (1.0,) * 4, (0.4, 0.4, 0.4, 0.0)), logits[:, -1].argmax(axis=1)
    found = tightened(logits, bold, spans, lambda scores: np.mean(scores.argmax(axis=1) != labels) < 0.04)
    first, second, third, _ = found.thresholds
    assert first > 0.95 and first > second > 0.85 and third < 0.7
    assert tightened(logits, bold, spans, lambda _: True) == bold
    assert not tightened(logits, bold, spans, lambda _: False).thresholds


def test_exits_keep_the_budget_of_a_served_model_that_is_deeper_than_its_folds():
    spans, exits, costs, depths = [slice(0, 4)], Exits(tuple(range(1, 9)), (1.0,) * 8), [], []

    def rows(draw, count, learnt_by_each_layer):
        steps = draw.normal(0, 1, (count, 8, 4)) * np.array([2, *[learnt_by_each_layer] * 7])[:, None]
        scores = log_softmax(steps.cumsum(axis=1), spans)
        return scores, (scores[:, -1] + draw.gumbel(size=(count, 4))).argmax(axis=1)[:, None]

    for draw in map(np.random.default_rng, range(8)):
        folds, served = rows(draw, 3000, 0.2), rows(draw, 160, 0.4)[0]
        thresholds = thresholds_within(0.005, *folds, served, exits, spans, np.zeros(4))
        fresh, _ = rows(draw, 5000, 0.4)
        scores, taken = take_exits(fresh, Exits(exits.depths, exits.temperatures, thresholds), spans)
        costs.append(expected_cost(fresh[:, -1], scores, spans))
        depths.append(taken.mean() + 1)
    # Judged on 160 rows, a single bundle's cost is anywhere up to twice the budget.
    assert np.mean(costs) < 0.005
    assert max(costs) < 0.01
    assert max(depths) < 6.5


@pytest.mark.parametrize("seed", range(10))
@pytest.mark.parametrize(("error", "least", "most"), [(0.05, -0.001, 0.001), (1.0, 0.02, 0.15)])
def test_the_cost_of_rounding_is_steady_on_few_rows(seed, error, least, most):
    draw, spans = np.random.default_rng(seed), [slice(0, 4)]
    exact, others = (log_softmax(draw.normal(0, 2, (count, 4)), spans) for count in (100, 3000))
    rounded = log_softmax(exact + draw.normal(0, error, exact.shape), spans)
    assert least < rounding_cost(exact, rounded, others, spans, np.zeros(4)) < most


@pytest.mark.parametrize("seed", range(5))
def test_the_cost_of_rounding_does_not_hang_on_which_class_a_few_errors_favour(seed):
    draw, spans = np.random.default_rng(seed), [slice(0, 3)]
    exact, others = (log_softmax(draw.normal([2, 0, 0], 2, (count, 3)), spans) for count in (100, 3000))
    errors = draw.normal(0, 0.3, exact.shape)
    costs = [rounding_cost(exact, exact + sign * errors, others, spans, np.zeros(3)) for sign in (1, -1)]
    assert costs[0] == pytest.approx(costs[1]) and costs[0] > 0


def test_an_imported_classifier_answers_as_transformers_does(tmp_path, posts):
    source = save_encoder(tmp_path / "source", "distilbert", ["no", "yes"])
    run("import", source, "--out", tmp_path / "bundle", "--threads=1")
    texts = [post["text"] for post in posts[:30]]
    wanted = transformers.pipeline("text-classification", str(source), top_k=None, device="cpu")(texts)
    found = Classifier(tmp_path / "bundle").predict({"id": k, "text": text} for k, text in enumerate(texts))
    for ours, theirs in zip(found, wanted, strict=True):
        expected = {each["label"]: each["score"] for each in theirs}
        assert ours["predictions"]["label"]["probabilities"] == pytest.approx(expected, abs=0.01)


def test_a_sample_teaches_an_imported_classifier_to_leave_early(tmp_path, posts):
    source = save_encoder(tmp_path / "source", "bert", ["no", "yes"])
    sample = write_posts(tmp_path / "sample.jsonl", synthetic.posts(1500))
    run("import", source, "--out", tmp_path / "bundle", "--sample", sample, "--threads=1")
    texts = [post["text"] for post in posts]
    reading = Classifier(tmp_path / "bundle").encoder.read(texts)
    wanted = transformers.pipeline("text-classification", str(source), device="cpu")(texts)
    assert np.mean(reading.scores.argmax(axis=1) == [each["label"] == "yes" for each in wanted]) > 0.97
    assert reading.depth.mean() < 3


def test_an_encoder_without_a_classifier_is_not_imported(tmp_path):
    with pytest.raises(FoldstreamError, match="not a fine-tuned classifier"):
        run("import", save_encoder(tmp_path / "source"), "--out", tmp_path / "bundle")


def test_a_column_that_gives_a_class_away_stops_training_unless_it_is_allowed(tmp_path, posts):
    rows = [
        post | {"reason": post["client"] or "late" if post["mood"] == "negative" else None} for post in posts
    ]
    read = corpus(tmp_path, rows, meta=("client", "reason"))
    with pytest.raises(FoldstreamError, match="--meta reason alone tells whether 'mood' is 'negative'"):
        check_leaks(read, ())
    check_leaks(read, ("reason",))


def test_an_encoder_that_cannot_read_the_texts_is_refused(tmp_path, posts):
    data = write_posts(tmp_path / "a.jsonl", [post | {"text": "味道不错"} for post in posts])
    with pytest.raises(FoldstreamError, match=r"100% of these texts' tokens are unknown.*bert-base-chinese"):
        run(
            "train",
            data,
            "--out",
            tmp_path / "b",
            *TEXT_ONLY,
            "--encoder",
            save_encoder(tmp_path / "encoder"),
        )


def test_an_emoji_that_the_vocabulary_lacks_starts_from_its_name(tmp_path):
    network = Network.pretrained(str(save_encoder(tmp_path / "encoder")), 2, 64, exits=False, aspects=False)
    (_, thanks, battery, _), (_, word, _) = network.tokens(["thanks\N{BATTERY}", "battery"])
    vectors = network.classifier.get_input_embeddings().weight
    assert thanks == network.tokenizer.token_to_id("thanks") and battery != word
    np.testing.assert_allclose(vectors[battery], vectors[word], atol=1e-6)
    network.save(tmp_path / "saved", str(tmp_path / "encoder"), ["a", "b"])
    assert (
        transformers.AutoTokenizer.from_pretrained(tmp_path / "saved")("\N{BATTERY}").input_ids[1] == battery
    )


def test_a_checkpoint_cuts_texts_as_it_was_trained_to_and_not_as_its_base_did(tmp_path):
    base = save_encoder(tmp_path / "encoder")
    tokenizer = Tokenizer.from_file(str(base / "tokenizer.json"))
    tokenizer.enable_truncation(8)
    tokenizer.enable_padding(length=8)
    tokenizer.save(str(base / "tokenizer.json"))
    network = Network.pretrained(str(base), 2, 40, exits=False, aspects=False)
    network.save(tmp_path / "saved", str(base), ["a", "b"])
    saved, texts = Tokenizer.from_file(str(tmp_path / "saved/tokenizer.json")), ["thanks", "the app " * 30]
    assert [each.ids for each in saved.encode_batch(texts)] == network.tokens(texts)
