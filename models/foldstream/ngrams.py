"""Models that add up a weight for each n-gram: `bow`, `tfidf` and `fasttext`.

An n-gram is known by a 64-bit hash, so a bundle holds none of the training texts' words.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from xxhash import xxh3_64_intdigest

from foldstream.arrays import Floats, Ints
from foldstream.bundle import Bundle
from foldstream.exits import log_softmax
from foldstream.manifest import Grams, NgramSpec
from foldstream.readings import Reading
from foldstream.schema import class_spans

MAX_CHARACTERS = 20_000
Hashes = NDArray[np.uint64]
_WORD = re.compile(r"\w+|[^\w\s]")
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_CHUNK = 256


def hashed_ngrams(texts: Sequence[str], grams: Grams) -> Iterator[tuple[int, Ints, Hashes]]:
    """For each chunk of texts: its size, and every n-gram's text and hash."""
    for start in range(0, len(texts), _CHUNK):
        chunk = [text[:MAX_CHARACTERS].casefold() for text in texts[start : start + _CHUNK]]
        if grams.title:
            chunk = [text.partition("\n")[0] for text in chunk]
        found: list[tuple[Ints, Hashes]] = []
        if grams.words:
            words = [_WORD.findall(text) for text in chunk]
            hashes = [xxh3_64_intdigest(word.encode()) for text in words for word in text]
            found += _runs(np.array(hashes, np.uint64), words, grams.words)
        if grams.characters:
            spaced = [f" {' '.join(text.split())} " for text in chunk]
            codes = np.frombuffer("".join(spaced).encode("utf-32-le"), np.uint32)
            found += _runs(codes.astype(np.uint64), spaced, grams.characters)
        yield (
            len(chunk),
            np.concatenate([each[0] for each in found]),
            np.concatenate([each[1] for each in found]),
        )


def _runs(units: Hashes, texts: Sequence[Any], lengths: Sequence[int]) -> Iterator[tuple[Ints, Hashes]]:
    owners, hashes = np.repeat(np.arange(len(texts)), [len(text) for text in texts]), units
    for length in range(1, max(lengths) + 1):
        if length > 1:
            hashes = hashes[:-1] * _MULTIPLIER + units[length - 1 :]
        if length in lengths:
            inside = owners[: len(hashes)] == owners[length - 1 :]
            yield owners[length - 1 :][inside], hashes[inside]


class Vocabulary(NamedTuple):
    grams: Grams
    keys: Hashes
    """Sorted."""
    idf: Floats

    def matrix(self, texts: Sequence[str]) -> Any:
        """A sparse row of weights for each text."""
        return sparse.vstack([self._rows(*chunk) for chunk in hashed_ngrams(texts, self.grams)], "csr")

    def _rows(self, count: int, owners: Ints, hashes: Hashes) -> Any:
        # Sorted look-ups stay in the cache, and leave each row's columns in order.
        order = np.argsort(hashes)
        owners, hashes = owners[order], hashes[order]
        columns = np.searchsorted(self.keys, hashes).clip(max=len(self.keys) - 1)
        known = self.keys[columns] == hashes
        places = owners[known].astype(np.int32), columns[known].astype(np.int32)
        rows = sparse.csr_array((np.ones(known.sum(), np.float32), places), (count, len(self.keys)))
        owners = np.repeat(np.arange(count), np.diff(rows.indptr))
        if self.grams.weighting == "tfidf":
            rows.data = (1 + np.log(rows.data)) * self.idf[rows.indices]
            rows.data /= np.sqrt(np.bincount(owners, rows.data**2))[owners]
        elif self.grams.weighting == "mean":
            rows.data /= np.bincount(owners, rows.data)[owners]
        return rows


class NgramModel:
    def __init__(self, bundle: Bundle, spec: NgramSpec) -> None:
        self.info = {"graph": "n-gram", "device": "cpu"}
        with np.load(bundle.file(spec.file), allow_pickle=False) as stored:
            self._vocabulary = Vocabulary(spec.grams, stored["keys"], stored["idf"])
            self._weights, self._biases = stored["weights"].astype(np.float32), stored["biases"]
        self._spans = class_spans(bundle.manifest.targets)

    def read(self, texts: Sequence[str]) -> Reading:
        logits = self._vocabulary.matrix(texts) @ self._weights + self._biases
        cut = np.array([len(text) > MAX_CHARACTERS for text in texts])
        return Reading.plain(log_softmax(logits, self._spans))._replace(cut=cut)
