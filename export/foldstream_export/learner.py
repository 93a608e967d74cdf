"""What the fine-tuning loop needs of a torch model."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor, nn

from foldstream.arrays import Floats
from foldstream.tokens import buckets, pad, split_windows, tokenise

_INFERENCE_TOKENS = 2048


class Learner(nn.Module):
    """`forward` takes token ids and their mask, and gives `logits` and `embedding` by text and exit."""

    tokenizer: Tokenizer
    pad_id: int
    window: int
    classes: int
    width: int
    depths: tuple[int, ...]

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def pretrained_weights(self) -> set[nn.Parameter]:
        return set()

    def frozen_words(self) -> nn.Module | None:
        return None

    def tokens(self, texts: Sequence[str]) -> list[list[int]]:
        return tokenise(self.tokenizer, texts, self.window)[0]

    def batch(self, tokens: Sequence[list[int]]) -> list[Tensor]:
        """Padded ids and their mask, on this model's device."""
        return [torch.from_numpy(array).to(self.device) for array in pad(tokens, self.pad_id)]

    def read(self, tokens: Sequence[list[int]]) -> tuple[Tensor, Tensor]:
        """Logits and embeddings of whole texts. Windows are pooled as `Encoder` pools them."""
        windows, counts = split_windows(tokens, self.window)
        result: dict[str, Any] = self(*self.batch(windows))
        logits, embedding = result["logits"].float(), result["embedding"]
        if len(windows) == len(tokens):
            return logits, embedding
        pooled = [each.logsumexp(dim=0) - np.log(len(each)) for each in logits.split(counts.tolist())]
        return torch.stack(pooled), embedding[counts.cumsum() - counts]

    @torch.inference_mode()
    def infer(
        self, tokens: Sequence[list[int]], advance: Callable[[int], None] | None = None
    ) -> tuple[Floats, Floats]:
        """`advance` is told of each token read."""
        self.eval()
        logits = np.empty((len(tokens), len(self.depths), self.classes), np.float32)
        embedding = np.empty((len(tokens), len(self.depths), self.width), np.float16)
        for bucket in buckets([len(ids) for ids in tokens], _INFERENCE_TOKENS):
            result = self.read([tokens[position] for position in bucket])
            logits[bucket], embedding[bucket] = (each.float().cpu().numpy() for each in result)
            if advance:
                advance(sum(len(tokens[position]) for position in bucket))
        return logits, embedding


class AttentionHead(nn.Module):
    """Each class attends over the tokens. It starts as mean pooling."""

    def __init__(self, width: int, classes: int) -> None:
        super().__init__()
        self.project = nn.Linear(width, 2 * classes)
        nn.init.zeros_(self.project.weight)
        nn.init.zeros_(self.project.bias)

    def forward(self, hidden: Tensor, mask: Tensor) -> Tensor:
        classes = self.project.out_features // 2
        # Flattened, this exports as a Gemm. A fourth MatMul beside Q, K and V would stop attention's fusion.
        flat = self.project(hidden.reshape(-1, self.project.in_features))
        projected = flat.reshape(mask.shape[0], -1, 2 * classes).transpose(1, 2)
        attention = projected[:, :classes].masked_fill(mask[:, None] == 0, -1e4).softmax(dim=-1)
        # A product and not a sum: ONNX Runtime's reductions add in an order that depends on the batch.
        return (attention[:, :, None] @ projected[:, classes:, :, None]).reshape(-1, classes)  # type: ignore[no-any-return]
