"""`train`, from the file to the table of held-out scores."""

import ctypes
import logging
import platform
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from foldstream.devices import choose_device, choose_threads
from foldstream.errors import FoldstreamError
from foldstream.quality import summarise
from foldstream.schema import class_spans
from foldstream.terminal import print_table
from foldstream_export.assembly import Assembly
from foldstream_export.checks import check_vocabulary
from foldstream_export.corpus import Corpus
from foldstream_export.finetune import Examples, Schedule
from foldstream_export.folds import FoldTrainer
from foldstream_export.graphs.writer import CHECKED_TEXTS, write_bundle
from foldstream_export.network import Network
from foldstream_export.recipe import Recipe
from foldstream_export.splits import Splits
from foldstream_export.workspace import workspace

log = logging.getLogger(__name__)
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def train_bundle(corpus: Corpus, splits: Splits, recipe: Recipe, out: Path, checkpoint: Path | None) -> None:
    device, threads = choose_device(recipe.device), choose_threads(recipe.threads)
    if device == "cuda" and not torch.cuda.is_available():
        raise FoldstreamError("torch cannot use CUDA. Check the NVIDIA driver, or pass --device cpu.")
    torch.set_num_threads(threads)
    _keep_freed_memory()
    torch.manual_seed(recipe.seed)
    spans = class_spans(corpus.targets)
    network = Network.pretrained(
        recipe.encoder, spans[-1].stop, recipe.max_tokens, exits=recipe.quality_budget > 0
    )
    log.info(
        "Training %s on %s. %d rows fit, %d make choices and %d report.",
        *(recipe.encoder, device, len(splits.fit), len(splits.choose), len(splits.report)),
    )
    examples = Examples(network.tokens([event.text for event in corpus.events]), corpus.labels)
    check_vocabulary(recipe.encoder, network.tokenizer, examples.tokens)
    schedule = _schedule(recipe, network, len(splits.fit))

    with workspace(out, f"{corpus.digest()} {replace(recipe, device='auto', threads=None)}") as space:
        out_of_fold = FoldTrainer(network.to(device), examples, spans, schedule, recipe.seed, space.kept).run(
            splits
        )
        texts = corpus.texts(splits.choose[:CHECKED_TEXTS])
        bundle = write_bundle(
            network, space.bundle, recipe.encoder, corpus.schema, corpus.targets, texts, threads
        )
        assembly = Assembly(bundle, corpus, splits, out_of_fold, recipe, threads)
        assembly.spend_budget()
        assembly.fit_stackers()
        held_out = assembly.finish()
    if checkpoint:
        network.save(
            checkpoint, recipe.encoder, [name for target in corpus.targets for name in target.classes]
        )

    rows = [
        (name, stage, f"{100 * figures['macro_f1']:.1f}", f"{100 * figures['accuracy']:.1f}")
        for stage, scores in held_out.items()
        for name, figures in summarise(corpus.labels[splits.report], scores, corpus.targets).items()
    ]
    rows.sort(key=lambda row: recipe.label.index(row[0]))
    print_table(f"{len(splits.report)} held-out rows", ("Target", "Model", "Macro-F1", "Accuracy"), rows)
    log.info("Wrote bundle %s to %s.", assembly.bundle.manifest.id, out)


def _schedule(recipe: Recipe, network: Network, rows: int) -> Schedule:
    epochs = recipe.epochs or int(np.clip(round(16_000 / rows), 2, 4))
    rate = recipe.learning_rate or (1e-4 if network.config.hidden_size <= 512 else 5e-5)
    return Schedule(epochs, rate, recipe.batch_size)


def _keep_freed_memory() -> None:
    """glibc hands each step's activations back to the kernel, and faulting them in again costs a tenth."""
    if platform.libc_ver()[0] == "glibc":
        for setting in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(setting, 1 << 30)
