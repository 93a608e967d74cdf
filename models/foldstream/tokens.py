"""Texts to token ids, and token ids to buckets."""

from collections.abc import Iterator, Sequence

import numpy as np
from tokenizers import Tokenizer

from foldstream.arrays import Flags, Ints

# Far more characters than any token covers; the cut keeps a huge text from costing more than a long one.
_CHARACTERS_PER_TOKEN = 32


def tokenise(tokenizer: Tokenizer, texts: Sequence[str]) -> tuple[list[list[int]], Flags]:
    """Each text's token ids, and whether it ran past the tokenizer's limit."""
    limit = tokenizer.truncation["max_length"] * _CHARACTERS_PER_TOKEN
    encodings = tokenizer.encode_batch_fast([text[:limit] for text in texts])
    cut = [bool(each.overflowing) or len(text) > limit for each, text in zip(encodings, texts, strict=True)]
    return [each.ids for each in encodings], np.array(cut, dtype=bool)


def buckets(lengths: Sequence[int], budget: int, *, padded: bool) -> Iterator[list[int]]:
    """Groups of positions, longest texts first, of at most `budget` tokens each, or of one text.

    Unpadded groups hold one length only. That wastes nothing, and no arithmetic depends on batch mates.
    """
    bucket: list[int] = []
    width = 0
    for position in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        if bucket and ((len(bucket) + 1) * width > budget or (not padded and lengths[position] != width)):
            yield bucket
            bucket = []
        if not bucket:
            width = lengths[position]
        bucket.append(position)
    if bucket:
        yield bucket


def pad(sequences: Sequence[Sequence[int]], pad_id: int) -> tuple[Ints, Ints]:
    """Token ids and attention mask."""
    lengths = np.array([len(sequence) for sequence in sequences])
    mask = np.arange(lengths.max()) < lengths[:, None]
    ids = np.full(mask.shape, pad_id, dtype=np.int64)
    ids[mask] = [token for sequence in sequences for token in sequence]
    return ids, mask.astype(np.int64)
