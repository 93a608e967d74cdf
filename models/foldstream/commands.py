"""`foldstream predict` and `foldstream evaluate`."""

import sys
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import msgspec
from cyclopts import Parameter

from foldstream.bundle import Bundle, GraphName
from foldstream.classifier import CHUNK, Classifier
from foldstream.dataset import Dataset
from foldstream.devices import DeviceChoice
from foldstream.errors import FoldstreamError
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

    def load(self, bundle: Path) -> Classifier:
        classifier = Classifier(bundle, device=self.device, threads=self.threads, graph=self.graph)
        if self.history:
            earlier = Dataset.read(self.history, classifier.manifest.schema)
            earlier.require_clean()
            answer_all(classifier, earlier, "History")
        return classifier


DEFAULTS = ScoringOptions()


def answer_all(classifier: Classifier, dataset: Dataset, description: str = "Scoring") -> Answers:
    with progress(description, len(dataset.events)) as advance:
        return classifier.answer(dataset.events, advance)


def prediction_lines(classifier: Classifier, dataset: Dataset, answers: Answers) -> Iterator[bytes]:
    """JSON Lines in the file's order, a chunk at a time. A row that was rejected gets its reason."""
    place_of = {position: place for place, position in enumerate(dataset.positions)}
    for start in range(0, len(dataset.records), CHUNK):
        positions = range(start, min(start + CHUNK, len(dataset.records)))
        places = [place_of[position] for position in positions if position in place_of]
        events = [dataset.events[place] for place in places]
        scored = iter(classifier.scorer.predictions(events, answers.take(places)))
        yield msgspec.json.Encoder().encode_lines(
            next(scored) if at in place_of else {"row": at + 1, "error": str(dataset.rejected[at])}
            for at in positions
        )


def predict(
    bundle: Path, data: Path, /, *, out: Path | None = None, options: ScoringOptions = DEFAULTS
) -> None:
    """Score a file, and write one line of JSON per row, in the file's order.

    Parameters
    ----------
    bundle
        The bundle's folder.
    data
        A CSV, TSV, JSON Lines or Parquet file, gzipped or not.
    out
        Write here, and not to standard output.
    """
    if out and out.exists() and any(out.samefile(path) for path in (data, options.history) if path):
        raise FoldstreamError(f"--out {out} would overwrite an input file.")
    if out and not out.parent.is_dir():
        raise FoldstreamError(f"--out {out}: there is no folder {out.parent}.")
    dataset = Dataset.read(data, Bundle.open(bundle).manifest.schema)
    classifier = options.load(bundle)
    answers = answer_all(classifier, dataset)
    with out.open("wb") if out else nullcontext(sys.stdout.buffer) as file:
        file.writelines(prediction_lines(classifier, dataset, answers))
        file.flush()
    if dataset.rejected:
        first = dataset.problem(*next(iter(dataset.rejected.items())))
        raise FoldstreamError(
            f"{len(dataset.rejected)} of {len(dataset.records)} rows could not be scored, "
            f'and their lines hold an "error". The first: {first}'
        )


def evaluate(
    bundle: Path,
    data: Path,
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
    data
        A file with the bundle's columns and labels.
    as_json
        Print JSON, with figures for each class.
    """
    manifest = Bundle.open(bundle).manifest
    dataset = Dataset.read(data, manifest.schema, [target.name for target in manifest.targets])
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
