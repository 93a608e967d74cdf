import pytest

from foldstream_stream.store import Store, claim_folder


@pytest.fixture
def folder(tmp_path):
    store = Store(tmp_path / "rows", "first", 60)
    store.write([(b"a", b"1"), (b"b", b"2"), (b"b", None)], 9)
    store.close()
    return tmp_path / "rows"


def test_rows_and_their_offset_survive_a_restart(folder):
    store = Store(folder, "first", 60)
    assert (store.offset, store.get([b"a", b"b"]), store.scan(b"", 9)) == (9, [b"1", None], [(b"a", b"1")])


@pytest.mark.parametrize(("lineage", "max_age"), [("second", 60), ("first", 0)])
def test_a_copy_of_another_changelog_or_older_than_its_tombstones_is_wiped(folder, lineage, max_age):
    store = Store(folder, lineage, max_age)
    assert (store.offset, store.get([b"a"])) == (0, [None])


def test_a_damaged_copy_is_wiped(folder):
    (folder / "CURRENT").write_bytes(b"junk")
    store = Store(folder, "first", 60)
    assert (store.offset, store.get([b"a"])) == (0, [None])


def test_workers_that_share_a_state_folder_get_one_each(tmp_path):
    (first, lock), (second, _) = claim_folder(tmp_path), claim_folder(tmp_path)
    assert first != second
    lock.release()
    assert claim_folder(tmp_path)[0] == first
