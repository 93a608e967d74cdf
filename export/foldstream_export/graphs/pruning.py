"""Cheaper layers for one task: fewer attention heads, fewer neurons, and SiLU in GELU's place.

A task needs only part of what an encoder has learnt, and on its texts many heads and neurons are nearly sums
of others. Each half layer is fitted to what the whole network computed there, from what the halves before it
now give, so it makes good some of their errors too.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from foldstream.terminal import progress
from foldstream_export.families import Layer, SiluLayer
from foldstream_export.graphs.sensitivity import Half, Sensitivity

# With AVX-512, ONNX Runtime computes SiLU in about half the time of GELU.
# GELU(x) is within 0.02 of a * SiLU(b * x + c) plus a constant. These fold into the weights on either side.
_A, _B, _C = 0.606, 1.683, -0.04
# Neurons go in this many equal steps.
_STEPS = 32
# Down to a quarter, the neurons outnumber the encoder's width, and get an int8 scale for each token.
_MOST_LOST = 0.75
# How far to distrust the correlations in a sample that has as many rows as columns.
_DAMPING = 0.1
# The time of one of attention's fp32 multiplications, in those of an int8 product.
_FLOAT_COST = 7


@torch.no_grad()
def prune(
    layers: Sequence[Layer], head_size: int, sample: Sensitivity, prices: Sequence[float]
) -> list[Layer]:
    """A layer's price is the error, by `sample`'s metrics, that saving all its time would be worth."""
    hidden, halves = sample.embedded.float(), iter(sample.halves)
    pruned: list[Layer] = []
    width, length = hidden.shape[1], sum(count * size**2 for count, size in sample.shapes) / len(hidden)
    with progress("Pruning", len(layers)) as advance:
        for layer, price in zip(layers, prices, strict=True):
            # Multiplications per token, for one column of a head and for one neuron.
            per_column, per_neuron = 4 * width + 2 * _FLOAT_COST * length, 2 * width
            neurons = layer.expand.out_features
            rate = price / (width * per_column + neurons * per_neuron)

            context = _attend(hidden, layer, head_size, sample.shapes)
            kept, mix = refit(
                context, hidden, next(halves), layer.mix.weight, head_size, 1, rate * per_column
            )
            query, key, value = (_linear(each.weight[kept], each.bias[kept]) for each in layer[:3])
            hidden = layer.attention_norm(hidden + mix(context[:, kept]))

            into, bias = _B * layer.expand.weight, _B * layer.expand.bias + _C
            active, out = nn.functional.silu(hidden @ into.T + bias, inplace=True), _A * layer.contract.weight
            step = -(-neurons // _STEPS)
            kept, contract = refit(active, hidden, next(halves), out, 1, step, rate * per_neuron)
            hidden = layer.output_norm(hidden + contract(active[:, kept]))

            expand = _linear(into[kept], bias[kept])
            pruned.append(
                SiluLayer(query, key, value, mix, layer.attention_norm, expand, contract, layer.output_norm)
            )
            advance(1)
    return pruned


def refit(
    inputs: Tensor, residual: Tensor, half: Half, weights: Tensor, unit: int, step: int, price: float
) -> tuple[Tensor, nn.Linear]:
    """The columns of `inputs` to keep, and a dense layer on them that brings `residual` near to `half`.

    Columns come in units, which go `step` at a time while that costs under `price` a column. The least missed
    go first, and the others take over their work (Hassibi and Stork, 1992).
    """
    (rows, size), errors = inputs.shape, half.wanted - residual - inputs @ weights.T
    middle, scale = half.trust @ inputs, half.trust.sqrt()[:, None]
    centred, aim = (inputs - middle).mul_(scale), half.trust @ (half.wanted - residual)
    # NumPy computes only one triangle of this product.
    moments = torch.from_numpy(centred.numpy().T @ centred.numpy()).double()
    moments.diagonal().add_(_DAMPING * moments.trace() / rows + 1e-12)
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(moments)).float()
    fitted = weights.T + inverse @ (centred.T @ ((errors - half.trust @ errors) * scale))
    felt, units = fitted @ half.metric, torch.arange(size).view(-1, unit)

    # With few rows, any column seems to be a sum of others.
    while rows > 2 * size and (len(units) - step) * unit > (1 - _MOST_LOST) * size:
        order = _costs(felt, inverse, units).argsort()
        going = units[order[:step]].flatten()
        if _costs(felt, inverse, going[None]) >= price * len(going):
            break
        shares = torch.linalg.solve(inverse[going][:, going], inverse[going]).T
        for each in (fitted, felt, inverse):
            each.addmm_(shares, each[going], alpha=-1)
        units = units[order[step:].sort().values]
    kept = units.flatten()
    return kept, _linear(fitted[kept].T, aim - middle[kept] @ fitted[kept])


def _costs(felt: Tensor, inverse: Tensor, groups: Tensor) -> Tensor:
    """Of losing each group of columns alone."""
    undo: Tensor = torch.linalg.inv(inverse[groups[:, :, None], groups[:, None]])
    return (felt[groups] * (undo @ felt[groups])).sum(dim=(1, 2))


def _attend(hidden: Tensor, layer: Layer, head_size: int, shapes: Sequence[tuple[int, int]]) -> Tensor:
    contexts = []
    for block, shape in zip(hidden.split([count * size for count, size in shapes]), shapes, strict=True):
        heads = (part(block).view(*shape, -1, head_size).transpose(1, 2) for part in layer[:3])
        contexts.append(nn.functional.scaled_dot_product_attention(*heads).transpose(1, 2).reshape_as(block))
    return torch.cat(contexts)


def _linear(weight: Tensor, bias: Tensor) -> nn.Linear:
    linear = nn.Linear(weight.shape[1], len(weight), device="meta")
    linear.weight, linear.bias = nn.Parameter(weight), nn.Parameter(bias)
    return linear
