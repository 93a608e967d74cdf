"""Worker processes that can be told to fail at a chosen step."""

import asyncio
import ctypes
import functools
import logging
import multiprocessing
import os
import signal
import time
from dataclasses import replace

from aiokafka import AIOKafkaProducer
from aiokafka.errors import KafkaError

from foldstream.bundle import Bundle
from foldstream.scorer import Scorer
from foldstream_stream.broker import HOST, free_port
from foldstream_stream.committer import Committer
from foldstream_stream.ownership import Ownership
from foldstream_stream.served import Model, Served
from foldstream_stream.store import Store
from foldstream_stream.transactions import Transactions
from foldstream_stream.worker import Worker
from tests.encoders import ChecksumModel
from tests.kafka import http, metric

# Forking from a server that has done the imports makes a restart take a moment and not seconds.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload([__name__, "foldstream.stacker"])

COMMIT_STEPS = {
    "after begin": (AIOKafkaProducer, "begin_transaction"),
    "after a send": (AIOKafkaProducer, "send_batch"),
    "after the offsets": (AIOKafkaProducer, "send_offsets_to_transaction"),
    "before the commit": (AIOKafkaProducer, "commit_transaction"),
    "after the commit": (AIOKafkaProducer, "commit_transaction"),
}
TAKEOVER_STEPS = {
    "freeze before the producer starts": (Ownership, "_open"),
    "freeze before the fence": (Ownership, "_fence"),
    "freeze before the claim": (Committer, "commit"),
}
STEPS = [*COMMIT_STEPS, "after the local write", "failed send"]


class WorkerProcess:
    def __init__(self, bundle, settings, log, order="", transactional=True):
        self.port, self.state_dir = free_port(), settings.state_dir
        self._order = CONTEXT.RawArray(ctypes.c_char, 40)
        self.order(order)
        settings = replace(settings, http=f"{HOST}:{self.port}")
        self.process = CONTEXT.Process(target=_main, args=(bundle, settings, log, self._order, transactional))
        self.process.start()

    def order(self, fault):
        self._order.value = fault.encode()

    @property
    def obeyed(self):
        return not self._order.value

    @property
    def ready(self):
        return http(self.port, "/readyz")[0] == 200

    @property
    def predictions(self):
        return metric(self.port, "foldstream_events_total", outcome="prediction")

    def send(self, number):
        if self.process.is_alive():
            os.kill(self.process.pid, number)

    def end(self, number=signal.SIGKILL):
        self.send(number)
        self.process.join(90)
        return self.process.exitcode


def _main(folder, settings, log, order, transactional):
    os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND | os.O_CREAT), 2)
    logging.basicConfig(format="%(asctime)s %(process)d %(message)s", force=True)
    logging.getLogger("foldstream_stream").setLevel(logging.INFO)

    def ordered(fault):
        if order.value != fault.encode():
            return False
        order.value = b""
        return True

    if not transactional:
        _send_outside_transactions(settings)
    _install_faults(ordered)
    bundle = Bundle.open(folder)
    model = ChecksumModel(bundle.manifest)
    read = model.read

    def read_slowly(texts):
        if ordered("slow"):
            time.sleep(2.5 * settings.session_timeout)
        if ordered("hang"):
            time.sleep(600)
        if ordered("raise"):
            raise RuntimeError("injected")
        return read(texts)

    model.read = read_slowly
    Worker(settings, Served(Model(model, Scorer(bundle)))).run()


def _install_faults(ordered):
    def stop_if(fault, number=signal.SIGKILL):
        if ordered(fault):
            os.kill(os.getpid(), number)

    def around(owner, name, fault, number=signal.SIGKILL):
        method = getattr(owner, name)

        @functools.wraps(method)
        async def faulty(*args, **kwargs):
            if "before" in fault:
                stop_if(fault, number)
            result = await method(*args, **kwargs)
            if "after" in fault:
                stop_if(fault, number)
            return result

        setattr(owner, name, faulty)

    for fault, (owner, name) in COMMIT_STEPS.items():
        around(owner, name, fault)
    around(AIOKafkaProducer, "commit_transaction", "freeze before the commit", signal.SIGSTOP)
    for fault, (owner, name) in TAKEOVER_STEPS.items():
        around(owner, name, fault, signal.SIGSTOP)

    write, send_batch = Store.write, AIOKafkaProducer.send_batch

    def faulty_write(*args):
        write(*args)
        stop_if("after the local write")

    async def faulty_send(*args, **kwargs):
        if not ordered("failed send"):
            return await send_batch(*args, **kwargs)
        receipt = asyncio.Future()
        receipt.set_exception(KafkaError("injected"))
        return receipt

    Store.write, AIOKafkaProducer.send_batch = faulty_write, faulty_send


def _send_outside_transactions(settings):
    """The control: the same steps in the same order, but records no longer wait for the commit."""
    start, send = Transactions.start, Transactions._send

    async def start_both(self):
        await start(self)
        self.plain = Transactions.__new__(Transactions)
        self.plain._producer = AIOKafkaProducer(**settings.client_options(), max_batch_size=1_000_000)
        await self.plain._producer.start()

    Transactions.start = start_both
    Transactions._send = lambda self, *args: send(self.plain, *args)
