"""An override of a method that Faust has renamed would be skipped in silence."""

import inspect

import pytest

from foldstream_stream.faust_hooks import app, reader

OVERRIDES = {
    reader.Reader: ["_create_worker_consumer", "on_partitions_revoked", "on_partitions_assigned"],
    app._BatchConsumer: ["_new_consumer_thread", "getmany", "verify_event_path"],
    app._Tables: ["on_start", "on_partitions_revoked", "on_rebalance", "wait_until_recovery_completed"],
    app.BatchApp: ["_on_partitions_revoked", "_new_consumer"],
}


@pytest.mark.parametrize(
    ("ours", "name"), [(cls, name) for cls, names in OVERRIDES.items() for name in names]
)
def test_faust_still_has_the_method_that_is_overridden(ours, name):
    mine, theirs = vars(ours)[name], getattr(ours.__base__, name)
    assert len(inspect.signature(mine).parameters) == len(inspect.signature(theirs).parameters)
    assert inspect.iscoroutinefunction(mine) == inspect.iscoroutinefunction(theirs)
