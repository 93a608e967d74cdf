"""`import`: a bundle from a classifier that is already fine-tuned."""

import logging
import random
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from msgspec.structs import replace

from foldstream.arrays import Floats
from foldstream.devices import choose_threads
from foldstream.errors import FoldstreamError
from foldstream.exits import take_exits
from foldstream.manifest import EncoderSpec
from foldstream.profile import make_profile
from foldstream.schema import Schema, Target, class_spans
from foldstream_export.corpus import distinct_texts
from foldstream_export.distil import MOST_TEXTS, fit_exit_heads
from foldstream_export.draft import Draft
from foldstream_export.graphs.writer import EncoderWriter
from foldstream_export.network import Network
from foldstream_export.thresholds import boldest_exits
from foldstream_export.workspace import workspace

log = logging.getLogger(__name__)
AGREEMENT = 0.99
_FEWEST_TEXTS = 300


def read_sample(path: Path, column: str, encoding: str) -> list[str]:
    texts = distinct_texts(path, (column,), encoding)
    if len(texts) < _FEWEST_TEXTS:
        raise FoldstreamError(f"{path} has {len(texts)} different texts; a sample needs {_FEWEST_TEXTS}.")
    return random.Random(0).sample(texts, min(len(texts), MOST_TEXTS))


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
            fit_exit_heads(network, network.tokens(fit), epochs=20)
        draft = Draft(space.bundle, Schema(("text",), id="id"), targets, threads)
        spec = EncoderWriter(network, draft, name, fit).with_int8(prices=None)
        if "int8" in spec.graphs:
            spec = _speed_up(spec, draft, network, choose)
        bundle = draft.seal(spec)
        if choose:
            events = [draft.schema.event({"text": text}) for text in choose]
            scores = draft.encoder(spec, spec.cpu_graph).read(choose).scores
            bundle = draft.seal(spec, profile=make_profile(bundle.manifest, events, np.exp(scores)))
    log.info("Wrote bundle %s to %s.", bundle.manifest.id, out)


def _speed_up(spec: EncoderSpec, draft: Draft, network: Network, texts: Sequence[str]) -> EncoderSpec:
    """Switches to int8, and to the boldest exits with which the sample's labels still agree with fp32's."""
    if not texts:
        return replace(spec, cpu_graph="int8")
    spans, logits = class_spans(draft.targets), draft.encoder(spec, "int8").logits(texts)
    wanted = network.infer(network.tokens(texts))[0][:, -1].argmax(axis=1)

    def agreement(scores: Floats) -> float:
        return float(np.mean(scores.argmax(axis=1) == wanted))

    if (alone := agreement(logits[:, -1])) < AGREEMENT:
        log.warning("int8 agrees with fp32 on only %.1f%% of the sample, so CPUs will run fp32.", 100 * alone)
        return spec
    exits = boldest_exits(
        logits,
        spec.exits,
        spans,
        lambda scores: agreement(scores) >= AGREEMENT,
    )
    scores, taken = take_exits(logits, exits, spans)
    log.info(
        "On %d sample texts, %.1f%% of labels agree with fp32, after %.1f of %d layers on average.",
        *(len(texts), 100 * agreement(scores), np.take(exits.depths, taken).mean(), exits.depths[-1]),
    )
    return replace(spec, exits=exits, cpu_graph="int8")
