"""Runs texts through a bundle's ONNX graph, bucket by bucket and stage by stage."""

import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from foldstream.arrays import Floats, Ints
from foldstream.bundle import Bundle
from foldstream.devices import Device
from foldstream.errors import FoldstreamError
from foldstream.exits import exit_scores, log_softmax, settled
from foldstream.manifest import EncoderSpec, GraphName
from foldstream.readings import Reading
from foldstream.schema import class_spans
from foldstream.sessions import Session
from foldstream.tokens import buckets, pad, split_windows, tokenise

log = logging.getLogger(__name__)

# On CPU a bucket's activations should stay in the core's cache; a GPU wants to be filled.
TOKEN_BUDGET = {"cpu": 512, "cuda": 32_768}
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
        # On a GPU a second thread prepares and copies one bucket while the other runs.
        self._pool = ThreadPoolExecutor(threads if device == "cpu" else 2, "encoder")
        files: list[Path] = list(self._pool.map(bundle.file, spec.graphs[graph].stages))
        self._stages = [Session(file, device) for file in files]

    @classmethod
    def load(
        cls, bundle: Bundle, spec: EncoderSpec, device: Device, threads: int, graph: GraphName | None = None
    ) -> "Encoder":
        """The best graph for the device that passes the bundle's probes on it."""
        best: GraphName = "fp16" if device == "cuda" else spec.cpu_graph
        choices: list[GraphName] = [graph] if graph else [best, "fp32"]
        for name in dict.fromkeys(choices):
            if name not in spec.graphs:
                continue
            encoder = cls(bundle, spec, name, device, threads)
            error = np.abs(encoder.probe() - spec.graphs[name].expected).mean()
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
        groups = self._buckets(tokens)
        run = self._pool.map if len(groups) > 1 else map
        list(run(lambda bucket: self._read_bucket(tokens, bucket, reading), groups))
        return reading

    def logits(self, texts: Sequence[str]) -> Floats:
        """Raw logits by text, exit and class, with no text leaving early."""
        tokens, _ = tokenise(self._tokenizer, texts, self.spec.window_tokens)
        logits = np.empty((len(texts), len(self.spec.exits.depths), self._spans[-1].stop), np.float32)

        def run(bucket: list[int]) -> None:
            (tensors, counts), parts = self._inputs(tokens, bucket), []
            for stage in self._stages:
                outputs = stage.run(tensors)
                tensors = {"hidden": outputs.get("next_hidden")}  # type: ignore[dict-item]
                parts.append(outputs["logits"])
            logits[bucket] = _by_text(np.concatenate(parts, axis=1), counts)

        list(self._pool.map(run, self._buckets(tokens)))
        return logits

    def probe(self) -> Floats:
        return np.exp(log_softmax(self.logits(self.spec.probes), self._spans))

    def _buckets(self, tokens: list[list[int]]) -> list[list[int]]:
        lengths = [len(ids) for ids in tokens]
        return list(buckets(lengths, TOKEN_BUDGET[self.device], padded=self.device == "cuda"))

    def _inputs(self, tokens: list[list[int]], bucket: list[int]) -> tuple[dict[str, np.ndarray], Ints]:
        windows, counts = split_windows([tokens[position] for position in bucket], self.spec.window_tokens)
        ids, mask = pad(windows, self.spec.pad_id)
        return {"input_ids": ids, "attention_mask": mask}, counts

    def _read_bucket(self, tokens: list[list[int]], bucket: list[int], reading: Reading) -> None:
        exits, columns = self.spec.exits, list(self.spec.embedding_columns)
        (tensors, counts), waiting, first = self._inputs(tokens, bucket), np.array(bucket), 0
        for stage in self._stages:
            outputs = stage.run(tensors)
            scores = exit_scores(_by_text(outputs["logits"], counts), exits, self._spans, first)
            may_leave = settled(scores, exits, self._spans, first)
            leaving = may_leave.any(axis=1)
            hidden = outputs.get("next_hidden")
            if leaving.any():
                rows, taken = waiting[leaving], may_leave[leaving].argmax(axis=1)
                reading.scores[rows] = scores[leaving, taken]
                reading.depth[rows] = np.take(exits.depths, first + taken)
                if columns:
                    first_windows = (counts.cumsum() - counts)[leaving]
                    reading.extras[rows] = outputs["embedding"][first_windows, taken][:, columns]
                if leaving.all():
                    return
                staying = ~leaving
                hidden = outputs["next_hidden"][staying.repeat(counts)]
                waiting, counts = waiting[staying], counts[staying]
            tensors = {"hidden": hidden}  # type: ignore[dict-item]
            first += scores.shape[1]


def _by_text(logits: Floats, counts: Ints) -> Floats:
    """A soft maximum over each text's windows, so that what one window says is not drowned by the others."""
    if len(logits) == len(counts):
        return logits
    pooled = np.logaddexp.reduceat(logits, counts.cumsum() - counts)
    return pooled - np.log(counts, dtype=np.float32)[:, None, None]
