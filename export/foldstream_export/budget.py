"""Exports a trained encoder, and spends the quality budget on int8 and early exit."""

import logging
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
from foldstream_export.graphs.writer import write_encoder
from foldstream_export.kinds import Job, Trained
from foldstream_export.learner import Learner
from foldstream_export.mixing import class_weights, fit_mix
from foldstream_export.thresholds import boldest_exits

log = logging.getLogger(__name__)
# A cost measured on some rows differs on others, so only this share of the budget is spent.
_SPENT = 0.5


def export_within_budget(network: Learner, base: str, folds: OutOfFold, job: Job, draft: Draft) -> Trained:
    corpus, fit, choose, spans = job.corpus, job.splits.fit, job.splits.choose, job.corpus.spans
    texts = corpus.texts(choose)
    spec = write_encoder(network, draft, base, texts, fixed_scales=True)
    exact = draft.encoder(spec, "fp32").logits(texts)
    exits = replace(spec.exits, temperatures=calibrate(exact, corpus.labels[choose], spans))
    fold_exits = replace(exits, temperatures=calibrate(folds.logits[fit], corpus.labels[fit], spans))

    if "int8" in spec.graphs and job.recipe.quality_budget:
        rounded = exit_scores(draft.encoder(spec, "int8").logits(texts), exits, spans)
        unseen = exit_scores(folds.logits[fit], fold_exits, spans)
        # The rows that make choices are too few to show tenths of a point, so the folds' rows join them.
        scores, labels = np.concatenate([unseen, rounded]), corpus.labels[np.concatenate([fit, choose])]
        # Labels will be chosen with class weights, and rare classes are the first to be missed.
        tilt = np.log(class_weights(scores[:, -1], labels, spans) or 1)
        deepest = exit_scores(exact, exits, spans)[:, -1]
        cost = rounding_cost(deepest, rounded[:, -1], unseen[:, -1], spans, tilt)
        log.info("int8 is expected to cost %.2f points of macro-F1.", 100 * cost)
        if (left := job.recipe.quality_budget / 100 - max(cost, 0)) <= 0:
            log.warning("That is over the quality budget, so CPUs will run fp32.")
        else:
            thresholds = _thresholds(scores, labels, slice(len(fit), None), spec.exits, spans, tilt, left)
            exits = replace(exits, thresholds=thresholds)
            spec = replace(spec, cpu_graph="int8")

    scores, taken = take_exits(folds.logits[fit], replace(fold_exits, thresholds=exits.thresholds), spans)
    reading = Reading.plain(scores)._replace(
        extras=folds.embedding[fit, taken].astype(np.float32), depth=np.take(exits.depths, taken)
    )
    return Trained(
        replace(spec, exits=exits, embedding_columns=tuple(range(spec.width))), reading, folds.curves
    )


def _thresholds(
    scores: Floats,
    labels: Ints,
    served: slice,
    exits: Exits,
    spans: Sequence[slice],
    tilt: Floats,
    budget: float,
) -> tuple[float, ...]:
    """The `served` rows went through the served model, and the others through the folds."""
    deepest, truth = scores[:, -1], _judge(scores, labels, spans)
    served_truth = _judge(scores[served], labels[served], spans)

    def qualities(taken: Floats) -> Floats:
        measured, expected = (
            mean_macro_f1(labels, taken + tilt, spans),
            -expected_cost(truth, taken + tilt, spans),
        )
        # The served model learnt from more rows than any fold, and may make better use of its late layers.
        return np.array([measured, expected, -expected_cost(served_truth, taken[served] + tilt, spans)])

    limits = qualities(deepest) - budget * np.array([_SPENT, _SPENT, 1])
    # The served model's few rows count as much as all the others.
    shares = np.ones((len(scores), 1))
    shares[served] = len(scores) / len(served_truth)
    return boldest_exits(
        scores, exits, spans, lambda taken: all(qualities(taken) >= limits), tilt, shares
    ).thresholds


def _judge(scores: Floats, labels: Ints, spans: Sequence[slice]) -> Floats:
    """All heads together. The last is no oracle: where it overrules an earlier one, it is often wrong.

    The loss that this judge expects is far steadier than the one that the labels show.
    """
    heads = list(scores.swapaxes(0, 1))
    return log_softmax(fit_mix(heads, labels, spans)(heads), spans)
