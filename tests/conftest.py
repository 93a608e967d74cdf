import pytest

from foldstream_stream import synthetic
from foldstream_stream.broker import Broker, free_port
from tests.encoders import run, train_arguments, write_posts
from tests.kafka import Kafka
from tests.secured import Secured
from tests.serving import Service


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
def secured(tmp_path_factory):
    return Secured(tmp_path_factory.mktemp("certificates"))


@pytest.fixture(scope="session")
def kafka(tmp_path_factory, secured):
    port = free_port()
    with Broker(tmp_path_factory.mktemp("kafka"), port, secured.broker_settings(port)) as broker:
        yield Kafka(broker.address)


@pytest.fixture
def service(kafka, tmp_path):
    with Service(kafka, tmp_path) as service:
        yield service
