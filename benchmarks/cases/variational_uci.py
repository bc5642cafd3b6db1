"""The variational methods on the UCI sets, with one hidden layer of 50 units."""

import time

import numpy as np

from benchmarks import harness, uci
from dubiety import BayesianRegressor, metrics

# Each method, and the published row that it answers to.
ROWS = {
    "pbp": "PBP",
    "vi": "Graves VI",
    "bbb": "Graves VI",
    "alpha": "Graves VI",
    "dropout": "MC dropout",
}


def run(options: harness.Options) -> None:
    scored = ("log-likelihood", "published", "RMSE", "90% covers", "CPU seconds")
    harness.header("method", "set", "splits", *scored)
    for method in options.methods or ROWS:
        for name in options.sets or (*uci.SMALL, "kin8nm"):
            scores = []
            for split in uci.splits(options.data, name, options.splits):
                start = time.process_time()
                model = BayesianRegressor(method, hidden=(50,)).fit(split.x, split.y)
                seconds, p = time.process_time() - start, model.predict_dist(split.x_test)
                measures = (metrics.log_likelihood, metrics.rmse, metrics.coverage)
                scores.append([*(measure(p, split.y_test) for measure in measures), seconds])
            density, rmse, coverage, times = np.transpose(scores)
            published = f"{uci.PUBLISHED[ROWS[method]][name]:.2f}"
            ours = (harness.estimate(density, 3), published, rmse.mean(), f"{coverage.mean():.1%}")
            harness.row([method, name, len(scores), *ours, f"{np.median(times):.2f}"])
