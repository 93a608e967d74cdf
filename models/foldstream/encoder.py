"""Runs texts through a bundle's ONNX graph, bucket by bucket and stage by stage."""

import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from foldstream.arrays import Floats
from foldstream.bundle import TOKENIZER, Bundle, GraphName
from foldstream.devices import Device
from foldstream.errors import FoldstreamError
from foldstream.exits import exit_scores, log_softmax, settled
from foldstream.readings import Reading
from foldstream.schema import class_spans
from foldstream.sessions import Session
from foldstream.tokens import buckets, pad, tokenise

log = logging.getLogger(__name__)

# On CPU a bucket's activations should stay in the core's cache; a GPU wants to be filled.
TOKEN_BUDGET = {"cpu": 512, "cuda": 32_768}
# Mean change in probability. Other CPUs' rounding stays well below it; saturated int8 products do not.
PROBE_TOLERANCE = 0.02


class Encoder:
    """A graph takes `input_ids` and `attention_mask`. Each of its stages gives `logits` and `embedding`
    by text and exit, and all but the last give `next_hidden`, which the next one takes as `hidden`."""

    def __init__(self, bundle: Bundle, graph: GraphName, device: Device, threads: int) -> None:
        self.spec = bundle.manifest.encoder
        self.graph, self.device = graph, device
        self._spans = class_spans(bundle.manifest.targets)
        self._tokenizer = Tokenizer.from_file(str(bundle.file(TOKENIZER)))
        # On a GPU a second thread prepares and copies one bucket while the other runs.
        self._pool = ThreadPoolExecutor(threads if device == "cpu" else 2, "encoder")
        files: list[Path] = list(self._pool.map(bundle.file, self.spec.graphs[graph].stages))
        self._stages = [Session(file, device) for file in files]

    @classmethod
    def load(cls, bundle: Bundle, device: Device, threads: int, graph: GraphName | None = None) -> "Encoder":
        """The best graph for the device that passes the bundle's probes on it."""
        spec = bundle.manifest.encoder
        best: GraphName = "fp16" if device == "cuda" else spec.cpu_graph
        choices: list[GraphName] = [graph] if graph else [best, "fp32"]
        for name in dict.fromkeys(choices):
            if name not in spec.graphs:
                continue
            encoder = cls(bundle, name, device, threads)
            error = np.abs(encoder.probe() - spec.graphs[name].expected).mean()
            if error <= PROBE_TOLERANCE:
                return encoder
            log.warning("The %s graph is off by %.3f on its probes on %s; not using it.", name, error, device)
        raise FoldstreamError(f"{bundle.folder} has no {graph or 'ONNX'} graph that works on {device}.")

    def read(self, texts: Sequence[str]) -> Reading:
        tokens, cut = tokenise(self._tokenizer, texts)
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
        tokens, _ = tokenise(self._tokenizer, texts)
        logits = np.empty((len(texts), len(self.spec.exits.depths), self._spans[-1].stop), np.float32)

        def run(bucket: list[int]) -> None:
            tensors, parts = self._inputs(tokens, bucket), []
            for stage in self._stages:
                outputs = stage.run(tensors)
                tensors = {"hidden": outputs.get("next_hidden")}  # type: ignore[dict-item]
                parts.append(outputs["logits"])
            logits[bucket] = np.concatenate(parts, axis=1)

        list(self._pool.map(run, self._buckets(tokens)))
        return logits

    def probe(self) -> Floats:
        return np.exp(log_softmax(self.logits(self.spec.probes), self._spans))

    def _buckets(self, tokens: list[list[int]]) -> list[list[int]]:
        lengths = [len(ids) for ids in tokens]
        return list(buckets(lengths, TOKEN_BUDGET[self.device], padded=self.device == "cuda"))

    def _inputs(self, tokens: list[list[int]], bucket: list[int]) -> dict[str, np.ndarray]:
        ids, mask = pad([tokens[position] for position in bucket], self.spec.pad_id)
        return {"input_ids": ids, "attention_mask": mask}

    def _read_bucket(self, tokens: list[list[int]], bucket: list[int], reading: Reading) -> None:
        exits, columns = self.spec.exits, list(self.spec.embedding_columns)
        tensors, waiting, first = self._inputs(tokens, bucket), np.array(bucket), 0
        for stage in self._stages:
            outputs = stage.run(tensors)
            scores = exit_scores(outputs["logits"], exits, self._spans, first)
            may_leave = settled(scores, exits, self._spans, first)
            leaving = may_leave.any(axis=1)
            hidden = outputs.get("next_hidden")
            if leaving.any():
                rows, taken = waiting[leaving], may_leave[leaving].argmax(axis=1)
                reading.scores[rows] = scores[leaving, taken]
                reading.depth[rows] = np.take(exits.depths, first + taken)
                if columns:
                    reading.embedding[rows] = outputs["embedding"][leaving, taken][:, columns]
                if leaving.all():
                    return
                waiting, hidden = waiting[~leaving], outputs["next_hidden"][~leaving]
            tensors = {"hidden": hidden}  # type: ignore[dict-item]
            first += scores.shape[1]
