"""Joins each event's text with its user's recent posts, which are kept at the end of the user's row."""

from collections.abc import Sequence

import msgspec
from xxhash import xxh3_64_intdigest

from foldstream.aggregates import DAY, NO_ID
from foldstream.manifest import Joining
from foldstream.rows import RECENT_IDS, Rows, split_posts
from foldstream.schema import Event

MAX_BYTES = 4096
"""Of text in one row."""


class _Kept(msgspec.Struct, array_like=True):
    ids: list[int] = []
    posts: list[tuple[float, str]] = []
    """Times and texts, newest first."""


def id_hash(event: Event) -> int:
    return xxh3_64_intdigest(event.id.encode()) if event.id else NO_ID


class Joiner:
    """Reads `rows` and never changes them."""

    def __init__(self, rows: Rows, joining: Joining | None) -> None:
        self._rows, self._joining = rows, joining
        self._users: dict[str, _Kept] = {}

    def texts(self, events: Sequence[Event]) -> list[str]:
        """What the text models read for each event."""
        if not self._joining:
            return [event.text for event in events]
        return [self._join(event, self._joining) for event in events]

    def forget(self, user: str) -> None:
        self._users[user] = _Kept()

    def stored(self, user: str) -> bytes:
        """The new end of the user's row."""
        return msgspec.msgpack.encode(self._users[user])

    def _join(self, event: Event, joining: Joining) -> str:
        if not event.user:
            return event.text
        if event.user not in self._users:
            self._users[event.user] = _kept(self._rows.get(event.user))
        kept, id = self._users[event.user], id_hash(event)
        # Written so that an unknown time expires nothing.
        posts = [post for post in kept.posts if not abs(event.time - post[0]) > joining.days * DAY]
        if id != NO_ID and id in kept.ids:
            posts = [post for post in posts if post[1] != event.text]
        else:
            kept.ids = [id, *kept.ids[: RECENT_IDS - 1]]
            kept.posts = _within_cap([(event.time, event.text), *posts[: joining.posts - 1]])
        # The newest comes first, so that the encoder's limit cuts off the oldest.
        return "\n".join([event.text, *(text for _, text in posts[: joining.posts - 1])])


def without_old_posts(row: bytes, now: float, joining: Joining) -> bytes:
    if not (kept := _kept(row)).posts:
        return row
    kept.posts = [post for post in kept.posts if abs(now - post[0]) <= joining.days * DAY]
    return split_posts(row)[0] + msgspec.msgpack.encode(kept)


def _kept(row: bytes | None) -> _Kept:
    stored = row and split_posts(row)[1]
    return msgspec.msgpack.decode(stored, type=_Kept) if stored else _Kept()


def _within_cap(posts: list[tuple[float, str]]) -> list[tuple[float, str]]:
    capped, room = [], MAX_BYTES
    for time, text in posts:
        if data := text.encode()[:room]:
            capped.append((time, data.decode(errors="ignore")))
            room -= len(data)
    return capped
