"""The kinds of text model. A new kind is one module with a `Trainer`, and its name in `_MODULES`."""

import importlib
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Protocol

from foldstream.errors import FoldstreamError
from foldstream.manifest import TextSpec
from foldstream.readings import Reading
from foldstream_export.corpus import Corpus
from foldstream_export.draft import Draft
from foldstream_export.recipe import Recipe
from foldstream_export.splits import Splits

_MODULES = {
    "bow": "linear",
    "tfidf": "linear",
    "keywords": "linear",
    "title": "linear",
    "fasttext": "fasttext",
    "rnn": "recurrent",
    "rcnn": "recurrent",
}
# Runs of letters this long, on average, mean a script that is written without spaces.
_UNSPACED = 15


@dataclass(frozen=True)
class Job:
    corpus: Corpus
    splits: Splits
    recipe: Recipe
    threads: int
    checkpoint: Path | None = None


class Trained(NamedTuple):
    spec: TextSpec
    """With all the embedding columns that it can give."""
    out_of_fold: Reading
    """For `splits.fit`, under the serving exit policy."""
    curves: list[list[float]]
    """Macro-F1 by fold and epoch."""


class Trainer(Protocol):
    """Making one does every check that is quick."""

    def train(self, draft: Draft, kept: Path) -> Trained:
        """Writes the model's files into `draft`, and whatever a resumed run could use under `kept`."""


def is_pretrained(name: str) -> bool:
    return name.partition(":")[0] not in _MODULES


def trainer_for(name: str, job: Job) -> Trainer:
    module = importlib.import_module(f"{__name__}.{_MODULES.get(name.partition(':')[0], 'transformer')}")
    return module.Trainer(name, job)  # type: ignore[no-any-return]


def unspaced(job: Job) -> bool:
    texts = job.corpus.all_texts[:2000]
    return sum(map(len, texts)) > _UNSPACED * sum(len(text.split()) for text in texts)


def reads_characters(name: str, job: Job) -> bool:
    """As in `tfidf:characters`. By default, where the texts are written without spaces."""
    if (units := name.partition(":")[2]) not in ("", "words", "characters"):
        raise FoldstreamError(f"--encoder {name}: after the colon, write words or characters.")
    return units == "characters" if units else unspaced(job)
