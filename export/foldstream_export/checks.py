"""Catches data that would train without an error, and give a useless or flattering bundle."""

from collections.abc import Collection, Sequence

import numpy as np
from sklearn.metrics import f1_score
from sklearn.tree import DecisionTreeClassifier
from tokenizers import Tokenizer

from foldstream.errors import FoldstreamError
from foldstream.quality import last_of_each_user
from foldstream_export.corpus import Corpus
from foldstream_export.splits import Splits

_LEAK_F1, _LEAK_ROWS, _LEAK_LEAVES = 0.98, 20, 64
_MOST_UNKNOWN = 0.2
_UNKNOWN_TOKENS = ("[UNK]", "<unk>")


def check_leaks(corpus: Corpus, allowed: Collection[str]) -> None:
    """A metadata column that tells a class almost perfectly was probably written after the label."""
    schema, events = corpus.schema, corpus.events
    columns = {name: [event.numbers[at] for event in events] for at, name in enumerate(schema.numbers)}
    for at, name in enumerate(schema.categories):
        codes: dict[str, int] = {}
        columns[name] = [codes.setdefault(event.categories[at], len(codes)) for event in events]
    for target, labels in zip(corpus.targets, corpus.labels.T, strict=True):
        # One row per user, or a column that merely tells users apart would seem to tell their labels.
        rows = last_of_each_user(events) if corpus.level == "user" else np.arange(len(events))
        fit, test = np.array_split(np.random.default_rng(0).permutation(rows[labels[rows] >= 0]), 2)
        common = np.flatnonzero(np.bincount(labels[test]) >= _LEAK_ROWS)
        for name in (name for name in columns if name not in allowed and len(common)):
            values = np.c_[columns[name]].clip(-1e30, 1e30)
            tree = DecisionTreeClassifier(max_leaf_nodes=_LEAK_LEAVES, random_state=0).fit(
                values[fit], labels[fit]
            )
            guesses = tree.predict(values[test])
            scores = f1_score(labels[test], guesses, labels=common, average=None, zero_division=0)
            # A class with nearly all the rows scores that well with no help.
            telling = (scores >= _LEAK_F1) & (np.bincount(labels[test])[common] < 0.9 * len(test))
            if telling.any():
                told = target.classes[common[telling][0]]
                raise FoldstreamError(
                    f"--meta {name} alone tells whether {target.name!r} is {told!r}, so it probably gives "
                    "the label away. Leave it out, or, if it really is known when an event arrives, add "
                    f"--allow-leak {name}."
                )


def count_repeats(corpus: Corpus, splits: Splits) -> int:
    fitted = set(corpus.texts(splits.fit))
    return sum(text in fitted for text in corpus.texts(splits.report))


def check_vocabulary(encoder: str, tokenizer: Tokenizer, tokens: Sequence[list[int]]) -> None:
    unknown = {tokenizer.token_to_id(token) for token in _UNKNOWN_TOKENS}
    inner = [token in unknown for ids in tokens[:: 1 + len(tokens) // 2000] for token in ids[1:-1]]
    if inner and (share := np.mean(inner)) > _MOST_UNKNOWN:
        raise FoldstreamError(
            f"{share:.0%} of these texts' tokens are unknown to {encoder}. Choose an --encoder for their "
            "language, such as google-bert/bert-base-chinese or FacebookAI/xlm-roberta-base."
        )
