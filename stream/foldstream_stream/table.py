"""One partition of the users' table: a changelog partition and its local copy."""

import statistics
import time
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

from aiokafka import TopicPartition

from foldstream_stream import clients
from foldstream_stream.cluster import Cluster
from foldstream_stream.lineage import RESERVED
from foldstream_stream.records import Outgoing
from foldstream_stream.store import Store
from foldstream_stream.topics import Topic

_CLOCK_EVENTS = 101
_SWEEP_ROWS, _SWEEP_SECONDS = 2000, 1.0


class TablePartition:
    def __init__(self, changelog: Topic, partition: int, lineage: str, folder: Path) -> None:
        self.changelog = TopicPartition(changelog.name, partition)
        self.store = Store(folder, lineage, int(changelog.config["delete.retention.ms"]) / 1000)
        self._times: deque[float] = deque(maxlen=_CLOCK_EVENTS)
        self._cursor, self._swept = b"", 0.0

    async def recover(self, cluster: Cluster, progress: Callable[[int], None]) -> None:
        """Reads the changelog to its end. The partition's last owner must have been fenced."""
        changelog = self.changelog
        # The very end: committed rows can lie behind a transaction that nobody fenced, until it times out.
        async with clients.reader(cluster, isolation_level="read_uncommitted") as reader:
            reader.assign([changelog])
            end = (await reader.end_offsets([changelog]))[changelog]
        async with clients.reader(cluster, max_partition_fetch_bytes=2 << 20) as reader:
            reader.assign([changelog])
            if self.store.offset > end:
                self.store.wipe("it is ahead of the changelog")
            reader.seek(changelog, self.store.offset)
            # By position and not by the last record's offset: a changelog ends in a transaction marker.
            while self.store.offset < end:
                records = (await reader.getmany(timeout_ms=20)).get(changelog, ())
                if (position := await reader.position(changelog)) > self.store.offset:
                    rows = ((each.key, each.value) for each in records if not each.key.startswith(RESERVED))
                    self.store.write(rows, position)
                    progress(len(records))

    def rows_of(self, users: Collection[str]) -> dict[str, bytes | None]:
        return dict(zip(users, self.store.get([user.encode() for user in users]), strict=True))

    def changes(self, rows: Mapping[str, bytes | None]) -> list[Outgoing]:
        return [(user.encode(), row, ()) for user, row in rows.items()]

    def apply(self, changes: Sequence[Outgoing], end: int) -> None:
        """Only after the commit, so that the copy is never ahead of the changelog."""
        self.store.write([(key, row) for key, row, _ in changes], end)  # type: ignore[misc]

    def sweep(self, times: Sequence[float]) -> tuple[float, dict[str, bytes]]:
        """The partition's event time, and the next few rows. Successive calls go round them all."""
        self._times.extend(times[-_CLOCK_EVENTS:])
        if len(self._times) < _CLOCK_EVENTS or time.monotonic() - self._swept < _SWEEP_SECONDS:
            return 0, {}
        self._swept = time.monotonic()
        items = self.store.scan(self._cursor, _SWEEP_ROWS)
        self._cursor = items[-1][0] if len(items) == _SWEEP_ROWS else b""
        # A median, so that a few absurd timestamps cannot move the partition's clock and empty the table.
        return min(statistics.median(self._times), time.time()), {key.decode(): row for key, row in items}
