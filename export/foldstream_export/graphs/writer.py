"""Writes a network's tokenizer and graphs as a bundle, and checks each graph against torch."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
from msgspec.structs import replace

from foldstream.bundle import TOKENIZER, Bundle, EncoderSpec, Exits, Graph, GraphName, Manifest, checksum
from foldstream.encoder import Encoder
from foldstream.errors import FoldstreamError
from foldstream.exits import log_softmax
from foldstream.schema import Schema, Target, class_spans
from foldstream.tokens import pad
from foldstream_export.graphs.half import fuse_and_halve
from foldstream_export.graphs.quantise import quantise
from foldstream_export.graphs.reference import export_reference
from foldstream_export.graphs.smooth import Tensors, smooth
from foldstream_export.graphs.stages import build_stages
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
CHECKED_TEXTS = 64
# The most that a graph's probabilities may differ from torch's, on average.
_TOLERANCE: dict[GraphName, float] = {"fp32": 1e-4, "fp16": 5e-3, "int8": 5e-2}


def write_bundle(
    network: Network,
    folder: Path,
    base: str,
    schema: Schema,
    targets: tuple[Target, ...],
    texts: Sequence[str],
    threads: int,
) -> Bundle:
    """A bundle that runs fp32 at full depth. `texts` join the probes in the check against torch."""
    network.to("cpu").eval()
    network.tokenizer.save(str(folder / TOKENIZER))
    files = _write_graphs(network, folder)
    spec = EncoderSpec(
        id=checksum(folder / files["fp32"][0])[:16],
        base=Path(base).name if Path(base).exists() else base,
        pad_id=network.pad_id,
        exits=Exits(network.depths, (1.0,) * len(network.depths)),
        probes=PROBES,
        graphs={name: Graph(stages, []) for name, stages in files.items()},
        cpu_graph="fp32",
    )
    draft = Bundle.seal(folder, Manifest(schema=schema, targets=targets, encoder=spec))

    texts, spans = [*PROBES, *texts], class_spans(targets)
    wanted = np.exp(log_softmax(network.infer(network.tokens(texts))[0], spans))
    graphs: dict[GraphName, Graph] = {}
    for name, stages in files.items():
        # The CPU provider runs the fp16 graph too, by casting. A GPU checks it again when it loads it.
        found = np.exp(log_softmax(Encoder(draft, name, "cpu", threads).logits(texts), spans))
        error = np.abs(found - wanted).mean()
        log.info("The %s graph's probabilities are within %.1e of torch's, on average.", name, error)
        if error <= _TOLERANCE[name]:
            graphs[name] = Graph(stages, found[: len(PROBES)].round(5).tolist())
        elif name == "fp32":
            raise FoldstreamError(f"{base} does not export to ONNX faithfully. Choose another encoder.")
        else:
            log.warning("That is too far, so the bundle has no %s graph.", name)
            for stage in stages:
                (folder / stage).unlink()
    return Bundle.seal(folder, replace(draft.manifest, encoder=replace(spec, graphs=graphs)))


def _write_graphs(network: Network, folder: Path) -> dict[GraphName, tuple[str, ...]]:
    export_reference(network, folder / "fp32.onnx")
    reference = onnx.load(folder / "fp32.onnx")
    stages = build_stages(network, network.family) if network.family else [reference]
    names, width = [], network.config.hidden_size
    batches = (pad([ids], network.pad_id) for ids in network.tokens(PROBES))
    samples: list[Tensors] = [{"input_ids": ids, "attention_mask": mask} for ids, mask in batches]
    for number, stage in enumerate(stages, 1):
        names.append(f"int8-{number}.onnx")
        smoothed, outputs = smooth(stage, width, samples)
        samples = [{"hidden": each.get("next_hidden")} for each in outputs]
        onnx.save(quantise(smoothed, width), folder / names[-1])
    onnx.save(fuse_and_halve(reference, network.config), folder / "fp16.onnx")
    return {"fp32": ("fp32.onnx",), "fp16": ("fp16.onnx",), "int8": tuple(names)}
