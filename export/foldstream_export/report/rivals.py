"""Other classifiers on the stacker's features, to show whether CatBoost is the right one."""

import importlib.util
from collections.abc import Iterator
from typing import Any

import numpy as np
from sklearn.ensemble import RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler

from foldstream.arrays import Floats, Ints
from foldstream.features import Features

_OPTIONAL = {"XGBoost": ("xgboost", "XGBClassifier"), "LightGBM": ("lightgbm", "LGBMClassifier")}


def rivals(fitted: Features, labels: Ints, scored: Features, threads: int) -> Iterator[tuple[str, Floats]]:
    """Each one's probabilities for `scored`. Every class must occur in `labels`."""
    known, unknown = _dense(fitted, scored)
    models: dict[str, Any] = {
        "Logistic regression": LogisticRegression(C=0.1, max_iter=500),
        "Random forest": RandomForestClassifier(min_samples_leaf=5, n_jobs=threads, random_state=0),
        "k-NN": KNeighborsClassifier(min(25, len(labels))),
    }
    for name, (module, kind) in _OPTIONAL.items():
        if importlib.util.find_spec(module):
            quiet = {"verbose": -1} if module == "lightgbm" else {}
            make = getattr(importlib.import_module(module), kind)
            models[name] = make(max_depth=4, learning_rate=0.05, n_jobs=threads, **quiet)
    for name, model in models.items():
        yield name, model.fit(known, labels).predict_proba(unknown)


def _dense(fitted: Features, scored: Features) -> tuple[Floats, Floats]:
    numbers = make_pipeline(SimpleImputer(keep_empty_features=True), StandardScaler())
    parts = [
        [numbers.fit_transform(fitted.numbers.astype(float))],
        [numbers.transform(scored.numbers.astype(float))],
    ]
    if fitted.categories.size:
        categories = OneHotEncoder(handle_unknown="ignore", max_categories=20, sparse_output=False)
        parts[0].append(categories.fit_transform(fitted.categories))
        parts[1].append(categories.transform(scored.categories))
    return np.hstack(parts[0]), np.hstack(parts[1])
