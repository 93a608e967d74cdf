"""A worker's life: start, serve, stop."""

import asyncio
import gc
import logging
import os
import signal
import socket
from collections.abc import Coroutine, Mapping
from typing import Any, NoReturn

import platformdirs
from aiokafka.errors import KafkaError

from foldstream.errors import FoldstreamError
from foldstream_stream import metrics
from foldstream_stream.clients import Unreachable
from foldstream_stream.codec import open_codec
from foldstream_stream.endpoints import start_endpoints
from foldstream_stream.faust_hooks.app import BatchApp
from foldstream_stream.jobs import Job, Routing, Scoring
from foldstream_stream.observer import Observer
from foldstream_stream.ownership import Ownership
from foldstream_stream.served import Served
from foldstream_stream.settings import Settings
from foldstream_stream.stages import Stage
from foldstream_stream.store import claim_folder
from foldstream_stream.topics import Topics, prepare_topics
from foldstream_stream.watchdog import Watchdog, fail, spawn

log = logging.getLogger(__name__)
_KAFKA = "Kafka"
_CHECK_SECONDS = 1.0


class Worker:
    def __init__(
        self, settings: Settings, served: Served, history: Mapping[str, bytes] | None = None
    ) -> None:
        self._settings, self._served, self._history = settings, served, history or {}
        self._watchdog = Watchdog(settings.stall_timeout)
        self._ownership: Ownership | None = None
        self._app: BatchApp | None = None

    def run(self, *beside: Coroutine[Any, Any, None]) -> NoReturn:
        # Batches are short-lived and free of cycles; collecting every 700 objects would only rescan them.
        gc.freeze()
        gc.set_threshold(100_000)
        asyncio.run(self._run(*beside))

    async def _run(self, *beside: Coroutine[Any, Any, None]) -> NoReturn:
        for work in beside:
            spawn(work)
        stop = asyncio.Event()
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        serving = spawn(self._serve())
        await stop.wait()
        log.info("Stopping.")
        try:
            if self._ownership and self._app:
                with self._watchdog.expecting("the last batch"):
                    await asyncio.gather(*(stage.drain() for stage in self._ownership.stages))
                    await self._ownership.revoke()
                    serving.cancel()
                    await self._app.reader.leave()
        except Exception as error:
            fail(error)
        # All is committed and closed. Faust's own shutdown would add seconds of waiting.
        os._exit(0)

    async def _serve(self) -> None:
        settings = self._settings
        await start_endpoints(settings.http, self._watchdog.complaint, self._unready)
        self._watchdog.progress(_KAFKA)
        topics = await self._topics()
        with self._watchdog.expecting("the schema registry"):
            codec = await asyncio.to_thread(
                open_codec, settings, settings.output_format, settings.output_topic
            )
        observer = Observer(self._served.model.manifest, expects_labels=bool(settings.labels_topic))
        spawn(observer.keep_fresh())
        if settings.labels_topic:
            spawn(observer.follow_labels(settings, settings.labels_topic))
        root = settings.state_dir or platformdirs.user_state_path("foldstream")
        folder, self._lock = claim_folder(root / settings.group_id)
        jobs: list[Job] = [Scoring(self._served, codec, topics, settings)]
        if topics.routed:
            jobs.append(Routing(self._served, codec, topics, topics.routed))
        stages = [Stage(job, self._watchdog) for job in jobs]
        ownership = Ownership(
            settings, topics, stages, folder, self._watchdog, lambda: app.reader, observer, self._history
        )
        app = BatchApp(
            settings, stages, ownership, f"foldstream-{socket.gethostname()}-{folder.name}", folder
        )
        await app.start()
        self._ownership, self._app = ownership, app
        while not app.crashed:
            await self._check(app, ownership)
            await asyncio.sleep(_CHECK_SECONDS)
        raise app.crash_reason or FoldstreamError("Faust stopped.")

    async def _topics(self) -> Topics:
        while True:
            try:
                return await prepare_topics(self._settings, self._served.model.manifest.schema.user)
            except Unreachable as error:
                log.warning("%s Trying again.", error)
                await asyncio.sleep(2)

    async def _check(self, app: BatchApp, ownership: Ownership) -> None:
        """Tells the watchdog that idleness is only for want of input, and refreshes the gauges."""
        try:
            if not await app.reader.is_member():
                return
            for stage in ownership.stages:
                lanes = list(stage.lanes)
                ends = await app.reader.end_offsets(lane.source for lane in lanes)
                lag = sum(max(ends[lane.source] - lane.committed, 0) for lane in lanes)
                metrics.LAG.labels(stage.topic).set(lag)
                metrics.PARTITIONS.labels(stage.topic).set(len(lanes))
                if not lag:
                    stage.alive()
        except KafkaError as error:
            if ownership.serving:
                log.warning("Kafka does not answer: %r", error)
            return
        self._watchdog.progress(_KAFKA)
        tables = [lane.table for lane in ownership.stages[0].lanes if lane.table and not lane.closed]
        metrics.TABLE_ROWS.set(sum(table.store.size() for table in tables))

    def _unready(self) -> str | None:
        if not (self._ownership and self._ownership.serving):
            return "joining the group or recovering"
        return self._watchdog.complaint()
