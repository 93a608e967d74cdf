"""Makes the stacker's training rows by replaying the corpus through the serving features."""

from collections.abc import Sequence

from msgspec.structs import replace

from foldstream.features import Features, Featuriser
from foldstream.manifest import Manifest
from foldstream.readings import Reading
from foldstream.schema import Event

_RESTARTED_USERS = slice(None, None, 4)


def replay(manifest: Manifest, events: Sequence[Event], reading: Reading) -> Features:
    """Half-way, some users' score tracks restart, as all do when a retrained bundle takes over."""
    featurise, middle = Featuriser(manifest), len(events) // 2
    first, rows = featurise(events[:middle], reading.take(slice(middle)), {})
    other = Featuriser(replace(manifest, models=(replace(manifest.models[0], id="another"),))).layout
    users = list(rows)[_RESTARTED_USERS]
    rows.update(zip(users, other.encode(other.decode([rows[user] for user in users])), strict=True))
    second, _ = featurise(events[middle:], reading.take(slice(middle, None)), rows)
    return Features.join([first, second])
