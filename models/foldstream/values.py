"""What a cell of a file or a field of an event means. Both go through the same functions."""

import math
import unicodedata
from datetime import UTC, date, datetime
from decimal import Decimal

MAX_NAME_LENGTH, MAX_TEXT_LENGTH = 1024, 1_000_000
_TRUTH = {"true": 1.0, "false": 0.0, "yes": 1.0, "no": 0.0}
_MISSING_NUMBER = {"", "na", "n/a", "nan", "null", "none"}
_TWITTER_TIME = "%a %b %d %H:%M:%S %z %Y"
# As seconds this is the year 5138, as milliseconds 1973.
_MILLISECONDS_FROM = 1e11
_FLOAT32_MAX = 3e38


def as_text(value: object) -> str:
    if value is None:
        return ""
    if not isinstance(value, str):
        raise ValueError("is not a string")
    if len(value) > MAX_TEXT_LENGTH:
        raise ValueError(f"is longer than {MAX_TEXT_LENGTH} characters")
    if not value.isascii():
        try:
            value.encode()
        except UnicodeEncodeError:
            raise ValueError("holds a lone surrogate") from None
    return value


def as_name(value: object) -> str | None:
    """A value as a string: 17, 17.0 and "17" are the same."""
    if value is None:
        return None
    if isinstance(value, str):
        name = as_text(value).strip()
    elif isinstance(value, bool):
        name = "true" if value else "false"
    elif isinstance(value, float):
        if math.isnan(value):
            return None
        name = str(int(value)) if value.is_integer() else str(value)
    elif isinstance(value, int | Decimal | date):
        name = str(value)
    else:
        raise ValueError("is not a string or a number")
    if len(name) > MAX_NAME_LENGTH:
        raise ValueError(f"is longer than {MAX_NAME_LENGTH} characters")
    return name or None


def as_class(value: object) -> str | None:
    """A user, label or category. "5.0" is 5: pandas saves whole numbers so in a column with gaps."""
    name = as_name(value)
    if name and name.endswith("0"):
        whole, point, fraction = name.partition(".")
        if point and whole.removeprefix("-").isdigit() and not fraction.strip("0"):
            return whole
    return name


def as_category(value: object) -> str:
    return unicodedata.normalize("NFKC", as_class(value) or "").casefold()


def as_number(value: object) -> float:
    """A number or a truth value, or NaN where it is missing."""
    if value is None:
        return math.nan
    try:
        number = float(value)  # type: ignore[arg-type]
    except OverflowError:
        raise ValueError("is too large") from None
    except (TypeError, ValueError):
        word = value.strip().lower() if isinstance(value, str) else None
        if word in _TRUTH:
            return _TRUTH[word]
        if word in _MISSING_NUMBER:
            return math.nan
        raise ValueError("is not a number") from None
    return math.copysign(_FLOAT32_MAX, number) if abs(number) > _FLOAT32_MAX else number


def as_time(value: object) -> float:
    """Seconds since 1970, or NaN where it is missing. A time without a zone is UTC."""
    if isinstance(value, str):
        value = _parse_time(value.strip())
    if value is None:
        return math.nan
    if isinstance(value, datetime):
        return (value if value.tzinfo else value.replace(tzinfo=UTC)).timestamp()
    if isinstance(value, date):
        return datetime(value.year, value.month, value.day, tzinfo=UTC).timestamp()
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise ValueError("is not a time")
    epoch = as_number(value)
    return epoch / 1000 if abs(epoch) >= _MILLISECONDS_FROM else epoch


def _parse_time(text: str) -> datetime | float | None:
    if text.lower() in _MISSING_NUMBER:
        return None
    try:
        if text[0].isalpha():
            return datetime.strptime(text, _TWITTER_TIME)
        # Eight digits are an ISO date, 20240131; as an epoch they would end in 1973.
        if len(text) != 8 and text.removeprefix("-").replace(".", "", 1).isdigit():
            return float(text)
        return datetime.fromisoformat(text.replace("/", "-"))
    except ValueError:
        raise ValueError("is not a time in ISO 8601, Twitter's form, epoch seconds or milliseconds") from None
