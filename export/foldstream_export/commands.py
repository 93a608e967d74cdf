"""`foldstream train` and `foldstream import`. torch is imported only once the input has been checked."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from foldstream.extras import require_extra
from foldstream.files import UTF_8, DataPath, Encoding
from foldstream_export.recipe import Count, Recipe


def train(
    data: DataPath,
    /,
    *,
    out: Path,
    options: Recipe,
    checkpoint: Path | None = None,
    recipe: Annotated[Path | None, Parameter(help="A TOML file with any of these options.")] = None,
) -> None:
    """Make a bundle from a table of labelled posts. Run it again to resume after an interruption.

    Parameters
    ----------
    out
        A new folder for the bundle.
    checkpoint
        A new folder in which to save the fine-tuned encoder too, in Hugging Face's format.
    """
    require_extra("train")
    from foldstream_export.checks import check_leaks, count_repeats
    from foldstream_export.corpus import Corpus
    from foldstream_export.splits import Splits
    from foldstream_export.workspace import check_out

    check_out(out)
    if checkpoint:
        check_out(checkpoint)
    corpus = Corpus.read(data, options)
    splits = Splits.of(corpus, options.folds, options.seed)
    check_leaks(corpus, options.allow_leak)
    count_repeats(corpus, splits)

    from foldstream_export.training import train_bundle

    train_bundle(corpus, splits, options, out, checkpoint)


def import_(
    model: str,
    /,
    *,
    out: Path,
    sample: Path | None = None,
    text: str = "text",
    encoding: Encoding = UTF_8,
    max_tokens: Count = 512,
    threads: Count | None = None,
) -> None:
    """Make a bundle from a fine-tuned Hugging Face classifier. Its events have the fields `id` and `text`.

    Parameters
    ----------
    model
        The classifier's name or folder.
    out
        A new folder for the bundle.
    sample
        A file of typical texts, with no need for labels. From it the bundle learns to leave early.
    text
        The sample's text column.
    max_tokens
        Texts are cut here, or at the encoder's own limit.
    threads
        CPU threads. By default, as many as the CPU quota allows.
    """
    require_extra("train")
    from foldstream_export.importing import import_bundle, read_sample
    from foldstream_export.workspace import check_out

    check_out(out)
    import_bundle(model, out, read_sample(sample, text, encoding) if sample else [], max_tokens, threads)
