"""The fp32 graph, exported by optimum. Nothing else imports optimum."""

import warnings
from pathlib import Path

import torch
from optimum.exporters.onnx import export
from optimum.exporters.onnx.config import TextEncoderOnnxConfig
from optimum.utils import NormalizedTextConfig

from foldstream_export.graphs.builder import OPSET
from foldstream_export.learner import Learner
from foldstream_export.network import Network

_INPUTS = {name: {0: "batch_size", 1: "sequence_length"} for name in ("input_ids", "attention_mask")}
_OUTPUTS = {name: {0: "batch_size"} for name in ("logits", "embedding")}


class _Config(TextEncoderOnnxConfig):
    NORMALIZED_CONFIG_CLASS = NormalizedTextConfig

    @property
    def inputs(self) -> dict[str, dict[int, str]]:
        return _INPUTS

    @property
    def outputs(self) -> dict[str, dict[int, str]]:
        return _OUTPUTS


def export_reference(network: Network, path: Path) -> None:
    shapes = {"sequence_length": 8}
    with warnings.catch_warnings(action="ignore"):  # The tracer warns about every Python branch.
        export(
            network, _Config(network.config), path, OPSET, input_shapes=shapes, disable_dynamic_axes_fix=True
        )


def export_traced(network: Learner, path: Path) -> None:
    """For a model that is not from transformers, which optimum does not take."""
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            network,
            tuple(network.batch([[1, 1, 1], [1, 1]])),
            path,
            input_names=list(_INPUTS),
            output_names=list(_OUTPUTS),
            dynamic_axes=_INPUTS | _OUTPUTS,
            opset_version=OPSET,
            dynamo=False,
        )
