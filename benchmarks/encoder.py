"""The same checkpoint, texts and cores through foldstream and through its peers."""

import random
import statistics
import zlib
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import cyclopts
import numpy as np

from benchmarks.engines import CLASSIFIER, CUDA_PEERS, FULL_DEPTH, KAFKA, PEERS, PLAIN, PREDICT, Engine, Run
from benchmarks.peers import Setup
from foldstream.arrays import Ints
from foldstream.bundle import Bundle
from foldstream.dataset import Dataset
from foldstream.quality import confusion, macro_f1
from foldstream.schema import Record

_BATCH_SIZES = {"cpu": (1, 4, 8, 16, 32, 64), "cuda": (32, 128, 512)}
_REFERENCE = "optimum"


def _labels(engine: Engine, records: Sequence[Record], texts: Sequence[str], size: int) -> Ints:
    """A peer's are kept in the cache, since a whole file takes the slow ones many minutes."""
    path = engine.setup.cache / f"{engine.name} {engine.setup.device} {zlib.crc32(repr(texts).encode())}.npy"
    if engine.name not in PEERS or not path.exists():
        np.save(path, engine.run(records, texts, size).labels)
    return np.load(path)  # type: ignore[no-any-return]


def _best_size(engine: Engine, texts: Sequence[str]) -> int:
    """Tries every fourth of the timed run's largest batches, so that padding is as it will be there."""
    sizes = _BATCH_SIZES[engine.setup.device]
    batches = [rows for rows, _ in engine.setup.batches()(texts, sizes[-1])]
    trial = [texts[row] for rows in batches[len(batches) > 1 :: 4] for row in rows]
    engine.run([], trial[:16], 8)
    # Twice over, so that one slow moment does not cost a peer its best size.
    runs = [(engine.run([], trial, size), size) for size in sizes * 2]
    # In so short a run, cores that wait for the last large batch would count against it.
    return min(
        (run.cpu_seconds if engine.setup.device == "cpu" else run.seconds, size) for run, size in runs
    )[1]


def main(
    bundle: Path,
    checkpoint: str,
    data: Path,
    *,
    calibration: Path,
    cache: Path,
    cores: tuple[int, ...] = (1, 2),
    texts: int = 1000,
    rounds: int = 3,
    device: str = "cpu",
    only: tuple[str, ...] = (),
    quality: bool = True,
    agreement: bool = False,
) -> None:
    """Prints a Markdown table for each number of cores.

    Parameters
    ----------
    bundle
        Made with `train --checkpoint`, or imported from the checkpoint.
    checkpoint
        The same weights in Hugging Face's format.
    data
        The test file.
    calibration
        Another file, from which OpenVINO calibrates.
    cache
        A folder for this checkpoint's converted models and the peers' labels.
    texts
        How many rows of the test file are timed. Quality is measured on all of them.
    only
        Engines' names, to run just those.
    agreement
        Measure quality as agreement with fp32, for a file without the bundle's labels.
    """
    manifest = Bundle.open(bundle).manifest
    target, draw = manifest.targets[0], random.Random(0)
    labelled = [] if agreement else [target.name]
    dataset = Dataset.read(data, manifest.schema, labelled)
    everything = [dataset.records[at] for at in dataset.positions], [event.text for event in dataset.events]
    timed = sorted(draw.sample(range(len(dataset.events)), min(texts, len(dataset.events))))
    sample = [everything[0][at] for at in timed], [everything[1][at] for at in timed]
    others = draw.sample([event.text for event in Dataset.read(calibration, manifest.schema).events], 300)
    setup = Setup(checkpoint, cache, others, max(cores), device)
    rivals = [name for name in (CUDA_PEERS if device == "cuda" else PEERS) if name in only or not only]
    names = [
        name for name in (PREDICT, CLASSIFIER, FULL_DEPTH, KAFKA, *rivals, PLAIN) if name in only or not only
    ]

    # This first pass also converts the models, so that conversion is no part of any engine's memory.
    labels = {}
    for name in names:
        if name in rivals or (quality and name in (PREDICT, FULL_DEPTH)):
            with Engine(name, bundle, setup) as engine:
                if quality and name != "transformers pipeline":
                    labels[name] = _labels(engine, *everything, _BATCH_SIZES[device][1])
    if labelled:
        truth, picks = dataset.labels(manifest.targets)[:, 0], np.eye(len(target.classes))
        scores = {name: macro_f1(confusion(truth, picks[found])) for name, found in labels.items()}
    else:
        scores = {name: np.mean(found == labels[_REFERENCE]) for name, found in labels.items()}

    for count in cores:
        with ExitStack() as stack:
            engines = [
                stack.enter_context(Engine(name, bundle, replace(setup, cores=count))) for name in names
            ]
            sizes = {
                each.name: _best_size(each, sample[1]) if each.name in rivals else 32 for each in engines
            }
            runs: dict[str, list[Run]] = {name: [] for name in names}
            for engine in engines:
                engine.run(sample[0][:64], sample[1][:64], sizes[engine.name])
            for _ in range(rounds):
                for engine in engines:
                    runs[engine.name].append(engine.run(*sample, sizes[engine.name]))
        rates = {name: len(timed) / statistics.median(run.seconds for run in runs[name]) for name in names}
        fastest = max(rates[name] for name in rivals)
        print(f"\n{count} cores, {len(timed)} texts, median of {rounds}\n")
        measure = "Macro-F1" if labelled else "Agreement"
        print(f"| Engine | Batch | Texts/s | x fastest peer | Texts/CPU-s | {measure} | MB |\n{'|---' * 7}|")
        for name in names:
            batch = sizes[name] if name in (*rivals, PLAIN) else ""
            per_cpu = len(timed) / statistics.median(run.cpu_seconds for run in runs[name])
            score = f"{100 * scores[name]:.1f}" if name in scores else ""
            figures = f"{rates[name]:.1f} | {rates[name] / fastest:.2f} | {per_cpu:.1f} | {score}"
            print(
                f"| {name} | {batch} | {figures} | {max(run.megabytes for run in runs[name]):.0f} |",
                flush=True,
            )


if __name__ == "__main__":
    cyclopts.run(main)
