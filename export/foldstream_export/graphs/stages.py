"""The CPU form of a BERT-shaped network: one graph per exit.

A bucket holds texts of one length, so there is no mask and no padding. The last layer computes only the
first token's row. Sums over tokens are written as matrix products, because ONNX Runtime's reductions change
their order of addition with the batch's size.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import onnx

from foldstream_export.families import Family, Layer
from foldstream_export.graphs.blocks import after_attention, attend, classify, dense, embed
from foldstream_export.graphs.builder import CONTRIB, Builder
from foldstream_export.network import Network


def build_stages(network: Network, family: Family, layers: Sequence[Layer]) -> Iterator[onnx.ModelProto]:
    config, classifier = network.config, network.classifier
    width = config.hidden_size
    states = ["batch", "length", width]
    for number, (start, depth) in enumerate(zip((0, *network.depths), network.depths, strict=False)):
        add, last = Builder("stage"), depth == len(layers)
        attends = number < len(network.heads)
        hidden = "hidden" if start else embed(add, classifier.base_model.embeddings, family)
        for layer in layers[start:depth]:
            hidden = _layer(
                add, hidden, layer, network.head_size, first_only=layer is layers[-1] and not attends
            )
        first = _first_token(add, hidden, "embedding")
        outputs = {"logits": ["batch", 1, config.num_labels], "embedding": ["batch", 1, width]}
        if attends:
            logits = attend(add, dense(add, hidden, network.heads[number].project), network.classes)
        else:
            logits = classify(add, first, classifier, family)
        if not last:
            add("Identity", hidden, name="next_hidden")
            outputs["next_hidden"] = states
        add("Identity", logits, name="logits")
        yield add.model({"hidden": states} if start else {"input_ids": states[:2]}, outputs)


def _layer(add: Builder, hidden: str, layer: Layer, size: int, *, first_only: bool) -> str:
    heads = layer.query.out_features // size

    def by_head(source: str, part: Any) -> str:
        return add("Reshape", dense(add, source, part), [0, 0, heads, size])

    # With tokens as the first axis, the products of attention read each head in place, without a copy.
    asking = tokens = add("Transpose", hidden, perm=[1, 0, 2])
    if first_only:
        asking, hidden = add("Gather", tokens, [0]), _first_token(add, hidden)
    query, key, value = by_head(asking, layer.query), by_head(tokens, layer.key), by_head(tokens, layer.value)
    product = functools.partial(add, "FusedMatMul", transBatchB=1, domain=CONTRIB)
    scores = product(query, key, transBatchA=1, transB=1, alpha=size**-0.5)
    context = add("Transpose", product(add("Softmax", scores), value), perm=[0, 2, 1, 3])
    return after_attention(add, add("Reshape", context, [0, 0, -1]), hidden, layer)


def _first_token(add: Builder, hidden: str, name: str | None = None) -> str:
    return add("Gather", hidden, [0], axis=1, name=name)
