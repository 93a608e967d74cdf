"""Turns an exported encoder and its folds' outputs into the bundle that ships."""

import logging
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from foldstream.arrays import Floats
from foldstream.bundle import Bundle, Exits, GraphName, Manifest, StackerSpec
from foldstream.encoder import Encoder
from foldstream.exits import exit_scores, log_softmax, take_exits
from foldstream.features import Featuriser
from foldstream.profile import make_profile
from foldstream.quality import mean_macro_f1
from foldstream.readings import Reading
from foldstream.schema import class_spans
from foldstream.scorer import Scorer
from foldstream_export.calibration import calibrate, expected_cost
from foldstream_export.corpus import Corpus
from foldstream_export.folds import OutOfFold
from foldstream_export.recipe import Recipe
from foldstream_export.replay import replay
from foldstream_export.splits import Splits
from foldstream_export.stacking import StackerSearch
from foldstream_export.thresholds import boldest_exits

log = logging.getLogger(__name__)
# A cost measured on some rows differs on others, so only this share of the budget is spent.
_SPENT = 0.6


@dataclass
class Assembly:
    bundle: Bundle
    corpus: Corpus
    splits: Splits
    out_of_fold: OutOfFold
    recipe: Recipe
    threads: int

    def __post_init__(self) -> None:
        self._spans = class_spans(self.corpus.targets)
        self._fold_exits = self.bundle.manifest.encoder.exits

    def spend_budget(self) -> None:
        """Chooses the CPU graph and the exits' thresholds."""
        spec, spans, fit = self.bundle.manifest.encoder, self._spans, self.splits.fit
        texts, labels = self.corpus.texts(self.splits.choose), self.corpus.labels
        exact = self._encoder("fp32").logits(texts)
        exits = replace(spec.exits, temperatures=calibrate(exact, labels[self.splits.choose], spans))
        fold_logits = self.out_of_fold.logits[fit]
        self._fold_exits = replace(exits, temperatures=calibrate(fold_logits, labels[fit], spans))
        self._amend(exits=exits)
        if "int8" not in spec.graphs or not self.recipe.quality_budget:
            return

        reference = exit_scores(exact, exits, spans)[:, -1]
        rounded = self._encoder("int8").logits(texts)
        int8_cost = expected_cost(reference, exit_scores(rounded, exits, spans)[:, -1], spans)
        left = self.recipe.quality_budget / 100 - int8_cost
        log.info("int8 is expected to cost %.2f points of macro-F1.", 100 * int8_cost)
        if left < 0:
            log.warning("That is over the quality budget, so CPUs will run fp32.")
            return
        # The rows that make choices are too few to show tenths of a point, so the folds' rows join them.
        calibrated = [
            fold_logits / np.c_[[*self._fold_exits.temperatures]],
            rounded / np.c_[[*exits.temperatures]],
        ]
        logits, truth = np.concatenate(calibrated), np.concatenate([labels[fit], labels[self.splits.choose]])
        deepest = log_softmax(logits[:, -1], spans)
        floor = mean_macro_f1(truth, deepest, spans) - _SPENT * left

        def acceptable(scores: Floats) -> bool:
            return (
                mean_macro_f1(truth, scores, spans) >= floor and expected_cost(deepest, scores, spans) <= left
            )

        thresholds = boldest_exits(logits, spec.exits, spans, acceptable).thresholds
        self._amend(exits=replace(exits, thresholds=thresholds), cpu_graph="int8")

    def fit_stackers(self) -> None:
        self._amend(embedding_columns=tuple(range(self.out_of_fold.embedding.shape[-1])))
        manifest = self.bundle.manifest
        reading = self._reading(self._encoder(manifest.encoder.cpu_graph))
        features, names = replay(manifest, self.corpus.events, reading), Featuriser(manifest).names
        stackers = {}
        for number, (target, span) in enumerate(zip(manifest.targets, self._spans, strict=True)):
            scores, labels = reading.scores[:, span], self.corpus.labels[:, number]
            found = StackerSearch(
                features, names, scores, labels, self.splits, self.recipe.seed, self.threads
            ).run()
            if found is None:
                log.info("%s: no stacker beats the text model, so it answers alone.", target.name)
                continue
            model, used = found
            stackers[target.name] = StackerSpec(f"stacker-{number + 1}.cbm", tuple(used))
            model.save_model(str(self.bundle.folder / stackers[target.name].file))
            log.info(
                "%s: %d trees of depth %d over %s.",
                *(target.name, model.tree_count_, model.get_param("depth")),
                ", ".join(dict.fromkeys(name.partition(":")[0] for name in used)),
            )
        chosen = {name for stacker in stackers.values() for name in stacker.features}
        self._amend(
            embedding_columns=tuple(
                c for c in manifest.encoder.embedding_columns if f"embedding:{c}" in chosen
            )
        )
        self.bundle = Bundle.seal(self.bundle.folder, replace(self.bundle.manifest, stackers=stackers))

    def finish(self) -> dict[str, Floats]:
        """Adds the profile. Returns scores for the rows that only report, through the exported graphs."""
        manifest, events, rows = self.bundle.manifest, self.corpus.events, self.splits.report
        spec, scorer = manifest.encoder, Scorer(self.bundle)
        reading = self._reading(self._encoder(spec.cpu_graph))
        exact = self._reading(self._encoder("fp32"))
        alone = self._encoder("fp32", replace(spec.exits, thresholds=())).read(self.corpus.texts(rows))
        shipped = scorer.step(events, reading, {})[0].probabilities
        profile = make_profile(manifest, events, shipped)
        self.bundle = Bundle.seal(self.bundle.folder, replace(manifest, profile=profile))

        def layers(of: Reading) -> str:
            return f"{of.depth[rows].mean():.1f} layers"

        return {
            "Text model alone (fp32, all layers)": alone.scores,
            f"With the stacker (fp32, {layers(exact)})": scorer.step(events, exact, {})[0].probabilities[
                rows
            ],
            f"As shipped ({spec.cpu_graph}, {layers(reading)})": shipped[rows],
        }

    def _reading(self, served: Encoder) -> Reading:
        """For every event: out-of-fold outputs where it was fitted, the served encoder's elsewhere."""
        fit = self.splits.fit
        unseen = np.setdiff1d(np.arange(len(self.corpus.events)), fit)
        exits = replace(self._fold_exits, thresholds=served.spec.exits.thresholds)
        scores, taken = take_exits(self.out_of_fold.logits[fit], exits, self._spans)
        embedding = self.out_of_fold.embedding[fit, taken][:, list(served.spec.embedding_columns)]
        folds = Reading(
            scores.astype(np.float32),
            embedding.astype(np.float32),
            np.take(exits.depths, taken),
            np.zeros(len(fit), bool),
        )
        both = Reading.join([folds, served.read(self.corpus.texts(unseen))])
        return both.take(np.argsort(np.concatenate([fit, unseen])))

    def _encoder(self, graph: GraphName, exits: Exits | None = None) -> Encoder:
        bundle = Bundle(self.bundle.folder, self._amended(exits=exits)) if exits else self.bundle
        return Encoder(bundle, graph, "cpu", self.threads)

    def _amended(self, **changes: object) -> Manifest:
        return replace(self.bundle.manifest, encoder=replace(self.bundle.manifest.encoder, **changes))

    def _amend(self, **changes: object) -> None:
        self.bundle = Bundle(self.bundle.folder, self._amended(**changes))
