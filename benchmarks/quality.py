"""What int8, early exit and the stacker each do to bundles' macro-F1 on a labelled file."""

from pathlib import Path

import cyclopts
import numpy as np

from foldstream import Classifier
from foldstream.dataset import Dataset
from foldstream.exits import log_softmax
from foldstream.quality import mean_macro_f1

_STAGES = ("fp32", "int8", "int8, exits", "As shipped", "Mean layers")


def _figures(bundle: Path, data: Path) -> list[float]:
    shipped, exact = Classifier(bundle), Classifier(bundle, graph="fp32")
    manifest, spans = shipped.manifest, shipped.scorer.spans
    dataset = Dataset.read(data, manifest.schema, [target.name for target in manifest.targets])
    labels, texts = dataset.labels(manifest.targets), [event.text for event in dataset.events]
    reading = shipped.encoder.read(texts)
    answers, _ = shipped.scorer.step(dataset.events, reading, {})
    deepest = [each.encoder.logits(texts)[:, -1] for each in (exact, shipped)]
    calibrated = [log_softmax(each / shipped.encoder.spec.exits.temperatures[-1], spans) for each in deepest]
    scores = map(manifest.weighted, (*np.exp([*calibrated, reading.scores]), answers.probabilities))
    return [*(100 * mean_macro_f1(labels, each, spans) for each in scores), reading.depth.mean()]


def main(data: Path, *bundles: Path) -> None:
    """The first three columns are the text model alone."""
    rows = {bundle.name: _figures(bundle, data) for bundle in bundles}
    rows["Mean"] = np.mean(list(rows.values()), axis=0).tolist()
    print(f"| Bundle | {' | '.join(_STAGES)} |\n{'|---' * (len(_STAGES) + 1)}|")
    for name, figures in rows.items():
        print(f"| {name} | {' | '.join(f'{figure:.2f}' for figure in figures)} |")


if __name__ == "__main__":
    cyclopts.run(main)
