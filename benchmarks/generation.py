"""A user's generation, cross-validated over all the congress data's users, since its test file is small."""

import tempfile
from pathlib import Path

import cyclopts
import numpy as np
import polars as pl
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import RidgeClassifier
from sklearn.model_selection import StratifiedKFold
from sklearn.pipeline import make_pipeline

from foldstream import Classifier
from foldstream.dataset import Dataset
from foldstream.quality import confusion, macro_f1
from foldstream_export.resampling import interval, resampled_macro_f1
from tests.encoders import run

_COLUMNS = (
    "--text=text",
    "--label=generation",
    "--level=user",
    "--user=user",
    "--time=created_at",
    "--id=id",
)


def _foldstream(fit: pl.DataFrame, held: pl.DataFrame, *options: str) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        fit.write_csv(folder / "fit.csv")
        held.write_csv(folder / "held.csv")
        run("train", folder / "fit.csv", "--out", folder / "bundle", *_COLUMNS, *options)
        classifier = Classifier(folder / "bundle")
        events = Dataset.read(folder / "held.csv", classifier.manifest.schema).events
        found = classifier.scorer.predictions(events, classifier.answer(events))
    return {each["user"]: each["predictions"]["generation"]["label"] for each in found}


def _ridge(fit: pl.DataFrame, held: pl.DataFrame) -> dict[str, str]:
    """Each user's mean score over their tweets."""
    vectoriser = TfidfVectorizer(ngram_range=(1, 2), min_df=2, sublinear_tf=True)
    model = make_pipeline(vectoriser, RidgeClassifier(class_weight="balanced")).fit(
        fit["text"], fit["generation"]
    )
    users = held.partition_by("user", as_dict=True).items()
    return {
        user: model.classes_[model.decision_function(rows["text"]).mean(axis=0).argmax()]
        for (user,), rows in users
    }


def main(folder: Path, *, encoder: tuple[str, ...] = ("tfidf",), folds: int = 5, threads: int = 1) -> None:
    """Every contender gets the same folds."""
    rows = pl.concat(pl.read_csv(folder / f"{part}.csv.gz", infer_schema=False) for part in ("train", "test"))
    users, truth = rows.select("user", "generation").unique().sort("user").to_numpy().T
    options = [f"--threads={threads}", *(f"--encoder={name}" for name in encoder)]
    contenders = {
        "Ridge on TF-IDF": _ridge,
        "foldstream": lambda *parts: _foldstream(*parts, *options),
        "foldstream with the chamber": lambda *parts: _foldstream(*parts, *options, "--meta=chamber"),
    }
    chosen: dict[str, dict[str, str]] = {name: {} for name in contenders}
    for _, held in StratifiedKFold(folds, shuffle=True, random_state=0).split(users, truth):
        is_held = pl.col("user").is_in(users[held].tolist())
        for name, contender in contenders.items():
            chosen[name] |= contender(rows.filter(~is_held), rows.filter(is_held))
    classes, numbers = np.unique(truth, return_inverse=True)
    print("| Model | Macro-F1 | Interval | Gain over the row above |\n|---|---|---|---|")
    before = None
    for name, labels in chosen.items():
        picks = (np.array([labels[user] for user in users])[:, None] == classes).astype(float)
        samples = 100 * resampled_macro_f1(numbers, picks, np.arange(len(users)))
        span = "{:.1f} to {:.1f}".format
        gain = "" if before is None else span(*interval(samples - before))
        score = 100 * macro_f1(confusion(numbers, picks))
        print(f"| {name} | {score:.1f} | {span(*interval(samples))} | {gain} |")
        before = samples


if __name__ == "__main__":
    cyclopts.run(main)
