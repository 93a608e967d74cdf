"""int8 whose scales are fixed or a token's own. ONNX Runtime's dynamic quantisation takes one scale per
batch, which makes a text's answer depend on its batch mates."""

from functools import cache, partial

import numpy as np
import onnx
from onnx import numpy_helper

from foldstream_export.graphs.builder import CONTRIB, Builder, constant_matrices
from foldstream_export.graphs.observe import Seen
from foldstream_export.graphs.rounding import round_weights

_ZERO = np.uint8(128)
_ONE = np.float32(1)
# How far below zero GELU and SiLU go. Nearly all of their range can be above it.
_DIPS, _ZERO_AFTER_DIP = {"Gelu": 0.17, "QuickGelu": 0.279}, np.uint8(15)


def quantise(
    model: onnx.ModelProto, narrowest: int, width: int, seen: Seen, fixing_rows: float
) -> onnx.ModelProto:
    """Replaces each product with a constant matrix of at least `narrowest` columns. Heads stay in fp32.

    An input up to `width` wide gets a fixed scale if over `fixing_rows` rows were seen, any other one
    per token.
    """
    add, matrices, nodes = Builder("int8"), constant_matrices(model, narrowest), list(model.graph.node)
    vectors = {each.name for each in model.graph.initializer if len(each.dims) == 1}
    biased = {each.input[0]: each for each in nodes if each.op_type == "Add" and each.input[1] in vectors}
    dips = {each.output[0]: _DIPS[each.op_type] for each in nodes if each.op_type in _DIPS}
    # Q, K and V share their input.
    by_range, by_row = cache(partial(_quantise_range, add, seen)), cache(partial(_quantise_rows, add))
    written: set[str] = set()
    for node in nodes:
        source, output = next(iter(node.input), ""), node.output[0]
        if node.op_type == "Gelu":
            # Its tanh form is a third faster with AVX2, and differs by far less than an int8 step.
            add("FastGelu", source, name=output, domain=CONTRIB)
        elif output in matrices:
            weights, scales = round_weights(numpy_helper.to_array(matrices[output]), seen[source])
            if len(weights) <= width and len(seen[source]) > fixing_rows and output in biased:
                (activations, step), with_bias = by_range(source), biased[output]
                inputs = activations, weights, step, scales, _ZERO, "", with_bias.input[1]
                written.add(add("MatMulIntegerToFloat", *inputs, name=with_bias.output[0], domain=CONTRIB))
            else:
                activations, steps, zero = by_row(source, dips.get(source))
                product = add(
                    "MatMulIntegerToFloat", activations, weights, _ONE, scales, zero, domain=CONTRIB
                )
                add("Mul", product, steps, name=output)
        elif output not in written:
            add.nodes.append(node)
    return add.rewrite(model)


def _quantise_range(add: Builder, seen: Seen, source: str) -> tuple[str, np.float32]:
    step = np.float32(np.abs(seen[source]).max() / 127)
    return add("QuantizeLinear", source, step, _ZERO), step


def _quantise_rows(add: Builder, source: str, dip: float | None) -> tuple[str, str, np.uint8]:
    zero = _ZERO_AFTER_DIP if dip else _ZERO
    largest = add("ReduceMax", source if dip else add("Abs", source), [-1])
    smallest_step = np.float32(dip / zero if dip else 1e-12)
    steps = add("Max", add("Mul", largest, np.float32(1 / (255 - zero))), smallest_step)
    # Scales along the first axis cost nothing extra, where dividing by them would take another pass.
    listed = add("Reshape", steps, [-1])
    zeros = add("Expand", zero, add("Shape", listed))
    rows = add("QuantizeLinear", add("Flatten", source, axis=-1), listed, zeros, axis=0)
    return add("Reshape", rows, add("Shape", source)), steps, zero
