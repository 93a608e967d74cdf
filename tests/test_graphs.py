import copy
from collections import Counter

import numpy as np
import onnx
import pytest
import torch
from msgspec.structs import replace
from onnx.reference import ReferenceEvaluator

from foldstream.devices import gpu_present
from foldstream.encoder import Encoder
from foldstream.schema import Schema, Target
from foldstream.sessions import Session
from foldstream.tokens import buckets, split_windows, tokenise
from foldstream_export.draft import Draft
from foldstream_export.graphs.observe import observe
from foldstream_export.graphs.rounding import round_weights
from foldstream_export.graphs.smooth import smooth
from foldstream_export.graphs.stages import build_stages
from foldstream_export.graphs.writer import EncoderWriter
from foldstream_export.network import Network
from tests.cuda_operators import Contrib
from tests.encoders import save_encoder

CLASSES = ("a", "b", "c")
# Each is read in windows, and the last is cut too.
LONG = ("love the app " * 25 + "slow", "slow the app " * 25 + "love", "the app " * 100)
TOLERANCE = {"fp32": 1e-5, "fp16": 5e-3, "int8": 5e-2}
KINDS = ["bert", "distilbert", "roberta", "mpnet", "bert with aspects", "bert with twins"]


@pytest.fixture(scope="module", params=KINDS)
def exported(request, tmp_path_factory, posts):
    family, _, special = request.param.partition(" with ")
    source = save_encoder(tmp_path_factory.mktemp(family), family, CLASSES)
    network = Network.pretrained(str(source), 3, 160, exits=True, aspects=special == "aspects")
    if special == "twins":
        first = network.family.layers_of(network.classifier)[0]
        for part in (first.query, first.key, first.value):
            for weight in part.parameters():
                weight.data[-16:] = weight.data[:16]
        first.contract.weight.data[:, 8:24] = 0
    for weight in network.heads.parameters():
        torch.nn.init.normal_(weight, std=0.1)
    words = network.classifier.get_input_embeddings().weight
    words.data = words.data.half().float()  # As the stages store it, so that they can be held to 1e-5.
    draft = Draft(tmp_path_factory.mktemp("bundle"), Schema(("text",)), (Target("label", CLASSES),), 1)
    writer = EncoderWriter(network, draft, "tiny", [post["text"] for post in posts[-50:]])
    return network, draft.seal(
        writer.with_int8(None if family == "distilbert" else [1e-4 * (special == "twins"), 0, 0])
    )


@pytest.fixture(scope="module")
def texts(posts):
    return [*(post["text"] for post in posts[:150]), "a [PAD] in the text", *LONG, "\u200b"]


@pytest.mark.parametrize("graph", TOLERANCE)
def test_each_graph_equals_torch(exported, texts, graph):
    network, bundle = exported
    wanted = network.infer(network.tokens(texts))[0]
    np.testing.assert_allclose(
        Encoder(bundle, bundle.manifest.models[0], graph, "cpu", 2).logits(texts),
        wanted,
        atol=TOLERANCE[graph],
    )


def test_a_shift_moves_every_texts_logits_alike(exported, texts):
    network = copy.deepcopy(exported[0])
    tokens = network.tokens(texts)
    before = network.infer(tokens)[0]
    shifts = np.random.default_rng(0).normal(size=before.shape[1:]).astype(np.float32)
    network.shift(shifts)
    np.testing.assert_allclose(network.infer(tokens)[0], before + shifts, atol=1e-5)


@pytest.mark.parametrize("graph", ["fp32", "fp16"])
def test_the_graphs_for_cuda_ignore_padding(exported, texts, graph):
    network, bundle = exported
    tokens = network.tokens(texts[:150])
    ids, mask = (tensor.numpy() for tensor in network.batch(tokens))
    found = Session(bundle.file(f"{graph}.onnx"), "cpu").run({"input_ids": ids, "attention_mask": mask})
    np.testing.assert_allclose(found["logits"], network.infer(tokens)[0], atol=TOLERANCE[graph])


def test_the_smoothed_stages_equal_torch_before_quantising(exported, texts, tmp_path):
    network, _ = exported
    if not network.family:
        pytest.skip("this architecture runs as one graph")
    tokens = network.tokens(texts[150:151])
    logits, embedding = network.infer(tokens)
    tensors, layers = {"input_ids": np.array(tokens)}, network.family.layers_of(network.classifier)
    for exit, stage in enumerate(build_stages(network, network.family, layers)):
        seen, _ = observe(stage, network.width, [tensors])
        onnx.save(smooth(stage, network.width, network.width, seen)[0], tmp_path / "stage.onnx")
        found = Session(tmp_path / "stage.onnx", "cpu").run(tensors)
        np.testing.assert_allclose(found["logits"][:, 0], logits[:, exit], atol=1e-5)
        np.testing.assert_allclose(found["embedding"][:, 0], embedding[:, exit], atol=2e-3)
        tensors = {"hidden": found.get("next_hidden")}


def test_a_twin_head_and_unused_neurons_are_pruned(exported, request):
    network, bundle = exported
    if not network.family:
        pytest.skip("this architecture runs as one graph")
    weights = onnx.load(bundle.file("int8-1.onnx")).graph.initializer
    columns = [each.dims[1] for each in weights if each.data_type == each.INT8]
    twins = "twins" in request.node.name.partition("[")[2]
    assert columns == ([16, 16, 16, 32, 48, 32] if twins else [32, 32, 32, 32, 64, 32])


def test_the_packed_graph_equals_torch_and_lacks_only_cuda_kernels(exported, texts):
    network, bundle = exported
    if not network.family:
        pytest.skip("this architecture runs as one graph")
    tokens, path = network.tokens(texts[140:151]), bundle.file("packed.onnx")
    inputs = dict(zip(("input_ids", "attention_mask"), map(np.asarray, network.batch(tokens)), strict=True))
    found = ReferenceEvaluator(str(path), new_ops=Contrib.__subclasses__()).run(None, inputs)
    for ours, wanted in zip(found, network.infer(tokens), strict=True):
        np.testing.assert_allclose(ours, wanted, atol=2e-2)
    # ONNX Runtime checks types and shapes before it looks for kernels.
    with pytest.raises(Exception, match=r"NOT_IMPLEMENTED.*(RemovePadding|PackedAttention)"):
        Session(path, "cpu")


def test_attention_is_fused_in_every_layer_for_cuda(exported):
    network, bundle = exported
    if not network.family:
        pytest.skip("ONNX Runtime has no fusion for this architecture")
    graph = onnx.load(bundle.file("fp16.onnx")).graph
    assert Counter(node.op_type for node in graph.node)["Attention"] == network.config.num_hidden_layers
    assert max(graph.initializer, key=lambda tensor: tensor.ByteSize()).data_type == onnx.TensorProto.FLOAT16


@pytest.mark.parametrize("graph", ["int8", "fp32"])
def test_batch_mates_change_no_bit(exported, texts, graph):
    _, bundle = exported
    spec = bundle.manifest.models[0]
    spec = replace(
        spec,
        exits=replace(spec.exits, thresholds=(0.5, 0.5, 0.0)[-len(spec.exits.depths) :]),
        embedding_columns=(0, 5),
    )
    encoder = Encoder(bundle, spec, graph, "cpu", 2)
    whole = encoder.read(texts)
    order = np.random.default_rng(0).permutation(len(texts))
    for batch in np.split(order, [1, 2, 3, 5, 12, 60]):
        for found, wanted in zip(encoder.read([texts[k] for k in batch]), whole.take(batch), strict=True):
            np.testing.assert_array_equal(found, wanted)
    assert whole.cut.tolist() == [len(text) > 500 for text in texts]
    assert len(set(whole.depth)) > 1 or len(spec.exits.depths) == 1


@pytest.mark.skipif(not gpu_present(), reason="needs a GPU")
@pytest.mark.parametrize("graph", ["fp32", "fp16", "packed"])
def test_cuda_equals_torch(exported, texts, graph):
    network, bundle = exported
    if graph == "packed" and not network.family:
        pytest.skip("this architecture has no packed graph")
    found = Encoder.load(bundle, bundle.manifest.models[0], "cuda", 1, graph).logits(texts)
    np.testing.assert_allclose(found, network.infer(network.tokens(texts))[0], atol=2e-2)


@pytest.mark.parametrize("seed", range(5))
def test_no_pair_of_int8_weights_can_saturate(seed):
    draw = np.random.default_rng(seed)
    # Weights of one size put many pairs at the limit, where a carried error could push them over.
    matrix = (draw.choice([-1, 1], (64, 40)) * draw.uniform(0.99, 1, (64, 40))).astype(np.float32)
    weights, scales = round_weights(matrix, correlated_rows(draw, 500, 64))
    pairs = weights.astype(int).reshape(32, 2, 40)
    assert 255 * max(pairs.clip(0).sum(axis=1).max(), -pairs.clip(None, 0).sum(axis=1).min()) < 2**15
    assert (np.abs(weights * scales - matrix) < 3 * scales).all()


def correlated_rows(draw, count, width):
    shared = draw.normal(0.5, 1, (count, 6)) @ draw.normal(size=(6, width))
    return (shared + draw.normal(0, 0.3, (count, width))).astype(np.float32)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(("sampled", "most"), [(0, 1.001), (2, 1.2), (500, 0.6)])
def test_a_sample_cuts_the_error_of_int8_weights_and_a_poor_one_does_little_harm(seed, sampled, most):
    draw = np.random.default_rng(seed)
    matrix, rows = draw.standard_t(3, (65, 40)).astype(np.float32), correlated_rows(draw, 1000, 65)
    weights, scales = round_weights(matrix, rows[:sampled] if sampled else 0 * rows)
    ours, nearest = (rows[500:] @ (each * scales - matrix) for each in (weights, np.rint(matrix / scales)))
    assert np.linalg.norm(ours) < most * np.linalg.norm(nearest)
    assert np.linalg.norm(ours.mean(axis=0)) < most * np.linalg.norm(nearest.mean(axis=0))


@pytest.mark.parametrize("seed", range(5))
def test_buckets_cover_every_text_within_the_budget(seed):
    lengths = np.random.default_rng(seed).integers(2, 90, 300).tolist()
    groups = list(buckets(lengths, 64))
    assert sorted(position for group in groups for position in group) == list(range(300))
    for group in groups:
        sizes = [lengths[position] for position in group]
        assert len(group) == 1 or len(group) * max(sizes) <= 64


@pytest.mark.parametrize("window", [3, 8, 64])
def test_windows_hold_every_token_in_order_and_fit_the_encoder(exported, window):
    tokenizer = exported[0].tokenizer
    words = [word for word in tokenizer.get_vocab() if word.isalpha()]
    for count in range(1, len(words)):
        text = " ".join(words[:count])
        windows, _ = split_windows(tokenise(tokenizer, [text], window)[0], window)
        first, *inner, last = tokenizer.encode(text).ids
        assert list(dict.fromkeys(token for each in windows for token in each[1:-1])) == inner
        assert {(each[0], each[-1]) for each in windows} == {(first, last)}
        assert len(set(map(len, windows))) == 1 and len(windows[0]) <= window
