"""Texts to token ids, and token ids to buckets."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np
from tokenizers import Tokenizer

from foldstream.arrays import Flags, Ints

# Far more characters than any token covers; the cut keeps a huge text from costing more than a long one.
_CHARACTERS_PER_TOKEN = 32


def tokenise(tokenizer: Tokenizer, texts: Sequence[str], window: int) -> tuple[list[list[int]], Flags]:
    """Each text's token ids, and whether it ran past the tokenizer's limit.

    The ids of a text longer than `window` are those of its windows, one after another.
    """
    limit = tokenizer.truncation["max_length"] * _CHARACTERS_PER_TOKEN
    encodings = tokenizer.encode_batch_fast([text[:limit] for text in texts])
    cut = [bool(each.overflowing) or len(text) > limit for each, text in zip(encodings, texts, strict=True)]
    tokens = [each.ids for each in encodings]
    return [ids if len(ids) <= window else _in_windows(ids, window) for ids in tokens], np.array(cut, bool)


def _in_windows(ids: list[int], window: int) -> list[int]:
    """The fewest windows, all of one length so that they need no padding. They overlap by a token at most."""
    first, *inner, last = ids
    count = math.ceil(len(inner) / (window - 2))
    size = math.ceil(len(inner) / count)
    starts = (number * len(inner) // count for number in range(count))
    return [token for start in starts for token in (first, *inner[start : start + size], last)]


def split_windows(tokens: Sequence[list[int]], window: int) -> tuple[list[list[int]], Ints]:
    """All the texts' windows, and how many each text has."""
    counts = [-(-len(ids) // window) for ids in tokens]
    windows = [
        ids[at : at + len(ids) // count]
        for ids, count in zip(tokens, counts, strict=True)
        for at in range(0, len(ids), len(ids) // count)
    ]
    return windows, np.array(counts)


def buckets(lengths: Sequence[int], budget: int) -> Iterator[list[int]]:
    """Groups of positions, longest texts first, of one text or of at most `budget` tokens once padded."""
    bucket: list[int] = []
    width = 0
    for position in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        if bucket and (len(bucket) + 1) * width > budget:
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
    ids[mask] = np.fromiter(itertools.chain.from_iterable(sequences), np.int64)
    return ids, mask.astype(np.int64)
