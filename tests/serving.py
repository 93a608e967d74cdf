"""Runs the real `foldstream serve` command on topics of its own."""

import json
import os
import shutil
import subprocess
import sys
import uuid
from contextlib import ExitStack

import pytest
from msgspec.structs import replace

from foldstream import Classifier
from foldstream.bundle import Bundle
from foldstream_stream.broker import free_port
from tests.kafka import http, metric, until


def installed(kind):
    """The command. CI names installs outside the checkout: SERVICE has no torch, and TRAINING has."""
    return [os.environ.get(f"FOLDSTREAM_TEST_{kind}", sys.executable), "-m", "foldstream"]


class Service(ExitStack):
    def __init__(self, kafka, folder):
        super().__init__()
        name = uuid.uuid4().hex[:8]
        self.kafka, self.folder = kafka, folder
        self.input, self.output, self.dead = f"{name}-in", f"{name}-out", f"{name}-out-dead"
        self.group = f"foldstream-{self.output}"

    def launch(self, *arguments, env=None):
        self.port, self.log = free_port(), self.folder / f"{uuid.uuid4().hex}.log"
        command = [*installed("SERVICE"), "serve", f"--http=127.0.0.1:{self.port}"]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [*command, *map(str, arguments)], stderr=log, env=os.environ | (env or {})
            )
        self.callback(self.process.wait)
        self.callback(self.process.kill)

    def start(self, bundle, *options, wait=True):
        topics = f"--input-topic={self.input}", f"--output-topic={self.output}"
        state = f"--state-dir={self.folder / 'state'}"
        given = any(str(option).startswith("--brokers") for option in options)
        self.launch(bundle, *([] if given else [f"--brokers={self.kafka.address}"]), *topics, state, *options)
        if wait:
            self.wait_until_ready()

    def wait_until_ready(self):
        until(lambda: http(self.port, "/readyz")[0] == 200 or self.process.poll() is not None, "readiness")
        assert self.process.poll() is None, self.log.read_text()

    def stop(self):
        self.process.terminate()
        assert self.process.wait(60) == 0, self.log.read_text()

    def refusal(self):
        """The log of a worker that ends by itself, with one line of explanation."""
        assert self.process.wait(60) == 1
        assert "Traceback" not in self.log.read_text()
        return self.log.read_text()

    def metric(self, name, **labels):
        return metric(self.port, name, **labels)

    def send(self, posts):
        self.kafka.send(self.input, [{"value": json.dumps(post), "key": post.get("user")} for post in posts])

    def predictions(self, count):
        """By id, without their source."""
        found = [json.loads(message.value()) for message in self.kafka.wait_for(self.output, count)]
        assert len(found) == count
        return {
            each["id"]: {name: value for name, value in each.items() if name != "source"} for each in found
        }

    def rows(self):
        latest = {each.key(): each.value() for each in self.kafka.records(f"{self.group}-rows")}
        return {key.decode() for key, row in latest.items() if row and key.isascii()}


def offline(bundle, posts):
    return {each["id"]: each for each in Classifier(bundle).predict(posts)}


def variant(bundle, folder, encoder_id=None, **schema):
    """Another bundle, as retraining would give."""
    manifest = Bundle.open(bundle).manifest
    models = (replace(manifest.models[0], id=encoder_id or manifest.models[0].id),)
    manifest = replace(manifest, schema=replace(manifest.schema, **schema), models=models, stackers={})
    return Bundle.seal(shutil.copytree(bundle, folder), manifest).folder


def program(name):
    """CI installs these. Elsewhere a test that needs a missing one is skipped."""
    path = shutil.which(name)
    if not path and not os.environ.get("FOLDSTREAM_TEST_PROGRAMS"):
        pytest.skip(f"needs {name}")
    assert path, f"{name} is not installed"
    return path
