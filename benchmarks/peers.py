"""Other engines running the same checkpoint. Each takes texts and a batch size, and returns class numbers."""

import json
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

# OpenVINO and NNCF fall back on a stub where their telemetry package is missing.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
os.environ |= {"NNCF_CI": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
Classify = Callable[[Sequence[str], int], Any]


@dataclass
class Setup:
    checkpoint: str
    cache: Path
    """Converted models are kept here between runs."""
    calibration: Sequence[str]
    cores: int
    device: str

    def __post_init__(self) -> None:
        self.cache.mkdir(parents=True, exist_ok=True)

    def batches(self) -> Callable[..., Iterator[tuple[list[int], list[list[int]]]]]:
        """Tokenises in one call, and gives positions and ids, sorted by length unless told otherwise."""
        from tokenizers import Tokenizer

        tokenizer = Tokenizer.from_file(str(self.onnx() / "tokenizer.json"))
        tokenizer.no_padding()
        # The limit that transformers uses. That in tokenizer.json may be left over from pretraining.
        limit = json.loads((self.onnx() / "tokenizer_config.json").read_text())["model_max_length"]
        tokenizer.enable_truncation(min(limit, 512))

        def cut(texts: Sequence[str], size: int, *, sort: bool = True) -> Iterator[Any]:
            tokens = [each.ids for each in tokenizer.encode_batch_fast(list(texts))]
            order = sorted(range(len(texts)), key=lambda position: len(tokens[position]) if sort else 0)
            for start in range(0, len(order), size):
                yield order[start : start + size], [tokens[at] for at in order[start : start + size]]

        return cut

    def onnx(self, name: str = "onnx", **options: Any) -> Path:
        if not (self.cache / name).exists():
            from optimum.exporters.onnx import main_export

            main_export(self.checkpoint, self.cache / name, task="text-classification", **options)
        return self.cache / name


def _padded(tokens: list[list[int]], names: Sequence[str]) -> dict[str, Any]:
    from foldstream.tokens import pad

    ids, mask = pad(tokens, 0)
    tensors = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
    return {name: tensors[name] for name in names}


def openvino_int8(setup: Setup) -> Classify:
    import openvino as ov

    path, batches = setup.cache / "openvino.xml", setup.batches()
    if not path.exists():
        import nncf

        model = ov.convert_model(setup.onnx() / "model.onnx")
        inputs = [each.any_name for each in model.inputs]
        samples = nncf.Dataset([_padded(tokens, inputs) for _, tokens in batches(setup.calibration, 1)])
        ov.save_model(nncf.quantize(model, samples, model_type=nncf.ModelType.TRANSFORMER), path)
    settings = {"NUM_STREAMS": setup.cores, "INFERENCE_NUM_THREADS": setup.cores}
    compiled = ov.Core().compile_model(path, "CPU", settings)
    names, queue = [each.any_name for each in compiled.inputs], ov.AsyncInferQueue(compiled, 2 * setup.cores)

    def classify(texts: Sequence[str], size: int) -> Any:
        labels = np.empty(len(texts), int)
        queue.set_callback(lambda request, rows: labels.put(rows, request.get_output_tensor().data.argmax(1)))
        for rows, tokens in batches(texts, size):
            queue.start_async(_padded(tokens, names), rows)
        queue.wait_all()
        return labels

    return classify


def ctranslate2_int8(setup: Setup) -> Classify:
    from concurrent.futures import ThreadPoolExecutor

    import ctranslate2

    path, batches = setup.cache / "ctranslate2", setup.batches()
    if not path.exists():
        from foldstream_export.network import Network

        network = Network.fine_tuned(setup.checkpoint, 512, exits=False)
        assert network.family
        ctranslate2.converters.TransformersConverter(setup.checkpoint).convert(str(path), quantization="int8")
        parts = map(network.classifier.get_submodule, (network.family.pool, network.family.classify))
        arrays = [weight.detach().numpy() for part in parts for weight in (part.weight, part.bias)]
        np.savez(path / "head.npz", *arrays, network.family.activation == "Tanh")
    encoder = ctranslate2.Encoder(str(path), compute_type="int8", inter_threads=setup.cores, intra_threads=1)
    pool, pool_bias, out, out_bias, tanh = np.load(path / "head.npz").values()
    threads = ThreadPoolExecutor(setup.cores)

    def classify(texts: Sequence[str], size: int) -> Any:
        labels = np.empty(len(texts), int)

        def run(batch: tuple[list[int], list[list[int]]]) -> None:
            pooled = np.asarray(encoder.forward_batch(batch[1]).last_hidden_state)[:, 0] @ pool.T + pool_bias
            labels[batch[0]] = ((np.tanh(pooled) if tanh else pooled.clip(0)) @ out.T + out_bias).argmax(1)

        list(threads.map(run, batches(texts, size)))
        return labels

    return classify


def _onnxruntime(setup: Setup, path: Path, *, sort: bool = True) -> Classify:
    import onnxruntime as ort

    options, batches = ort.SessionOptions(), setup.batches()
    options.intra_op_num_threads = setup.cores
    provider = f"{setup.device.upper()}ExecutionProvider"
    session = ort.InferenceSession(path, options, providers=[provider])
    assert provider in session.get_providers()
    names = [each.name for each in session.get_inputs()]

    def classify(texts: Sequence[str], size: int) -> Any:
        labels = np.empty(len(texts), int)
        for rows, tokens in batches(texts, size, sort=sort):
            labels[rows] = session.run(None, _padded(tokens, names))[0].argmax(1)
        return labels

    return classify


def optimum_int8(setup: Setup) -> Classify:
    path = setup.cache / "dynamic-int8.onnx"
    if not path.exists():
        import onnx
        from onnxruntime.quantization import quantize_dynamic

        # ORTQuantizer cannot pass this option, without which the fused graph does not quantise.
        typed = {"DefaultTensorType": onnx.TensorProto.FLOAT}
        fused = setup.onnx("optimised", optimize="O2") / "model.onnx"
        quantize_dynamic(fused, path, per_channel=True, reduce_range=True, extra_options=typed)
    return _onnxruntime(setup, path)


def optimum(setup: Setup) -> Classify:
    if setup.device == "cuda":
        return _onnxruntime(setup, setup.onnx("cuda", optimize="O4", device="cuda") / "model.onnx")
    return _onnxruntime(setup, setup.onnx("optimised", optimize="O2") / "model.onnx")


def onnxruntime_plain(setup: Setup) -> Classify:
    return _onnxruntime(setup, setup.onnx() / "model.onnx", sort=False)


def transformers_pipeline(setup: Setup) -> Classify:
    import torch
    import transformers

    torch.set_num_threads(setup.cores)
    dtype = torch.float16 if setup.device == "cuda" else torch.float32
    pipeline = transformers.pipeline(
        "text-classification", setup.checkpoint, device=setup.device, dtype=dtype
    )
    number_of, batches = pipeline.model.config.label2id, setup.batches()

    def classify(texts: Sequence[str], size: int) -> Any:
        ((order, _),) = batches(texts, len(texts))
        labels = np.empty(len(texts), int)
        results = pipeline([texts[at] for at in order], batch_size=size, truncation=True)
        labels[order] = [number_of[each["label"]] for each in results]
        return labels

    return classify
