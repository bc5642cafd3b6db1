"""The estimators on real tables, in a race with CatBoost."""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from benchmarks import boosting, harness
from dubiety import BayesianClassifier, BayesianRegressor

RATIOS = ("score / CatBoost's", "score / best peer's", "RMSE / best peer's", "time / CatBoost's")


def ours(task: str, effort: str, X: pd.DataFrame, y: np.ndarray, new: pd.DataFrame) -> Any:
    if task == "regression":
        predictive = BayesianRegressor(effort=effort).fit(X, y).predict_dist(new)
        return predictive, predictive.mean.numpy()
    model = BayesianClassifier(effort=effort).fit(X, y)
    return model.classes_, model.predict_proba(new)


def ratios(table: Any, peers: pd.DataFrame, efforts: list[str], options: harness.Options) -> Any:
    """For each effort, one table's `RATIOS`. The peers' scores are on record; times are not."""
    X = pd.read_csv(options.data / "arena" / f"{table.name}.csv.gz")
    y = X.pop(table.target).to_numpy(float if table.task == "regression" else str)
    train, new, actual = (X[table.test :], y[table.test :]), X[: table.test], y[: table.test]
    theirs = harness.timed(lambda: boosting.CatBoost(*train, options.cores).predict(new))[1]
    catboost = peers.score[peers.system.str.startswith("catboost")].min()
    for effort in efforts:
        (first, second), seconds = harness.timed(partial(ours, table.task, effort, *train, new))
        if table.task == "regression":
            score = boosting.crps(first.quantile(boosting.LEVELS).numpy(), actual)
            rmse = np.sqrt(np.mean((second - actual) ** 2))
        else:
            score, rmse = boosting.log_loss(first, second, actual), np.nan
        found = (score / catboost, score / peers.score.min(), rmse / peers.rmse.min())
        yield effort, [*found, seconds / theirs], seconds


def run(options: harness.Options) -> None:
    folder, efforts, results = options.data / "arena", list(options.methods or ["default"]), {}
    peers, x = pd.read_csv(folder / "peers.csv"), pd.DataFrame(np.arange(200.0) % 17)
    for task, y in (("regression", np.exp(x[0] / 3)), ("classification", x[0] > 8)):
        ours(task, "quick", x, y.to_numpy(), x)  # loads the compiled code
    harness.header("table", "effort", *RATIOS, "seconds")
    for table in pd.read_csv(folder / "index.csv").itertuples():
        if table.name in (options.sets or [table.name]):
            own = peers[peers.name == table.name]
            for effort, found, seconds in ratios(table, own, efforts, options):
                results[effort, table.task, table.name] = found
                harness.row([table.name, effort, *found, seconds])
    means = np.exp(np.log(pd.DataFrame(results).T).groupby(level=[0, 1]).mean())
    for (effort, task), found in means.iterrows():
        harness.row([f"geometric mean, {task}", effort, *found, ""])
