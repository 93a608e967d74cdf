"""Everything that `train` can be told."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from cyclopts import Parameter, validators

from foldstream.devices import DeviceChoice
from foldstream.errors import FoldstreamError
from foldstream.files import UTF_8, Encoding
from foldstream.manifest import Level

DEFAULT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
Positive = Annotated[float, Parameter(validator=validators.Number(gt=0))]
MAX_TOKENS = 2560
Count = Annotated[int, Parameter(validator=validators.Number(gte=1))]


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class Recipe:
    text: tuple[str, ...]
    """The text column. Repeat it to join several."""
    label: tuple[str, ...]
    """The label column. Repeat it to predict several."""
    user: str | None = None
    """The column that names the author, or any entity whose history matters."""
    time: str | None = None
    """The column with the event's time."""
    id: str | None = None
    """The column with the event's id."""
    meta: tuple[str, ...] = ()
    """A numeric, boolean or categorical column for the stacker. Repeat it for several."""
    allow_leak: tuple[str, ...] = ()
    """A metadata column to keep although it seems to give a label away."""
    level: Level = "post"
    """Whether a label belongs to the post or to its user."""
    window: Annotated[int, Parameter(validator=validators.Number(gte=1, lte=100))] = 1
    """Read each post joined with those before it, this many in all. Their text is kept in the user's row."""
    window_days: Positive = 90
    """How long a post stays in the window."""
    encoder: tuple[str, ...] = (DEFAULT_ENCODER,)
    """A hub name or folder, or bow, tfidf, keywords, title, fasttext, rnn or rcnn. Repeat it for several."""
    penalty: Literal["l2", "l1"] = "l2"
    """For bow, tfidf, keywords and title."""
    vectors: Path | None = None
    """Initial word vectors for rnn and rcnn, in word2vec's text format."""
    student: str | None = None
    """A smaller Hugging Face encoder that learns from the encoder's folds, and is served in its place."""
    unlabelled: Path | None = None
    """More texts for the student to learn from."""
    folds: Annotated[int, Parameter(validator=validators.Number(gte=2))] = 3
    """How many folds give the stacker its out-of-fold scores."""
    epochs: Count | None = None
    """The most epochs for a fold. By default 2 to 4 for a pretrained encoder, more for less data."""
    learning_rate: Positive | None = None
    """By default 1e-4 for small encoders and 5e-5 for others."""
    batch_size: Count = 32
    """Texts per training step."""
    max_tokens: Annotated[int, Parameter(validator=validators.Number(gte=8))] = MAX_TOKENS
    """Texts are cut here. Past the encoder's own limit they are read in windows."""
    quality_budget: Annotated[float, Parameter(validator=validators.Number(gte=0))] = 0.5
    """Points of macro-F1 that int8 and early exit may cost together. 0 ships fp32 at full depth."""
    seed: Annotated[int, Parameter(validator=validators.Number(gte=0))] = 0
    """Seeds the splits and the training."""
    device: DeviceChoice = "auto"
    """Where to train. auto takes a GPU if there is one."""
    threads: Count | None = None
    """CPU threads. By default, as many as the CPU quota allows."""
    encoding: Encoding = UTF_8

    def check(self) -> None:
        if not self.user and (self.level == "user" or self.window > 1):
            raise FoldstreamError("--level user and --window need --user, the column that names the user.")
        if self.unlabelled and not self.student:
            raise FoldstreamError("--unlabelled is only for a --student.")
