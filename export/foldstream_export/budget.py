"""Exports a trained encoder, and spends the quality budget on int8 and early exit."""

import logging
import math
from collections.abc import Sequence

import numpy as np
from msgspec.structs import replace

from foldstream.arrays import Floats, Ints
from foldstream.exits import exit_scores, log_softmax, take_exits
from foldstream.manifest import Exits
from foldstream.quality import mean_macro_f1
from foldstream.readings import Reading
from foldstream_export.calibration import calibrate, expected_cost, rounding_cost
from foldstream_export.draft import Draft
from foldstream_export.folds import OutOfFold
from foldstream_export.graphs.writer import EncoderWriter
from foldstream_export.kinds import Job, Trained
from foldstream_export.learner import Learner
from foldstream_export.mixing import class_weights, fit_mix
from foldstream_export.thresholds import boldest_exits, tightened

log = logging.getLogger(__name__)
# A cost measured on some rows differs on others, so only this share of the budget is spent.
_SPENT = 0.5
# The same on the served model's rows, where costs are overstated.
_SPENT_AS_SERVED = 0.75
_BLURRED_ROWS, _BLUR = 4000, 0.5
# Rounding flips about one label in a hundred, and a rare class needs many flips for a steady cost.
_ROUNDED_ROWS = 100_000
_SAMPLED = 2000
# `prune`'s price at the first try, as a multiple of the budget, and the share that pruned int8 may cost.
_FIRST_PRICE, _SPENT_ON_PRUNED = 10, 0.4
# The cost grows with about this power of the price.
_GROWTH = 1.5
_TRIES, _SHORT_OF_LIMIT = 4, 0.8


def export_within_budget(network: Learner, base: str, folds: OutOfFold, job: Job, draft: Draft) -> Trained:
    corpus, fit, choose, spans = job.corpus, job.splits.fit, job.splits.choose, job.corpus.spans
    # int8 is fitted to other rows than those that measure its cost.
    sample, texts = np.random.default_rng(0).permutation(fit)[:_SAMPLED], corpus.texts(choose)
    writer = EncoderWriter(network, draft, base, corpus.texts(sample))
    spec, budget = writer.spec, job.recipe.quality_budget / 100
    exact = draft.encoder(spec, "fp32").logits(texts)
    exits = replace(spec.exits, temperatures=calibrate(exact, corpus.labels[choose], spans))
    fold_exits = replace(exits, temperatures=calibrate(folds.logits[fit], corpus.labels[fit], spans))

    unseen, deepest = (
        exit_scores(folds.logits[fit], fold_exits, spans),
        exit_scores(exact, exits, spans)[:, -1],
    )
    # The rows that make choices are too few to show tenths of a point, so the folds' rows join them.
    scores, labels = np.concatenate([unseen[:, -1], deepest]), corpus.labels[np.concatenate([fit, choose])]
    # Labels will be chosen with class weights, and rare classes are the first to be missed.
    tilt = np.log(class_weights(scores, labels, spans) or 1)

    def within(points: float, served: Floats) -> Exits:
        scores = exit_scores(served, exits, spans)
        found = thresholds_within(points, unseen, corpus.labels[fit], scores, spec.exits, spans, tilt)
        return replace(exits, thresholds=found)

    allowed, others = budget * _SPENT_ON_PRUNED, _blurred(unseen[:, -1:], spans, _ROUNDED_ROWS)[:, 0]
    # Fewer texts reach a later layer, so pruning it saves less time.
    depths = np.take(exits.depths, take_exits(exact, within(budget - allowed, exact), spans)[1])
    prices = _FIRST_PRICE * budget * np.mean(depths[:, None] > np.arange(exits.depths[-1]), axis=0)
    for left in reversed(range(_TRIES)):
        spec, cost = writer.with_int8(prices.tolist() if budget else None), math.inf
        if budget and "int8" in spec.graphs:
            rounded = draft.encoder(spec, "int8").logits(texts)
            last = exit_scores(rounded, exits, spans)[:, -1]
            cost = max(rounding_cost(deepest, last, others, spans, tilt), 0)
            log.info("This int8 graph is expected to cost %.2f points of macro-F1.", 100 * cost)
        if cost <= allowed or not (writer.prunes and prices.any()):
            break
        # A try takes minutes, so they are few, and the last prunes nothing.
        prices *= (_SHORT_OF_LIMIT * allowed / cost) ** (1 / _GROWTH) if left > 1 else 0
        log.info("Trying again with less pruning.")

    if cost < budget:
        spec, exits = replace(spec, cpu_graph="int8"), within(budget - cost, rounded)
    elif budget and "int8" in spec.graphs:
        log.warning("That is over the quality budget, so CPUs will run fp32.")

    scores, taken = take_exits(folds.logits[fit], replace(fold_exits, thresholds=exits.thresholds), spans)
    reading = Reading.plain(scores)._replace(
        extras=folds.embedding[fit, taken].astype(np.float32), depth=np.take(exits.depths, taken)
    )
    return Trained(
        replace(spec, exits=exits, embedding_columns=tuple(range(spec.width))), reading, folds.curves
    )


def thresholds_within(
    budget: float,
    scores: Floats,
    labels: Ints,
    served: Floats,
    exits: Exits,
    spans: Sequence[slice],
    tilt: Floats,
) -> tuple[float, ...]:
    """`scores` are out of fold, and `served` are the served model's for texts that it has not seen."""
    truth, served = _judge(scores, labels, spans), _blurred(served, spans, _BLURRED_ROWS)

    def qualities(taken: Floats) -> Floats:
        return np.array(
            [mean_macro_f1(labels, taken + tilt, spans), -expected_cost(truth, taken + tilt, spans)]
        )

    def served_cost(taken: Floats) -> float:
        # These rows are too few to fit a judge, so the last head is taken at its word, which errs high.
        return expected_cost(served[:, -1], taken + tilt, spans)

    limits = qualities(scores[:, -1]) - budget * _SPENT
    most = served_cost(served[:, -1]) + budget * _SPENT_AS_SERVED
    exits = boldest_exits(scores, exits, spans, lambda taken: all(qualities(taken) >= limits), tilt)
    # The served model learnt from more rows than any fold, and may make better use of its late layers.
    # Its rows only check: thresholds fitted to them would dodge their few mistakes, and hide the cost.
    return tightened(served, exits, spans, lambda taken: served_cost(taken) <= most).thresholds


def _blurred(scores: Floats, spans: Sequence[slice], rows: int) -> Floats:
    """Copies of each row, with all its heads moved alike, so that near misses count as partial mistakes.

    A budget allows one or two mistakes in a few hundred rows, and their count alone is mostly luck.
    """
    copies = scores.repeat(-(-rows // len(scores)), axis=0)
    moves = np.random.default_rng(0).normal(0, _BLUR, (len(copies), 1, scores.shape[2]))
    return log_softmax(copies + moves, spans)


def _judge(scores: Floats, labels: Ints, spans: Sequence[slice]) -> Floats:
    """All heads together. The last is no oracle: where it overrules an earlier one, it is often wrong.

    The loss that this judge expects is far steadier than the one that the labels show.
    """
    heads = list(scores.swapaxes(0, 1))
    return log_softmax(fit_mix(heads, labels, spans)(heads), spans)
