"""The stored form of a user's row.

A row is a fixed head and a list of tracks. A track follows one quantity (a count, a mean and a recent
mean) and carries a tag made from that quantity's name. A bundle finds its own tracks by tag, so it takes
over those that an earlier bundle kept, and starts the others afresh. Where a bundle joins a user's recent
posts, they follow the tracks.
"""

import struct
import zlib
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from foldstream.arrays import Flags, Floats
from foldstream.errors import FoldstreamError

VERSION = 1
RECENT_IDS = 16
Table = NDArray[np.void]
Rows = Mapping[str, bytes | None]

_HEAD = np.dtype(
    [
        ("version", "<u2"),
        ("tracks", "<u2"),
        ("activity", "<f4"),
        ("count", "<u8"),
        ("time", "<f8"),
        ("earlier_time", "<f8"),
        ("ids", "<u8", (RECENT_IDS,)),
    ]
)
_TRACK_BYTES = 16
_PREFIX = struct.Struct("<HH")


def _dtype(tracks: int) -> np.dtype[np.void]:
    parts = [("tags", "<u4"), ("seen", "<f4"), ("mean", "<f4"), ("recent", "<f4")]
    return np.dtype([*_HEAD.descr, *((name, kind, (tracks,)) for name, kind in parts)])


class Layout:
    """Turns stored rows into a table with this bundle's tracks, and back."""

    def __init__(self, tracks: Sequence[str]) -> None:
        self._tags = np.array([zlib.crc32(name.encode()) for name in tracks], np.uint32)
        self._dtype = _dtype(len(tracks))
        empty = np.zeros(1, self._dtype)
        empty["version"], empty["tracks"], empty["tags"] = VERSION, len(tracks), self._tags
        restart(empty, np.ones(1, bool))
        self._empty = empty.tobytes()

    def decode(self, rows: Sequence[bytes | None]) -> Table:
        size, empty = len(self._empty), self._empty
        fitting = [empty if row is None else row if len(row) == size else self._adopt(row) for row in rows]
        table = np.frombuffer(bytearray().join(fitting), self._dtype)
        foreign = (table["version"] != VERSION) | (table["tracks"] != len(self._tags))
        foreign |= (table["tags"] != self._tags).any(axis=1)
        for position in np.flatnonzero(foreign):
            table[position] = np.frombuffer(self._adopt(fitting[position]), self._dtype)[0]
        return table

    def encode(self, table: Table) -> list[bytes]:
        return table.view(f"V{table.itemsize}").tolist()  # type: ignore[no-any-return]

    def _adopt(self, row: bytes) -> bytes:
        old = np.frombuffer(split_posts(row)[0], "<u4", offset=_HEAD.itemsize).reshape(4, -1)
        new = np.zeros((4, len(self._tags)), "<u4")
        new[0] = self._tags
        ours, theirs = np.nonzero(self._tags[:, None] == old[0])
        new[:, ours] = old[:, theirs]
        return self._empty[: _PREFIX.size] + row[_PREFIX.size : _HEAD.itemsize] + new.tobytes()


def split_posts(row: bytes) -> tuple[bytes, bytes]:
    """The head and tracks, and what follows them."""
    version, tracks = _PREFIX.unpack_from(row.ljust(_PREFIX.size))
    end = _HEAD.itemsize + tracks * _TRACK_BYTES
    if version != VERSION or len(row) < end:
        raise FoldstreamError(
            f"A user's row has format {version} and {len(row)} bytes, and this release reads format "
            f"{VERSION}. Upgrade foldstream, or start a new --group."
        )
    return row[:end], row[end:]


def restart(table: Table, chosen: Flags) -> None:
    for name in ("activity", "count", "ids", "seen", "mean", "recent"):
        table[name][chosen] = 0
    table["time"][chosen] = table["earlier_time"][chosen] = np.nan


def last_active(table: Table) -> Floats:
    """The later of each row's last two event times, so that one stale timestamp does not age a row."""
    return np.fmax(table["time"], table["earlier_time"])  # type: ignore[no-any-return]
