"""A Hugging Face classifier with an exit head after each layer, and its tokenizer."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer
from torch import Tensor, nn

from foldstream.arrays import Floats
from foldstream.errors import FoldstreamError
from foldstream.tokens import buckets, pad, tokenise
from foldstream_export.families import family_of

_INFERENCE_TOKENS = 2048
transformers.logging.set_verbosity_error()


class ExitHead(nn.Module):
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


class Network(nn.Module):
    def __init__(self, classifier: Any, tokenizer: Tokenizer, *, exits: bool) -> None:
        super().__init__()
        self.classifier, self.config, self.tokenizer = classifier, classifier.config, tokenizer
        self.family = family_of(self.config)
        self.pad_id: int = self.config.pad_token_id or 0
        layers = self.config.num_hidden_layers
        self.depths = tuple(range(1, layers + 1)) if exits and self.family else (layers,)
        self.heads = nn.ModuleList(
            ExitHead(self.config.hidden_size, self.config.num_labels) for _ in self.depths[:-1]
        )

    @classmethod
    def pretrained(cls, name: str, classes: int, max_tokens: int, *, exits: bool) -> "Network":
        classifier, _, tokenizer = _load(name, max_tokens, num_labels=classes, ignore_mismatched_sizes=True)
        return cls(classifier, tokenizer, exits=exits)

    @classmethod
    def fine_tuned(cls, name: str, max_tokens: int, *, exits: bool) -> "Network":
        classifier, missing, tokenizer = _load(name, max_tokens)
        if missing:
            raise FoldstreamError(
                f"{name} is not a fine-tuned classifier: it lacks {missing[0]}. "
                f"Use `foldstream train --encoder {name}` on labelled data."
            )
        config = classifier.config
        if config.num_labels < 2 or config.problem_type not in (None, "single_label_classification"):
            raise FoldstreamError(f"{name} does not choose one class of several, so it cannot be imported.")
        return cls(classifier, tokenizer, exits=exits)

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> dict[str, Tensor]:
        """`logits` and the first token's `embedding`, by text and exit."""
        result = self.classifier(
            input_ids=input_ids, attention_mask=attention_mask, output_hidden_states=True
        )
        hidden = [result.hidden_states[depth] for depth in self.depths]
        logits = [head(states, attention_mask) for head, states in zip(self.heads, hidden, strict=False)]
        return {
            "logits": torch.stack([*logits, result.logits], dim=1),
            "embedding": torch.stack([states[:, 0] for states in hidden], dim=1),
        }

    def save(self, folder: Path, base: str, classes: Sequence[str]) -> None:
        """The classifier without its exit heads, for transformers and other engines."""
        self.config.id2label = dict(enumerate(classes))
        self.config.label2id = {name: number for number, name in enumerate(classes)}
        self.classifier.save_pretrained(folder)
        limit = self.tokenizer.truncation["max_length"]
        transformers.AutoTokenizer.from_pretrained(base, model_max_length=limit).save_pretrained(folder)

    def tokens(self, texts: Sequence[str]) -> list[list[int]]:
        return tokenise(self.tokenizer, texts)[0]

    def batch(self, tokens: Sequence[list[int]]) -> list[Tensor]:
        """Padded ids and their mask, on this network's device."""
        return [torch.from_numpy(array).to(self.classifier.device) for array in pad(tokens, self.pad_id)]

    @torch.inference_mode()
    def infer(self, tokens: Sequence[list[int]]) -> tuple[Floats, Floats]:
        """Logits and embeddings, by text and exit."""
        self.eval()
        logits = np.empty((len(tokens), len(self.depths), self.config.num_labels), np.float32)
        embedding = np.empty((len(tokens), len(self.depths), self.config.hidden_size), np.float16)
        for bucket in buckets([len(ids) for ids in tokens], _INFERENCE_TOKENS, padded=True):
            result = self(*self.batch([tokens[position] for position in bucket]))
            logits[bucket] = result["logits"].float().cpu().numpy()
            embedding[bucket] = result["embedding"].float().cpu().numpy()
        return logits, embedding


def _load(name: str, max_tokens: int, **options: Any) -> tuple[Any, list[str], Tokenizer]:
    try:
        wrapper = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        classifier, loading = transformers.AutoModelForSequenceClassification.from_pretrained(
            name,
            trust_remote_code=False,
            dtype=torch.float32,
            output_loading_info=True,
            **options,
        )
    except (OSError, ValueError) as error:
        raise FoldstreamError(f"Cannot load the encoder {name!r}: {str(error).splitlines()[0]}") from None
    config = classifier.config
    if not wrapper.is_fast or wrapper.cls_token is None or config.is_encoder_decoder:
        raise FoldstreamError(f"{name} is not a BERT-family encoder with a fast tokenizer.")
    tokenizer = wrapper.backend_tokenizer
    tokenizer.no_padding()
    # RoBERTa and its kin spend two positions on padding.
    positions = config.max_position_embeddings - 2 * hasattr(classifier.base_model.embeddings, "padding_idx")
    tokenizer.enable_truncation(min(max_tokens, positions))
    return classifier, loading["missing_keys"], tokenizer
