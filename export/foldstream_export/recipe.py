"""Everything that `train` can be told."""

from dataclasses import dataclass
from typing import Annotated

from cyclopts import Parameter, validators

from foldstream.devices import DeviceChoice
from foldstream.files import UTF_8, Encoding

DEFAULT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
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
    encoder: str = DEFAULT_ENCODER
    """A Hugging Face model's name or folder."""
    folds: Annotated[int, Parameter(validator=validators.Number(gte=2))] = 3
    """How many folds give the stacker its out-of-fold scores."""
    epochs: Count | None = None
    """The most epochs for a fold. By default 2 to 4, more for less data."""
    learning_rate: Annotated[float, Parameter(validator=validators.Number(gt=0))] | None = None
    """By default 1e-4 for small encoders and 5e-5 for others."""
    batch_size: Count = 32
    """Texts per training step."""
    max_tokens: Annotated[int, Parameter(validator=validators.Number(gte=8))] = 256
    """Texts are cut here, or at the encoder's own limit."""
    quality_budget: Annotated[float, Parameter(validator=validators.Number(gte=0))] = 0.5
    """Points of macro-F1 that int8 and early exit may cost together. 0 ships fp32 at full depth."""
    seed: Annotated[int, Parameter(validator=validators.Number(gte=0))] = 0
    """Seeds the splits and the training."""
    device: DeviceChoice = "auto"
    """Where to train. auto takes a GPU if there is one."""
    threads: Count | None = None
    """CPU threads. By default, as many as the CPU quota allows."""
    encoding: Encoding = UTF_8
