"""A real Apache Kafka, one node in KRaft mode, on loopback."""

import base64
import logging
import os
import socket
import subprocess
import time
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Self

import jgo
import platformdirs
from filelock import FileLock
from jgo.util.java import JavaLocator

from foldstream.errors import FoldstreamError

log = logging.getLogger(__name__)
KAFKA = "org.apache.kafka:kafka_2.13:4.3.2"
# Kafka's POM leaves the choice of a logger to its start scripts.
_LOGGER = "org.slf4j:slf4j-simple:1.7.36"
_JAVA = 17
_START_SECONDS = 90
HOST = "127.0.0.1"


def free_port() -> int:
    with socket.create_server((HOST, 0)) as server:
        return int(server.getsockname()[1])


class Broker:
    def __init__(
        self,
        folder: Path,
        port: int | None = None,
        settings: Mapping[str, object] | None = None,
        *,
        optimising: bool = False,
    ) -> None:
        """Java's `optimising` compiler takes a core for a minute, and then makes the broker faster."""
        self._compiler = [] if optimising else ["-XX:TieredStopAtLevel=1"]
        self.folder, self.port = folder.resolve(), port or free_port()
        self.address = f"{HOST}:{self.port}"
        self.log_file = self.folder / "kafka.log"
        self._settings = settings or {}

    def __enter__(self) -> Self:
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def start(self) -> None:
        """Returns once it listens. A folder that was used before keeps its topics."""
        if self._listening():
            raise FoldstreamError(f"Port {self.port} is in use. Choose another with --port.")
        java, properties = _java_command(self._compiler), self._write_properties()
        with self.log_file.open("ab") as output:
            if not (self.folder / "data" / "meta.properties").exists():
                cluster = base64.urlsafe_b64encode(uuid.uuid4().bytes).decode().rstrip("=")
                command = [
                    *java,
                    "kafka.tools.StorageTool",
                    "format",
                    f"--cluster-id={cluster}",
                    "-c",
                    properties,
                ]
                if subprocess.run(command, stdout=output, stderr=output).returncode:
                    raise self._failure("could not format its folder")
            # In a session of its own, so that Ctrl-C stops its clients first.
            self.process = subprocess.Popen(
                [*java, "kafka.Kafka", properties], stdout=output, stderr=output, start_new_session=True
            )
        try:
            deadline = time.monotonic() + _START_SECONDS
            while not self._listening():
                if self.process.poll() is not None or time.monotonic() > deadline:
                    raise self._failure("did not start")
                time.sleep(0.1)
        except BaseException:
            self.process.kill()
            raise

    def stop(self) -> None:
        self.process.terminate()
        try:
            self.process.wait(30)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()

    def _listening(self) -> bool:
        with socket.socket() as probe:
            return probe.connect_ex((HOST, self.port)) == 0

    def _failure(self, what: str) -> FoldstreamError:
        ending = "\n".join(self.log_file.read_text(errors="replace").splitlines()[-12:])
        return FoldstreamError(f"Kafka {what}. {self.log_file} ends:\n{ending}")

    def _write_properties(self) -> str:
        controller = f"{HOST}:{free_port()}"
        settings: dict[str, object] = {
            "process.roles": "broker,controller",
            "node.id": 1,
            "listeners": f"PLAINTEXT://{self.address},CONTROLLER://{controller}",
            "controller.listener.names": "CONTROLLER",
            "controller.quorum.voters": f"1@{controller}",
            "log.dirs": (self.folder / "data")
            .as_posix()
            .encode("unicode_escape")
            .decode()
            .replace("\\x", "\\u00"),
            "num.partitions": 8,
            "offsets.topic.num.partitions": 2,
            "offsets.topic.replication.factor": 1,
            "transaction.state.log.num.partitions": 2,
            "transaction.state.log.replication.factor": 1,
            "transaction.state.log.min.isr": 1,
            "group.initial.rebalance.delay.ms": 0,
            "group.min.session.timeout.ms": 1000,
            # After a crash, the node waits this long for its former self to be forgotten.
            "broker.session.timeout.ms": 4000,
            "broker.heartbeat.interval.ms": 500,
            "log.cleaner.dedupe.buffer.size": 32 << 20,
            **self._settings,
        }
        self.folder.mkdir(parents=True, exist_ok=True)
        path = self.folder / "kafka.properties"
        path.write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
        return str(path)


def _java_command(compiler: list[str]) -> list[str]:
    try:
        java = JavaLocator().locate(min_version=_JAVA)
    except Exception as error:  # Whatever the download raised.
        raise FoldstreamError(
            f"Kafka needs Java {_JAVA} or later. None is on PATH, and a download failed: {error!s:.200}\n"
            "Install it with `apt install default-jre-headless`, `dnf install java-21-openjdk-headless` "
            "or `brew install --cask temurin`."
        ) from None
    cache = platformdirs.user_cache_path("foldstream", ensure_exists=True)
    if not (cache / "kafka").exists():
        log.info("Fetching Apache Kafka into %s. This happens once.", cache)
    try:
        with FileLock(cache / "kafka.lock"):
            jars = jgo.build(f"{KAFKA}+{_LOGGER}", cache_dir=cache / "kafka").all_jars
    except Exception as error:
        raise FoldstreamError(f"Cannot fetch {KAFKA} from Maven Central: {error}") from None
    options = [
        "-Xmx1g",
        "-XX:+UseSerialGC",
        *compiler,
        "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn",
    ]
    return [str(java), *options, "-cp", os.pathsep.join(map(str, jars))]
