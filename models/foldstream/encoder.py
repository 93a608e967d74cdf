"""Runs texts through a bundle's ONNX graph, and lets each leave at its exit."""

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from foldstream.arrays import Floats
from foldstream.bundle import Bundle
from foldstream.devices import Device
from foldstream.errors import FoldstreamError
from foldstream.exits import exit_scores, log_softmax, settled
from foldstream.groups import TOKENS_PER_RUN, Group
from foldstream.manifest import EncoderSpec, GraphName
from foldstream.readings import Reading
from foldstream.schema import class_spans
from foldstream.sessions import Session
from foldstream.tokens import buckets, tokenise

log = logging.getLogger(__name__)

_TOKENS_PER_GROUP = {"cpu": 4096, "cuda": TOKENS_PER_RUN["cuda"]}
# Mean change in probability. Other CPUs' rounding stays well below it; saturated int8 products do not.
PROBE_TOLERANCE = 0.02


class Encoder:
    """A graph takes `input_ids` and `attention_mask`. Each of its stages gives `logits` and `embedding`
    by text and exit, and all but the last give `next_hidden`, which the next one takes as `hidden`."""

    def __init__(
        self, bundle: Bundle, spec: EncoderSpec, graph: GraphName, device: Device, threads: int
    ) -> None:
        self.spec, self.device = spec, device
        self.info: dict[str, str] = {"graph": graph, "device": device}
        self._spans = class_spans(bundle.manifest.targets)
        self._tokenizer = Tokenizer.from_file(str(bundle.file(spec.tokenizer)))
        # On a GPU a second thread prepares and copies one group while the other runs.
        self._threads = threads if device == "cpu" else 2
        self._pool = ThreadPoolExecutor(self._threads, "encoder")
        files: list[Path] = list(self._pool.map(bundle.file, spec.graphs[graph].stages))
        self._stages = [Session(file, device) for file in files]

    @classmethod
    def load(
        cls, bundle: Bundle, spec: EncoderSpec, device: Device, threads: int, graph: GraphName | None = None
    ) -> "Encoder":
        """The best graph for the device that passes the bundle's probes on it."""
        best: list[GraphName] = ["packed", "fp16"] if device == "cuda" else [spec.cpu_graph]
        names = [name for name in dict.fromkeys([graph] if graph else [*best, "fp32"]) if name in spec.graphs]
        for name in names:
            try:
                encoder = cls(bundle, spec, name, device, threads)
                error = np.abs(encoder.probe() - spec.graphs[name].expected).mean()
            except Exception as failure:  # Its kernels exist for some GPUs and sizes only.
                if name != "packed":
                    raise
                log.warning("The packed graph does not run on %s: %.200s", device, failure)
                continue
            if error <= PROBE_TOLERANCE:
                return encoder
            log.warning("The %s graph is off by %.3f on its probes on %s; not using it.", name, error, device)
        raise FoldstreamError(f"{bundle.folder} has no {graph or 'ONNX'} graph that works on {device}.")

    def read(self, texts: Sequence[str]) -> Reading:
        tokens, cut = tokenise(self._tokenizer, texts, self.spec.window_tokens)
        reading = Reading(
            np.empty((len(texts), self._spans[-1].stop), np.float32),
            np.empty((len(texts), len(self.spec.embedding_columns)), np.float32),
            np.empty(len(texts), np.int32),
            cut,
        )
        self._each_group(tokens, lambda group: self._read_group(group, reading))
        return reading

    def logits(self, texts: Sequence[str]) -> Floats:
        """Raw logits by text, exit and class, with no text leaving early."""
        logits = np.empty((len(texts), len(self.spec.exits.depths), self._spans[-1].stop), np.float32)

        def run(group: Group) -> None:
            logits[group.places] = np.concatenate([group.run(stage)[0] for stage in self._stages], axis=1)

        self._each_group(tokenise(self._tokenizer, texts, self.spec.window_tokens)[0], run)
        return logits

    def probe(self) -> Floats:
        return np.exp(log_softmax(self.logits(self.spec.probes), self._spans))

    def _each_group(self, tokens: list[list[int]], work: Callable[[Group], None]) -> None:
        lengths = [len(ids) for ids in tokens]
        # Small enough that every thread has some.
        shared = max(sum(lengths) // (2 * self._threads - 1) + 1, TOKENS_PER_RUN[self.device])
        groups = list(buckets(lengths, min(shared, _TOKENS_PER_GROUP[self.device])))
        run = self._pool.map if min(len(groups), self._threads) > 1 else map
        list(run(lambda places: work(Group(tokens, places, self.spec, self.device)), groups))

    def _read_group(self, group: Group, reading: Reading) -> None:
        exits, columns, first = self.spec.exits, list(self.spec.embedding_columns), 0
        for stage in self._stages:
            logits, embedding = group.run(stage)
            scores = exit_scores(logits, exits, self._spans, first)
            may_leave = settled(scores, exits, self._spans, first)
            leaving = np.asarray(may_leave.any(axis=1))
            if leaving.any():
                rows, taken = group.places[leaving], may_leave[leaving].argmax(axis=1)
                reading.scores[rows] = scores[leaving, taken]
                reading.depth[rows] = np.take(exits.depths, first + taken)
                if columns:
                    reading.extras[rows] = embedding[leaving, taken][:, columns]
                if leaving.all():
                    return
                group.keep(~leaving)
            first += scores.shape[1]
