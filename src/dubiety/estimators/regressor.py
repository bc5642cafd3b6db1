"""Regression on a table."""

from typing import Any

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.utils import check_array
from torch import Tensor

from dubiety.estimators.base import BayesianEstimator, Task
from dubiety.estimators.target_transform import TransformedTarget
from dubiety.estimators.validation import as_refusals
from dubiety.methods import Method
from dubiety.model.likelihoods import Gaussian, Heteroscedastic, StudentT
from dubiety.model.predictive import Predictive

_NOISE = {
    "gaussian": Gaussian(),
    "heteroscedastic": Heteroscedastic(),
    "robust": StudentT(heteroscedastic=True),
}


class BayesianRegressor(RegressorMixin, BayesianEstimator):
    """Predicts one or several numbers, with error bars. Options are as for `BayesianEstimator`.

    >>> x = np.linspace(0, 6, 200)[:, None]
    >>> y = 50 + 10 * np.sin(x[:, 0]) + np.random.default_rng(0).normal(size=200)
    >>> mean, std = BayesianRegressor().fit(x, y).predict([[np.pi / 2]], return_std=True)
    >>> round(mean.item()), round(std.item())
    (60, 1)
    """

    kind = "regressor"

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The mean and, with `return_std`, the standard deviation of a new observation."""
        predictive = self.predict_dist(X)
        mean = predictive.mean.numpy()
        return (mean, predictive.std.numpy()) if return_std else mean

    def predict_interval(self, X: Any, level: float = 0.9) -> tuple[np.ndarray, np.ndarray]:
        """The central interval, as (lower, upper), that holds a new observation with `level`."""
        lower, upper = self.predict_dist(X).interval(level)
        return lower.numpy(), upper.numpy()

    def predict_encoded(self, inputs: np.ndarray) -> Predictive:
        predictive, logs = super().predict_encoded(inputs), self.fitted_.target["logs"]
        return predictive.through(logs.family) if logs else predictive

    def sample_encoded(self, inputs: np.ndarray, n: int, seed: int = 0) -> Tensor:
        drawn = self.posterior_.sample_functions(inputs, n, seed=seed).double().cpu()
        drawn, logs = drawn.reshape(n, len(inputs), -1), self.fitted_.target["logs"]
        return logs.outward(drawn) if logs else drawn

    def _task(self, y: np.ndarray, method: Method | None) -> Task:
        with as_refusals():
            y = check_array(y, dtype=float, ensure_2d=False, ensure_all_finite=False)
        noise = "robust" if not method or method.takes(_NOISE["robust"]) else "gaussian"
        target = TransformedTarget.of(y)
        # Heavy tails would fit a spike to the zeros, and call every other row an outlier.
        spikes = target.logs is not None and (y == 0).mean() > 0.1
        likelihood = _NOISE["heteroscedastic" if spikes and noise == "robust" else noise]
        state = {"logs": target.logs, "remarks": target.remarks, "range": target.range}
        return Task(target.values, likelihood, y[0].size * (1 + likelihood.varies), state)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags
