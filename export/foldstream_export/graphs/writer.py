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
from foldstream_export.graphs.half import fuse_and_halve
from foldstream_export.graphs.observe import Tensors, observe
from foldstream_export.graphs.packed import build_packed
from foldstream_export.graphs.quantise import quantise
from foldstream_export.graphs.reference import export_reference, export_traced
from foldstream_export.graphs.silu import with_silu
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
_SAMPLED_TOKENS = 4096
# The most that a graph's probabilities may differ from torch's, on average.
_TOLERANCE: dict[GraphName, float] = {"fp32": 1e-4, "fp16": 5e-3, "int8": 5e-2}


def write_encoder(
    network: Learner, draft: Draft, base: str, texts: Sequence[str], *, coarse: bool
) -> EncoderSpec:
    """It runs fp32 at full depth. The first few `texts` join the probes in fitting int8 and checking it.

    `coarse` int8 has fixed scales and SiLU. It is a fifth faster, and its logits err by about half more.
    """
    network.to("cpu").eval()
    network.tokenizer.save(str(tokenizer := draft.path("tokenizer.json")))
    enough = np.searchsorted(np.cumsum([len(ids) for ids in network.tokens(texts)]), _SAMPLED_TOKENS)
    texts, spans = [*PROBES, *texts[: int(enough) + 1]], class_spans(draft.targets)
    files = _write_graphs(network, draft, texts, coarse=coarse)
    spec = EncoderSpec(
        id=checksum(files["fp32"][0])[:16],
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
    wanted = np.exp(log_softmax(network.infer(network.tokens(texts))[0], spans))
    graphs: dict[GraphName, Graph] = {}
    for name, stages in files.items():
        graph = Graph(tuple(stage.name for stage in stages), [])
        # The CPU provider runs the fp16 graph too, by casting. A GPU checks it again when it loads it.
        logits = draft.encoder(replace(spec, graphs={name: graph}), name).logits(texts)
        found = np.exp(log_softmax(logits, spans))
        error = np.abs(found - wanted).mean()
        log.info("The %s graph's probabilities are within %.1e of torch's, on average.", name, error)
        if error <= _TOLERANCE[name]:
            graphs[name] = replace(graph, expected=found[: len(PROBES)].round(5).tolist())
        elif name == "fp32":
            raise FoldstreamError(f"{base} does not export to ONNX faithfully. Choose another encoder.")
        else:
            log.warning("That is too far, so the bundle has no %s graph.", name)
            for stage in stages:
                stage.unlink()
    if isinstance(network, Network) and network.family and "fp16" in graphs:
        # No CPU can run this one. A GPU holds it to the fp32 graph's answers when it loads it.
        onnx.save(build_packed(network, network.family), packed := draft.path("packed.onnx"))
        graphs["packed"] = Graph((packed.name,), graphs["fp32"].expected)
    return replace(spec, graphs=graphs)


def _write_graphs(
    network: Learner, draft: Draft, texts: Sequence[str], *, coarse: bool
) -> dict[GraphName, list[Path]]:
    fp32, fp16, int8 = draft.path("fp32.onnx"), draft.path("fp16.onnx"), []
    if not isinstance(network, Network):
        export_traced(network, fp32)
        return {"fp32": [fp32]}
    export_reference(network, fp32)
    reference = onnx.load(fp32)
    stages = build_stages(network, network.family) if network.family else [reference]
    batches = (pad([ids], network.pad_id) for ids in split_windows(network.tokens(texts), network.window)[0])
    samples: list[Tensors] = [{"input_ids": ids, "attention_mask": mask} for ids, mask in batches]
    # An input with one row per text shows too little of its range to fix a scale, and gains no time by it.
    fixing_rows = len(samples) if coarse else math.inf
    for number, stage in enumerate(stages, 1):
        int8.append(draft.path(f"int8-{number}.onnx"))
        seen, outputs = observe(stage, network.width, samples)
        cheaper, seen = with_silu(stage, seen) if coarse else (stage, seen)
        smoothed, seen = smooth(cheaper, network.width, seen)
        samples = [{"hidden": each.get("next_hidden")} for each in outputs]
        onnx.save(quantise(smoothed, network.width, seen, fixing_rows), int8[-1])
    onnx.save(fuse_and_halve(reference, network.config), fp16)
    return {"fp32": [fp32], "fp16": [fp16], "int8": int8}
