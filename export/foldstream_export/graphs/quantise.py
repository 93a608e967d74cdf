"""int8 whose scales are fixed or a token's own. ONNX Runtime's dynamic quantisation takes one scale per
batch, which makes a text's answer depend on its batch mates."""

from collections.abc import Mapping

import numpy as np
import onnx
from onnx import numpy_helper

from foldstream.arrays import Floats, Ints
from foldstream_export.graphs.builder import CONTRIB, Builder, constant_matrices

_ZERO = np.uint8(128)
_ONE = np.float32(1)
# GELU goes no lower than -0.17, so nearly all of the range can be above zero.
_GELU_ZERO, _GELU_LOWEST = np.uint8(15), 0.17


def quantise(model: onnx.ModelProto, narrowest: int, ranges: Mapping[str, float]) -> onnx.ModelProto:
    """Replaces each product with a constant matrix of at least `narrowest` columns. Heads stay in fp32.

    An input whose largest size is in `ranges` gets a fixed scale, and any other a scale per token.
    """
    add, matrices, nodes = Builder("int8"), constant_matrices(model, narrowest), list(model.graph.node)
    vectors = {each.name for each in model.graph.initializer if len(each.dims) == 1}
    biased = {each.input[0]: each for each in nodes if each.op_type == "Add" and each.input[1] in vectors}
    gelus = {each.output[0] for each in nodes if each.op_type == "Gelu"}
    rows: dict[str, tuple[str, str, np.uint8]] = {}
    written: set[str] = set()
    for node in nodes:
        if (matrix := matrices.get(output := node.output[0])) is None:
            add.nodes += [node] * (output not in written)
            continue
        source, (weights, scales) = node.input[0], quantise_weights(numpy_helper.to_array(matrix))
        if source in ranges and output in biased:
            step, with_bias = np.float32(ranges[source] / 127), biased[output]
            inputs = (
                add("QuantizeLinear", source, step, _ZERO),
                weights,
                step,
                scales,
                _ZERO,
                "",
                with_bias.input[1],
            )
            written.add(add("MatMulIntegerToFloat", *inputs, name=with_bias.output[0], domain=CONTRIB))
            continue
        if source not in rows:
            rows[source] = _quantise_rows(add, source, after_gelu=source in gelus)
        activations, steps, zero = rows[source]
        product = add("MatMulIntegerToFloat", activations, weights, _ONE, scales, zero, domain=CONTRIB)
        add("Mul", product, steps, name=output)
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


def _quantise_rows(add: Builder, source: str, *, after_gelu: bool) -> tuple[str, str, np.uint8]:
    zero = _GELU_ZERO if after_gelu else _ZERO
    largest = add("ReduceMax", source if after_gelu else add("Abs", source), [-1])
    smallest_step = np.float32(_GELU_LOWEST / zero if after_gelu else 1e-12)
    steps = add("Max", add("Mul", largest, np.float32(1 / (255 - zero))), smallest_step)
    return add("QuantizeLinear", add("Mul", source, add("Reciprocal", steps)), _ONE, zero), steps, zero
