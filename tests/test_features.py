import random

import numpy as np
import pytest
from msgspec.structs import replace

from foldstream.aggregates import DAY, Expiry
from foldstream.errors import FoldstreamError
from foldstream.features import Featuriser
from foldstream.manifest import Grams, Manifest, NgramSpec
from foldstream.rows import Layout
from foldstream.schema import Event, Schema, Target
from tests.encoders import ChecksumModel

NOW = 1.7e9
MANIFEST = Manifest(
    schema=Schema(("text",), "id", "user", "time", ("stars",)),
    targets=(Target("mood", ("bad", "good")),),
    models=(NgramSpec(id="one", base="bow", file="none", grams=Grams((1,), (), "count")),),
)


def event(time=NOW, stars=1.0, user="u", id=None, text="hi"):
    return Event(text, id, user, time, [stars], [])


def run(events, rows=None, manifest=MANIFEST, expiry=None):
    """Features by name, histories, and all rows afterwards."""
    featurise, rows = Featuriser(manifest), rows or {}
    reading = ChecksumModel(manifest).read([each.text for each in events])
    features, new_rows = featurise(events, reading, rows, expiry)
    return (
        dict(zip(featurise.names, features.numbers.T, strict=True)),
        features.history.tolist(),
        rows | new_rows,
    )


def random_events(draw, count):
    return [
        event(
            time=draw.choice([NOW + draw.uniform(0, 9 * DAY), np.nan, 0.0, 3e38]),
            stars=draw.choice([np.nan, -3e38, draw.uniform(-5, 5)]),
            user=draw.choice([None, "hot", "hot", f"u{draw.randrange(9)}"]),
            id=draw.choice([None, str(draw.randrange(40))]),
            text=draw.choice(["hi", "#A b", "😍 @c http://d"]) * draw.randint(1, 3),
        )
        for _ in range(count)
    ]


@pytest.mark.parametrize("expiry", [None, Expiry(2 * DAY, NOW + 10 * DAY)])
@pytest.mark.parametrize("seed", range(8))
def test_any_batching_gives_the_same_bits_and_no_feature_sees_a_later_event(seed, expiry):
    draw = random.Random(seed)
    events = random_events(draw, 150)
    whole, history, final = run(events, expiry=expiry)
    rows, start = {}, 0
    while start < len(events):
        batch = slice(start, start := start + draw.choice([1, 1, 3, 40]))
        features, batch_history, rows = run(events[batch], rows, expiry=expiry)
        assert batch_history == history[batch]
        for name, column in features.items():
            np.testing.assert_array_equal(column, whole[name][batch], name)
    assert rows == final
    assert len(set(map(len, rows.values()))) == 1
    assert not any(np.isinf(column).any() for column in whole.values())


def test_aggregates_have_the_right_values():
    stars = [1.0, np.nan, 3.0, 7.0, 7.0, 7.0]
    features, history, _ = run([event(NOW + 60 * k, value) for k, value in enumerate(stars)])
    logs = np.log1p([1, 3, 7, 7, 7])
    assert history == [0, 1, 2, 3, 4, 5]
    assert features["user:mean:meta:stars"][-1] == pytest.approx(logs.mean())
    assert features["user:recent:meta:stars"][-1] == pytest.approx(0.75 * logs[:4].mean() + 0.25 * logs[4])
    np.testing.assert_allclose(features["user:time:gap"], [np.nan] + [np.log(61)] * 5, rtol=1e-6)
    assert features["user:time:activity"][1] == pytest.approx(1 + np.exp(-60 / DAY))
    assert features["time:hour"][0] == pytest.approx(22 + 13 / 60 + 20 / 3600)


def test_a_retry_is_answered_but_not_counted():
    _, history, rows = run([event(id="1"), event(id="2"), event(id="2"), event(id="1"), event(id="3")])
    assert history == [0, 1, 1, 1, 2]
    assert rows == run([event(id="1"), event(id="2"), event(id="3")])[2]


def test_an_event_without_a_user_has_no_history_and_leaves_no_row():
    assert run([event(user=None), event(user=None)])[1:] == ([0, 0], {})


@pytest.mark.parametrize("absurd", [{"time": 2.5e11}, {"time": 0.0}, {"stars": 3e38}])
def test_one_absurd_value_fades(absurd):
    normal = [event(NOW + 3600 * k) for k in range(300)]
    clean, spoilt = run(normal)[0], run([*normal[:5], replace(event(**absurd)), *normal[6:]])[0]
    for name in clean:
        assert spoilt[name][-1] == pytest.approx(clean[name][-1], abs=0.1), name


def test_a_late_event_gives_a_small_gap():
    gaps = run([event(NOW), event(NOW + 100), event(NOW + 90)])[0]["user:time:gap"]
    assert gaps[-1] == pytest.approx(np.log(11))


def test_a_row_expires_in_event_time_but_not_by_an_absurd_one():
    times = [NOW, NOW + DAY, 0.0, NOW + 2 * DAY, 2.5e11, NOW + 2 * DAY, NOW + 2 * DAY, NOW + 6 * DAY]
    history = run([event(time) for time in times], expiry=Expiry(3 * DAY, NOW + 9 * DAY))[1]
    assert history == [0, 1, 2, 3, 4, 5, 6, 0]


def test_a_retrained_bundle_keeps_the_model_free_part_and_restarts_the_scores():
    rows = run([event(stars=3.0, text="old")] * 4)[2]
    retrained = replace(
        MANIFEST,
        models=(replace(MANIFEST.models[0], id="two"),),
        schema=replace(MANIFEST.schema, numbers=("price", "stars")),
    )
    features, history, _ = run([Event("new", None, "u", NOW, [9.0, np.nan], [])], rows, retrained)
    assert history == [4]
    assert features["user:mean:meta:stars"] == pytest.approx(np.log(4))
    assert features["user:mean:meta:price"] == pytest.approx(np.log(10))
    assert features["user:scores_seen"] == 1
    assert features["user:mean:score:mood=good"] == features["score:mood=good"]


def test_format_1_rows_keep_their_meaning():
    head = bytes.fromhex("01000100 0000c03f 0700000000000000 0000000000005940 0000000000004940") + bytes(128)
    (row,) = Layout(["b", "a"]).decode([head + bytes.fromhex("43beb7e8 00004040 00000040 000080bf")])
    assert [row[name] for name in ("activity", "count", "time", "earlier_time")] == [1.5, 7, 100, 50]
    assert [row[name].tolist() for name in ("seen", "mean", "recent")] == [[0, 3], [0, 2], [0, -1]]


def test_a_row_of_an_unknown_format_is_refused():
    row = run([event()])[2]["u"]
    with pytest.raises(FoldstreamError, match="format 2"):
        run([event()], {"u": b"\x02" + row[1:]})
