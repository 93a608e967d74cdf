"""Counts over a whole batch of texts at once."""

import functools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from foldstream.arrays import Floats

STATISTICS = ("words", "length", "hashtags", "mentions", "links", "emoji", "capitals")
EMOJI_RANGES = (range(0x2600, 0x27C0), range(0x1F1E6, 0x1FB00))
_SPACE, _WORD, _CAPITAL, _EMOJI = 1, 2, 4, 8
_CODE_POINTS = 0x20000


@functools.cache
def _kinds() -> NDArray[np.uint8]:
    characters = np.arange(_CODE_POINTS + 1, dtype=np.uint32).view("U1")
    kinds = _SPACE * np.strings.isspace(characters) + _CAPITAL * np.strings.isupper(characters)
    kinds += _WORD * (np.strings.isalnum(characters) | (characters == "_"))
    for codes in EMOJI_RANGES:
        kinds[codes.start : codes.stop] |= _EMOJI
    return np.asarray(kinds, dtype=np.uint8)


def text_statistics(texts: Sequence[str]) -> Floats:
    """One row per text, one column per name in STATISTICS."""
    lengths = np.fromiter(map(len, texts), np.int64, len(texts))
    # With a space before each text and two at the end, no pattern spans texts or runs off the array.
    codes = np.frombuffer(f" {' '.join(texts)}  ".encode("utf-32-le"), np.uint32)
    bounds = np.concatenate([[0], np.cumsum(lengths + 1)])
    kinds = _kinds().take(codes, mode="clip")
    space = (kinds & _SPACE).view(bool)

    def tags(sign: str) -> NDArray[np.intp]:
        at = np.flatnonzero(codes == ord(sign))
        return at[(kinds[at + 1] & ~kinds[at - 1] & _WORD) > 0]

    def count(at: NDArray[np.intp]) -> NDArray[np.intp]:
        return np.diff(np.searchsorted(at, bounds))

    colons = np.flatnonzero(codes == ord(":"))
    columns = [
        count(np.flatnonzero(space[:-1] & ~space[1:])),
        lengths,
        count(tags("#")),
        count(tags("@")),
        count(colons[(codes[colons + 1] == ord("/")) & (codes[colons + 2] == ord("/"))]),
        count(np.flatnonzero(kinds & _EMOJI > 0)),
        count(np.flatnonzero(kinds & _CAPITAL > 0)),
    ]
    return np.array(columns, dtype=np.float32).T
