"""What each half of each layer computes on sample texts, and how much an error there moves the answers."""

import contextlib
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from foldstream.terminal import progress
from foldstream.tokens import buckets
from foldstream_export.families import Layer
from foldstream_export.network import Network

_TOKENS_AT_ONCE = 768
# A few tokens have most of the gradient. Others will on other texts, so none may count for too much.
_MOST_TRUST = 50
# The sample's gradients miss some directions, so all get this share of the mean.
_EVEN = 0.1


class Half(NamedTuple):
    """Attention or feed-forward, up to the layer norm that follows it. Rows are the sample's tokens."""

    wanted: Tensor
    trust: Tensor
    """How much each token matters. They sum to 1."""
    metric: Tensor
    """An error costs the squared length of its product with this."""


class Sensitivity(NamedTuple):
    embedded: Tensor
    shapes: list[tuple[int, int]]
    """The rows come in blocks of this many texts, of this many tokens each."""
    halves: list[Half]


def measure(
    network: Network, layers: Sequence[Layer], windows: Sequence[list[int]], spans: Sequence[slice]
) -> Sensitivity:
    windows = sorted(windows, key=len, reverse=True)
    lengths = [len(ids) for ids in windows]
    norms = [norm for layer in layers for norm in (layer.attention_norm, layer.output_norm)]
    watched = [layers[0].query, *norms]
    embedded, *wanted = (torch.empty(sum(lengths), network.width, dtype=torch.half) for _ in watched)
    sizes, moments = torch.empty(len(norms), sum(lengths)), torch.zeros(len(norms), *[network.width] * 2)
    generator, rows = torch.Generator().manual_seed(0), slice(0, 0)
    with progress("Weighing heads and neurons", sum(lengths)) as advance:
        for bucket in buckets(lengths, _TOKENS_AT_ONCE):
            ids, mask = network.batch([windows[place] for place in bucket])
            logits, inputs = _watch(network, ids, mask, watched)
            gradients = torch.autograd.grad(_margins(logits, spans, generator), inputs[1:])
            rows = slice(rows.stop, rows.stop + int(mask.sum()))
            for kept, each in zip([embedded, *wanted], inputs, strict=True):
                kept[rows] = each.detach()[mask > 0]
            for place, gradient in enumerate(each[mask > 0] for each in gradients):
                sizes[place, rows] = gradient.norm(dim=1)
                moments[place] += gradient.T @ gradient
            advance(rows.stop - rows.start)
    shapes = [(len(list(alike)), length) for length, alike in itertools.groupby(lengths)]
    # Scaled so that an error as large as the values themselves costs 1 in the average half.
    whole = sum(_metric(m).square().sum() * w.float().var() for m, w in zip(moments, wanted, strict=True))
    moments *= len(norms) / whole
    halves = zip(wanted, map(_trust, sizes), map(_metric, moments), strict=True)
    return Sensitivity(embedded, shapes, [Half(*each) for each in halves])


def _watch(
    network: Network, ids: Tensor, mask: Tensor, modules: Sequence[nn.Module]
) -> tuple[Tensor, list[Tensor]]:
    """The logits, and what these modules were given."""
    given: list[Tensor] = []
    with contextlib.ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_pre_hook(lambda _, inputs: given.append(inputs[0])))
        return network(ids, mask)["logits"], given


def _margins(logits: Tensor, spans: Sequence[slice], generator: torch.Generator) -> Tensor:
    """The leads of the likeliest classes over the next. Random signs keep targets from adding up."""
    total = logits.new_zeros(())
    for span in spans:
        rivals = logits[:, -1:, span].topk(2).indices.expand(-1, logits.shape[1], -1)
        first, second = logits[..., span].gather(2, rivals).unbind(2)
        signs = torch.randn(len(logits), generator=generator).sign()
        total = total + signs @ ((first - second)[:, -1] + (first - second).mean(dim=1))
    return total


def _trust(sizes: Tensor) -> Tensor:
    trust = sizes.clamp(1e-20, _MOST_TRUST * float(sizes.mean()) + 1e-20)
    return trust / trust.sum()


def _metric(moments: Tensor) -> Tensor:
    even = (_EVEN * moments.diagonal().mean() + 1e-20) * torch.eye(len(moments))
    return torch.linalg.cholesky(moments + even)  # type: ignore[no-any-return]
