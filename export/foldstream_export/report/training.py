"""The report of `train`: the held-out rows' figures, and what only training can show."""

import logging
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from foldstream.arrays import Floats
from foldstream.features import Features
from foldstream.quality import judged_rows, mean_macro_f1
from foldstream.scorer import Scorer
from foldstream_export.assembly import Assembly
from foldstream_export.checks import count_repeats
from foldstream_export.draft import Draft
from foldstream_export.kinds import Job, Trained, trainer_for
from foldstream_export.report.evaluation import embed
from foldstream_export.report.figures import Figures, Sample
from foldstream_export.report.page import write_report
from foldstream_export.report.rivals import rivals
from foldstream_export.stacking import StackerSearch

log = logging.getLogger(__name__)
# Comparisons are fitted on the latest rows only, so that the report never takes longer than the training.
_COMPARED_ROWS = 20_000


def write_training_report(
    path: Path,
    job: Job,
    assembly: Assembly,
    trained: Sequence[Trained],
    features: Features,
    *,
    learning_curve: bool,
) -> None:
    log.info("Comparing with other models for the report.")
    corpus, rows, scorer = job.corpus, job.splits.report, Scorer(assembly.bundle)
    sample = Sample(scorer, corpus.events_at(rows), corpus.labels[rows], features.take(rows))
    figures = sample.figures(embed(assembly.bundle, corpus.texts(rows[sample.mapped])))
    figures |= {"data": "held-out rows", "repeats": count_repeats(corpus, job.splits)}
    figures["folds"] = [{"model": each.spec.base, "epochs": each.curves} for each in trained]

    smaller = replace(job, splits=job.splits.thinned(job.splits.fit[-_COMPARED_ROWS:]))
    baseline = None if job.recipe.encoder == ("tfidf",) else _train_alone("tfidf", smaller)
    for number, (target, span) in enumerate(zip(corpus.targets, corpus.spans, strict=True)):
        if stages := figures["targets"][target.name].get("stages"):
            first = {} if baseline is None else {"TF-IDF": sample.compared(number, baseline[:, span])}
            added, others = _comparisons(smaller, sample, features, number)
            stages = (
                first | {"Text model": stages["Text model"]} | added | {"As shipped": stages["As shipped"]}
            )
            figures["targets"][target.name] |= {"stages": stages, "rivals": others}
    if learning_curve:
        figures["learning_curve"] = _learning_curve(job, assembly)
    write_report(path, figures)


def _comparisons(job: Job, sample: Sample, features: Features, number: int) -> tuple[Figures, Figures]:
    """What metadata and aggregates add, and other classifiers over the same columns."""
    search, rows = StackerSearch.of(job, features, sample.scorer.manifest, number), job.splits.report
    if not search.possible:
        return {}, {}
    own, user = search.groups()
    groups = {"+ metadata": own} | ({"+ aggregates": own + user} if user else {})
    added = {
        name: sample.compared(number, np.exp(search.scores_with(each, rows))) for name, each in groups.items()
    }
    fit = job.splits.fit[search.labels[job.splits.fit] >= 0]
    same = features._replace(numbers=features.numbers[:, own + user])
    found = rivals(same.take(fit), search.labels[fit], same.take(rows), job.threads)
    return added, {"CatBoost": [*added.values()][-1]} | {
        name: sample.compared(number, each) for name, each in found
    }


def _train_alone(name: str, job: Job) -> Floats:
    """One more text model's probabilities for the rows that report."""
    corpus = job.corpus
    with tempfile.TemporaryDirectory() as folder:
        draft = Draft(Path(folder), corpus.schema, corpus.targets, job.threads)
        trained = trainer_for(name, replace(job, checkpoint=None)).train(draft, draft.folder / "kept")
        return np.exp(Assembly(draft, job, [trained]).features().scores[job.splits.report])


def _learning_curve(job: Job, assembly: Assembly) -> list[tuple[int, float]]:
    """Rows fitted, and the first text model's macro-F1."""
    rows, manifest, points = job.splits.report, assembly.bundle.manifest, []
    judged = judged_rows(manifest, job.corpus.events_at(rows))
    for part in (4, 2, 1):
        kept = np.concatenate([fold[::part] for fold in job.splits.folds])
        probabilities = _train_alone(job.recipe.encoder[0], replace(job, splits=job.splits.thinned(kept)))
        weighted = manifest.weighted(probabilities)[judged]
        points.append((len(kept), mean_macro_f1(job.corpus.labels[rows[judged]], weighted, job.corpus.spans)))
    return points
