"""The ensemble, through the estimator, beside the published deep ensemble."""

import numpy as np

from benchmarks import harness, uci
from benchmarks.cases.regression import GRIDS
from dubiety import BayesianRegressor, metrics


def run(options: harness.Options) -> None:
    harness.header("set", "log-likelihood", "by cell", "published", "RMSE", "90% covers")
    for name in options.sets or uci.SMALL:
        scores, step = [], GRIDS.get(name, 1.0)
        for x, y, x_test, truth in uci.splits(options.data, name, options.splits):
            p = BayesianRegressor("ensemble", 50).fit(x, y).predict_dist(x_test)
            cell = ((p.cdf(truth + step / 2) - p.cdf(truth - step / 2)) / step).log().mean()
            each = (metrics.log_likelihood, metrics.rmse, metrics.coverage)
            scores.append([cell.item(), *(score(p, truth) for score in each)])
        cells, density, rmse, coverage = np.transpose(scores)
        by_cell = f"{cells.mean():.2f}" if name in GRIDS else ""
        ours, published = harness.estimate(density), uci.PUBLISHED["deep ensemble"][name]
        harness.row([name, ours, by_cell, published, rmse.mean(), f"{coverage.mean():.1%}"])
