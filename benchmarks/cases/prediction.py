"""The estimators' predictions from a raw frame, beside CatBoost's.

Times are CPU times. In brackets is the ratio to CatBoost's; for intervals, to the mean's.
"""

import statistics
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import catboost
import pandas as pd

from benchmarks import harness
from dubiety import BayesianClassifier, BayesianRegressor

SETS = (
    *("airfoil", "california", "college", "deliveries", "flights", "medical_expenses"),
    *("school_scores", "wages_1988", "adult", "hpc_jobs", "phoneme"),
)
_FITTED_ROWS = 1000
# Rows to predict, and the calls in one timing.
_BATCHES = ((1, 20), (10_000, 1))


def contestants(task: str, x: pd.DataFrame, y: pd.Series, effort: str) -> dict[str, Callable]:
    """Functions from a frame to its predictions."""
    text = [name for name in x if not pd.api.types.is_numeric_dtype(x[name])]
    settings = {"cat_features": text, "verbose": 0, "allow_writing_files": False}
    if task == "classification":
        trees = catboost.CatBoostClassifier(**settings).fit(x, y)
        ours = BayesianClassifier(effort=effort).fit(x, y)
        return {"catboost": trees.predict_proba, "dubiety": ours.predict_proba}
    trees = catboost.CatBoostRegressor(loss_function="RMSEWithUncertainty", **settings).fit(x, y)
    model = BayesianRegressor(effort=effort).fit(x, y)
    return {
        "catboost": trees.predict,
        "dubiety": partial(model.predict, return_std=True),
        "mean": model.predict,
        "interval": model.predict_interval,
    }


def repeat(predict: Callable, rows: pd.DataFrame, calls: int) -> None:
    for _ in range(calls):
        predict(rows)


def run(options: harness.Options) -> None:
    warnings.simplefilter("ignore")
    folder, ratios = options.data / "arena", []
    index = pd.read_csv(folder / "index.csv", index_col="name")
    names = ("CatBoost, ms", "dubiety, ms", "interval, ms")
    harness.header("set", *(f"{rows:,}: {name}" for rows, _ in _BATCHES for name in names))
    for name in options.sets or SETS:
        about, x = index.loc[name], pd.read_csv(folder / f"{name}.csv.gz")
        y, labels = x.pop(about.target), x.select_dtypes(exclude=["number", "bool"]).columns
        x[labels] = x[labels].fillna("missing")  # CatBoost refuses a gap among labels
        fitted = slice(about.test, about.test + _FITTED_ROWS)
        found = contestants(about.task, x[fitted], y[fitted], options.effort)
        found["catboost"] = partial(found["catboost"], thread_count=options.cores)
        cells: list[Any] = [name]
        ratios.append([])
        for rows, calls in _BATCHES:
            new = x[: about.test].sample(rows, replace=True, random_state=0)
            runs = {key: partial(repeat, predict, new, calls) for key, predict in found.items()}
            best = harness.race(runs, 7, time.process_time)
            ms = {key: 1e3 * seconds / calls for key, seconds in best.items()}
            ratios[-1].append(ms["dubiety"] / ms["catboost"])
            cells += [ms["catboost"], f"{ms['dubiety']:.3g} ({ratios[-1][-1]:.1f})", ""]
            if "interval" in ms:
                cells[-1] = f"{ms['interval']:.3g} ({ms['interval'] / ms['mean']:.1f})"
        harness.row(cells)
    one, many = (statistics.geometric_mean(column) for column in zip(*ratios, strict=True))
    harness.row(["geometric mean", "", f"({one:.1f})", "", "", f"({many:.1f})", ""])
