"""A million synthetic rows of 20 columns, each job in a fresh process."""

import multiprocessing
import resource
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from benchmarks import harness

SIZES, TEST_ROWS, BATCH = (100_000, 1_000_000), 20_000, 1000
# NGBoost's defaults, and fewer and bolder trees, which let it take more rows.
BOOSTING = {"ngboost": (500, 0.01, 3), "ngboost-bold": (150, 0.1, 3)}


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
    p = predict(x)
    return (
        rows,
        seconds,
        memory,
        dubiety.metrics.log_likelihood(p, y),
        dubiety.metrics.coverage(p, y),
    )


def ngboost(name: str, seconds: float) -> tuple[object, ...]:
    """On as many rows as a pilot run says that it can manage in so many `seconds`."""
    from ngboost import NGBRegressor
    from sklearn.tree import DecisionTreeRegressor

    trees, rate, depth = BOOSTING[name]
    base = DecisionTreeRegressor(max_depth=depth)
    make = partial(NGBRegressor, Base=base, learning_rate=rate, verbose=False, random_state=0)
    pilot = harness.timed(partial(make(n_estimators=4).fit, *table(5000, 1)))[1]
    rows = int(5000 * seconds / (pilot * trees / 4))
    model, taken = harness.timed(partial(make(n_estimators=trees).fit, *table(rows, 1)))
    x, y = table(TEST_ROWS, 0)
    p = model.pred_dist(x)
    return rows, taken, peak(), p.logpdf(y).mean(), np.mean(abs(p.cdf(y) - 0.5) < 0.45)


def predicting(rows: int, draws: int) -> tuple[object, ...]:
    import dubiety

    method = dubiety.methods.MCLMC(chains=2, draws=draws // 2, warmup=80, thinning=8)
    model = dubiety.BayesianRegressor(method, effort="quick").fit(*table(500, 1))
    x = table(rows, 0)[0]
    return rows, harness.timed(partial(model.predict, x, return_std=True))[1], peak(), "", ""


def run(options: harness.Options) -> None:
    harness.header("job", "rows", "seconds", "peak MB", "log-likelihood", "90% covers")
    wanted = options.methods or ["estimator", *BOOSTING, "stream", "predict"]
    seconds = 300.0  # NGBoost's allowance, until a fit of ours has been timed
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for name in wanted:
            if name in BOOSTING:
                harness.row([name, *pool.apply(ngboost, (name, seconds))])
            elif name == "predict":
                for draws in (16, 160):
                    harness.row(
                        [f"predict, {draws} draws", *pool.apply(predicting, (SIZES[1], draws))]
                    )
            else:
                for rows in SIZES + (4_000_000,) * (name == "stream"):
                    found = pool.apply(ours, (name, rows))
                    harness.row([name, *found])
                    seconds = found[1]
