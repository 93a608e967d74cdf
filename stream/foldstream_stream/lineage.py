"""The changelog's first record says whose rows it holds, so that no worker can misread them."""

import uuid

import msgspec
from aiokafka import TopicPartition

from foldstream.errors import FoldstreamError
from foldstream_stream import clients
from foldstream_stream.settings import Settings

FORMAT = 1
# No UTF-8 string, and so no user, starts with this byte.
RESERVED = b"\xff"


class Lineage(msgspec.Struct):
    format: int
    user_column: str | None
    input_topic: str
    keyed_by_user: bool
    partitions: int


async def claim_changelog(settings: Settings, user: str | None, partitions: int) -> str:
    """Checks that the changelog fits this worker, and returns its unique id."""
    ours = Lineage(FORMAT, user, settings.input_topic, settings.keyed_by_user, partitions)
    first = TopicPartition(settings.changelog_topic, 0)
    async with clients.reader(settings) as reader:
        reader.assign([first])
        if not (await reader.end_offsets([first]))[first]:
            # Each claim has a key of its own, so compaction keeps them all, and the first one counts.
            async with clients.producer(settings) as producer:
                key = RESERVED + uuid.uuid4().hex.encode()
                await producer.send_and_wait(first.topic, msgspec.json.encode(ours), key, first.partition)
        record = await reader.getone()

    advice = (
        "To go on, start a new --group. Its rows start empty, or from --history, and it reads the input "
        "from the start unless its offsets are set first."
    )
    if not (record.key or b"").startswith(RESERVED):
        raise FoldstreamError(f"{first.topic} does not start as a foldstream changelog does. {advice}")
    theirs = msgspec.json.decode(record.value)
    for name, value in msgspec.structs.asdict(ours).items():
        if theirs.get(name) != value:
            raise FoldstreamError(
                f"The rows in {first.topic} were kept with {name.replace('_', ' ')} {theirs.get(name)!r}, "
                f"and this worker has {value!r}. {advice}"
            )
    return str(record.key.removeprefix(RESERVED).decode())
