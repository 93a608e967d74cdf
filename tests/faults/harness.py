"""Injects faults into a group of workers under load. Each must be got over before the next one comes."""

import random
import shutil
import signal
import time
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from confluent_kafka.admin import NewPartitions

from foldstream_stream.broker import Broker
from foldstream_stream.settings import Settings
from tests.faults.audit import audit
from tests.faults.load import Load
from tests.faults.workers import STEPS, TAKEOVER_STEPS, WorkerProcess
from tests.kafka import Kafka, until

PARTITIONS = 4
# So that recovery always meets a compacted changelog.
COMPACT_OFTEN = {"cleanup.policy": "compact", "segment.ms": "3000", "min.cleanable.dirty.ratio": "0.01"}


class Harness(ExitStack):
    def __init__(self, bundle, folder, seed, *, keyed=False, transactional=True, spare_markers=False):
        super().__init__()
        self.spare_markers = spare_markers
        self.bundle, self.folder, self.seed, self.transactional = bundle, folder, seed, transactional
        self.draw, self.injected, self.workers, self.frozen = random.Random(seed), Counter(), [], []
        self.broker = Broker(folder / "kafka", settings={"log.cleaner.backoff.ms": 1000})
        self.settings = Settings(
            brokers=self.broker.address,
            input_topic="in",
            output_topic="out",
            partitions=PARTITIONS,
            keyed_by_user=keyed,
            session_timeout=2,
        )
        self.faults = {
            "kill -9": self.kill,
            "slow inference": self.slow,
            **{f"fail: {step}": partial(self.fail_at, step) for step in STEPS},
            "freeze at random": partial(self.freeze, None),
            "freeze before the commit": partial(self.freeze, "freeze before the commit"),
            **{step: partial(self.freeze_newcomer, step) for step in TAKEOVER_STEPS},
            "scale 1-3-1": self.scale,
            "rolling restart": self.roll,
            "kill the broker": self.kill_broker,
            "start without a broker": partial(self.kill_broker, restart_worker=True),
            "delete the state": partial(self.spoil_state, shutil.rmtree),
            "corrupt the state": partial(self.spoil_state, self._corrupt),
            "stale state": self.stale_state,
        }
        if not keyed:
            self.faults["add a partition"] = self.add_partition

    def run(self, faults, *, rate, events, users):
        self.enter_context(self.broker)
        self.callback(lambda: [worker.end() for worker in self.workers + self.frozen])
        self.kafka, settings = Kafka(self.broker.address), self.settings
        self.kafka.create(settings.input_topic, PARTITIONS)
        self.kafka.create(settings.changelog_topic, PARTITIONS, COMPACT_OFTEN)
        # No larger than the input's limit, so that a record near that limit has to be cut.
        self.kafka.create(settings.dead_topic, 1)
        most = events + rate * 30 * (len(faults) + 1)
        load = Load(
            self.kafka, settings.input_topic, self.seed, rate, events, most, users, settings.keyed_by_user
        )
        load.start()
        self.callback(setattr, load, "most", 0)
        self.workers.append(self.start(0))
        for name in faults:
            self.settle()
            time.sleep(self.draw.random() * 0.3)
            self.note(name)
            self.faults[name]()
            self.injected[name] += 1
        self.settle()
        load.finish()
        sources = [settings.input_topic, *([] if settings.keyed_by_user else [settings.routed_topic])]
        self.until(lambda: not any(self.kafka.lag(settings.group_id, t) for t in sources), "the backlog", 900)
        assert all(worker.end(signal.SIGTERM) == 0 for worker in self.workers)
        return audit(self.kafka, self.bundle, settings)

    def note(self, text):
        with (self.folder / "workers.log").open("a") as log:
            log.write(f"{time.strftime('%F %T')} == {text}\n")

    def start(self, slot, order=""):
        settings = replace(self.settings, state_dir=self.folder / f"state-{slot}")
        return WorkerProcess(self.bundle, settings, self.folder / "workers.log", order, self.transactional)

    def until(self, condition, what, seconds=90):
        """Meanwhile restarts workers that have ended, as a supervisor would."""

        def supervised():
            for slot, worker in enumerate(self.workers):
                if not worker.process.is_alive():
                    self.workers[slot] = self.start(slot)
            return condition()

        return until(supervised, what, seconds)

    def settle(self):
        self.until(lambda: all(worker.ready for worker in self.workers), "readiness")
        before = {worker: worker.predictions for worker in self.workers}
        self.until(lambda: all(w.predictions > before.get(w, 0) for w in self.workers), "new predictions")

    def kill(self):
        self.workers[0].end()

    def command(self, order):
        """Returns the worker that obeyed. One may end first, on finding state that was corrupted earlier."""
        for _ in range(5):
            worker = self.workers[0]
            worker.order(order)
            until(lambda worker=worker: worker.obeyed or not worker.process.is_alive(), order)
            if worker.obeyed:
                return worker
            self.settle()
        raise AssertionError(f"no worker lived to obey {order!r}")

    def fail_at(self, step):
        worker = self.command(step)
        worker.process.join(60)
        assert worker.process.exitcode

    def slow(self):
        worker = self.command("slow")
        time.sleep(2.5 * self.settings.session_timeout)
        self.settle()
        corrupted = self.injected["corrupt the state"]
        assert self.workers[0] is worker or corrupted, "slowness alone must not end a worker"

    def freeze(self, order):
        zombie = self.command(order) if order else self.workers[0]
        zombie.send(signal.SIGSTOP)
        self.workers[0] = self.start(0)
        exitcode = self._wake(zombie)
        assert exitcode == 1 or not order, "the broker must fence a commit from before the freeze"

    def freeze_newcomer(self, step):
        self._wake(self.start(1, step))

    def _wake(self, zombie):
        """Once its successor is serving. It is then fenced, or else rejoins and is stopped."""
        self.frozen.append(zombie)
        until(lambda: zombie.obeyed, "the freeze")
        time.sleep(self.settings.session_timeout + 0.5)
        self.settle()
        zombie.send(signal.SIGCONT)
        zombie.process.join(1.5)
        self.until(lambda: not zombie.process.is_alive() or zombie.ready, "the woken worker")
        return self.frozen.pop().end(signal.SIGTERM)

    def scale(self):
        self.workers += [self.start(1), self.start(2)]
        self.settle()
        assert self.workers.pop().end(signal.SIGTERM) == 0
        self.workers.pop().end()

    def roll(self):
        self.workers.append(self.start(1))
        for slot in range(2):
            self.settle()
            assert self.workers[slot].end(signal.SIGTERM) == 0
        self.settle()
        assert self.workers.pop().end(signal.SIGTERM) == 0

    def kill_broker(self, restart_worker=False):
        # Killed between deciding a commit and writing its markers, a lone broker may never write them.
        # While the workers are paused it finishes those; transactions that are still open stay open.
        paused = self.workers if self.spare_markers else []
        for worker in paused:
            worker.send(signal.SIGSTOP)
            time.sleep(0.5)
        self.broker.process.kill()
        self.broker.process.wait()
        for worker in paused:
            worker.send(signal.SIGCONT)
        if restart_worker:
            self.workers[0].end()
            self.workers[0] = self.start(0)
            time.sleep(1)
            assert not self.workers[0].ready
        self.broker.start()

    def spoil_state(self, spoil):
        self.workers[0].end()
        spoil(self.workers[0].state_dir)

    def _corrupt(self, folder):
        files = [path for path in sorted(folder.rglob("rows-*/*")) if path.stat().st_size]
        for path in self.draw.sample(files, len(files) // 3):
            with path.open("r+b") as file:
                file.seek(self.draw.randrange(path.stat().st_size))
                file.write(self.draw.randbytes(32))

    def stale_state(self):
        state, copy = self.workers[0].state_dir, self.folder / "stale"
        self.workers[0].end(signal.SIGTERM)
        shutil.copytree(state, copy)
        self.settle()
        self.workers[0].end(signal.SIGTERM)
        shutil.rmtree(state)
        copy.rename(state)

    def add_partition(self):
        topic = self.settings.input_topic
        count = len(self.kafka.partitions(topic)) + 1
        self.kafka.admin.create_partitions([NewPartitions(topic, count)])[topic].result()
        until(lambda: len(self.kafka.partitions(topic)) == count, "the new partition")
        self.kafka.send(
            topic, [{"value": b'{"user": "u1", "text": "in a new partition"}', "partition": count - 1}]
        )
