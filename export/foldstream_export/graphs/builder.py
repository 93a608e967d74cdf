"""Writes ONNX nodes as expressions."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

OPSET = 18
CONTRIB = "com.microsoft"
_IR_VERSION = 10
Shapes = Mapping[str, Sequence[int | str]]


class Builder:
    def __init__(self, prefix: str, floats: type[np.floating[Any]] = np.float32) -> None:
        self.floats = np.dtype(floats)
        """What fp32 constants are stored as."""
        self.nodes: list[onnx.NodeProto] = []
        self.constants: list[onnx.TensorProto] = []
        self._prefix = prefix

    def __call__(self, op: str, *inputs: Any, name: str | None = None, **attributes: Any) -> str:
        """Adds a node and returns its output's name. An input that is no name becomes a constant."""
        names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        output = name or f"{self._prefix}/{op}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, names, [output], **attributes))
        return output

    def cast(self, source: str, kind: Any, name: str | None = None) -> str:
        return self("Cast", source, to=helper.np_dtype_to_tensor_dtype(np.dtype(kind)), name=name)

    def constant(self, value: Any) -> str:
        array = value.detach().numpy() if hasattr(value, "detach") else np.asarray(value)
        array = array.astype(self.floats) if array.dtype == np.float32 else array
        self.constants.append(
            numpy_helper.from_array(array, f"{self._prefix}/constant_{len(self.constants)}")
        )
        return str(self.constants[-1].name)

    def model(self, inputs: Shapes, outputs: Shapes) -> onnx.ModelProto:
        def declare(shapes: Shapes) -> list[onnx.ValueInfoProto]:
            kinds = dict.fromkeys(("input_ids", "attention_mask"), onnx.TensorProto.INT64)
            return [
                helper.make_tensor_value_info(name, kinds.get(name, onnx.TensorProto.FLOAT), shape)
                for name, shape in shapes.items()
            ]

        graph = helper.make_graph(self.nodes, self._prefix, declare(inputs), declare(outputs), self.constants)
        opsets = [helper.make_opsetid("", OPSET), helper.make_opsetid(CONTRIB, 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)

    def rewrite(self, model: onnx.ModelProto) -> onnx.ModelProto:
        """A copy of `model` with these nodes for its own, and without the constants that they do not use."""
        result = onnx.ModelProto()
        result.CopyFrom(model)
        used = {name for node in self.nodes for name in node.input}
        del result.graph.node[:], result.graph.initializer[:]
        result.graph.node.extend(self.nodes)
        result.graph.initializer.extend(
            t for t in (*model.graph.initializer, *self.constants) if t.name in used
        )
        import_contrib(result)
        return result


def constant_matrices(model: onnx.ModelProto, narrowest: int) -> dict[str, onnx.TensorProto]:
    """By its output's name, each product's constant matrix of at least `narrowest` columns."""
    wide = {t.name: t for t in model.graph.initializer if len(t.dims) == 2 and t.dims[1] >= narrowest}
    products = (node for node in model.graph.node if node.op_type == "MatMul")
    return {node.output[0]: wide[node.input[1]] for node in products if node.input[1] in wide}


def import_contrib(model: onnx.ModelProto) -> None:
    if all(opset.domain != CONTRIB for opset in model.opset_import):
        model.opset_import.append(helper.make_opsetid(CONTRIB, 1))
