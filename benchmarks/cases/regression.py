"""The default regressor on the UCI sets, beside the best published row."""

import numpy as np

from benchmarks import harness, uci
from dubiety import BayesianRegressor, metrics

# The spacing of targets that lie on a grid. A density could cheat by spiking on it, so these sets
# are also scored by the probability of the target's cell, divided by the cell's width.
GRIDS = {"wine": 1.0, "naval": 0.001}


def run(options: harness.Options) -> None:
    harness.header("set", "splits", "log-likelihood", "by cell", "published", "RMSE", "90% covers")
    for name in options.sets or uci.FOLDERS:
        scores = []
        for split in uci.splits(options.data, name, options.splits):
            p, y = (
                BayesianRegressor().fit(split.x, split.y).predict_dist(split.x_test),
                split.y_test,
            )
            step = GRIDS.get(name, 1.0)
            cell = ((p.cdf(y + step / 2) - p.cdf(y - step / 2)) / step).log().mean().item()
            scores.append(
                [metrics.log_likelihood(p, y), cell, metrics.rmse(p, y), metrics.coverage(p, y)]
            )
        density, cells, rmse, coverage = np.transpose(scores)
        best, rival = max((row[name], method) for method, row in uci.PUBLISHED.items())
        by_cell = f"{cells.mean():.2f}" if name in GRIDS else ""
        ours = (len(scores), harness.estimate(density), by_cell)
        harness.row([name, *ours, f"{best:.2f} {rival}", rmse.mean(), f"{coverage.mean():.1%}"])
