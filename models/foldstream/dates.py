"""Settles whether a column's dates put the day or the month first. One value alone often cannot."""

import re
from collections.abc import Sequence

_DATE = re.compile(
    r"\s*(\d{1,2})[/.-](\d{1,2})[/.-](\d{4})(?:,?\s+(\d{1,2})(:\d\d(?::\d\d)?)\s*([ap]m)?)?\s*", re.I
)
# As epoch seconds, these would all fall on one morning in 1970.
_DAY_NUMBER = re.compile(r"[34]\d{4}([.,]\d+)?")
_MONTHS = 12


def to_iso(column: Sequence[object]) -> dict[object, str]:
    """ISO 8601 for each value such as 31/01/2024 14:05."""
    found = {value: match for value in column if isinstance(value, str) and (match := _DATE.fullmatch(value))}
    given = (str(value) for value in column if value is not None)
    if any(value is not None for value in column) and all(map(_DAY_NUMBER.fullmatch, given)):
        raise ValueError(
            "holds what look like a spreadsheet's day numbers. Format it as dates, and save again"
        )
    day_first = any(int(match[1]) > _MONTHS for match in found.values())
    if found and day_first == any(int(match[2]) > _MONTHS for match in found.values()):
        raise ValueError(
            f"has dates such as {next(iter(found))!r}, and does not settle whether the day or the month "
            "comes first. Write them as 2024-01-31"
        )
    converted: dict[object, str] = {}
    for value, match in found.items():
        first, second, year, hour, rest, half = match.groups()
        day, month = (first, second) if day_first else (second, first)
        hours = int(hour) % 12 + 12 * (half.lower() == "pm") if half else int(hour or 0)
        converted[value] = f"{year}-{month:0>2}-{day:0>2}T{hours:02}{rest or ':00'}"
    return converted
