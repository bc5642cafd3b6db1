"""Every method's defaults, through the estimator, on a noisy sine in raw units."""

import time

import numpy as np
from scipy import stats

from benchmarks import harness
from dubiety import BayesianRegressor, metrics
from dubiety.fitting import METHODS

NOISE = 100.0


def sine(rows: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    x = rng.uniform(-3, 3, rows)
    return 900 + 50 * x[:, None], 1e6 + 1000 * np.sin(x) + rng.normal(0, NOISE, rows)


def run(options: harness.Options) -> None:
    rng, ideal = np.random.default_rng(0), 2 * stats.norm.ppf(0.95) * NOISE
    train, (x, y) = sine(300, rng), sine(2000, rng)
    harness.header("method", "90% covers", "width over ideal", "far over near", "CPU seconds")
    for name in options.methods or METHODS:
        began = time.process_time()
        model = BayesianRegressor(name).fit(*train)
        seconds, p = time.process_time() - began, model.predict_dist(x)
        scores, far = metrics.scores(p, y), model.predict_dist([[300], [1500]]).epistemic_std
        ratio = float(far.min() / p.epistemic_std.mean())
        harness.row([name, f"{scores['coverage']:.1%}", scores["width"] / ideal, ratio, seconds])
