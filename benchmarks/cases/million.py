"""A million synthetic rows of 20 columns, each job in a fresh process."""

import multiprocessing
import resource
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd

from benchmarks import boosting, harness

SIZES, TEST_ROWS, BATCH = (10_000, 100_000, 1_000_000), 20_000, 1000


def table(rows: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Friedman's (1991) first function and a step, with noise that depends on a seventh column."""
    rng = np.random.default_rng(seed)
    x = rng.random((rows, 20))
    mean = 10 * np.sin(np.pi * x[:, 0] * x[:, 1]) + 20 * (x[:, 2] - 0.5) ** 2
    mean += 10 * x[:, 3] + 5 * x[:, 4] + 2 * (x[:, 5] > 0.5)
    return x, mean + (0.5 + x[:, 6]) * rng.normal(size=rows)


@dataclass
class Batches:
    rows: int

    def __iter__(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        return (table(BATCH, seed) for seed in range(1, 1 + self.rows // BATCH))


def peak() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1000


def ours(name: str, rows: int) -> tuple[object, ...]:
    import dubiety
    from dubiety.estimators.networks import dense_network

    if name == "estimator":
        model, seconds = harness.timed(partial(dubiety.BayesianRegressor().fit, *table(rows, 1)))
        predict = model.predict_dist
    else:
        net = dense_network([20, 30, 30, 30, 2], "relu")
        posterior, seconds = harness.timed(
            partial(dubiety.fit, net, Batches(rows), "heteroscedastic")
        )
        predict = posterior.predict
    memory, (x, y) = peak(), table(TEST_ROWS, 0)
    return rows, seconds, memory, *scores(predict(x).quantile(boosting.LEVELS).numpy(), y)


def catboost(rows: int, cores: int) -> tuple[object, ...]:
    (x, y), (new, actual) = table(rows, 1), table(TEST_ROWS, 0)
    model, seconds = harness.timed(partial(boosting.CatBoost, pd.DataFrame(x), y, cores))
    quantiles = model.quantiles(model.predict(pd.DataFrame(new)))
    return rows, seconds, peak(), *scores(quantiles, actual)


def scores(quantiles: np.ndarray, y: np.ndarray) -> tuple[str, float]:
    return f"{boosting.crps(quantiles, y):.4f}", ((quantiles[2] <= y) & (y <= quantiles[-3])).mean()


def predicting(rows: int, draws: int) -> tuple[object, ...]:
    import dubiety

    method = dubiety.methods.MCLMC(chains=2, draws=draws // 2, warmup=80, thinning=8)
    model = dubiety.BayesianRegressor(method, effort="quick").fit(*table(500, 1))
    x = table(rows, 0)[0]
    return rows, harness.timed(partial(model.predict, x, return_std=True))[1], peak(), "", ""


def run(options: harness.Options) -> None:
    harness.header("job", "rows", "seconds", "peak MB", "CRPS", "90% covers")
    wanted = options.methods or ["estimator", "catboost", "stream", "predict"]
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for name in wanted:
            if name == "catboost":
                harness.row([name, *pool.apply(catboost, (SIZES[-1], options.cores))])
            elif name == "predict":
                for draws in (16, 160):
                    harness.row(
                        [f"predict, {draws} draws", *pool.apply(predicting, (SIZES[-1], draws))]
                    )
            else:
                for rows in (*SIZES[1:], 4_000_000) if name == "stream" else SIZES:
                    harness.row([name, *pool.apply(ours, (name, rows))])
