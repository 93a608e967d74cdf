"""Kafka-to-Kafka latency at a twentieth and at half of capacity, and the pause after a worker is killed."""

import json
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cyclopts
import numpy as np
from confluent_kafka import OFFSET_END, TopicPartition

from benchmarks import traffic
from tests.kafka import until
from tests.serving import Service


def _delays(service: Service, events: Sequence[dict[str, Any]], ids: str, rate: float) -> Any:
    """Seconds from each event's scheduled send until a read_committed consumer has its prediction."""
    kafka, start = service.kafka, time.monotonic() + 1
    consumer, producer = kafka.consumer(), kafka.producer(partitioner="murmur2_random", linger_ms=0)
    consumer.assign(
        [TopicPartition(service.output, each, OFFSET_END) for each in kafka.partitions(service.output)]
    )
    due = {json.loads(event["value"])[ids]: start + number / rate for number, event in enumerate(events)}

    def send() -> None:
        for event, moment in zip(events, due.values(), strict=True):
            time.sleep(max(moment - time.monotonic(), 0))
            producer.produce(service.input, **event)
            producer.poll(0)
        producer.flush(60)

    threading.Thread(target=send).start()
    delays = []
    while len(delays) < len(events):
        message = consumer.poll(60)
        assert message and not message.error()
        delays.append(time.monotonic() - due[json.loads(message.value())["id"]])
    consumer.close()
    return np.array(delays)


def main(bundle: Path, data: Path, *, seconds: int = 30, warm_up: int = 180, threads: int = 1) -> None:
    """The broker, the sender and the reader share the machine with the worker."""
    from foldstream.bundle import Bundle

    ids = str(Bundle.open(bundle).manifest.schema.id)
    sent = 0

    def take(count: float) -> list[dict[str, Any]]:
        nonlocal sent
        sent += int(count)
        return list(traffic.events(bundle, data, int(count), 100_000, sent - int(count)))

    with traffic.cluster([0, 1], optimising=True) as (kafka, folder):
        # A broker in service has long since compiled its hot code.
        with Service(kafka, folder) as service:
            service.start(bundle, f"--threads={threads}")
            _delays(service, take(100 * warm_up), ids, 100)
        print("The broker is warm.", flush=True)
        for mode in (["--keyed-by-user"], []):
            with Service(kafka, folder) as service:
                service.start(bundle, *mode, f"--threads={threads}")
                _delays(service, take(500), ids, 100)
                capacity = 4000 / _delays(service, take(4000), ids, 1e9).max()
                print(f"{'Keyed' if mode else 'Routed'}: capacity {capacity:.0f}/s")
                for rate in (capacity / 20, capacity / 2):
                    delays = 1000 * _delays(service, take(seconds * rate), ids, rate)
                    median, p99 = np.percentile(delays, [50, 99])
                    print(f"  At {rate:.0f}/s: median {median:.0f} ms, p99 {p99:.0f} ms", flush=True)
                if not mode:
                    victim = service.process
                    service.start(bundle, f"--threads={threads}")
                    until(
                        lambda service=service: service.metric("foldstream_partitions") == 8, "a fair share"
                    )
                    threading.Timer(3, victim.kill).start()
                    longest = _delays(service, take(50 * 20), ids, 50).max()
                    print(f"One of two workers killed: the longest wait was {longest:.1f} s")


if __name__ == "__main__":
    cyclopts.run(main)
