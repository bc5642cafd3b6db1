"""The regressor on the UCI sets, beside the best published figures."""

import json
import math
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from benchmarks import harness, uci
from dubiety import BayesianRegressor, metrics

# The spacing of targets that lie on a grid. A density could cheat by spiking on it, so these sets
# are also scored by the probability of the target's cell, divided by the cell's width.
GRIDS = {"wine": 1.0, "naval": 0.001, "protein": 0.001}


def score(name: str, split: uci.Split, effort: str) -> dict[str, Any]:
    start, y = time.process_time(), split.y_test
    model = BayesianRegressor(effort=effort).fit(split.x, split.y)
    p = model.predict_dist(split.x_test)
    densities, seconds = p.log_prob(y).numpy(), time.process_time() - start
    if name in (
        "wine",
        "naval",
    ):  # the regressor finds these grids, and scores a cell's probability
        densities = densities - math.log(GRIDS[name])
    half = GRIDS.get(name, 1.0) / 2
    return {
        "density": densities.mean(),
        "nonzero": densities[y != 0].mean(),
        "cell": ((p.cdf(y + half) - p.cdf(y - half)) / (2 * half)).log().mean().item(),
        "rmse": metrics.rmse(p, y),
        "coverage": metrics.coverage(p, y),
        "seconds": seconds,
        "recipe": model.posterior_.notes.get("recipe"),
    }


def scores(name: str, options: harness.Options) -> Iterator[dict[str, Any]]:
    """Each split's scores. With ``--resume``, a split that the file holds is not fitted again."""
    path = options.resume
    lines = path.read_text().splitlines() if path and path.exists() else []
    known = {tuple(record["fit"]): record for record in map(json.loads, lines)}
    for number, split in enumerate(uci.splits(options.data, name, options.splits)):
        if (key := (name, number, options.effort)) not in known:
            known[key] = {"fit": key} | score(name, split, options.effort)
            if path:
                with path.open("a") as file:
                    print(json.dumps(known[key]), file=file)
        yield known[key]


def run(options: harness.Options) -> None:
    BayesianRegressor(effort="quick").fit(np.eye(9), np.arange(9))  # loads the compiled kernel
    columns = ("log-likelihood", "best", "NGBoost", "by cell", "without zeros", "RMSE", "best")
    harness.header("set", "splits", *columns, "90% covers", "CPU seconds")
    for name in options.sets or uci.FOLDERS:
        table = pd.DataFrame(scores(name, options))
        digits = 2 - math.floor(math.log10(table.rmse.mean()))
        harness.row(
            [
                name,
                len(table),
                harness.estimate(table.density.tolist(), 3),
                uci.BEST_LOG_LIKELIHOOD[name],
                uci.PUBLISHED["NGBoost"][name],
                f"{table.cell.mean():.3f}" if name in GRIDS else "",
                f"{table.nonzero.mean():.3f}" if (table.nonzero != table.density).any() else "",
                harness.estimate(table.rmse.tolist(), digits),
                uci.BEST_RMSE[name],
                f"{table.coverage.mean():.1%}",
                table.seconds.mean(),
            ]
        )
