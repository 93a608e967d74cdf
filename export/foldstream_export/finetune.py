"""The fine-tuning loop."""

import logging
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from transformers import get_linear_schedule_with_warmup

from foldstream.arrays import Ints
from foldstream.dataset import UNKNOWN
from foldstream.terminal import progress
from foldstream_export.network import Network

log = logging.getLogger(__name__)
_HEAD_RATE = 1e-3
_WARM_UP = 0.1
# Batches are cut from pools this many batches large, sorted by length: little padding, still shuffled.
_POOL = 40


@dataclass
class Examples:
    tokens: list[list[int]]
    labels: Ints

    def take(self, rows: Ints) -> "Examples":
        return Examples([self.tokens[row] for row in rows], self.labels[rows])


@dataclass
class Schedule:
    epochs: int
    rate: float
    batch_size: int


def fine_tune(
    network: Network, examples: Examples, spans: Sequence[slice], schedule: Schedule, seed: int, title: str
) -> Iterator[int]:
    """Trains in place, and yields after each epoch, so that the caller can judge it and stop."""
    torch.manual_seed(seed)
    generator = np.random.default_rng(seed)
    # Word embeddings are half of a small encoder's weights, and gain nothing from a few thousand texts.
    network.classifier.get_input_embeddings().requires_grad_(False)
    body = [weight for weight in network.classifier.base_model.parameters() if weight.requires_grad]
    in_body = set(network.classifier.base_model.parameters())
    heads = [weight for weight in network.parameters() if weight not in in_body]
    groups: list[dict[str, Any]] = [{"params": body}, {"params": heads, "lr": max(_HEAD_RATE, schedule.rate)}]
    optimiser = torch.optim.AdamW(groups, schedule.rate, fused=True)
    steps = schedule.epochs * math.ceil(len(examples.tokens) / schedule.batch_size)
    rates = get_linear_schedule_with_warmup(optimiser, int(_WARM_UP * steps), steps)
    device = network.classifier.device.type
    precision = _mixed_precision(device)
    scaler = torch.amp.GradScaler(device, enabled=precision is torch.float16)

    with progress(title, steps) as advance:
        for epoch in range(1, schedule.epochs + 1):
            network.train()
            for rows in length_grouped(examples.tokens, schedule.batch_size, generator):
                batch = examples.take(rows)
                with torch.autocast(device, precision, enabled=precision is not None):
                    logits = network(*network.batch(batch.tokens))["logits"]
                loss = _loss(logits.float(), torch.from_numpy(batch.labels).to(device), spans)
                scaler.scale(loss).backward()
                scaler.unscale_(optimiser)
                torch.nn.utils.clip_grad_norm_([*body, *heads], 1.0, foreach=True)
                scaler.step(optimiser)
                scaler.update()
                optimiser.zero_grad()
                rates.step()
                advance(1)
            yield epoch


def length_grouped(tokens: Sequence[list[int]], size: int, generator: np.random.Generator) -> list[Ints]:
    lengths = np.array([len(ids) for ids in tokens])
    shuffled = generator.permutation(len(tokens))
    pools = np.split(shuffled, range(_POOL * size, len(tokens), _POOL * size))
    ordered = np.concatenate([pool[np.argsort(lengths[pool], kind="stable")] for pool in pools])
    batches = np.split(ordered, range(size, len(tokens), size))
    return [batches[place] for place in generator.permutation(len(batches))]


def _loss(logits: Tensor, labels: Tensor, spans: Sequence[slice]) -> Tensor:
    """The last head learns the labels. The exit heads learn half from those and half from the last head."""
    total = logits.new_zeros(())
    for span, truth in zip(spans, labels.T, strict=True):
        known = truth != UNKNOWN
        scores = logits[known][..., span].log_softmax(dim=-1)
        wanted = functional.one_hot(truth[known], scores.shape[-1])
        total = total - (wanted * scores[:, -1]).sum()
        if scores.shape[1] > 1:
            softened = (wanted + scores[:, -1].detach().exp()) / 2
            total = total - (softened * scores[:, :-1].mean(dim=1)).sum()
    return total / (labels != UNKNOWN).sum()


def _mixed_precision(device: str) -> torch.dtype | None:
    if device == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    # Where the CPU has no bf16 instructions, autocast is many times slower than fp32.
    capabilities = torch.cpu.get_capabilities()
    return torch.bfloat16 if any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16")) else None
