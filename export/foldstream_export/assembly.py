"""Turns trained text models and their folds' outputs into the bundle that ships."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
from msgspec.structs import replace

from foldstream.arrays import Floats
from foldstream.bundle import Bundle
from foldstream.features import Features, Featuriser, evidence
from foldstream.manifest import EncoderSpec, GraphName, StackerSpec
from foldstream.profile import make_profile
from foldstream.readings import Reading
from foldstream.scorer import Scorer
from foldstream.text_models import blend, load_text_model
from foldstream_export.draft import Draft
from foldstream_export.kinds import Job, Trained
from foldstream_export.mixing import class_weights, fit_mix
from foldstream_export.replay import replay
from foldstream_export.stacking import StackerSearch

log = logging.getLogger(__name__)


class Assembly:
    def __init__(self, draft: Draft, job: Job, trained: Sequence[Trained]) -> None:
        corpus, fit = job.corpus, job.splits.fit
        self._job, self._folder = job, draft.folder
        specs, readings = [each.spec for each in trained], [each.out_of_fold for each in trained]
        mix = (
            fit_mix([each.scores for each in readings], corpus.labels[fit], corpus.spans)
            if specs[1:]
            else None
        )
        self.bundle = draft.seal(*specs, blend=mix, level=corpus.level, joining=corpus.joining)
        self._unseen = np.setdiff1d(np.arange(len(corpus.events)), fit)
        both = Reading.join([blend(self.bundle.manifest, readings), self._read(self.bundle)])
        self.reading = both.take(np.argsort(np.concatenate([fit, self._unseen])))
        """For every event: out-of-fold outputs where it was fitted, the served models' elsewhere."""
        if corpus.level == "user" and not corpus.joining:
            self._fit_pooling()

    def features(self, reading: Reading | None = None) -> Features:
        """For every event."""
        return Featuriser(self.bundle.manifest)(self._job.corpus.events, reading or self.reading, {})[0]

    def build(self) -> Features:
        """Finishes the bundle, and returns every event's features."""
        corpus, splits = self._job.corpus, self._job.splits
        features = replay(self.bundle.manifest, corpus.events, self.reading)
        rows = np.concatenate([splits.fit, splits.choose])
        self._amend(class_weights=class_weights(features.scores[rows], corpus.labels[rows], corpus.spans))
        self._fit_stackers(features)
        scorer, features = Scorer(self.bundle), self.features()
        self._amend(profile=make_profile(scorer.manifest, corpus.events, scorer.probabilities(features)))
        return features

    def held_out(self) -> dict[str, Floats]:
        """Probabilities for the rows that only report, through the exported graphs."""
        manifest, rows = self.bundle.manifest, self._job.splits.report
        whole = [
            replace(spec, exits=replace(spec.exits, thresholds=())) if isinstance(spec, EncoderSpec) else spec
            for spec in manifest.models
        ]
        exact = self.reading.take(np.arange(len(self.reading.scores)))
        deepest = self._read(Bundle(self._folder, replace(manifest, models=tuple(whole))), "fp32")
        for array, values in zip(exact, deepest, strict=True):
            array[self._unseen] = values
        scorer, features = Scorer(self.bundle), self.features(exact).take(rows)
        graphs = "+".join(getattr(spec, "cpu_graph", "n-grams") for spec in manifest.models)
        depth = self.reading.depth[rows].mean()
        return {
            "Text model alone (fp32, all layers)": np.exp(features.scores),
            "With the stacker (fp32, all layers)": scorer.probabilities(features),
            f"As shipped ({graphs}{f', {depth:.1f} layers' if depth else ''})": scorer.probabilities(
                self.features().take(rows)
            ),
        }

    def _fit_pooling(self) -> None:
        corpus, fit, manifest = self._job.corpus, self._job.splits.fit, self.bundle.manifest
        names, numbers = Featuriser(manifest).names, self.features().numbers[fit]
        means = numbers[:, [names.index(f"user:mean:score:{name}") for name in manifest.score_names]]
        gate = evidence(numbers[:, names.index("user:scores_seen")])
        self._amend(pooling=fit_mix([means], corpus.labels[fit], corpus.spans, means, gate))

    def _fit_stackers(self, features: Features) -> None:
        job, manifest = self._job, self.bundle.manifest
        stackers = {}
        for number, target in enumerate(manifest.targets):
            if found := StackerSearch.of(job, features, manifest, number).run():
                model, used = found
                stackers[target.name] = StackerSpec(f"stacker-{number + 1}.cbm", tuple(used))
                model.save_model(str(self._folder / stackers[target.name].file))
                groups = ", ".join(dict.fromkeys(name.partition(":")[0] for name in used))
                log.info(
                    "%s: %d trees of depth %d over %s.",
                    target.name,
                    model.tree_count_,
                    model.get_param("depth"),
                    groups,
                )
            else:
                log.info("%s: no stacker beats the text model, so it answers alone.", target.name)
        chosen = {
            name.removeprefix("user:mean:") for stacker in stackers.values() for name in stacker.features
        }
        models = tuple(
            replace(
                spec,
                embedding_columns=tuple(c for c in spec.embedding_columns if f"embedding:{n}.{c}" in chosen),
            )
            for n, spec in enumerate(manifest.models, 1)
        )
        self._amend(models=models, stackers=stackers)
        kept = np.isin(manifest.extra_names, self.bundle.manifest.extra_names)
        self.reading = self.reading._replace(extras=self.reading.extras[:, kept])

    def _read(self, bundle: Bundle, graph: GraphName | None = None) -> Reading:
        return load_text_model(bundle, "cpu", self._job.threads, graph).read(
            self._job.corpus.texts(self._unseen)
        )

    def _amend(self, **changes: Any) -> None:
        self.bundle = Bundle.seal(self._folder, replace(self.bundle.manifest, **changes))
