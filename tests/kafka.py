"""Talks to the broker through librdkafka, so that the product is checked by a client other than its own."""

import time
import urllib.error
import urllib.request

from confluent_kafka import Consumer, KafkaError, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic
from prometheus_client.parser import text_string_to_metric_families

QUIET = {"log_level": 0, "reconnect.backoff.max.ms": 500}


def until(condition, what, seconds=90):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(0.05)
    return result


def http(port, path):
    """Status and body. The status is 0 where nothing answers."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(f"http://127.0.0.1:{port}{path}", timeout=2) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()
    except OSError:
        return 0, ""


def metric(port, name, **labels):
    samples = (
        s for family in text_string_to_metric_families(http(port, "/metrics")[1]) for s in family.samples
    )
    return sum(s.value for s in samples if s.name == name and labels.items() <= s.labels.items())


class Kafka:
    def __init__(self, address):
        self.address = address
        self.options = {"bootstrap.servers": address, **QUIET}
        self.admin = AdminClient(self.options)

    def create(self, topic, partitions, config=None):
        self.admin.create_topics([NewTopic(topic, partitions, 1, config=config or {})])[topic].result()
        until(lambda: len(self.partitions(topic)) == partitions, f"the topic {topic}")

    def partitions(self, topic):
        found = self.admin.list_topics(timeout=60).topics.get(topic)
        return sorted(found.partitions) if found else []

    def producer(self, **options):
        options = {name.replace("_", "."): value for name, value in options.items()}
        return Producer({**self.options, "enable.idempotence": True, "message.max.bytes": 8 << 20, **options})

    def consumer(self, group="reader", **options):
        defaults = {"isolation.level": "read_committed", "enable.auto.commit": False, "fetch.wait.max.ms": 20}
        defaults |= {"fetch.queue.backoff.ms": 10, "auto.offset.reset": "earliest"}
        return Consumer({**self.options, "group.id": group, **defaults, **options})

    def send(self, topic, records, **options):
        """Each record is a value, or the keyword arguments of `produce`."""
        producer = self.producer(**options)
        for record in records:
            while len(producer) > 20_000:
                producer.poll(0.01)
            producer.produce(topic, **(record if isinstance(record, dict) else {"value": record}))
        assert producer.flush(60) == 0

    def records(self, topic):
        """Every committed record; each partition's are in order."""
        consumer, unfinished = self.consumer(**{"enable.partition.eof": True}), set(self.partitions(topic))
        consumer.assign([TopicPartition(topic, partition, 0) for partition in unfinished])
        deadline = time.monotonic() + 600
        try:
            while unfinished:
                assert time.monotonic() < deadline, f"{topic} did not end"
                for message in consumer.consume(1000, 0.02):
                    if not message.error():
                        yield message
                    elif message.error().code() == KafkaError._PARTITION_EOF:
                        unfinished.discard(message.partition())
        finally:
            consumer.close()

    def wait_for(self, topic, count):
        return until(
            lambda: len(found := list(self.records(topic))) >= count and found, f"{count} in {topic}"
        )

    def lag(self, group, topic):
        consumer = self.consumer(group)
        try:
            offsets = consumer.committed([TopicPartition(topic, p) for p in self.partitions(topic)], 60)
            return sum(consumer.get_watermark_offsets(each, 60)[1] - max(each.offset, 0) for each in offsets)
        finally:
            consumer.close()
