"""The fine-tuning loop."""

import logging
import math
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from foldstream.arrays import Floats, Ints
from foldstream.dataset import UNKNOWN
from foldstream.terminal import progress
from foldstream.tokens import buckets
from foldstream_export.learner import Learner

log = logging.getLogger(__name__)
_HEAD_RATE = 1e-3
_WARM_UP = 0.1
# Batches are cut from pools this many batches large, sorted by length: little padding, still shuffled.
_POOL = 40
# A batch of long texts is learnt a part at a time, which bounds memory.
_TOKENS_AT_ONCE = {"cpu": 2048, "cuda": 16_384}
_OPINION_SHARE = 0.5
# A whole text's nudge, as a share of one word vector's length.
_NUDGE = 0.1


@dataclass
class Examples:
    tokens: list[list[int]]
    labels: Ints
    opinions: Floats | None = None
    """A teacher's probabilities. They soften the labels, and stand in for unknown ones."""

    def take(self, rows: Ints) -> "Examples":
        opinions = None if self.opinions is None else self.opinions[rows]
        return Examples([self.tokens[row] for row in rows], self.labels[rows], opinions)

    def wanted(self, spans: Sequence[slice]) -> Floats:
        """The probabilities to learn. They are all 0 for a target of which nothing is known."""
        wanted = np.zeros((len(self.tokens), spans[-1].stop), np.float32)
        for span, truth in zip(spans, self.labels.T, strict=True):
            known = truth != UNKNOWN
            wanted[known, span.start + truth[known]] = 1
            if self.opinions is not None:
                share = np.where(known, _OPINION_SHARE, 1)[:, None]
                wanted[:, span] += share * (self.opinions[:, span] - wanted[:, span])
        return wanted


@dataclass
class Schedule:
    epochs: int
    rate: float
    batch_size: int
    nudged: torch.nn.Module | None = None
    """Frozen word vectors. Each batch is learnt a second time, with them nudged to raise the loss."""


def fine_tune(
    network: Learner, examples: Examples, spans: Sequence[slice], schedule: Schedule, seed: int, title: str
) -> Iterator[int]:
    """Trains in place, and yields after each epoch, so that the caller can judge it and stop."""
    torch.manual_seed(seed)
    generator, pretrained = np.random.default_rng(seed), network.pretrained_weights()
    weights = [weight for weight in network.parameters() if weight.requires_grad]
    groups: list[dict[str, Any]] = [
        {"params": [weight for weight in weights if weight in pretrained]},
        {
            "params": [weight for weight in weights if weight not in pretrained],
            "lr": max(_HEAD_RATE, schedule.rate),
        },
    ]
    optimiser = torch.optim.AdamW(groups, schedule.rate, fused=True)
    steps = schedule.epochs * math.ceil(len(examples.tokens) / schedule.batch_size)
    rates = torch.optim.lr_scheduler.LambdaLR(
        optimiser, lambda step: min((step + 1) / (_WARM_UP * steps), (1 - step / steps) / (1 - _WARM_UP), 1)
    )
    device = network.device.type
    precision = _mixed_precision(device) if pretrained else None
    scaler = torch.amp.GradScaler(device, enabled=precision is torch.float16)
    at_once = _TOKENS_AT_ONCE[device] if pretrained else sys.maxsize

    with progress(title, steps) as advance:
        for epoch in range(1, schedule.epochs + 1):
            network.train()
            for rows in length_grouped(examples.tokens, schedule.batch_size, generator):
                batch = examples.take(rows)
                wanted = torch.from_numpy(batch.wanted(spans)).to(device)
                for part in buckets([len(ids) for ids in batch.tokens], at_once):
                    for _ in _nudges(schedule.nudged) if schedule.nudged else range(1):
                        with torch.autocast(device, precision, enabled=precision is not None):
                            logits, _ = network.read([batch.tokens[place] for place in part])
                        scaler.scale(_loss(logits, wanted[part], spans) / wanted.sum()).backward()
                scaler.unscale_(optimiser)
                torch.nn.utils.clip_grad_norm_(weights, 1.0, foreach=True)
                scaler.step(optimiser)
                scaler.update()
                optimiser.zero_grad()
                rates.step()
                advance(1)
            yield epoch


def _nudges(words: torch.nn.Module) -> Iterator[None]:
    """Two passes over a batch. In the second, word vectors are moved along the first one's gradient."""
    seen: list[Tensor] = []
    with words.register_forward_hook(lambda _, __, vectors: seen.append(vectors.requires_grad_())):
        yield
    (vectors,) = seen
    assert vectors.grad is not None
    direction = torch.nn.functional.normalize(vectors.grad.flatten(1).nan_to_num(0, 0, 0)).view_as(vectors)
    nudged = vectors.detach() + _NUDGE * vectors.detach().norm(dim=-1).mean() * direction
    with words.register_forward_hook(lambda *_: nudged):
        yield


def length_grouped(tokens: Sequence[list[int]], size: int, generator: np.random.Generator) -> list[Ints]:
    lengths = np.array([len(ids) for ids in tokens])
    shuffled = generator.permutation(len(tokens))
    pools = np.split(shuffled, range(_POOL * size, len(tokens), _POOL * size))
    ordered = np.concatenate([pool[np.argsort(lengths[pool], kind="stable")] for pool in pools])
    batches = np.split(ordered, range(size, len(tokens), size))
    return [batches[place] for place in generator.permutation(len(batches))]


def _loss(logits: Tensor, wanted: Tensor, spans: Sequence[slice]) -> Tensor:
    """The last head learns the labels. The exit heads learn half from those and half from the last head."""
    total = logits.new_zeros(())
    for span in spans:
        scores, truth = logits[..., span].log_softmax(dim=-1), wanted[:, span]
        total = total - (truth * scores[:, -1]).sum()
        if scores.shape[1] > 1:
            softened = (truth + truth.sum(dim=1, keepdim=True) * scores[:, -1].detach().exp()) / 2
            total = total - (softened * scores[:, :-1].mean(dim=1)).sum()
    return total


def _mixed_precision(device: str) -> torch.dtype | None:
    if device == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    # Where the CPU has no bf16 instructions, autocast is many times slower than fp32.
    capabilities = torch.cpu.get_capabilities()
    return torch.bfloat16 if any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16")) else None
