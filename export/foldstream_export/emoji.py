"""Gives an encoder the emoji that its vocabulary lacks. Each starts from the words of its Unicode name."""

import unicodedata
from typing import Any

import torch
from tokenizers import AddedToken, Tokenizer

from foldstream.text_statistics import EMOJI_RANGES

_EMPTY_WORDS = {"AND", "BLACK", "FACE", "HEAVY", "OF", "SIGN", "SYMBOL", "WHITE", "WITH"}


@torch.no_grad()
def add_emoji(classifier: Any, tokenizer: Tokenizer) -> None:
    unknown, names = tokenizer.token_to_id("[UNK]"), {}
    for emoji in (chr(code) for codes in EMOJI_RANGES for code in codes):
        name = " ".join(word for word in unicodedata.name(emoji, "").split() if word not in _EMPTY_WORDS)
        ids = [token for token in tokenizer.encode(name.lower()).ids[1:-1] if token != unknown]
        if ids and unknown in tokenizer.encode(emoji).ids:
            names[emoji] = ids
    if not names:
        return
    known = classifier.get_input_embeddings().weight.clone()
    tokenizer.add_tokens([AddedToken(emoji, normalized=False) for emoji in names])
    size = max(tokenizer.get_vocab_size(), len(known))
    words = classifier.resize_token_embeddings(size, mean_resizing=False).weight
    for emoji, ids in names.items():
        # A mean of several vectors is shorter than any of them.
        mean = known[ids].mean(dim=0)
        words[tokenizer.token_to_id(emoji)] = mean * known[ids].norm(dim=1).mean() / mean.norm()
