"""`train`, from the checked corpus to the table of held-out scores and the report."""

import logging
from dataclasses import replace
from pathlib import Path

from foldstream.errors import FoldstreamError
from foldstream.quality import evaluation
from foldstream.terminal import print_table
from foldstream_export.assembly import Assembly
from foldstream_export.draft import Draft
from foldstream_export.kinds import Job, is_pretrained, trainer_for
from foldstream_export.report.training import write_training_report
from foldstream_export.workspace import workspace

log = logging.getLogger(__name__)


def train_bundle(job: Job, out: Path, report: Path, *, learning_curve: bool) -> None:
    corpus, splits, recipe = job.corpus, job.splits, job.recipe
    if (job.checkpoint or recipe.student) and sum(map(is_pretrained, recipe.encoder)) != 1:
        raise FoldstreamError("--checkpoint and --student need exactly one pretrained --encoder.")
    if job.checkpoint and corpus.targets[1:]:
        raise FoldstreamError("--checkpoint takes one label: Hugging Face's format has no head for several.")
    trainers = [trainer_for(name, job) for name in recipe.encoder]
    log.info(
        "%d rows fit, %d make choices and %d report.", len(splits.fit), len(splits.choose), len(splits.report)
    )

    with workspace(out, f"{corpus.digest()} {replace(recipe, device='auto', threads=None)}") as space:
        draft, trained = Draft(space.bundle, corpus.schema, corpus.targets, job.threads), []
        for number, name in enumerate(recipe.encoder, 1):
            log.info("Training %s.", name)
            prefix = f"model-{number}-" if number > 1 else ""
            trained.append(trainers.pop(0).train(replace(draft, prefix=prefix), space.kept / str(number)))
        assembly = Assembly(draft, job, trained)
        features, held_out = assembly.build(), assembly.held_out()
    assembly.bundle = replace(assembly.bundle, folder=out)

    events, labels = corpus.events_at(splits.report), corpus.labels[splits.report]
    found = {
        stage: evaluation(assembly.bundle.manifest, events, labels, each) for stage, each in held_out.items()
    }
    rows = [
        (name, stage, *(f"{100 * each['targets'][name][key]:.1f}" for key in ("macro_f1", "accuracy")))
        for name in recipe.label
        for stage, each in found.items()
    ]
    size = next(
        f"{each[key]} held-out {key}" for each in found.values() for key in ("users", "rows") if key in each
    )
    print_table(size, ("Target", "Model", "Macro-F1", "Accuracy"), rows)
    log.info("Wrote bundle %s to %s.", assembly.bundle.manifest.id, out)
    write_training_report(report, job, assembly, trained, features, learning_curve=learning_curve)
