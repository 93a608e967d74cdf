"""Bundles' macro-F1 on a test file, beside their own text model's, and their speed."""

import time
from pathlib import Path

import cyclopts
import numpy as np

from foldstream import Classifier
from foldstream.dataset import Dataset
from foldstream.features import Features
from foldstream.quality import confusion, judged_rows, macro_f1, user_numbers
from foldstream_export.resampling import interval, resampled_macro_f1


def _measure(bundle: Path, data: Path, only: str | None) -> tuple[np.ndarray, float]:
    """For the text model and as shipped: macro-F1, then its resamples, as means over targets."""
    classifier, chunks = Classifier(bundle, threads=1), []
    manifest = classifier.manifest
    dataset = Dataset.read(data, manifest.schema, [target.name for target in manifest.targets])
    started = time.process_time()
    shipped = classifier.answer(dataset.events, lambda _, features: chunks.append(features)).probabilities
    rate = len(shipped) / (time.process_time() - started)
    rows, labels = judged_rows(manifest, dataset.events), dataset.labels(manifest.targets, manifest.level)
    users, found = user_numbers(dataset.events)[rows], []
    for target, truth, span in zip(manifest.targets, labels[rows].T, classifier.scorer.spans, strict=True):
        if only in (None, target.name):
            both = [
                manifest.weighted(each)[rows, span]
                for each in (np.exp(Features.join(chunks).scores), shipped)
            ]
            found.append(
                [[macro_f1(confusion(truth, s)), *resampled_macro_f1(truth, s, users)] for s in both]
            )
    return 100 * np.mean(found, axis=0), rate


def main(data: Path, *bundles: Path, target: str | None = None) -> None:
    """Several bundles are seeds of one recipe, and are averaged."""
    figures, rates = zip(*(_measure(bundle, data, target) for bundle in bundles), strict=True)
    text, shipped = np.mean(figures, axis=0)
    print("Each as shipped:", *(f"{each[1, 0]:.2f}" for each in figures))
    print("| Text model | As shipped | Gain | Texts/CPU-s |\n|---|---|---|---|")
    cells = [
        "{:.1f} ({:.1f} to {:.1f})".format(each[0], *interval(each[1:])) for each in (shipped, shipped - text)
    ]
    print(f"| {text[0]:.1f} | {' | '.join(cells)} | {np.mean(rates):,.0f} |")


if __name__ == "__main__":
    cyclopts.run(main)
