"""The default estimators on raw tables, beside NGBoost."""

from collections.abc import Callable
from functools import partial
from importlib import import_module

import numpy as np
import pandas as pd
from sklearn.model_selection import KFold

from benchmarks import harness
from dubiety import BayesianClassifier, BayesianRegressor, metrics

# The file, the target, and the columns that a careful user would keep from NGBoost.
_PENGUIN_IDS = ["Sample Number", "Individual ID", "Comments"]
SETS = {
    "ames": ("AmesHousing.tsv", "SalePrice", ["Order", "PID"]),
    "penguin-mass": ("penguins_raw.csv", "Body Mass (g)", _PENGUIN_IDS),
    "penguin-species": ("penguins_raw.csv", "Species", _PENGUIN_IDS),
}
Scores = tuple[float, float]  # the log-likelihood, and the 90% coverage or the accuracy


def ours(x: pd.DataFrame, y: pd.Series, train: np.ndarray, test: np.ndarray, **options) -> Scores:
    numeric = y.dtype.kind in "if"
    model = (BayesianRegressor if numeric else BayesianClassifier)(**options)
    p, truth = model.fit(x.iloc[train], y.iloc[train]).predict_dist(x.iloc[test]), y.iloc[test]
    second = metrics.coverage if numeric else metrics.accuracy
    return metrics.log_likelihood(p, truth), second(p, truth)


def ngboost(
    x: pd.DataFrame, y: pd.Series, train: np.ndarray, test: np.ndarray, tuned: bool = False
) -> Scores:
    """On one-hot labels and median-filled numbers.

    `tuned` stops early on a fifth of the training rows, and takes a log-normal for numbers.
    """
    from ngboost import NGBClassifier, NGBRegressor, distns

    dates = {c: pd.to_datetime(x[c]).astype("int64") for c in x.columns if c.startswith("Date")}
    x = pd.get_dummies(x.assign(**dates), dummy_na=True, dtype=float)
    x = x.fillna(x.iloc[train].median()).to_numpy()
    options = {"verbose": False, "random_state": 0}
    if tuned:
        options |= {"n_estimators": 2000}
    if y.dtype.kind in "if":
        targets = y.to_numpy(float)
        model = NGBRegressor(distns.LogNormal if tuned else distns.Normal, **options)
    else:
        targets = pd.factorize(y)[0]
        model = NGBClassifier(distns.k_categorical(y.nunique()), **options)
    if tuned:
        order = np.random.default_rng(0).permutation(train)
        check, fit = order[: len(order) // 5], order[len(order) // 5 :]
        model.fit(x[fit], targets[fit], x[check], targets[check], early_stopping_rounds=30)
    else:
        model.fit(x[train], targets[train])
    stop, truth = model.best_val_loss_itr + 1 if tuned else None, targets[test]
    if y.dtype.kind not in "if":
        probs = model.predict_proba(x[test], stop)
        return np.log(probs[np.arange(len(test)), truth]).mean(), (probs.argmax(1) == truth).mean()
    found = model.pred_dist(x[test], stop).dist
    return found.logpdf(truth).mean(), (np.abs(found.cdf(truth) - 0.5) <= 0.45).mean()


CONTESTANTS: dict[str, Callable[..., Scores]] = {
    "dubiety": ours,
    "dubiety-quick": lambda *split: ours(*split, effort="quick"),
    "ngboost": ngboost,
    "ngboost-tuned": lambda *split: ngboost(*split, tuned=True),
}


def run(options: harness.Options) -> None:
    import_module("ngboost")  # imports and compiled kernels load before the clock starts
    for kind in (BayesianRegressor, BayesianClassifier):
        kind(effort="quick").fit(np.eye(40), np.arange(40) % 3)
    harness.header("set", "method", "log-likelihood", "90% covers, or accuracy", "seconds")
    for name in options.sets or SETS:
        file, target, ids = SETS[name]
        table = pd.read_csv(options.data / "tables" / file, sep=None, engine="python")
        table = table.dropna(subset=target)
        x, y = table.drop(columns=target), table[target]
        folds = list(KFold(5, shuffle=True, random_state=0).split(x))[: options.splits]
        for method in options.methods or CONTESTANTS:
            given, play = (
                x if method.startswith("dubiety") else x.drop(columns=ids),
                CONTESTANTS[method],
            )
            results = [harness.timed(partial(play, given, y, *fold)) for fold in folds]
            density, second = np.transpose([scores for scores, _ in results])
            seconds = np.mean([seconds for _, seconds in results])
            harness.row(
                [name, method, harness.estimate(density, 3), f"{second.mean():.1%}", seconds]
            )
