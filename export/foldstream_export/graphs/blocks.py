"""The parts of a BERT-shaped network that its CPU and CUDA forms share."""

from typing import Any

import numpy as np

from foldstream_export.families import Family, Layer, SiluLayer
from foldstream_export.graphs.builder import CONTRIB, Builder


def embed(add: Builder, embeddings: Any, family: Family) -> str:
    # The word table is most of a small encoder's size, and half precision is plenty for it.
    words = add("Gather", embeddings.word_embeddings.weight.half(), "input_ids")
    places = embeddings.position_embeddings.weight
    if types := getattr(embeddings, "token_type_embeddings", None):
        places = places + types.weight[0]
    if family.positions_follow_padding:
        # A literal padding token in a text takes no position.
        counted = add("Not", add("Equal", "input_ids", embeddings.padding_idx))
        counted = add.cast(counted, np.int64)
        positions = add("Add", add("Mul", add("CumSum", counted, 1), counted), embeddings.padding_idx)
        placed = add("Gather", places, positions)
    else:
        placed = add("Slice", places, [0], add("Shape", "input_ids", start=1))
    return _norm(add, add.cast(words, add.floats), placed, embeddings.LayerNorm)


def after_attention(add: Builder, context: str, hidden: str, layer: Layer) -> str:
    hidden = _norm(add, dense(add, context, layer.mix), hidden, layer.attention_norm)
    expanded = dense(add, hidden, layer.expand)
    if isinstance(layer, SiluLayer):
        expanded = add("QuickGelu", expanded, alpha=1.0, domain=CONTRIB)
    else:
        expanded = add("Gelu", expanded, domain=CONTRIB)
    return _norm(add, dense(add, expanded, layer.contract), hidden, layer.output_norm)


def classify(add: Builder, first: str, classifier: Any, family: Family) -> str:
    pooled = add(family.activation, dense(add, first, classifier.get_submodule(family.pool)))
    return dense(add, pooled, classifier.get_submodule(family.classify))


def attend(add: Builder, projected: str, classes: int, penalty: str | None = None) -> str:
    """An exit head's logits from its projection of each token. `penalty` hides padding."""
    halves = add("Reshape", add("Transpose", projected, perm=[0, 2, 1]), [0, 2, classes, 1, -1])
    scores, votes = (add("Gather", halves, half, axis=1) for half in (0, 1))
    attention = add("Softmax", add("Add", scores, penalty) if penalty else scores)
    return add("Reshape", add("FusedMatMul", attention, votes, transB=1, domain=CONTRIB), [0, 1, -1])


def dense(add: Builder, source: str, linear: Any) -> str:
    return add("Add", add("MatMul", source, linear.weight.T.contiguous()), linear.bias)


def _norm(add: Builder, left: str, right: str, norm: Any) -> str:
    return add("LayerNormalization", add("Add", left, right), norm.weight, norm.bias, epsilon=norm.eps)
