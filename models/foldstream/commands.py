"""`foldstream predict` and `foldstream evaluate`."""

import pkgutil
import sys
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import msgspec
from cyclopts import Parameter

from foldstream import explanations
from foldstream.bundle import Bundle
from foldstream.classifier import Classifier, Watch
from foldstream.dataset import Dataset
from foldstream.devices import DeviceChoice
from foldstream.errors import FoldstreamError
from foldstream.extras import require_extra
from foldstream.features import Features
from foldstream.files import UTF_8, DataPath, Encoding
from foldstream.manifest import GraphName
from foldstream.output import as_csv, as_json_lines, in_file_order
from foldstream.quality import evaluation
from foldstream.readings import Reading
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


def answer_all(
    classifier: Classifier, dataset: Dataset, description: str = "Scoring", watch: Watch | None = None
) -> Answers:
    with progress(description, len(dataset.events)) as advance:

        def after_chunk(reading: Reading, features: Features) -> None:
            if watch:
                watch(reading, features)
            advance(len(reading.scores))

        return classifier.answer(dataset.events, after_chunk)


def predict(
    bundle: Path,
    data: DataPath,
    /,
    *,
    out: Path | None = None,
    explain: bool = False,
    options: ScoringOptions = DEFAULTS,
) -> None:
    """Score a file, and write one line of JSON per row, in the file's order.

    Parameters
    ----------
    bundle
        The bundle's folder.
    out
        Write here, and not to standard output. A name that ends in .csv gets CSV.
    explain
        Add each prediction's strongest features.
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
    explained: list[dict[str, Any]] = []

    def add_explanations(_: Reading, features: Features) -> None:
        explained.extend(explanations.explain(classifier.scorer, features))

    answers = answer_all(classifier, dataset, watch=add_explanations if explain else None)
    with out.open("wb") if out else nullcontext(sys.stdout.buffer) as file:
        chunks = in_file_order(classifier.scorer, dataset, answers, explained)
        is_csv = out and out.suffix.lower() == ".csv"
        file.writelines(
            as_csv(chunks, classifier.manifest, explained=explain) if is_csv else as_json_lines(chunks)
        )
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
    report: Path | None = None,
    options: ScoringOptions = DEFAULTS,
) -> None:
    """Score a labelled file, and compare the predictions with its labels.

    Parameters
    ----------
    bundle
        The bundle's folder.
    as_json
        Print JSON, with figures for each class.
    report
        Write an HTML report here, and its figures as JSON beside it. This needs the `train` extra.
    """
    if report:
        require_extra("train")
        # Found by name, since scoring must install and run without the training package's libraries.
        reporter = pkgutil.resolve_name("foldstream_export.report.evaluation:Reporter")(report)
    opened = Bundle.open(bundle)
    manifest = opened.manifest
    dataset = Dataset.read(
        data, manifest.schema, [target.name for target in manifest.targets], options.encoding
    )
    dataset.require_clean()
    labels, classifier = dataset.labels(manifest.targets, manifest.level), options.load(bundle)
    probabilities = answer_all(classifier, dataset, watch=reporter.watch if report else None).probabilities
    found = evaluation(manifest, dataset.events, labels, probabilities)
    if as_json:
        print(msgspec.json.encode(found).decode())
    else:
        rows = [
            (name, str(scores["rows"]), f"{100 * scores['macro_f1']:.1f}", f"{100 * scores['accuracy']:.1f}")
            for name, scores in found["targets"].items()
        ]
        print_table(
            data.name, ("Target", "Users" if "users" in found else "Rows", "Macro-F1", "Accuracy"), rows
        )
    if report:
        reporter.write(opened, classifier.scorer, dataset, labels)
