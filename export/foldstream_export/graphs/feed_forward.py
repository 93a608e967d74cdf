"""Makes the feed-forward half of each layer cheaper: fewer neurons, and SiLU in GELU's place.

One task needs only part of what an encoder has learnt, so on its texts many neurons are nearly sums of
others. And with AVX-512, ONNX Runtime computes SiLU in about half the time of GELU.
"""

import numpy as np
import onnx
from onnx import numpy_helper
from scipy.special import expit

from foldstream.arrays import Floats, Ints
from foldstream_export.graphs.builder import CONTRIB, Builder
from foldstream_export.graphs.observe import Seen

# GELU(x) is within 0.02 of a * SiLU(b * x + c) plus a constant. These fold into the weights on either side.
_A, _B, _C = 0.606, 1.683, -0.04
# Neurons go in equal steps, of which only some may be taken.
_STEPS, _MOST = 32, 20
# How far to distrust the correlations in a sample that has as many rows as neurons.
_DAMPING = 0.1


def cheapen(model: onnx.ModelProto, seen: Seen, price: float) -> tuple[onnx.ModelProto, Seen]:
    """A nearly equal model, and what its products see. Each GELU must stand between two dense layers.

    `price` is the squared error, in a layer's normalised output, that losing all its neurons would be worth.
    """
    add, nodes, now_seen = Builder("cheap"), list(model.graph.node), dict(seen)
    constants = {each.name: each for each in model.graph.initializer}
    makers = {each.output[0]: each for each in nodes}
    readers = {name: each for each in nodes for name in each.input}

    changed: dict[str, Floats] = {}
    for gelu in (each for each in nodes if each.op_type == "Gelu"):
        expand_bias, contract = makers[gelu.input[0]], readers[gelu.output[0]]
        steps = makers[expand_bias.input[0]], expand_bias, contract, readers[contract.output[0]]
        into, into_bias, out, out_bias = (numpy_helper.to_array(constants[each.input[1]]) for each in steps)
        shifted = _B * seen[gelu.input[0]] + _C
        silu, wanted = shifted * expit(shifted), seen[gelu.output[0]] @ out + out_bias
        # A layer norm follows, so a token's errors count in proportion to its size.
        trust = 1 / (wanted + seen[steps[0].input[0]]).var(axis=1)
        kept, out, out_bias = _refit(silu, wanted, trust, _A * out, price)
        now_seen[gelu.output[0]] = silu[:, kept]
        weights = _B * into[:, kept], _B * into_bias[kept] + _C, out, out_bias
        changed |= {each.output[0]: weight for each, weight in zip(steps, weights, strict=True)}
    for node in nodes:
        if (output := node.output[0]) in changed:
            add(node.op_type, node.input[0], changed[output].astype(np.float32), name=output)
        elif node.op_type == "Gelu":
            add("QuickGelu", node.input[0], alpha=1.0, name=output, domain=CONTRIB)
        else:
            add.nodes.append(node)
    return add.rewrite(model), now_seen


def _refit(
    neurons: Floats, wanted: Floats, trust: Floats, weights: Floats, price: float
) -> tuple[Ints, Floats, Floats]:
    """The neurons to keep, with the weights and bias that bring them closest to `wanted`.

    The least missed go first, and the others take over their work (Hassibi and Stork, 1992).
    """
    rows, size = neurons.shape
    middle, aim = (np.average(each, axis=0, weights=trust) for each in (neurons, wanted))
    scale = np.sqrt(trust / rows)[:, None]
    centred, kept, step = (neurons - middle) * scale, np.arange(size), size // _STEPS
    moments = (centred.T @ centred).astype(np.float64)
    moments[np.diag_indices(size)] += _DAMPING * moments.trace() / rows + 1e-12
    inverse = np.linalg.inv(moments)
    weights = weights + inverse @ (centred.T @ ((wanted - aim) * scale - centred @ weights))
    # With few rows, any neuron seems to be a sum of others.
    for _ in range(_MOST if rows > 2 * size else 0):
        order = (np.square(weights).sum(axis=1) / inverse.diagonal()).argsort()
        going, staying = order[:step], np.sort(order[step:])
        undo = np.linalg.inv(inverse[np.ix_(going, going)])
        if (weights[going] * (undo @ weights[going])).sum(axis=0).mean() >= price / _STEPS:
            break
        links = inverse[np.ix_(staying, going)]
        weights = weights[staying] - links @ undo @ weights[going]
        inverse, kept = inverse[np.ix_(staying, staying)] - links @ undo @ links.T, kept[staying]
    return kept, weights, aim - middle[kept] @ weights
