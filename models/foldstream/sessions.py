"""One ONNX Runtime session, on the device that was asked for and no other."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import onnxruntime as ort

from foldstream.devices import Device
from foldstream.errors import FoldstreamError

CUDA = "CUDAExecutionProvider"
ort.disable_telemetry_events()


class Session:
    def __init__(self, path: Path, device: Device) -> None:
        options = ort.SessionOptions()
        # Buckets run side by side, one per core, which scales better than threads inside an operator.
        options.intra_op_num_threads = 1
        options.enable_mem_pattern = False
        options.log_severity_level = 3
        self.device = device
        if device == "cuda":
            self._session = _cuda_session(path, options)
        else:
            # On CPU, SkipLayerNormalization is slower than the Add and LayerNormalization it replaces.
            self._session = ort.InferenceSession(
                path, options, providers=["CPUExecutionProvider"], disabled_optimizers=["SkipLayerNormFusion"]
            )
        self._inputs = [each.name for each in self._session.get_inputs()]
        self._outputs = [each.name for each in self._session.get_outputs()]

    def run(self, tensors: Mapping[str, Any]) -> dict[str, Any]:
        inputs = {name: tensors[name] for name in self._inputs}
        results = (
            self._run_bound(inputs) if self.device == "cuda" else self._session.run(self._outputs, inputs)
        )
        return dict(zip(self._outputs, results, strict=True))

    def _run_bound(self, inputs: Mapping[str, Any]) -> Any:
        binding = self._session.io_binding()
        for name, tensor in inputs.items():
            binding.bind_cpu_input(name, tensor)
        for name in self._outputs:
            binding.bind_output(name, self.device)
        self._session.run_with_iobinding(binding)
        return binding.copy_outputs_to_cpu()


def _cuda_session(path: Path, options: ort.SessionOptions) -> ort.InferenceSession:
    advice = "Install foldstream's `gpu` extra and an NVIDIA driver for CUDA 13, or pass --device cpu."
    if CUDA not in ort.get_available_providers():
        raise FoldstreamError(f"CUDA cannot be used: this ONNX Runtime was built without it. {advice}")
    ort.preload_dlls()
    try:
        session = ort.InferenceSession(path, options, providers=[CUDA], enable_fallback=False)
    except Exception as error:  # ONNX Runtime's errors share no base class.
        raise FoldstreamError(f"CUDA cannot be used: {str(error).strip()[:300]} {advice}") from None
    # Without its libraries the provider only logs an error, and the session lands on the CPU.
    if CUDA not in session.get_providers():
        raise FoldstreamError(f"CUDA cannot be used: its libraries did not load. {advice}")
    return session
