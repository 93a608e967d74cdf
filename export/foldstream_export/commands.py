"""`foldstream train` and `foldstream import`. torch is imported only once the input has been checked."""

import logging
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from foldstream.devices import choose_threads
from foldstream.extras import require_extra
from foldstream.files import UTF_8, DataPath, Encoding
from foldstream_export.recipe import MAX_TOKENS, Count, Recipe

log = logging.getLogger(__name__)


def train(
    data: DataPath,
    /,
    *,
    out: Path,
    options: Recipe,
    checkpoint: Path | None = None,
    report: Path | None = None,
    learning_curve: bool = False,
    recipe: Annotated[Path | None, Parameter(help="A TOML file with any of these options.")] = None,
) -> None:
    """Make a bundle from a table of labelled posts. Run it again to resume after an interruption.

    Parameters
    ----------
    out
        A new folder for the bundle.
    checkpoint
        A new folder in which to save the fine-tuned encoder too, in Hugging Face's format.
    report
        Where the HTML report goes, with its figures as JSON beside it. By default OUT.report.html.
    learning_curve
        Train again on a quarter, a half and all of the rows, to show in the report what more labels bring.
    """
    require_extra("train")
    from foldstream_export.corpus import Corpus
    from foldstream_export.report.page import check_report
    from foldstream_export.workspace import check_out

    options.check()
    check_out(out)
    if checkpoint:
        check_out(checkpoint)
    check_report(report := report or out.resolve().with_name(f"{out.resolve().name}.report.html"))
    corpus = Corpus.read(data, options)

    from foldstream_export.checks import check_leaks, count_repeats
    from foldstream_export.kinds import Job
    from foldstream_export.splits import Splits
    from foldstream_export.training import train_bundle

    splits = Splits.of(corpus, options.folds, options.seed)
    check_leaks(corpus, options.allow_leak)
    if repeats := count_repeats(corpus, splits):
        log.warning(
            "%d of the %d held-out texts also occur in training, which flatters scores.",
            repeats,
            len(splits.report),
        )
    job = Job(corpus, splits, options, choose_threads(options.threads), checkpoint)
    train_bundle(job, out, report, learning_curve=learning_curve)


def import_(
    model: str,
    /,
    *,
    out: Path,
    sample: Path | None = None,
    text: str = "text",
    encoding: Encoding = UTF_8,
    max_tokens: Count = MAX_TOKENS,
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
        Texts are cut here. Past the encoder's own limit they are read in windows.
    threads
        CPU threads. By default, as many as the CPU quota allows.
    """
    require_extra("train")
    from foldstream_export.importing import import_bundle, read_sample
    from foldstream_export.workspace import check_out

    check_out(out)
    import_bundle(model, out, read_sample(sample, text, encoding) if sample else [], max_tokens, threads)
