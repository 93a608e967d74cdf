"""Advances users' rows by a batch of events, as if the events came one at a time."""

from typing import NamedTuple

import numpy as np

from foldstream.arrays import Floats, Ints
from foldstream.rows import RECENT_IDS, Table, last_active, restart

DAY = 86_400.0
# Bounds what one absurd timestamp can do to the gaps' mean.
LONGEST_GAP = 365 * DAY
RECENT_WEIGHT = np.float32(0.25)
NO_ID = 0
GAP_TRACK = 0


class Snapshots(NamedTuple):
    """For each event, its user's row just after it."""

    rows: Table
    gaps: Floats
    """log(1 + seconds) since the user's event before; NaN where unknown."""


class Expiry(NamedTuple):
    """A row restarts when its user returns after `idle` seconds of event time."""

    idle: float
    horizon: float
    """Times after this are absurd, and expire nothing."""


def advance(
    table: Table, slots: Ints, ids: Ints, times: Floats, values: Floats, expiry: Expiry | None = None
) -> Snapshots:
    """Updates `table` in place. Event i belongs to row `slots[i]` and has one value per track.

    NaN is a missing value. The gap track's value is filled in here. An event whose id is among its
    user's recent ones is a retry, and changes nothing.
    """
    # As plain bytes, rows are copied whole and not field by field.
    stored = table.view(f"V{table.itemsize}")
    after = np.empty(len(slots), stored.dtype)
    gaps = np.full(len(slots), np.nan, np.float32)
    for wave in _waves(slots):
        after[wave] = before = stored[slots[wave]]
        rows, wave_ids = before.view(table.dtype), ids[wave]
        retry = (rows["ids"] == wave_ids[:, None]).any(axis=1) & (wave_ids != NO_ID)
        if retry.any():
            wave, wave_ids, rows = wave[~retry], wave_ids[~retry], rows[~retry]
        if expiry:
            restart(rows, (times[wave] - last_active(rows) > expiry.idle) & (times[wave] <= expiry.horizon))
        wave_values = values[wave]
        gaps[wave] = wave_values[:, GAP_TRACK] = _advance_clock(rows, times[wave])
        _advance_tracks(rows, wave_values)
        rows["ids"][np.arange(len(rows)), rows["count"] % RECENT_IDS] = wave_ids
        rows["count"] += 1
        after[wave] = stored[slots[wave]] = rows.view(stored.dtype)
    return Snapshots(after.view(table.dtype), gaps)


def _waves(slots: Ints) -> list[Ints]:
    """Wave k holds each user's k-th event, so no row appears twice in a wave."""
    by_user = np.argsort(slots, kind="stable")
    ordered = slots[by_user]
    ranks = np.arange(len(slots)) - np.searchsorted(ordered, ordered)
    return np.split(by_user[np.argsort(ranks, kind="stable")], np.cumsum(np.bincount(ranks))[:-1])


def _advance_clock(rows: Table, times: Floats) -> Floats:
    # Measured from the event that arrived last, not from the latest time seen: a late event then gives
    # a small gap, and a timestamp far in the future is forgotten with the next event.
    previous = rows["time"]
    gaps = np.minimum(np.abs(times - previous), LONGEST_GAP)
    rows["activity"] = rows["activity"] * np.exp(np.fmax(gaps, 0) / -DAY) + 1
    known = times == times
    np.copyto(rows["earlier_time"], previous, where=known)
    np.copyto(previous, times, where=known)
    return np.log1p(gaps)  # type: ignore[no-any-return]


def _advance_tracks(rows: Table, values: Floats) -> None:
    present = values == values
    seen = rows["seen"] + present
    rows["seen"] = seen
    share = 1 / np.maximum(seen, 1)
    for name, weight in (("mean", share), ("recent", np.maximum(share, RECENT_WEIGHT))):
        current = rows[name]
        rows[name] = np.where(present, current + (values - current) * weight, current)
