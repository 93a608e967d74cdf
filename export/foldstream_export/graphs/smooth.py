"""Moves part of each outlier channel's size from the activations into the weights, before quantising.

A few channels of a BERT layer's input are tens of times larger than the rest, and would use up a token's
whole int8 range. They are the same channels for any text, so a few texts find them.
"""

from collections import defaultdict

import numpy as np
import onnx
from onnx import numpy_helper

from foldstream.arrays import Floats
from foldstream_export.graphs.builder import Builder, constant_matrices
from foldstream_export.graphs.observe import Seen

# Weights take more than half, since their rounding errors can be offset and those of activations cannot.
_MOVED = 0.75


def smooth(model: onnx.ModelProto, narrowest: int, width: int, seen: Seen) -> tuple[onnx.ModelProto, Seen]:
    """An equal model, and what its products see. Inputs wider than the encoder are not scaled."""
    matrices = {output: m for output, m in constant_matrices(model, narrowest).items() if m.dims[0] <= width}
    readers = defaultdict(list)
    for node in model.graph.node:
        if node.output[0] in matrices:
            readers[node.input[0]].append(numpy_helper.to_array(matrices[node.output[0]]))

    add, now_seen = Builder("smooth"), dict(seen)
    scaled: dict[str, tuple[str, Floats]] = {}
    for node in model.graph.node:
        if node.output[0] not in matrices:
            add.nodes.append(node)
            continue
        source = node.input[0]
        if source not in scaled:
            scales = _scales(seen[source], np.hstack(readers[source]))
            scaled[source] = add("Mul", source, 1 / scales), scales
            now_seen[scaled[source][0]] = now_seen.pop(source) / scales
        shrunk, scales = scaled[source]
        matrix = numpy_helper.to_array(matrices[node.output[0]])
        add("MatMul", shrunk, matrix * scales[:, None], name=node.output[0])
    return add.rewrite(model), now_seen


def _scales(rows: Floats, matrix: Floats) -> Floats:
    largest = np.abs(rows).max(axis=0)
    # A channel that is quiet on a few texts may not be on others, so none counts as below the median.
    largest = np.maximum(largest, max(np.median(largest), 1e-6))
    scales: Floats = largest**_MOVED / np.linalg.norm(matrix, axis=1).clip(1e-3) ** (1 - _MOVED)
    return scales
