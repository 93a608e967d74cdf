"""The CPU form of a BERT-shaped network: one graph per exit.

A bucket holds texts of one length, so there is no mask and no padding. Q, K and V are one product, and
the last layer computes only the first token's row. Sums over tokens are written as matrix products,
because ONNX Runtime's reductions change their order of addition with the batch's size.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
import torch

from foldstream_export.families import Family, Layer
from foldstream_export.graphs.builder import CONTRIB, Builder
from foldstream_export.network import Network


def build_stages(network: Network, family: Family) -> Iterator[onnx.ModelProto]:
    config, classifier = network.config, network.classifier
    layers, width = family.layers_of(classifier), config.hidden_size
    states = ["batch", "length", width]
    for number, (start, depth) in enumerate(zip((0, *network.depths), network.depths, strict=False)):
        add, last = Builder("stage"), depth == len(layers)
        attends = number < len(network.heads)
        hidden = "hidden" if start else _embed(add, classifier.base_model.embeddings, family)
        for layer in layers[start:depth]:
            hidden = _layer(
                add, hidden, layer, config.num_attention_heads, first_only=layer is layers[-1] and not attends
            )
        first = _first_token(add, hidden, "embedding")
        outputs = {"logits": ["batch", 1, config.num_labels], "embedding": ["batch", 1, width]}
        if attends:
            logits = _exit_head(add, hidden, network.heads[number].project)
        else:
            pooled = add(family.activation, _dense(add, first, classifier.get_submodule(family.pool)))
            logits = _dense(add, pooled, classifier.get_submodule(family.classify))
        if not last:
            add("Identity", hidden, name="next_hidden")
            outputs["next_hidden"] = states
        add("Identity", logits, name="logits")
        yield add.model({"hidden": states} if start else {"input_ids": states[:2]}, outputs)


def _embed(add: Builder, embeddings: Any, family: Family) -> str:
    # The word table is most of a small encoder's size, and half precision is plenty for it.
    words = add("Gather", embeddings.word_embeddings.weight.half(), "input_ids")
    places = embeddings.position_embeddings.weight
    if types := getattr(embeddings, "token_type_embeddings", None):
        places = places + types.weight[0]
    if family.positions_follow_padding:
        # A literal padding token in a text takes no position.
        counted = add("Not", add("Equal", "input_ids", embeddings.padding_idx))
        counted = add("Cast", counted, to=onnx.TensorProto.INT64)
        positions = add("Add", add("Mul", add("CumSum", counted, 1), counted), embeddings.padding_idx)
        placed = add("Gather", places, positions)
    else:
        placed = add("Slice", places, [0], add("Shape", "input_ids", start=1))
    return _norm(add, add("Cast", words, to=onnx.TensorProto.FLOAT), placed, embeddings.LayerNorm)


def _layer(add: Builder, hidden: str, layer: Layer, heads: int, *, first_only: bool) -> str:
    size = layer.query.out_features // heads

    def by_head(source: str, *parts: Any) -> list[str]:
        split = add("Reshape", _dense(add, source, *parts), [0, 0, len(parts), heads, size])
        stacked = add("Transpose", split, perm=[2, 0, 3, 1, 4])
        return [add("Gather", stacked, place) for place in range(len(parts))]

    if first_only:
        key, value = by_head(hidden, layer.key, layer.value)
        hidden = _first_token(add, hidden)
        (query,) = by_head(hidden, layer.query)
    else:
        query, key, value = by_head(hidden, layer.query, layer.key, layer.value)
    scores = add("FusedMatMul", query, key, transB=1, alpha=size**-0.5, domain=CONTRIB)
    context = add("Transpose", add("MatMul", add("Softmax", scores), value), perm=[0, 2, 1, 3])
    hidden = _norm(
        add, _dense(add, add("Reshape", context, [0, 0, -1]), layer.mix), hidden, layer.attention_norm
    )
    expanded = add("Gelu", _dense(add, hidden, layer.expand), domain=CONTRIB)
    return _norm(add, _dense(add, expanded, layer.contract), hidden, layer.output_norm)


def _exit_head(add: Builder, hidden: str, project: Any) -> str:
    by_class = add("Transpose", _dense(add, hidden, project), perm=[0, 2, 1])
    halves = add("Reshape", by_class, [0, 2, project.out_features // 2, 1, -1])
    attention, votes = add("Softmax", add("Gather", halves, 0, axis=1)), add("Gather", halves, 1, axis=1)
    return add("Reshape", add("FusedMatMul", attention, votes, transB=1, domain=CONTRIB), [0, 1, -1])


def _dense(add: Builder, source: str, *parts: Any) -> str:
    weight, bias = torch.cat([part.weight for part in parts]), torch.cat([part.bias for part in parts])
    return add("Add", add("MatMul", source, np.ascontiguousarray(weight.detach().T)), bias)


def _norm(add: Builder, left: str, right: str, norm: Any) -> str:
    return add("LayerNormalization", add("Add", left, right), norm.weight, norm.bias, epsilon=norm.eps)


def _first_token(add: Builder, hidden: str, name: str | None = None) -> str:
    return add("Gather", hidden, [0], axis=1, name=name)
