"""`foldstream predict` and `foldstream evaluate`."""

import sys
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import msgspec
from cyclopts import Parameter

from foldstream.bundle import Bundle, GraphName
from foldstream.classifier import Classifier
from foldstream.dataset import Dataset
from foldstream.devices import DeviceChoice
from foldstream.errors import FoldstreamError
from foldstream.files import UTF_8, DataPath, Encoding
from foldstream.output import as_csv, as_json_lines, in_file_order
from foldstream.quality import summarise
from foldstream.scorer import Answers
from foldstream.terminal import print_table, progress


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class ScoringOptions:
    device: DeviceChoice = "auto"
    """Where the encoder runs. auto takes a GPU if there is one."""
    threads: int | None = None
    """CPU threads. By default, as many as the CPU quota allows."""
    graph: GraphName | None = None
    """Run this graph, and not the bundle's choice for the device."""
    history: Path | None = None
    """Earlier events that warm the users' rows."""
    encoding: Encoding = UTF_8

    def load(self, bundle: Path) -> Classifier:
        classifier = Classifier(bundle, device=self.device, threads=self.threads, graph=self.graph)
        if self.history:
            earlier = Dataset.read(self.history, classifier.manifest.schema, encoding=self.encoding)
            earlier.require_clean()
            answer_all(classifier, earlier, "History")
        return classifier


DEFAULTS = ScoringOptions()


def answer_all(classifier: Classifier, dataset: Dataset, description: str = "Scoring") -> Answers:
    with progress(description, len(dataset.events)) as advance:
        return classifier.answer(dataset.events, advance)


def predict(
    bundle: Path, data: DataPath, /, *, out: Path | None = None, options: ScoringOptions = DEFAULTS
) -> None:
    """Score a file, and write one line of JSON per row, in the file's order.

    Parameters
    ----------
    bundle
        The bundle's folder.
    out
        Write here, and not to standard output. A name that ends in .csv gets CSV.
    """
    if (
        out
        and out.exists()
        and any(out.samefile(path) for path in (data, options.history) if path and path.exists())
    ):
        raise FoldstreamError(f"--out {out} would overwrite an input file.")
    if out and not out.parent.is_dir():
        raise FoldstreamError(f"--out {out}: there is no folder {out.parent}.")
    dataset = Dataset.read(data, Bundle.open(bundle).manifest.schema, encoding=options.encoding)
    classifier = options.load(bundle)
    answers = answer_all(classifier, dataset)
    with out.open("wb") if out else nullcontext(sys.stdout.buffer) as file:
        chunks = in_file_order(classifier.scorer, dataset, answers)
        is_csv = out and out.suffix.lower() == ".csv"
        file.writelines(as_csv(chunks, classifier.manifest) if is_csv else as_json_lines(chunks))
        file.flush()
    if dataset.rejected:
        first = dataset.problem(*next(iter(dataset.rejected.items())))
        raise FoldstreamError(
            f"{len(dataset.rejected)} of {len(dataset.records)} rows could not be scored, "
            f'and their lines hold an "error". The first: {first}'
        )


def evaluate(
    bundle: Path,
    data: DataPath,
    /,
    *,
    as_json: Annotated[bool, Parameter(name="--json")] = False,
    options: ScoringOptions = DEFAULTS,
) -> None:
    """Score a labelled file, and compare the predictions with its labels.

    Parameters
    ----------
    bundle
        The bundle's folder.
    as_json
        Print JSON, with figures for each class.
    """
    manifest = Bundle.open(bundle).manifest
    dataset = Dataset.read(
        data, manifest.schema, [target.name for target in manifest.targets], options.encoding
    )
    dataset.require_clean()
    labels = dataset.labels(manifest.targets)
    summary = summarise(labels, answer_all(options.load(bundle), dataset).probabilities, manifest.targets)
    if as_json:
        print(msgspec.json.encode({"rows": len(labels), "targets": summary}).decode())
        return
    rows = [
        (name, str(scores["rows"]), f"{100 * scores['macro_f1']:.1f}", f"{100 * scores['accuracy']:.1f}")
        for name, scores in summary.items()
    ]
    print_table(data.name, ("Target", "Rows", "Macro-F1", "Accuracy"), rows)
