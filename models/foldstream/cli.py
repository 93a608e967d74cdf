"""The command root. A subcommand's module is imported only when that subcommand is used."""

import atexit
import gc
import logging
import os
import signal
import sys

from cyclopts import App, Parameter

from foldstream.errors import FoldstreamError
from foldstream.option_sources import settings_from_environment, settings_from_file

COMMANDS = {
    "demo": ("foldstream_stream.demo:demo", "Train on a synthetic feed and serve it on a local Kafka."),
    "train": ("foldstream_export.commands:train", "Make a bundle from a table of labelled posts."),
    "import": ("foldstream_export.commands:import_", "Make a bundle from a fine-tuned classifier."),
    "predict": ("foldstream.commands:predict", "Score a file."),
    "evaluate": ("foldstream.commands:evaluate", "Score a labelled file and compare."),
    "serve": ("foldstream_stream.commands:serve", "Serve a bundle from Kafka to Kafka, exactly once."),
    "kafka": ("foldstream_stream.commands:kafka", "Run a local Apache Kafka on loopback."),
    "feed": ("foldstream_stream.commands:feed", "Send a file's rows to a topic."),
    "tail": ("foldstream_stream.commands:tail", "Print a topic's committed records."),
    "erase": ("foldstream_stream.commands:erase", "Have the workers delete one user's row."),
    "dead-letters": ("foldstream_stream.commands:dead_letters", "List dead letters, or send them again."),
    "compare": (
        "foldstream_stream.commands:compare",
        "Compare a candidate's predictions with the current ones.",
    ),
    "fetch": ("foldstream.fetching:fetch", "Download a bundle and verify it."),
}
PACKAGES = ("foldstream", "foldstream_export", "foldstream_stream")

app = App(
    name="foldstream",
    help="Classify live feeds of tweets or reviews.",
    help_format="plaintext",  # Importing a Markdown renderer slows --help.
    default_parameter=Parameter(negative=()),
    config=[settings_from_environment, settings_from_file],
)
for place, (name, (target, summary)) in enumerate(COMMANDS.items()):
    app.command(target, name=name, help=summary, sort_key=place)


def main() -> None:
    # Collecting during imports and at exit is a third of a short command's time.
    gc.set_threshold(10_000)
    atexit.register(gc.freeze)
    logging.basicConfig(format="%(message)s")
    for package in PACKAGES:
        logging.getLogger(package).setLevel(logging.INFO)
    try:
        app()
    except BrokenPipeError:
        os._exit(128 + signal.SIGPIPE)  # The reader, `head` say, has had enough.
    except (FoldstreamError, OSError) as error:
        sys.exit(f"Error: {error}")
