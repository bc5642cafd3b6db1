"""Regression on a table."""

from typing import Any

import numpy as np
from sklearn.base import RegressorMixin
from sklearn.utils import check_array

from dubiety.estimators.base import BayesianEstimator, Task
from dubiety.estimators.validation import as_refusals
from dubiety.likelihoods import Gaussian, Heteroscedastic, StudentT
from dubiety.methods import Method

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

    def _task(self, y: np.ndarray, method: Method | None) -> Task:
        with as_refusals():
            y = check_array(y, dtype=float, ensure_2d=False, ensure_all_finite=False)
        likelihood = _NOISE[method.table_noise if method else "robust"]
        return Task(y, likelihood, y[0].size * (1 + likelihood.varies), {})

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags
