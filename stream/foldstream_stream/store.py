"""The local copy of one partition of the table, in RocksDB. It can always be rebuilt from the changelog."""

import functools
import itertools
import logging
import shutil
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import msgspec
import rocksdict
from filelock import BaseFileLock, FileLock, Timeout

from foldstream.errors import FoldstreamError
from foldstream_stream.lineage import RESERVED

log = logging.getLogger(__name__)
_MARK = RESERVED + b"mark"
_MEGABYTE = 1 << 20


class Mark(msgspec.Struct):
    """How far into which changelog the copy reaches, and when that was its end."""

    lineage: str
    offset: int
    written: float


class Store:
    def __init__(self, folder: Path, lineage: str, max_age: float) -> None:
        """A copy older than `max_age` may have missed tombstones, and would bring erased users back."""
        self._folder, self._lineage = folder, lineage
        self.offset = 0
        """The next changelog offset to apply."""
        try:
            self._db = self._open()
            saved = self._db.get(_MARK)
            mark = msgspec.json.decode(saved, type=Mark) if saved else None
        except Exception as error:  # rocksdict raises plain Exceptions.
            self.wipe(f"it cannot be read ({error})")
            return
        if mark is None:
            if next(iter(self._db.keys()), None) is not None:
                self.wipe("it does not say where it ends")
        elif mark.lineage != lineage:
            self.wipe("it belongs to an earlier changelog")
        elif time.time() - mark.written > max_age:
            self.wipe("it is older than the changelog's tombstones")
        else:
            self.offset = mark.offset

    def get(self, keys: list[bytes]) -> list[bytes | None]:
        with self._discarded_on_error():
            return self._db.get(keys)  # type: ignore[no-any-return]

    def scan(self, start: bytes, count: int) -> Sequence[tuple[bytes, bytes]]:
        with self._discarded_on_error():
            items = itertools.islice(self._db.items(from_key=start), count)
            return [item for item in items if item[0] != _MARK]

    def write(self, rows: Iterable[tuple[bytes, bytes | None]], offset: int) -> None:
        """Rows and offset go in one batch, so that a crash cannot part them."""
        batch = rocksdict.WriteBatch(raw_mode=True)
        for key, row in rows:
            if row is None:
                batch.delete(key)
            else:
                batch.put(key, row)
        batch.put(_MARK, msgspec.json.encode(Mark(self._lineage, offset, time.time())))
        with self._discarded_on_error():
            self._db.write(batch)
        self.offset = offset

    def size(self) -> int:
        return self._db.property_int_value("rocksdb.estimate-num-keys") or 0

    def wipe(self, reason: str) -> None:
        log.warning("Rebuilding %s from the changelog: %s.", self._folder, reason)
        self.__dict__.pop("_db", None)  # Dropping the last reference closes it, even when it is damaged.
        shutil.rmtree(self._folder, ignore_errors=True)
        self._db, self.offset = self._open(), 0

    def close(self) -> None:
        self._db.close()

    def _open(self) -> rocksdict.Rdict:
        options = rocksdict.Options(raw_mode=True)
        options.create_if_missing(True)
        options.set_write_buffer_size(8 * _MEGABYTE)
        options.set_compression_type(rocksdict.DBCompressionType.lz4())
        options.set_keep_log_file_num(2)
        blocks = rocksdict.BlockBasedOptions()
        blocks.set_block_cache(_cache())
        blocks.set_bloom_filter(10, False)
        options.set_block_based_table_factory(blocks)
        return rocksdict.Rdict(str(self._folder), options)

    @contextmanager
    def _discarded_on_error(self) -> Iterator[None]:
        # Damage inside a file shows only when it is read. Left in place, it would fail every restart too.
        try:
            yield
        except Exception as error:
            shutil.rmtree(self._folder, ignore_errors=True)
            raise FoldstreamError(f"{self._folder} failed ({error}). The next start rebuilds it.") from None


@functools.cache
def _cache() -> rocksdict.Cache:
    return rocksdict.Cache(64 * _MEGABYTE)


def claim_folder(root: Path) -> tuple[Path, BaseFileLock]:
    """The first numbered folder that no other worker holds, so that workers can share a --state-dir."""
    for number in itertools.count():
        folder = root / str(number)
        folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        lock = FileLock(folder / "lock")
        try:
            lock.acquire(blocking=False)
        except Timeout:
            continue
        return folder, lock
    raise AssertionError
