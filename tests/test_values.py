import math
from datetime import UTC, datetime

import pytest

from foldstream.errors import BadEvent
from foldstream.schema import Schema, decode_record
from foldstream.text_statistics import STATISTICS, text_statistics
from foldstream.values import as_category, as_class, as_name, as_number, as_time
from tests.faults.load import BAD

MOMENT = 1424158565.0
SCHEMA = Schema(("text",), "id", "user", "time", ("followers",), ("client",))


@pytest.mark.parametrize(
    "value",
    [
        "2015-02-16 23:36:05 -0800",
        "2015-02-17T07:36:05Z",
        "2015-02-17 07:36:05",
        "Tue Feb 17 07:36:05 +0000 2015",
        "2015/02/17 07:36:05",
        "1424158565",
        "1424158565000",
        1424158565,
        1424158565000.0,
        datetime(2015, 2, 17, 7, 36, 5),
        datetime(2015, 2, 17, 7, 36, 5, tzinfo=UTC),
    ],
)
def test_every_form_of_a_time_is_the_same_moment(value):
    assert as_time(value) == MOMENT


@pytest.mark.parametrize("value", ["01/02/2024", "soon", True, [1]])
def test_an_ambiguous_or_malformed_time_is_refused(value):
    with pytest.raises(ValueError, match="not a time"):
        as_time(value)


def test_names_are_strings_that_keep_every_digit():
    assert as_name(17) == as_name("17") == as_name(17.0) == "17"
    assert as_name(2**63 + 1) == "9223372036854775809"
    assert as_name("007") == "007"
    assert as_name(" ") is None
    assert [as_class(value) for value in (5, 5.0, "5.0", " 5 ", "5.50", "-2.0")] == [*"5555", "5.50", "-2"]


def test_numbers_mean_the_same_as_text_and_as_json():
    assert [as_number(value) for value in ("1.5", 1.5, "TRUE", True, "no")] == [1.5, 1.5, 1, 1, 0]
    assert all(math.isnan(as_number(value)) for value in (None, "", "NA", "nan"))
    assert math.isfinite(as_number("1e999"))


def test_a_dotted_name_reaches_into_objects_and_texts_are_joined():
    schema = Schema(("title", "body"), user="user.id")
    event = schema.event({"title": "A", "body": " b ", "user": {"id": 7}, "other": []})
    assert (event.text, event.user) == ("A\nb", "7")
    assert schema.event({"body": "b", "user.id": "x"}).user == "x"
    assert schema.event({"body": "b", "user": "flat"}).user is None


@pytest.mark.parametrize("kind", BAD)
def test_a_bad_record_raises_bad_event(kind):
    with pytest.raises(BadEvent):
        SCHEMA.event(decode_record(BAD[kind]))


def test_a_reason_names_the_field_and_not_its_value():
    with pytest.raises(BadEvent, match=r"^'followers' is not a number$"):
        SCHEMA.event({"text": "hi", "followers": "secret"})
    with pytest.raises(BadEvent, match="'text' holds a lone surrogate"):
        SCHEMA.event({"text": "\ud83d"})


def test_text_statistics():
    texts = ["#One @two a@b.c  http://x.y/#z 😍☀ É", "#", "x:", "//y"]
    found = [dict(zip(STATISTICS, row, strict=True)) for row in text_statistics(texts).tolist()]
    assert found[0] == dict(zip(STATISTICS, (6, 35, 2, 1, 1, 2, 2), strict=True))
    assert [(each["words"], each["hashtags"], each["links"]) for each in found[1:]] == [(1, 0, 0)] * 3


def test_a_category_is_the_same_in_any_unicode_form():
    assert len({as_category(each) for each in ("Caf\xe9", "cafe\u0301", "\uff23af\xe9")}) == 1
