"""Test error as rows are labelled in the order of `suggest`, and at random."""

import numpy as np

from benchmarks import harness, uci
from dubiety import BayesianRegressor, metrics, suggest

ROUNDS = 4
# The rows labelled at the start, and in each round.
SCHEDULES = {"from-20": (20, 20), "from-100": (100, 40)}


def errors(split: uci.Split, seed: int, informed: bool, start: int, batch: int) -> list[float]:
    """The test RMSE after each round. Both policies start from the same rows."""
    order = np.random.default_rng(seed).permutation(len(split.y))[:2000]
    known, pool, found = order[:start], order[start:], []
    for _ in range(ROUNDS + 1):
        model = BayesianRegressor(effort="quick", random_state=seed)
        model.fit(split.x[known], split.y[known])
        found.append(metrics.rmse(model.predict_dist(split.x_test), split.y_test))
        chosen = suggest(model, split.x[pool], batch) if informed else np.arange(batch)
        known, pool = np.concatenate([known, pool[chosen]]), np.delete(pool, chosen)
    return found[1:]


def run(options: harness.Options) -> None:
    for schedule in options.methods or SCHEDULES:
        start, batch = SCHEDULES[schedule]
        sizes = [f"{start + batch * k} rows" for k in range(1, ROUNDS + 1)]
        harness.header("set", "policy", *sizes, "mean ratio to random", "seeds won")
        for name in options.sets or ["concrete", "energy", "boston"]:
            splits = list(enumerate(uci.splits(options.data, name, options.splits or 6)))
            ours, random = (
                np.array([errors(split, seed, informed, start, batch) for seed, split in splits])
                for informed in (True, False)
            )
            ratios = ours.mean(1) / random.mean(1)
            won = f"{(ratios < 1).sum()} of {len(ratios)}"
            harness.row([name, "random", *random.mean(0), "", ""])
            harness.row([name, "suggest", *ours.mean(0), harness.estimate(ratios), won])
