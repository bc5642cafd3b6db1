"""Simple rivals for a model of a table, from scikit-learn.

For numbers, each predicts a mean, and takes its spread from the errors that it made on rows with
a like prediction. So it has the target's shape, and a model cannot beat it by the shape alone.
"""

import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from sklearn import ensemble, linear_model
from sklearn.base import BaseEstimator, clone
from sklearn.dummy import DummyRegressor
from torch import Tensor

from dubiety.analysis.observed import Observed
from dubiety.analysis.splits import Fold
from dubiety.model.distributions.observation import Choices, LocationScale, Numeric, pick
from dubiety.model.predictive import Blocks, Predictive

LINEAR, TREES, LATEST, BLIND = "linear model", "boosted trees", "latest values", "no inputs"
_ATOMS, _ROWS_IN_BAND, _MOST_BANDS = 256, 60, 10
# Trees stop when this many more have not helped. They are left out where the classes times the
# inputs would make them take minutes.
_TREES_AT_ONCE, _MOST_TREES, _MOST_TREE_WORK = 20, 400, 2000


@dataclass(frozen=True)
class Atoms(Numeric):
    """Equally likely `values` ``(Q, N, 1)``, which rise along the first axis."""

    values: Tensor

    @property
    def mean(self) -> Tensor:
        return self.values.mean(0, keepdim=True)

    @property
    def variance(self) -> Tensor:
        return self.values.var(0, correction=0, keepdim=True)

    def log_prob(self, y: Tensor) -> Tensor:
        """A kernel density, with a heavy tail, and a width that follows the atoms' spacing."""
        places, count = torch.arange(len(self.values)), len(self.values)
        reach = count // 10
        low, high = (self.values[(places + step).clamp(0, count - 1)] for step in (-reach, reach))
        width = ((high - low) / 4).maximum(self.variance.sqrt() / 100).clamp(min=1e-150)
        each = LocationScale(self.values, width, y.new_tensor(4.0)).log_prob(y)
        return each.logsumexp(0, keepdim=True) - math.log(count)

    def pooled_cdf(self, y: Tensor) -> Tensor:
        return (self.values <= y).to(y).mean(0)

    def quantile(self, q: float) -> Tensor:
        return self.values[math.ceil(q * len(self.values)) - 1]

    def crps(self, y: Tensor) -> Tensor:
        count = len(self.values)
        ranks = (2 * torch.arange(count).to(y) + 1 - count)[:, None, None] / count
        return ((self.values - y).abs() - ranks * self.values).mean(0)

    def sample(self, n: int, seed: list[int]) -> Tensor:
        return torch.as_tensor(pick(self.values, self.values, n, seed))


class _Latest(BaseEstimator):
    """Forecasts the mean at the last `span` times. Its one input is the time."""

    def __init__(self, span: int) -> None:
        self.span = span

    def fit(self, x: np.ndarray, y: np.ndarray, sample_weight: np.ndarray) -> Self:
        late = x[:, 0] >= np.unique(x)[-self.span :][0]
        self.mean_ = np.average(y[late], weights=sample_weight[late])
        return self

    def predict(self, x: np.ndarray) -> np.ndarray:
        return np.full(len(x), self.mean_)


@dataclass(frozen=True)
class Baselines:
    """Fits to the rows `train`, which are tuned on `folds` of them.

    `x` holds their encoded inputs or, for `LATEST`, their times.
    """

    train: Observed
    x: np.ndarray
    folds: list[Fold]
    classes: list[Any] | None

    def predict(self, name: str, new: np.ndarray, exposure: np.ndarray) -> Predictive:
        # The user can do nothing about a baseline that is slow to converge.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            if self.classes is not None:
                return self._classify(name, new, self.classes)
            return self._regress(name, new, exposure)

    def _classify(self, name: str, new: np.ndarray, classes: list[Any]) -> Predictive:
        weight = self.train.weights / self.train.weights.mean()
        y = (self.train.y.reshape(-1, 1) == np.array(classes)).argmax(1)
        counts = np.bincount(y, weight, len(classes)) + 0.5
        usual = counts / counts.sum()

        def probabilities(fitted: Any, x: np.ndarray) -> np.ndarray:
            probs = np.tile(usual / len(y), (len(x), 1))  # as if from one more row
            probs[:, fitted.classes_] += fitted.predict_proba(x)
            return np.asarray(probs / probs.sum(1, keepdims=True))

        def loss(fitted: Any, rows: np.ndarray) -> float:
            probs = probabilities(fitted, self.x[rows])[np.arange(len(rows)), y[rows]]
            return float(-weight[rows] @ np.log(probs))

        if name == BLIND:
            probs = np.tile(usual, (len(new), 1))
        else:
            model = linear_model.LogisticRegression(max_iter=300)
            if name == TREES:
                folds = [fold for fold in self.folds if len(set(y[fold.train])) > 1]
                trees = ensemble.HistGradientBoostingClassifier()
                model = self._boosted(trees, y, weight, folds, loss)[0]
            probs = probabilities(model.fit(self.x, y, sample_weight=weight), new)
        logs = torch.from_numpy(probs).log()[None, :, None]
        blocks = Blocks(lambda rows: Choices(logs[:, rows]), len(new), 8, len(new))
        return Predictive(blocks, (), torch.float64, classes=classes)

    def _regress(self, name: str, new: np.ndarray, exposure: np.ndarray) -> Predictive:
        train = self.train
        y, exposures = train.y.reshape(-1).astype(float), train.exposures
        censored = np.zeros(len(y), bool) if train.censored is None else train.censored
        rate = y / exposures
        if censored.any() and name != BLIND:
            rate = self._completed(rate, censored)
        unit = float(np.abs(rate).mean()) or 1.0
        weight = train.weights * exposures / (train.weights * exposures).mean()
        model, rows, predicted = self._mean_model(name, rate / unit, weight)
        model.fit(self.x, rate / unit, sample_weight=weight)
        # Errors grow with the mean if that is on a log scale, or differs only by the exposure.
        relative = _has_log_link(model) or (name == BLIND and bool(y.min() >= 0 and y.any()))
        values = _spread(
            unit * model.predict(new) * exposure,
            unit * predicted * exposures[rows],
            (y[rows], train.weights[rows], censored[rows]),
            relative,
        )
        if y.min() >= 0:
            values = values.clip(min=0)
        atoms = torch.from_numpy(values)[..., None]
        blocks = Blocks(lambda rows: Atoms(atoms[:, rows]), len(new), 64 * _ATOMS, len(new))
        return Predictive(blocks, train.y.shape[1:], torch.float64)

    def _completed(self, y: np.ndarray, censored: np.ndarray) -> np.ndarray:
        """`y`, with censored values filled in by a linear model (Buckley and James 1979)."""
        weight, positive = self.train.weights, y.min() > 0
        z = np.log(y) if positive else y
        fitted = np.zeros(len(y))
        for _ in range(5):
            atoms = atoms_of(z - fitted, weight, censored)
            beyond = atoms[::-1].cumsum()[::-1] / np.arange(len(atoms), 0, -1)
            expected = fitted + beyond[np.searchsorted(atoms, z - fitted).clip(max=len(atoms) - 1)]
            whole = np.where(censored, np.maximum(z, expected), z)
            fitted = linear_model.Ridge().fit(self.x, whole, weight / weight.mean()).predict(self.x)
        return np.exp(whole) if positive else whole

    def _mean_model(
        self, name: str, y: np.ndarray, weight: np.ndarray
    ) -> tuple[Any, np.ndarray, np.ndarray]:
        """An unfitted model of the mean, and its predictions for rows that it had not seen."""
        if name == BLIND:
            return DummyRegressor(), np.arange(len(y)), np.full(len(y), weight @ y / len(y))

        def loss(fitted: Any, rows: np.ndarray) -> float:
            with np.errstate(over="ignore"):
                return float(weight[rows] @ np.square(fitted.predict(self.x[rows]) - y[rows]))

        folds = self.folds
        positive = y.min() >= 0 and all(y[fold.train].any() for fold in folds)
        if name == TREES:
            skewed = positive and y.std() > y.mean() / 2
            trees = ensemble.HistGradientBoostingRegressor("poisson" if skewed else "squared_error")
            model, fits = self._boosted(trees, y, weight, folds, loss)
        else:
            models = [linear_model.RidgeCV(np.logspace(-3, 5, 17))]
            if name == LATEST:
                models = [_Latest(span) for span in (1, 7, 30)]
            elif positive:
                models.append(linear_model.PoissonRegressor(alpha=y.var() / len(y)))
            tried = [(m, self._refit([clone(m) for _ in folds], y, weight, folds)) for m in models]
            model, fits = min(tried, key=lambda pair: _total(loss, pair[1], folds))
        parts = [fit.predict(self.x[fold.test]) for fit, fold in zip(fits, folds, strict=True)]
        return model, np.concatenate([fold.test for fold in folds]), np.concatenate(parts)

    def _refit(
        self, models: list[Any], y: np.ndarray, weight: np.ndarray, folds: list[Fold]
    ) -> list[Any]:
        return [
            model.fit(self.x[fold.train], y[fold.train], sample_weight=weight[fold.train])
            for model, fold in zip(models, folds, strict=True)
        ]

    def _boosted(
        self,
        trees: Any,
        y: np.ndarray,
        weight: np.ndarray,
        folds: list[Fold],
        loss: Callable[[Any, np.ndarray], float],
    ) -> tuple[Any, list[Any]]:
        """`trees` with the size that does best on `folds`, and their fits to those."""
        leaves, leaf = int(np.clip(len(y) // 100, 6, 31)), int(np.clip(len(y) // 20, 2, 20))
        trees.set_params(max_leaf_nodes=leaves, min_samples_leaf=leaf)
        trees.set_params(early_stopping=False, random_state=0, max_iter=1)
        fits, least = [clone(trees).set_params(warm_start=True) for _ in folds], math.inf
        for size in (5, *range(_TREES_AT_ONCE, _MOST_TREES + 1, _TREES_AT_ONCE)):
            self._refit([fit.set_params(max_iter=size) for fit in fits], y, weight, folds)
            if (total := _total(loss, fits, folds)) > 0.995 * least:
                break
            least = total
            trees.set_params(max_iter=size)
        return trees, fits


def affordable(inputs: int, classes: list[Any] | None) -> list[str]:
    """The baselines that can use so many encoded `inputs`."""
    outputs = len(classes) if classes and len(classes) > 2 else 1
    return [LINEAR] if outputs * max(inputs, 50) > _MOST_TREE_WORK else [LINEAR, TREES]


def atoms_of(values: np.ndarray, weight: np.ndarray, censored: np.ndarray) -> np.ndarray:
    """The means of equally likely slices of the distribution, by Kaplan and Meier (1958).

    What is left beyond the last value is put at that value.
    """
    order = np.lexsort((censored, values))
    values, weight = values[order], weight[order]
    hazard = np.where(censored[order], 0, weight / weight[::-1].cumsum()[::-1])
    reached = np.concatenate([[0], 1 - np.cumprod(1 - hazard)[:-1], [1]])
    edges = np.linspace(0, 1, _ATOMS + 1)
    total = np.concatenate([[0], np.cumsum(np.diff(reached) * values)])
    means = _ATOMS * np.diff(np.interp(edges, reached, total))
    # A slice that holds one value must give exactly that, so that ties stay ties.
    first = values[np.searchsorted(reached, edges[:-1] + 1e-12) - 1]
    last = values[np.searchsorted(reached, edges[1:] - 1e-12) - 1]
    return np.asarray(means.clip(first, last))


def _spread(
    new: np.ndarray,
    predicted: np.ndarray,
    outcomes: tuple[np.ndarray, np.ndarray, np.ndarray],
    relative: bool,
) -> np.ndarray:
    """Atoms ``(Q, N)`` about the means `new`, from the errors of `predicted` in the same band."""
    y, weight, censored = outcomes
    if (new == predicted[0]).all() or np.ptp(np.r_[new, predicted]) <= 1e-12 * abs(new[0]):
        return np.repeat(atoms_of(y, weight, censored)[:, None], len(new), 1)
    bands = int(np.clip(np.count_nonzero(y != np.median(y)) // _ROWS_IN_BAND, 1, _MOST_BANDS))
    bands = min(bands, len(np.unique(predicted)) // 5 + 1)
    edges = np.unique(np.quantile(predicted, np.arange(1, bands) / bands, method="lower"))
    edges = edges[edges < predicted.max()]
    errors = y / predicted.clip(min=1e-300) if relative else y - predicted
    band = np.searchsorted(edges, predicted)
    members = (band == i for i in range(len(edges) + 1))
    table = np.stack([atoms_of(errors[rows], weight[rows], censored[rows]) for rows in members], 1)
    if not censored.any():  # the mean stays the model's
        mean = table.mean(0)
        table = np.divide(table, mean, out=table, where=mean > 0) if relative else table - mean
    atoms = table[:, np.searchsorted(edges, new)]
    return np.asarray(new * atoms if relative else new + atoms)


def _has_log_link(model: Any) -> bool:
    is_poisson = getattr(model, "loss", None) == "poisson"
    return is_poisson or isinstance(model, linear_model.PoissonRegressor)


def _total(loss: Callable[[Any, np.ndarray], float], fits: list[Any], folds: list[Fold]) -> float:
    return sum(loss(fit, fold.test) for fit, fold in zip(fits, folds, strict=True))
