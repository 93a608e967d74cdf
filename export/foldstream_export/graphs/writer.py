"""Writes a network's tokenizer and graphs into a bundle, and checks each graph against torch."""

import logging
import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
from msgspec.structs import replace

from foldstream.bundle import checksum
from foldstream.errors import FoldstreamError
from foldstream.exits import log_softmax
from foldstream.manifest import EncoderSpec, Exits, Graph, GraphName
from foldstream.schema import class_spans
from foldstream.tokens import pad, split_windows
from foldstream_export.draft import Draft
from foldstream_export.families import Family, Layer
from foldstream_export.graphs.half import fuse_and_halve
from foldstream_export.graphs.observe import Tensors, observe
from foldstream_export.graphs.packed import build_packed
from foldstream_export.graphs.pruning import prune
from foldstream_export.graphs.quantise import quantise
from foldstream_export.graphs.reference import export_reference, export_traced
from foldstream_export.graphs.sensitivity import Sensitivity, measure
from foldstream_export.graphs.smooth import smooth
from foldstream_export.graphs.stages import build_stages
from foldstream_export.learner import Learner
from foldstream_export.network import Network

log = logging.getLogger(__name__)

# Synthetic, so that a bundle holds no user's text.
PROBES = (
    "Thanks!",
    "This is the worst service I have ever had.",
    "@support can I change my order to Tuesday? http://example.com/a1",
    "Loved it 😍 would buy again #happy",
    "The parcel came three days late, the box was torn, and nobody answered the phone.",
    "味道不错 服务一般",
    "Not bad, not great: 3 out of 5.",
    "The committee votes on the bill tomorrow at 10am.",
)
_PRUNING_TOKENS, _ROUNDING_TOKENS, _CHECKED_TOKENS = 32_768, 16_384, 4096
# The most that a graph's probabilities may differ from torch's, on average.
_TOLERANCE: dict[GraphName, float] = {"fp32": 1e-4, "fp16": 5e-3, "int8": 5e-2}


class EncoderWriter:
    def __init__(self, network: Learner, draft: Draft, base: str, texts: Sequence[str]) -> None:
        """Writes all but int8. The first few `texts` join the probes in fitting that, and in the checks."""
        network.to("cpu").eval()
        self._network, self._draft, self._spans = network, draft, class_spans(draft.targets)
        ends = np.cumsum([len(ids) for ids in network.tokens(texts)])
        self._pruning, self._rounding, self._checked = (
            [*PROBES, *texts[: int(ends.searchsorted(most)) + 1]]
            for most in (_PRUNING_TOKENS, _ROUNDING_TOKENS, _CHECKED_TOKENS)
        )
        self._sensitivity: Sensitivity | None = None
        self._wanted = np.exp(log_softmax(network.infer(network.tokens(self._checked))[0], self._spans))
        network.tokenizer.save(str(tokenizer := draft.path("tokenizer.json")))
        fp32 = self._fp32 = draft.path("fp32.onnx")
        if isinstance(network, Network):
            export_reference(network, fp32)
        else:
            export_traced(network, fp32)
        spec = EncoderSpec(
            id=checksum(fp32)[:16],
            base=Path(base).name if Path(base).exists() else base,
            tokenizer=tokenizer.name,
            pad_id=network.pad_id,
            window_tokens=network.window,
            width=network.width,
            exits=Exits(network.depths, (1.0,) * len(network.depths)),
            probes=PROBES,
            graphs={},
            cpu_graph="fp32",
        )
        if not (spec := self._adding(spec, "fp32", [fp32])).graphs:
            raise FoldstreamError(f"{base} does not export to ONNX faithfully. Choose another encoder.")
        self.spec = self._with_cuda(spec, network) if isinstance(network, Network) else spec
        """It runs fp32 at full depth."""
        self.prunes = isinstance(network, Network) and network.family is not None

    def with_int8(self, prices: Sequence[float] | None) -> EncoderSpec:
        """`spec`, and an int8 graph if there can be a faithful one. It overwrites the last call's files.

        `prices` are `prune`'s. None keeps closest to fp32, with GELU and a scale for each token.
        """
        network, files = self._network, []
        if not isinstance(network, Network):
            return self.spec
        family, width = network.family, network.width
        layers = self._layers(network, family, prices) if family else []
        stages = build_stages(network, family, layers) if family else [onnx.load(self._fp32)]
        narrowest = min((layer.query.out_features for layer in layers), default=width)
        batches = (pad([ids], network.pad_id) for ids in self._windows(self._rounding))
        samples: list[Tensors] = [{"input_ids": ids, "attention_mask": mask} for ids, mask in batches]
        # An input with one row per text shows too little of its range to fix a scale, and gains nothing.
        fixing_rows = math.inf if prices is None else len(samples)
        for done, stage in enumerate(stages):
            seen, outputs = observe(stage, narrowest, samples)
            samples = [{"hidden": each.get("next_hidden")} for each in outputs]
            smoothed, seen = smooth(stage, narrowest, width, seen)
            files.append(self._draft.path(f"int8-{done + 1}.onnx"))
            onnx.save(quantise(smoothed, narrowest, width, seen, fixing_rows), files[-1])
        return self._adding(self.spec, "int8", files)

    def _layers(self, network: Network, family: Family, prices: Sequence[float] | None) -> list[Layer]:
        layers = family.layers_of(network.classifier)
        # Unless its head attends, the last layer computes one token's row, and has little to save.
        count = len(layers) - (len(network.heads) < len(network.depths))
        if prices is None or not count:
            return layers
        if self._sensitivity is None:
            self._sensitivity = measure(network, layers[:count], self._windows(self._pruning), self._spans)
        return prune(layers[:count], network.head_size, self._sensitivity, prices[:count]) + layers[count:]

    def _windows(self, texts: Sequence[str]) -> list[list[int]]:
        return split_windows(self._network.tokens(texts), self._network.window)[0]

    def _with_cuda(self, spec: EncoderSpec, network: Network) -> EncoderSpec:
        onnx.save(
            fuse_and_halve(onnx.load(self._fp32), network.config), fp16 := self._draft.path("fp16.onnx")
        )
        # The CPU provider runs the fp16 graph too, by casting. A GPU checks it again when it loads it.
        spec = self._adding(spec, "fp16", [fp16])
        if not network.family or "fp16" not in spec.graphs:
            return spec
        # No CPU can run this one. A GPU holds it to the fp32 graph's answers when it loads it.
        onnx.save(build_packed(network, network.family), packed := self._draft.path("packed.onnx"))
        return replace(
            spec, graphs=spec.graphs | {"packed": Graph((packed.name,), spec.graphs["fp32"].expected)}
        )

    def _adding(self, spec: EncoderSpec, name: GraphName, stages: Sequence[Path]) -> EncoderSpec:
        """With this graph too, if it is close enough to torch."""
        graph = Graph(tuple(stage.name for stage in stages), [])
        logits = self._draft.encoder(replace(spec, graphs={name: graph}), name).logits(self._checked)
        found = np.exp(log_softmax(logits, self._spans))
        error = np.abs(found - self._wanted).mean()
        log.info("The %s graph's probabilities are within %.1e of torch's, on average.", name, error)
        if error <= _TOLERANCE[name]:
            graph = replace(graph, expected=found[: len(PROBES)].round(5).tolist())
            return replace(spec, graphs=spec.graphs | {name: graph})
        log.warning("That is too far, so this %s graph is left out.", name)
        for stage in stages:
            stage.unlink()
        return spec
