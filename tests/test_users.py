"""Labels that belong to users, and windows of joined posts."""

import json
import random

import pytest

from foldstream import Classifier, FoldstreamError
from foldstream.aggregates import DAY
from foldstream.joining import MAX_BYTES, Joiner
from foldstream.manifest import Joining
from foldstream.rows import Layout, split_posts
from foldstream.schema import Event
from foldstream_export.corpus import Corpus
from foldstream_export.recipe import Recipe
from foldstream_export.splits import Splits
from foldstream_stream import synthetic
from tests.encoders import TINY, run, save_encoder, train, write_posts
from tests.kafka import until
from tests.serving import offline

COLUMNS = ("--text=text", "--label=temper", "--user=user", "--time=time", "--id=id", "--level=user")
ROW = Layout([]).encode(Layout([]).decode([None]))[0]


def tempered(count, **options):
    """One post in three misleads about its user."""
    return [
        post | {"temper": int(post["user"][1:]) % 3} for post in synthetic.posts(count, users=90, **options)
    ]


@pytest.fixture(scope="module")
def windowed(tmp_path_factory):
    return train(
        tmp_path_factory.mktemp("windowed"), tempered(1200), *COLUMNS, "--encoder=tfidf", "--window=8"
    )


@pytest.fixture(scope="module")
def averaged(tmp_path_factory):
    folder = tmp_path_factory.mktemp("averaged")
    encoder = f"--encoder={save_encoder(folder / 'encoder')}"
    return train(folder, tempered(1200), *COLUMNS, encoder, *TINY)


@pytest.mark.parametrize("kind", ["windowed", "averaged"])
def test_a_users_prediction_improves_with_their_posts(request, tmp_path, capsys, kind):
    bundle = request.getfixturevalue(kind)
    capsys.readouterr()
    run("evaluate", bundle, write_posts(tmp_path / "a.jsonl", tempered(1500, seed=4)), "--json")
    found = json.loads(capsys.readouterr().out)
    scores = found["targets"]["temper"]
    assert (found["rows"], found["users"], scores["rows"]) == (1500, 90, 90)
    assert scores["macro_f1"] > max(0.8, scores["macro_f1_by_posts_seen"]["1"] + 0.1)


@pytest.mark.parametrize("kind", ["windowed", "averaged"])
def test_kafka_equals_offline_across_a_restart(request, service, posts, kind):
    bundle = request.getfixturevalue(kind)
    service.start(bundle)
    service.send(posts[:250])
    service.predictions(250)
    service.stop()
    service.send(posts[250:])
    service.start(bundle)
    assert service.predictions(len(posts)) == offline(bundle, posts)


def test_an_idle_users_posts_leave_the_table(windowed, service, kafka):
    def kept():
        rows = {each.key(): each.value() for each in kafka.records(f"{service.group}-rows")}
        return b"a secret" in rows[b"idle"]

    service.start(windowed, "--partitions=1")
    service.send([{"user": "idle", "text": "a secret", "time": 1.6e9}])
    service.predictions(1)
    assert kept()
    service.send([{"user": "busy", "text": "hi", "time": 1.6e9 + 91 * DAY}] * 200)
    until(lambda: not kept(), "the post to expire")


def test_no_part_or_fold_shares_a_user(tmp_path):
    recipe = Recipe(text=("text",), label=("temper",), user="user", time="time", level="user")
    # Only some rows carry the label.
    rows = [
        post | ({} if number % 4 == 0 else {"temper": None}) for number, post in enumerate(tempered(2000))
    ]
    corpus = Corpus.read(write_posts(tmp_path / "a.jsonl", rows), recipe)
    splits = Splits.of(corpus, 4, 0)
    for parts in ([splits.earlier, splits.later], splits.folds):
        users = [{corpus.events[row].user for row in part} for part in (*parts, splits.choose, splits.report)]
        assert sum(map(len, users)) == len(set.union(*users))
    assert len(splits.fit) > 1200


def test_a_user_with_two_labels_is_named(tmp_path, posts):
    with pytest.raises(FoldstreamError, match="a user has one label"):
        train(tmp_path, posts, "--text=text", "--label=mood", "--user=user", "--level=user")


@pytest.mark.parametrize("seed", range(5))
def test_windows_do_not_depend_on_batches_and_stay_within_the_cap(seed):
    draw, joining = random.Random(seed), Joining(4, 10)
    events = [
        Event(
            "é" * draw.choice((1, 5, 3000)),
            str(draw.randrange(60)),
            draw.choice(("a", "b", None)),
            number * 2 * DAY,
            [],
            [],
        )
        for number in range(80)
    ]
    rows, texts = {}, []
    for event in events:
        texts += (joiner := Joiner(rows, joining)).texts([event])
        if event.user:
            rows[event.user] = ROW + joiner.stored(event.user)
            assert len(split_posts(rows[event.user])[1]) < MAX_BYTES + 300
    assert texts == Joiner({}, joining).texts(events)


def test_a_window_holds_recent_posts_once_newest_first():
    posts = [("a", 0), ("b", 9), ("b", 9), ("c", 12), ("d", 13), ("e", 14)]
    events = [Event(text, text, "u", day * DAY, [], []) for text, day in posts]
    found = [text.replace("\n", "") for text in Joiner({}, Joining(3, 10)).texts(events)]
    assert found == ["a", "ba", "ba", "cb", "dcb", "edc"]


def test_a_bundle_without_a_window_takes_over_rows_and_drops_their_text(windowed, averaged):
    first, second, post = Classifier(windowed), Classifier(averaged), {"user": "u", "text": "a secret"}
    first.predict([post])
    second.rows = first.rows
    assert second.predict([post])[0]["history"] == 1 and b"secret" not in second.rows["u"]
