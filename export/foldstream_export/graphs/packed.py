"""The CUDA form without padding: all of a batch's real tokens are the rows of one matrix, in fp16."""

import numpy as np
import onnx
import torch

from foldstream_export.families import Family
from foldstream_export.graphs.blocks import after_attention, attend, classify, dense, embed
from foldstream_export.graphs.builder import CONTRIB, Builder
from foldstream_export.network import Network


def build_packed(network: Network, family: Family) -> onnx.ModelProto:
    add, classifier = Builder("packed", np.float16), network.classifier
    lengths = add.cast(add("ReduceSum", "attention_mask", [1], keepdims=0), np.int32)
    hidden = add(
        "RemovePadding", embed(add, classifier.base_model.embeddings, family), lengths, domain=CONTRIB
    )
    add.nodes[-1].output.extend(["offsets", "bounds", "longest"])
    starts = add("Slice", "bounds", [0], [-1])
    penalty = add(
        "Unsqueeze", add.cast(add("Mul", add("Sub", "attention_mask", 1), 10_000), np.float16), [1, 2]
    )
    heads, logits, embeddings = dict(zip(network.depths, network.heads, strict=False)), [], []
    for depth, layer in enumerate(family.layers_of(classifier), 1):
        qkv = layer.query, layer.key, layer.value
        weight = torch.cat([part.weight for part in qkv]).T.contiguous()
        inputs = hidden, weight, torch.cat([part.bias for part in qkv]), "offsets", "bounds"
        context = add(
            "PackedAttention", *inputs, num_heads=network.config.num_attention_heads, domain=CONTRIB
        )
        hidden = after_attention(add, context, hidden, layer)
        if depth not in network.depths:
            continue
        embeddings.append(first := add("Unsqueeze", add("Gather", hidden, starts), [1]))
        if depth in heads:
            projected = add(
                "RestorePadding", dense(add, hidden, heads[depth].project), "offsets", domain=CONTRIB
            )
            logits.append(attend(add, projected, network.classes, penalty))
        else:
            logits.append(classify(add, first, classifier, family))
    for name, parts in (("logits", logits), ("embedding", embeddings)):
        add.cast(add("Concat", *parts, axis=1), np.float32, name)
    exits, tokens = len(network.depths), ["batch", "length"]
    return add.model(
        {"input_ids": tokens, "attention_mask": tokens},
        {"logits": ["batch", exits, network.classes], "embedding": ["batch", exits, network.width]},
    )
