import pytest

from foldstream_stream import synthetic
from foldstream_stream.broker import Broker
from tests.encoders import run, train_arguments, write_posts
from tests.kafka import Kafka


@pytest.fixture(scope="session")
def bundle(tmp_path_factory):
    """Trained on synthetic posts, with a user, a time, an id and both kinds of metadata."""
    folder = tmp_path_factory.mktemp("trained")
    run(*train_arguments(folder))
    return folder / "bundle"


@pytest.fixture(scope="session")
def posts():
    return list(synthetic.posts(400, seed=1, first=5000))


@pytest.fixture(scope="session")
def posts_file(tmp_path_factory, posts):
    return write_posts(tmp_path_factory.mktemp("posts") / "posts.jsonl", posts)


@pytest.fixture(scope="session")
def kafka(tmp_path_factory):
    with Broker(tmp_path_factory.mktemp("kafka")) as broker:
        yield Kafka(broker.address)
