"""Every method's defaults on easy curves, through `fit` and through the estimator.

The error is the root mean square distance from the true curve, and the ratio is to the default
method's. For Snelson's data, a Gaussian process with a squared-exponential kernel stands in for
the truth. A fit passes with a ratio of at most 2, and 90% intervals that cover 85% to 96%.
"""

import time
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from torch import nn

import dubiety
from benchmarks import harness
from dubiety.fitting import METHODS

ROWS, NEW_ROWS = 300, 2000
# Each curve on [-3, 3], and its noise.
CURVES: dict[str, tuple[Callable[[np.ndarray], np.ndarray], float]] = {
    "sine": (lambda x: np.sin(3 * x) + 0.3 * x, 0.1),
    "bumps": (lambda x: 2 * np.exp(-3 * (x + 1) ** 2) - np.exp(-2 * (x - 1.2) ** 2), 0.15),
    "ramp": (lambda x: 40 + 10 * np.tanh(3 * x) + 4 * np.abs(x - 1), 1.5),
    "damped": (lambda x: np.exp(-0.4 * (x + 3)) * np.cos(2.5 * x), 0.04),
}


def problem(name: str, data: Path) -> tuple[np.ndarray, ...]:
    """Training inputs and targets; new inputs, the curve there, and new targets."""
    rng = np.random.default_rng(0)
    if name == "snelson":
        x, y = np.loadtxt(data / "toy" / "snelson.csv", delimiter=",", skiprows=1).T
        kernel = kernels.ConstantKernel() * kernels.RBF() + kernels.WhiteKernel(0.1)
        new = rng.uniform(x.min(), x.max(), (NEW_ROWS, 1))
        process = GaussianProcessRegressor(kernel).fit(x[:, None], y)
        truth, noise = process.predict(new, return_std=True)
    else:
        curve, noise = CURVES[name]
        x, new = rng.uniform(-3, 3, ROWS), rng.uniform(-3, 3, (NEW_ROWS, 1))
        y, truth = curve(x) + rng.normal(0, noise, ROWS), curve(new[:, 0])
    return x[:, None], y, new, truth, rng.normal(truth, noise)


def by_fit(method: str, x: np.ndarray, y: np.ndarray, new: np.ndarray) -> dubiety.Predictive:
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(1, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1))
    return dubiety.fit(net, (x, y), "gaussian", method=method).predict(new)


def by_estimator(method: str, x: np.ndarray, y: np.ndarray, new: np.ndarray) -> dubiety.Predictive:
    return dubiety.BayesianRegressor(method).fit(x, y).predict_dist(new)


def run(options: harness.Options) -> None:
    warnings.simplefilter("ignore", dubiety.SamplingWarning)
    methods = [name for name in options.methods or METHODS if name not in ("auto", "mclmc")]
    harness.header("curve", "through", "method", "error", "ratio", "90% covers", "CPU s", "passes")
    for name in options.sets or ["snelson", *CURVES]:
        x, y, new, truth, observed = problem(name, options.data)
        for through, predict in {"fit": by_fit, "estimator": by_estimator}.items():
            errors = {}
            for method in ["auto", *methods]:
                began = time.process_time()
                p = predict(method, x, y, new)
                seconds = time.process_time() - began
                errors[method] = float(np.sqrt(np.mean((p.mean.numpy() - truth) ** 2)))
                ratio = errors[method] / errors["auto"]
                covers = dubiety.metrics.coverage(p, observed)
                passes = "yes" if ratio <= 2 and 0.85 <= covers <= 0.96 else "NO"
                figures = [errors[method], ratio, f"{covers:.1%}", seconds, passes]
                harness.row([name, through, method, *figures])
