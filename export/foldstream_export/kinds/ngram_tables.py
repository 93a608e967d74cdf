"""The vocabulary and the stored weights of an n-gram model."""

from collections.abc import Sequence

import numpy as np

from foldstream.arrays import Floats
from foldstream.bundle import checksum
from foldstream.exits import log_softmax
from foldstream.manifest import Grams, NgramSpec
from foldstream.ngrams import Vocabulary, hashed_ngrams
from foldstream.readings import Reading
from foldstream_export.draft import Draft
from foldstream_export.kinds import Job, Trained
from foldstream_export.mixing import fit_calibration


def fit_vocabulary(texts: Sequence[str], grams: Grams, most: int) -> Vocabulary:
    """The n-grams that occur in most texts."""
    keys, counts = [], []
    for _, owners, hashes in hashed_ngrams(texts, grams):
        order = np.lexsort((owners, hashes))
        owners, hashes = owners[order], hashes[order]
        first_in_text = np.append(True, (hashes[1:] != hashes[:-1]) | (owners[1:] != owners[:-1]))
        found = np.unique_counts(hashes[first_in_text])
        keys.append(found.values)
        counts.append(found.counts.astype(np.int32))
    distinct, places = np.unique(np.concatenate(keys), return_inverse=True)
    spread = np.bincount(places, np.concatenate(counts))
    # One that a single text holds tells nothing about another.
    kept = np.sort(np.argsort(-spread, kind="stable")[: np.clip((spread > 1).sum(), 1, most)])
    return Vocabulary(
        grams, distinct[kept], (1 + np.log((1 + len(texts)) / (1 + spread[kept]))).astype(np.float32)
    )


def write_table(
    name: str,
    job: Job,
    draft: Draft,
    vocabulary: Vocabulary,
    served: tuple[Floats, Floats],
    logits: Floats,
    curves: list[list[float]],
) -> Trained:
    """Calibrates the `served` weights and biases on the out-of-fold `logits`, and stores them."""
    fit, spans, path = job.splits.fit, job.corpus.spans, draft.path("ngrams.npz")
    matrix, biases = fit_calibration(logits[fit], job.corpus.labels[fit], spans)
    weights = (served[0] @ matrix.astype(np.float32)).astype(np.float16)
    np.savez(
        path, keys=vocabulary.keys, idf=vocabulary.idf, weights=weights, biases=served[1] @ matrix + biases
    )
    spec = NgramSpec(id=checksum(path)[:16], base=name, file=path.name, grams=vocabulary.grams)
    return Trained(spec, Reading.plain(log_softmax(logits[fit] @ matrix + biases, spans)), curves)
