"""Regression on a table."""

from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils import check_array
from torch import Tensor

from dubiety.data import Data, checked
from dubiety.data.inputs import as_written
from dubiety.errors import InputError
from dubiety.estimators import shape
from dubiety.estimators.base import BayesianEstimator, Targets
from dubiety.estimators.design import Design
from dubiety.estimators.networks import cross_fitted
from dubiety.estimators.validation import as_refusals, as_targets
from dubiety.inference.method import Method
from dubiety.inference.posterior import Posterior
from dubiety.model import likelihoods
from dubiety.model.distributions.support import grid_step
from dubiety.model.likelihoods import Gaussian, Likelihood
from dubiety.model.predictive import Predictive
from dubiety.runtime.files import PathLike

# A lone target is wild if it lies so many times as far out as any other; and so is a pair.
_WILD, _WILD_PAIR, _FEWEST_OTHERS = 100.0, 1e4, 20


class BayesianRegressor(RegressorMixin, BayesianEstimator):
    """Predicts one or several numbers, with error bars.

    By default it learns each target's shape: skew, several humps, bounds, whole numbers, and
    masses such as one at zero.

    >>> x = np.linspace(0, 6, 200)[:, None]
    >>> y = 50 + 10 * np.sin(x[:, 0]) + np.random.default_rng(0).normal(size=200)
    >>> mean, std = dubiety.BayesianRegressor().fit(x, y).predict([[np.pi / 2]], return_std=True)
    >>> round(mean.item()), round(std.item())
    (60, 1)
    """

    __module__ = "dubiety"  # for pickles
    kind = "regressor"

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        exposure: Any = None,
        censored: Any = None,
        checkpoint: PathLike | None = None,
    ) -> Self:
        """Fit to a pandas or Polars frame, or an array. If that fails, an earlier fit is kept.

        Args:
            X: The inputs.
            y: A target, or a row of them, for each row.
            sample_weight: Relative weights. Multiplying them all changes nothing; zero drops a row.
            exposure: What each row's expected target is proportional to, such as years insured.
            censored: True where the real target is at least the one given.
            checkpoint: As for `dubiety.fit`.
        """
        given = {"sample_weight": sample_weight, "exposure": exposure, "censored": censored}
        return self._fit(X, y, checkpoint, **given)

    def predict(self, X: Any, return_std: bool = False, *, exposure: Any = None) -> Any:
        """The mean and, with `return_std`, the standard deviation of a new observation."""
        predictive = self.predict_dist(X, exposure=exposure)
        mean = predictive.mean.numpy()
        return (mean, predictive.std.numpy()) if return_std else mean

    def predict_interval(
        self, X: Any, level: float = 0.9, *, exposure: Any = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """The central interval, as (lower, upper), that holds a new observation with `level`."""
        lower, upper = self.predict_dist(X, exposure=exposure).interval(level)
        return lower.numpy(), upper.numpy()

    def score(self, X: Any, y: Any, sample_weight: Any = None, *, exposure: Any = None) -> float:
        """The share of the variance of `y` that the mean explains."""
        predictive = self.predict_dist(X, exposure=exposure)
        actual = predictive.targets(as_targets(predictive.by_name(y), X)).numpy()
        weight = None if sample_weight is None else as_targets(sample_weight, X, "sample_weight")
        mean = predictive.mean.numpy().reshape(actual.shape)
        return float(r2_score(actual, mean, sample_weight=weight))

    def predict_encoded(self, inputs: np.ndarray, exposure: Any = None) -> Predictive:
        predictive, logs = super().predict_encoded(inputs, exposure), self.fitted_.targets.logs
        return predictive.through(logs.family) if logs else predictive

    def sample_encoded(self, inputs: np.ndarray, n: int, seed: int = 0) -> Tensor:
        drawn, logs = super().sample_encoded(inputs, n, seed), self.fitted_.targets.logs
        return logs.outward(drawn) if logs else drawn

    def _targets(
        self, y: np.ndarray, given: Any, fields: dict[str, Tensor]
    ) -> tuple[Tensor, Targets]:
        with as_refusals():
            y = check_array(y, dtype=[float, np.float32], ensure_2d=False, ensure_all_finite=False)
        values, wild = as_written(checked(y, "y")), []
        span = [float(values.min()), float(values.max())]
        for column in values.view(len(y), -1).T if self.likelihood == "auto" else ():
            if "censored" in fields:
                column.copy_(_after_ties(column, fields["censored"]))
            wild += _pull_in(column, fields.get("exposure", torch.ones_like(column)))
        remarks = [f"{len(wild)} wild value(s), such as {wild[0]:g}, pulled in"] if wild else []
        return values, Targets(remarks=remarks, range=span)

    def _likelihood(self, design: Design, method: Method | None, seed: int) -> Likelihood:
        if self.likelihood != "auto":
            likelihood = likelihoods.resolve(self.likelihood)
            if likelihood.has_classes:
                raise InputError(f"The {likelihood.name} likelihood is for BayesianClassifier.")
            return likelihood
        if method and not method.takes(shape.SIMPLEST):
            return Gaussian()
        if design.rough is not None and design.rough.shape[1] == 2:
            return shape.choose(replace(design.rows, x=design.rough), lambda x, _: x, seed)

        def rank(x: Tensor, scores: Tensor) -> Tensor:
            return cross_fitted(Data(x, scores), seed, design.scaled.groups).to(scores)

        return shape.choose(design.rows, rank, seed)

    def _finished(
        self, posterior: Posterior, rows: Data, method: Method | None
    ) -> tuple[Posterior, list[str]]:
        if self.likelihood != "auto":
            return posterior, []
        if method and not method.takes(shape.SIMPLEST):
            return posterior, [f"constant normal noise, since {method.name} takes no other"]
        posterior = shape.without_idle_bounds(posterior, rows)
        return posterior, [shape.describe(posterior.predictor.likelihood)]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


def _pull_in(y: Tensor, exposure: Tensor) -> list[float]:
    """Move any wild values, which are likelier slips than outcomes, near the rest. Returns them."""
    rates = y / exposure
    centre = rates.median()
    if (
        rates != centre
    ).sum() < _FEWEST_OTHERS:  # nearly all are one value: the rest are the signal
        return []
    distances, rows = (rates - centre).abs().topk(3)
    count = (
        2 if distances[1] > _WILD_PAIR * distances[2] else int(distances[0] > _WILD * distances[1])
    )
    rows = rows[:count]
    wild = y[rows].tolist()
    moved = (centre + (rates[rows] - centre).sign() * distances[count]) * exposure[rows]
    y[rows] = moved.round() if (y == y.round()).all() else moved
    return wild


def _after_ties(y: Tensor, censored: Tensor) -> Tensor:
    """`y`, with censored rows one step later if they plainly mean "more than" the value given.

    That is so on a grid whose last value has both exact rows and many censored ones: the end of a
    study, in which events come before censoring.
    """
    step, last = grid_step(y.numpy()), y == y.max()
    is_strict = (last & censored).sum() >= 5 and (last & ~censored).any()
    return y + step * censored if is_strict else y


__test__ = {"BayesianRegressor": BayesianRegressor.__doc__}
