"""Fits exit heads to a frozen classifier's own answers, so no labels are needed."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from foldstream.terminal import progress
from foldstream.tokens import split_windows
from foldstream_export.finetune import length_grouped
from foldstream_export.network import Network

MOST_TEXTS = 6000
_BATCH, _RATE = 32, 3e-3
# Hidden states are kept, so that the encoder runs once and not once an epoch.
_MEMORY_BYTES = 2 << 30


def fit_exit_heads(network: Network, tokens: Sequence[list[int]], epochs: int) -> None:
    generator = np.random.default_rng(0)
    batches = _hidden_states(network, split_windows(tokens, network.window)[0], generator)
    optimiser = torch.optim.AdamW(network.heads.parameters(), _RATE)
    rates = torch.optim.lr_scheduler.LinearLR(optimiser, 1.0, 0.0, epochs * len(batches))
    with progress("Fitting exits", epochs) as advance:
        for _ in range(epochs):
            for place in generator.permutation(len(batches)):
                states, mask, wanted = batches[place]
                logits = [head(each.float(), mask) for head, each in zip(network.heads, states, strict=True)]
                (-(wanted * torch.stack(logits).log_softmax(dim=-1)).sum() / _BATCH).backward()
                optimiser.step()
                optimiser.zero_grad()
                rates.step()
            advance(1)


@torch.no_grad()
def _hidden_states(
    network: Network, tokens: Sequence[list[int]], generator: np.random.Generator
) -> list[tuple[Tensor, Tensor, Tensor]]:
    network.eval()
    batches, used = [], 0
    with progress("Reading the sample", len(tokens)) as advance:
        for rows in length_grouped(tokens, _BATCH, generator):
            ids, mask = network.batch([tokens[row] for row in rows])
            result = network.classifier(input_ids=ids, attention_mask=mask, output_hidden_states=True)
            states = torch.stack([result.hidden_states[depth] for depth in network.depths[:-1]]).half()
            batches.append((states, mask, result.logits.softmax(dim=-1)))
            advance(len(rows))
            if (used := used + states.nbytes) > _MEMORY_BYTES:
                break
    return batches
