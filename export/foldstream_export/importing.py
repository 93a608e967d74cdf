"""`import`: a bundle from a classifier that is already fine-tuned."""

import logging
import random
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from msgspec.structs import replace

from foldstream.arrays import Floats
from foldstream.bundle import Bundle
from foldstream.dataset import Dataset
from foldstream.devices import choose_threads
from foldstream.encoder import Encoder
from foldstream.errors import FoldstreamError
from foldstream.exits import take_exits
from foldstream.profile import make_profile
from foldstream.schema import Schema, Target, class_spans
from foldstream_export.distil import fit_exit_heads
from foldstream_export.graphs.writer import CHECKED_TEXTS, write_bundle
from foldstream_export.network import Network
from foldstream_export.thresholds import boldest_exits
from foldstream_export.workspace import workspace

log = logging.getLogger(__name__)
AGREEMENT = 0.99
_FEWEST_TEXTS, _MOST_TEXTS = 300, 6000


def read_sample(path: Path, column: str, encoding: str) -> list[str]:
    dataset = Dataset.read(path, Schema((column,)), encoding=encoding)
    dataset.require_clean()
    texts = list(dict.fromkeys(event.text for event in dataset.events))
    if len(texts) < _FEWEST_TEXTS:
        raise FoldstreamError(f"{path} has {len(texts)} different texts; a sample needs {_FEWEST_TEXTS}.")
    return random.Random(0).sample(texts, min(len(texts), _MOST_TEXTS))


def import_bundle(name: str, out: Path, sample: Sequence[str], max_tokens: int, threads: int | None) -> None:
    threads = choose_threads(threads)
    torch.set_num_threads(threads)
    network = Network.fine_tuned(name, max_tokens, exits=bool(sample))
    names = network.config.id2label
    targets = (Target("label", tuple(str(names[number]) for number in range(len(names)))),)
    if len(set(targets[0].classes)) < len(names):
        raise FoldstreamError(f"{name} gives two classes the same name. Correct id2label in its config.json.")
    choose, fit = sample[: len(sample) // 3], sample[len(sample) // 3 :]
    with workspace(out, "import") as space:
        if network.heads:
            fit_exit_heads(network, network.tokens(fit))
        schema = Schema(("text",), id="id")
        bundle = write_bundle(network, space.bundle, name, schema, targets, choose[:CHECKED_TEXTS], threads)
        if "int8" in bundle.manifest.encoder.graphs:
            bundle = _speed_up(bundle, network, choose, threads)
        if choose:
            events = [schema.event({"text": text}) for text in choose]
            scores = Encoder.load(bundle, "cpu", threads).read(choose).scores
            profile = make_profile(bundle.manifest, events, np.exp(scores))
            bundle = Bundle.seal(bundle.folder, replace(bundle.manifest, profile=profile))
    log.info("Wrote bundle %s to %s.", bundle.manifest.id, out)


def _speed_up(bundle: Bundle, network: Network, texts: Sequence[str], threads: int) -> Bundle:
    """Switches to int8, and to the boldest exits with which the sample's labels still agree with fp32's."""
    spec, spans = replace(bundle.manifest.encoder, cpu_graph="int8"), class_spans(bundle.manifest.targets)
    if texts:
        wanted = network.infer(network.tokens(texts))[0][:, -1].argmax(axis=1)
        logits = Encoder(bundle, "int8", "cpu", threads).logits(texts)

        def agreement(scores: Floats) -> float:
            return float(np.mean(scores.argmax(axis=1) == wanted))

        if (alone := agreement(logits[:, -1])) < AGREEMENT:
            log.warning(
                "int8 agrees with fp32 on only %.1f%% of the sample, so CPUs will run fp32.", 100 * alone
            )
            return bundle
        spec = replace(
            spec, exits=boldest_exits(logits, spec.exits, spans, lambda s: agreement(s) >= AGREEMENT)
        )
        scores, taken = take_exits(logits, spec.exits, spans)
        log.info(
            "On %d sample texts, %.1f%% of labels agree with fp32, after %.1f of %d layers on average.",
            *(
                len(texts),
                100 * agreement(scores),
                np.take(spec.exits.depths, taken).mean(),
                spec.exits.depths[-1],
            ),
        )
    return Bundle.seal(bundle.folder, replace(bundle.manifest, encoder=spec))
