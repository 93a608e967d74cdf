"""Creates missing topics, and finds out what each can hold."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from aiokafka import errors
from aiokafka.admin import NewTopic
from aiokafka.admin.config_resource import ConfigResource, ConfigResourceType

from foldstream.errors import FoldstreamError
from foldstream_stream import clients
from foldstream_stream.lineage import claim_changelog
from foldstream_stream.settings import Settings

_WEEK_MS = str(7 * 24 * 3600 * 1000)
# Beyond the input's limit, for the headers that routed records and dead letters gain.
_HEADROOM = 64 * 1024
_CLUSTER_DEFAULT = -1


@dataclass(frozen=True)
class Topic:
    name: str
    partitions: int
    config: Mapping[str, str]

    @property
    def max_bytes(self) -> int:
        return int(self.config["max.message.bytes"])


@dataclass(frozen=True)
class Topics:
    input: Topic
    output: Topic
    dead: Topic
    routed: Topic | None = None
    changelog: Topic | None = None
    lineage: str = ""
    """Tells this changelog from an earlier one of the same name."""


async def prepare_topics(settings: Settings, user: str | None) -> Topics:
    async with clients.admin(settings) as admin:
        source = await ensure_topic(admin, settings.input_topic, settings.partitions)
        roomy = {"max.message.bytes": str(source.max_bytes + _HEADROOM)}
        output = await ensure_topic(admin, settings.output_topic, settings.partitions)
        dead = await ensure_topic(admin, settings.dead_topic, 1, roomy)
        if settings.labels_topic:
            await ensure_topic(admin, settings.labels_topic, 1)
        if not user and settings.changelog_topic not in await admin.list_topics():
            return Topics(source, output, dead)

        # The lag bounds how long an erased user's old rows stay on the broker's disk.
        compacted = {
            "cleanup.policy": "compact",
            "max.compaction.lag.ms": _WEEK_MS,
            "delete.retention.ms": _WEEK_MS,
        }
        count = source.partitions if settings.keyed_by_user else settings.partitions
        changelog = await ensure_topic(admin, settings.changelog_topic, count, compacted)
        if changelog.config["cleanup.policy"] != "compact":
            raise FoldstreamError(f"{changelog.name} would lose rows. Set its cleanup.policy to compact.")
        lineage = await claim_changelog(settings, user, changelog.partitions)
        routed = None
        if not settings.keyed_by_user:
            expiring = roomy | {"cleanup.policy": "delete", "retention.ms": _WEEK_MS}
            routed = await ensure_topic(admin, settings.routed_topic, changelog.partitions, expiring)
        check_copartitioned((routed or source).name, (routed or source).partitions, changelog)
        return Topics(source, output, dead, routed, changelog, lineage)


def check_copartitioned(name: str, partitions: int, changelog: Topic) -> None:
    if partitions != changelog.partitions:
        raise FoldstreamError(
            f"{name} has {partitions} partitions and the table ({changelog.name}) has "
            f"{changelog.partitions}, so users would miss their rows. Start a new --group; without "
            "--keyed-by-user, the input may have any number of partitions."
        )


async def ensure_topic(
    admin: Any, name: str, partitions: int, config: Mapping[str, str] | None = None
) -> Topic:
    """A topic that exists is left as it is, so no right to create is needed for it."""
    if name not in await admin.list_topics():
        wanted = NewTopic(name, partitions, 1, topic_configs=dict(config or {}))
        wanted.replication_factor = _CLUSTER_DEFAULT  # The constructor refuses this value.
        _, code, *detail = (await admin.create_topics([wanted])).topic_errors[0]
        if errors.for_code(code) not in (errors.NoError, errors.TopicAlreadyExistsError):
            raise FoldstreamError(
                f"Cannot create the topic {name}: {errors.for_code(code).__name__} {detail}."
            )
    # A new topic takes a moment to reach every broker.
    while name not in await admin.list_topics():
        await asyncio.sleep(0.05)
    (described,) = await admin.describe_topics([name])
    (response,) = await admin.describe_configs([ConfigResource(ConfigResourceType.TOPIC, name)])
    code, _, _, _, entries = response.resources[0]
    if code:
        raise FoldstreamError(
            f"Cannot read the settings of the topic {name}: {errors.for_code(code).__name__}."
        )
    return Topic(name, len(described["partitions"]), {entry[0]: entry[1] for entry in entries})
