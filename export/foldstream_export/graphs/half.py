"""The CUDA graph: fused attention, in fp16."""

import logging
from typing import Any

import onnx
from onnxruntime.transformers.optimizer import optimize_by_fusion

from foldstream_export.graphs.builder import import_contrib

log = logging.getLogger(__name__)


def fuse_and_halve(model: onnx.ModelProto, config: Any) -> onnx.ModelProto:
    fused = optimize_by_fusion(model, "bert", config.num_attention_heads, config.hidden_size)
    # Fusions match patterns, and miss without a word when an architecture or the exporter differs.
    counts = fused.get_fused_operator_statistics()
    attention = counts["Attention"] + counts["MultiHeadAttention"]
    if attention < config.num_hidden_layers:
        log.warning("Attention was fused in %d of %d layers for CUDA.", attention, config.num_hidden_layers)
    import_contrib(fused.model)
    fused.convert_float_to_float16(keep_io_types=True, use_symbolic_shape_infer=False)
    fused.topological_sort()
    return fused.model  # type: ignore[no-any-return]
