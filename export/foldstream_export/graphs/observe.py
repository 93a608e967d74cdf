"""What a graph's matrix products are given on sample texts."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort

from foldstream.arrays import Floats
from foldstream_export.graphs.builder import constant_matrices

Tensors = Mapping[str, Any]
Seen = Mapping[str, Floats]
"""By the name of an input: its rows for all the samples."""


def observe(model: onnx.ModelProto, narrowest: int, samples: Sequence[Tensors]) -> tuple[Seen, list[Tensors]]:
    """Inputs of products with matrices of at least `narrowest` columns, and each sample's outputs."""
    matrices, graph = constant_matrices(model, narrowest), model.graph
    readers = (node for node in graph.node if node.output[0] in matrices)
    names = dict.fromkeys(node.input[0] for node in readers)
    watched = onnx.ModelProto()
    watched.CopyFrom(model)
    known = {each.name for each in (*graph.input, *graph.output)}
    watched.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names if name not in known)
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    session = ort.InferenceSession(watched.SerializeToString(), options, providers=["CPUExecutionProvider"])
    outputs = [each.name for each in watched.graph.output]
    feeds = [{each.name: sample[each.name] for each in graph.input} for sample in samples]
    runs = [feed | dict(zip(outputs, session.run(outputs, feed), strict=True)) for feed in feeds]
    seen = {name: np.vstack([run[name].reshape(-1, run[name].shape[-1]) for run in runs]) for name in names}
    return seen, [{each.name: run[each.name] for each in graph.output} for run in runs]
