"""int8 with a scale per token. ONNX Runtime's own dynamic quantisation takes one scale per batch,
which makes a text's answer depend on its batch mates."""

import numpy as np
import onnx
from onnx import numpy_helper

from foldstream.arrays import Floats, Ints
from foldstream_export.graphs.builder import CONTRIB, Builder, constant_matrices

_ZERO = np.uint8(128)
_ONE = np.float32(1)


def quantise(model: onnx.ModelProto, narrowest: int) -> onnx.ModelProto:
    """Replaces each product with a constant matrix of at least `narrowest` columns. Heads stay in fp32."""
    add, matrices = Builder("int8"), constant_matrices(model, narrowest)
    rows: dict[str, tuple[str, str]] = {}
    for node in model.graph.node:
        if (matrix := matrices.get(node.output[0])) is None:
            add.nodes.append(node)
            continue
        source = node.input[0]
        if source not in rows:
            rows[source] = _quantise_rows(add, source)
        activations, row_scales = rows[source]
        weights, scales = quantise_weights(numpy_helper.to_array(matrix))
        product = add("MatMulIntegerToFloat", activations, weights, _ONE, scales, _ZERO, domain=CONTRIB)
        add("Mul", product, row_scales, name=node.output[0])
    return add.rewrite(model)


def quantise_weights(matrix: Floats) -> tuple[Ints, Floats]:
    """int8 weights, and a scale per column.

    Without VNNI, x86 adds each pair of neighbouring u8 x s8 products in 16 bits. Keeping every pair of
    weights within 128 rules out saturation, so all CPUs compute the same integers. That costs about half
    a bit, where 7-bit weights would cost a whole one.
    """
    paired = len(matrix) // 2 * 2
    pairs = np.abs(matrix[0:paired:2] + matrix[1:paired:2])
    scales = np.maximum(np.abs(matrix).max(axis=0), pairs.max(axis=0)).clip(1e-12) / 127
    return np.rint(matrix / scales).astype(np.int8), scales.astype(np.float32)


def _quantise_rows(add: Builder, source: str) -> tuple[str, str]:
    largest = add("Max", add("ReduceMax", add("Abs", source), [-1]), np.float32(1e-12))
    scales = add("Mul", largest, np.float32(1 / 127))
    return add("QuantizeLinear", add("Mul", source, add("Reciprocal", scales)), _ONE, _ZERO), scales
