"""A Hugging Face classifier with an exit head after each layer, and its tokenizer."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer
from torch import Tensor, nn

from foldstream.arrays import Floats
from foldstream.errors import FoldstreamError
from foldstream_export.emoji import add_emoji
from foldstream_export.families import family_of
from foldstream_export.learner import AttentionHead, Learner

transformers.logging.set_verbosity_error()


class Network(Learner):
    def __init__(
        self, classifier: Any, tokenizer: Tokenizer, max_tokens: int, *, exits: bool, aspects: bool = False
    ) -> None:
        """With `aspects` the last head attends too, since one token's state cannot answer many labels."""
        super().__init__()
        self.classifier, self.config, self.tokenizer = classifier, classifier.config, tokenizer
        config = self.config
        self.family, self.pad_id = family_of(config), config.pad_token_id or 0
        self.classes, self.width, layers = config.num_labels, config.hidden_size, config.num_hidden_layers
        self.depths = tuple(range(1, layers + 1)) if exits and self.family else (layers,)
        self.heads = nn.ModuleList(
            AttentionHead(self.width, self.classes) for _ in (self.depths if aspects else self.depths[:-1])
        )
        # RoBERTa and its kin spend two positions on padding.
        spent = 2 * hasattr(classifier.base_model.embeddings, "padding_idx")
        self.window = min(max_tokens, config.max_position_embeddings - spent)
        tokenizer.enable_truncation(max_tokens)
        # Word embeddings are half of a small encoder's weights, and gain nothing from a few thousand texts.
        classifier.get_input_embeddings().requires_grad_(False)

    @classmethod
    def pretrained(cls, name: str, classes: int, max_tokens: int, *, exits: bool, aspects: bool) -> "Network":
        classifier, _, tokenizer = _load(name, num_labels=classes, ignore_mismatched_sizes=True)
        add_emoji(classifier, tokenizer)
        return cls(classifier, tokenizer, max_tokens, exits=exits, aspects=aspects)

    @classmethod
    def fine_tuned(cls, name: str, max_tokens: int, *, exits: bool) -> "Network":
        classifier, missing, tokenizer = _load(name)
        if missing:
            raise FoldstreamError(
                f"{name} is not a fine-tuned classifier: it lacks {missing[0]}. "
                f"Use `foldstream train --encoder {name}` on labelled data."
            )
        config = classifier.config
        if config.num_labels < 2 or config.problem_type not in (None, "single_label_classification"):
            raise FoldstreamError(f"{name} does not choose one class of several, so it cannot be imported.")
        return cls(classifier, tokenizer, max_tokens, exits=exits)

    @property
    def head_size(self) -> int:
        return int(self.width // self.config.num_attention_heads)

    def pretrained_weights(self) -> set[nn.Parameter]:
        return set(self.classifier.base_model.parameters())

    def frozen_words(self) -> nn.Module | None:
        return self.classifier.get_input_embeddings()  # type: ignore[no-any-return]

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> dict[str, Tensor]:
        """`logits` and the first token's `embedding`, by text and exit."""
        result = self.classifier(
            input_ids=input_ids, attention_mask=attention_mask, output_hidden_states=True
        )
        hidden = [result.hidden_states[depth] for depth in self.depths]
        logits = [head(states, attention_mask) for head, states in zip(self.heads, hidden, strict=False)]
        return {
            "logits": torch.stack([*logits, result.logits][: len(self.depths)], dim=1),
            "embedding": torch.stack([states[:, 0] for states in hidden], dim=1),
        }

    @torch.no_grad()
    def shift(self, shifts: Floats) -> None:
        """Adds to the logits of every text, by exit and class."""
        last = [each for each in self.classifier.modules() if isinstance(each, nn.Linear)][-1]
        votes = [head.get_parameter("project.bias")[self.classes :] for head in self.heads]
        for bias, shift in zip([*votes, last.bias], shifts, strict=False):
            bias += torch.from_numpy(shift).to(self.device)

    def save(self, folder: Path, base: str, classes: Sequence[str]) -> None:
        """The classifier without its exit heads, for transformers and other engines."""
        self.config.id2label = dict(enumerate(classes))
        self.config.label2id = {name: number for number, name in enumerate(classes)}
        self.classifier.save_pretrained(folder)
        wrapper = transformers.AutoTokenizer.from_pretrained(base, model_max_length=self.window)
        added = sorted(self.tokenizer.get_added_tokens_decoder().items())
        wrapper.add_tokens([token for _, token in added if not token.special])
        # Engines that read tokenizer.json alone would otherwise cut and pad as the base model did.
        wrapper.backend_tokenizer.no_padding()
        wrapper.backend_tokenizer.enable_truncation(self.window)
        wrapper.save_pretrained(folder)


def _load(name: str, **options: Any) -> tuple[Any, list[str], Tokenizer]:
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
    return classifier, loading["missing_keys"], tokenizer
