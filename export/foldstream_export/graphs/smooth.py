"""Moves part of each outlier channel's size from the activations into the weights, before quantising.

A few channels of a BERT layer's input are tens of times larger than the rest, and would use up a token's
whole int8 range. They are the same channels for any text, so a few texts find them.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from onnx import numpy_helper

from foldstream.arrays import Floats
from foldstream_export.graphs.builder import Builder, constant_matrices

Tensors = Mapping[str, Any]


def smooth(
    model: onnx.ModelProto, width: int, samples: Sequence[Tensors]
) -> tuple[onnx.ModelProto, dict[str, float], list[Tensors]]:
    """An equal model, the largest size of each scaled input, and the outputs for the samples.

    Only inputs of the encoder's own width are scaled.
    """
    matrices = {output: m for output, m in constant_matrices(model, width).items() if m.dims[0] == width}
    readers = defaultdict(list)
    for node in model.graph.node:
        if node.output[0] in matrices:
            readers[node.input[0]].append(numpy_helper.to_array(matrices[node.output[0]]))
    observed = _observe(model, list(readers), samples)

    add = Builder("smooth")
    scaled: dict[str, tuple[str, Floats]] = {}
    ranges = {}
    for node in model.graph.node:
        if node.output[0] not in matrices:
            add.nodes.append(node)
            continue
        source = node.input[0]
        if source not in scaled:
            largest = np.abs(np.concatenate([each[source].reshape(-1, width) for each in observed])).max(
                axis=0
            )
            # A channel that is quiet on a few texts may not be on others, so none counts as below the median.
            largest = np.maximum(largest, max(np.median(largest), 1e-6))
            scales = np.sqrt(largest / np.linalg.norm(np.hstack(readers[source]), axis=1).clip(1e-3))
            scaled[source] = add("Mul", source, 1 / scales), scales
            ranges[scaled[source][0]] = float((largest / scales).max())
        shrunk, scales = scaled[source]
        add(
            "MatMul",
            shrunk,
            numpy_helper.to_array(matrices[node.output[0]]) * scales[:, None],
            name=node.output[0],
        )
    return add.rewrite(model), ranges, observed


def _observe(model: onnx.ModelProto, names: Sequence[str], samples: Sequence[Tensors]) -> list[Tensors]:
    watched = onnx.ModelProto()
    watched.CopyFrom(model)
    known = {each.name for each in (*model.graph.input, *model.graph.output)}
    watched.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names if name not in known)
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    session = ort.InferenceSession(watched.SerializeToString(), options, providers=["CPUExecutionProvider"])
    outputs = [each.name for each in watched.graph.output]
    feeds = [{each.name: sample[each.name] for each in model.graph.input} for sample in samples]
    return [feed | dict(zip(outputs, session.run(outputs, feed), strict=True)) for feed in feeds]
