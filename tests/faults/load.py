"""Input as awkward as real producers make it."""

import json
import random
import threading
import time

from confluent_kafka import KafkaException

from foldstream_stream import synthetic

CODECS = ("none", "gzip", "snappy", "lz4", "zstd")
# None sends no keys. The others are librdkafka's default and its copy of Java's.
PARTITIONERS = (None, "consistent_random", "murmur2_random")
BAD = {
    "not JSON": b"{oops",
    "not UTF-8": b'{"text": "caf\xe9"}',
    "not an object": b'["text"]',
    "JSON null": b"null",
    "no value": None,
    "no text": b'{"user": "u1"}',
    "text of the wrong type": b'{"text": {"a": 1}}',
    "number of the wrong type": b'{"text": "hi", "followers": "many"}',
    "time of the wrong type": b'{"text": "hi", "time": [1]}',
    "lone surrogate": b'{"text": "\\ud83d"}',
    "NaN": b'{"text": "hi", "followers": NaN}',
    "deep nesting": b'{"text": "hi", "a": ' + b"[" * 100_000 + b"]" * 100_000 + b"}",
}
NEAR_THE_LIMIT = b"x" * (2**20 - 100)
ABORTED = "aborted"


class Load(threading.Thread):
    """Sends `rate` records a second until it has sent `least` and `finish` is called, and at most `most`."""

    def __init__(self, kafka, topic, seed, rate, least, most, users, keyed):
        super().__init__(daemon=True)
        self.kafka, self.topic, self.rate, self.least, self.keyed = kafka, topic, rate, least, keyed
        self.draw, self.posts = random.Random(seed), synthetic.posts(most, seed, users=users)
        self.sent, self.most, self.finishing, self.error = 0, most, False, None
        partitioners = PARTITIONERS[1:2] if keyed else PARTITIONERS
        self.producers = [
            (kafka.producer(compression_type=codec, partitioner=partitioner or "random"), partitioner)
            for codec in CODECS
            for partitioner in partitioners
        ]
        self.upstream = kafka.producer(transactional_id=f"{topic}-upstream")

    def finish(self):
        self.finishing = True
        self.join(1800)
        assert not self.is_alive() and self.error is None, self.error

    def run(self):
        try:
            self.upstream.init_transactions(60)
            self.producers[0][0].produce(self.topic, NEAR_THE_LIMIT)
            size = max(self.rate // 20, 1)
            while self.sent + size <= self.most and not (self.finishing and self.sent >= self.least):
                self._send_some(size)
                time.sleep(0.01 if self.finishing else 0.05)
            assert not any(producer.flush(120) for producer, _ in self.producers)
        except BaseException as error:
            self.error = error

    def _send_some(self, count):
        draw = self.draw
        producer, partitioner = draw.choice(self.producers)
        for _ in range(count):
            post = next(self.posts)
            chance = draw.random()
            if chance < 0.5:
                post["user"] = "u0"
            elif chance < 0.51:
                post["user"] = None
            elif chance < 0.52:
                post["time"] = draw.choice((None, 0, 253_402_300_799_000))
            key = post["user"] if partitioner else None
            for _ in range(2 if draw.random() < 0.01 else 1):  # An upstream retry.
                producer.produce(self.topic, json.dumps(post), key)
        producer.produce(self.topic, draw.choice(list(BAD.values())))
        producer.poll(0)
        self.sent += count
        if draw.random() < 0.05:
            self._abort_some()

    def _abort_some(self):
        self.upstream.begin_transaction()
        for user in ("u0", "u1", "u2"):
            self.upstream.produce(self.topic, json.dumps({"id": ABORTED, "user": user, "text": "no"}), user)
        self.upstream.flush(60)
        for _ in range(5):
            try:
                return self.upstream.abort_transaction(60)
            except KafkaException as error:
                if not error.args[0].retriable():
                    raise
