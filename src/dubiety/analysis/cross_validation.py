"""Predictions for rows that the model did not see, beside simple baselines."""

import time
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import BayesianRidge, LogisticRegression

from dubiety.analysis import metrics
from dubiety.analysis.comparison_table import Comparison, Entry
from dubiety.analysis.loo import LeaveOneOut, leave_one_out
from dubiety.errors import DubietyError, InputError, require_count
from dubiety.estimators.base import BayesianEstimator
from dubiety.estimators.classifier import BayesianClassifier
from dubiety.estimators.target_transform import TransformedTarget
from dubiety.estimators.validation import as_frame, as_targets
from dubiety.model.distributions.observation import Choices, LocationScale, Observation
from dubiety.model.predictive import Blocks, Predictive

MODEL, LINEAR, BLIND = "dubiety", "linear model", "no inputs"
# With more rows than this, a single held-out fifth is precise enough.
_CROSS_VALIDATED_ROWS, _MOST_HELD_OUT = 1000, 5000
_LEAST_ROWS, _LOO_ROWS = 10, 2000


@dataclass(frozen=True)
class Evaluation:
    """Each contestant's predictions of the held-out targets `y`, and how they were held out."""

    predictions: dict[str, Predictive]
    y: np.ndarray
    how: str
    model: BayesianEstimator  # the last one fitted

    def scores(self, level: float = 0.9) -> dict[str, dict[str, float]]:
        return {name: metrics.scores(p, self.y, level) for name, p in self.predictions.items()}

    def lead(self, rival: str) -> tuple[float, float]:
        """How much higher the log-likelihood is than a baseline's, and its standard error."""
        ours, theirs = (self.predictions[name].log_prob(self.y) for name in (MODEL, rival))
        gaps = ours - theirs
        return float(gaps.mean()), float(gaps.std() / len(gaps) ** 0.5)


def cross_validate(
    model: BayesianEstimator, X: Any, y: Any, folds: int | None = None, seed: int = 0
) -> Evaluation:
    """Fit copies of `model`, each without some rows, and predict those rows.

    `folds` is 5 up to 1,000 rows, and otherwise 1, which holds out a fifth once.
    """
    frame = as_frame(X)
    targets = as_targets(y, X)
    tests = held_out(targets, isinstance(model, BayesianClassifier), folds, seed)
    parts = []
    for test in tests:
        train = np.setdiff1d(np.arange(len(frame)), test)
        fitted = clone(model).fit(frame.iloc[train], targets[train])
        parts.append(_contestants(fitted, frame.iloc[train], targets[train], frame.iloc[test]))
    predictions = {name: Predictive.joined([part[name] for part in parts]) for name in parts[0]}
    rows = np.concatenate(tests)
    how = f"{len(rows):,} rows, " + (
        f"by {len(tests)}-fold cross-validation"
        if len(tests) > 1
        else f"held out at random from {len(frame):,}"
    )
    return Evaluation(predictions, targets[rows], how, fitted)


def score_on(
    model: BayesianEstimator, X: Any, y: Any, training: tuple[Any, Any] | None = None
) -> Evaluation:
    """Predict new rows with a fitted `model`.

    The baselines are fitted to the `training` rows. Without those, there is only the baseline
    without inputs, which is given the advantage of seeing `y`.
    """
    frame = model.frame(X)
    targets = as_targets(y, X)
    if len(frame) < _LEAST_ROWS:
        raise InputError(f"Scores need at least {_LEAST_ROWS} rows, and there are {len(frame)}.")
    how = f"{len(frame):,} rows that the model was not fitted to"
    if training:
        return Evaluation(_contestants(model, *training, frame), targets, how, model)
    blind = _baseline(model, np.zeros((len(frame), 0)), targets, np.zeros((len(frame), 0)))
    return Evaluation({MODEL: model.predict_dist(frame), BLIND: blind}, targets, how, model)


def compare(models: Mapping[str, BayesianEstimator], X: Any, y: Any, seed: int = 0) -> Comparison:
    """As `dubiety.compare`, for estimators of one kind. Every figure is in the units of `y`."""
    frame = as_frame(X)
    targets = as_targets(y, X)
    classes = any(isinstance(model, BayesianClassifier) for model in models.values())
    (test,) = held_out(targets, classes, 1, seed)
    train = np.setdiff1d(np.arange(len(frame)), test)
    entries = {}
    for name, model in models.items():
        start = time.perf_counter()
        try:
            fitted = clone(model).fit(frame.iloc[train], targets[train])
        except DubietyError as error:
            raise type(error)(f"Candidate {name!r}: {error}") from error
        seconds, posterior = time.perf_counter() - start, fitted.posterior_
        loo = _in_own_units(fitted, frame.iloc[train], targets[train])
        basis = filter(None, [posterior.results.get("structure"), posterior.notes["method"]])
        unseen, truth = fitted.predict_dist(frame.iloc[test]), targets[test]
        scores = metrics.scores(unseen, truth)
        entries[name] = Entry(
            posterior, seconds, unseen.log_prob(truth), scores, loo, " ".join(basis)
        )
    return Comparison(entries)


def _in_own_units(model: BayesianEstimator, X: pd.DataFrame, y: np.ndarray) -> LeaveOneOut | None:
    """Leave-one-out on the training rows. It and the evidence are moved off any log scale."""
    rows = slice(None, None, len(y) // _LOO_ROWS + 1)
    if not (logs := model.fitted_.target.get("logs")):
        return leave_one_out(model.predict_dist(X.iloc[rows]), y[rows])
    posterior, z = model.posterior_, np.log(y.astype(float) + logs.shift)
    for key in {"log_evidence", "elbo"} & posterior.results.keys():
        posterior.results[key] -= float(z.sum())
    loo = leave_one_out(posterior.predictive(model.encode(X.iloc[rows]), torch.float64), z[rows])
    jacobians = torch.from_numpy(z.reshape(len(y), -1)[rows].sum(1))
    return loo and replace(loo, scores=loo.scores - jacobians)


def held_out(y: np.ndarray, stratify: bool, folds: int | None, seed: int) -> list[np.ndarray]:
    """The rows of each fold. A class seen only once is kept for fitting, and not tested."""
    folds = folds if folds is not None else 5 if len(y) <= _CROSS_VALIDATED_ROWS else 1
    require_count("folds", folds)
    require_count("seed", seed, 0)
    order = np.random.default_rng(seed).permutation(len(y))
    if stratify:
        _, codes, counts = np.unique(y[order], return_inverse=True, return_counts=True)
        codes = codes.reshape(-1)
        order = order[counts[codes] > 1][codes[counts[codes] > 1].argsort(kind="stable")]
    if len(order) < (least := max(_LEAST_ROWS, folds)):
        raise InputError(f"Scores need at least {least} rows, and there are {len(order)}.")
    if folds == 1:
        return [np.sort(order[:: max(5, len(order) // _MOST_HELD_OUT)])]
    return [np.sort(order[fold::folds]) for fold in range(folds)]


def _contestants(
    model: BayesianEstimator, train: pd.DataFrame, y: np.ndarray, test: pd.DataFrame
) -> dict[str, Predictive]:
    x, new = model.encode(train).astype(float), model.encode(test)
    return {
        MODEL: model.predict_encoded(new),
        LINEAR: _baseline(model, x, y, new.astype(float)),
        BLIND: _baseline(model, x[:, :0], y, new[:, :0]),
    }


def _baseline(
    model: BayesianEstimator, x: np.ndarray, y: np.ndarray, new: np.ndarray
) -> Predictive:
    """Ridge or logistic regression on the same inputs and scale; with no inputs, a constant."""
    if isinstance(model, BayesianClassifier):
        if x.shape[1]:
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                probs = LogisticRegression(max_iter=300).fit(x, y).predict_proba(new)
        else:
            counts = (y.reshape(-1, 1) == model.classes_).sum(0) + 0.5
            probs = np.tile(counts / counts.sum(), (len(new), 1))
        logs = torch.from_numpy(probs).clamp(min=1e-300).log()[None, :, None]
        return _fixed(lambda rows: Choices(logs[:, rows]), len(new), (), model.classes_.tolist())
    target = TransformedTarget.of(y.astype(float))
    moments = [_ridge(x, column, new) for column in target.values.reshape(len(y), -1).T]
    loc, scale = torch.from_numpy(np.stack(moments, -1))[:, None]

    def make(rows: slice) -> Observation:
        base = LocationScale(loc[:, rows], scale[:, rows])
        return target.logs.family(base) if target.logs else base

    return _fixed(make, len(new), y.shape[1:], None)


def _ridge(x: np.ndarray, y: np.ndarray, new: np.ndarray) -> np.ndarray:
    """The mean and standard deviation ``(2, N)``."""
    centre, spread = y.mean(), y.std() or 1.0
    if not x.shape[1]:
        return np.tile([[centre], [spread]], len(new))
    ridge = BayesianRidge().fit(x - x.mean(0), (y - centre) / spread)
    mean, std = ridge.predict(new - x.mean(0), return_std=True)
    return np.stack([centre + spread * mean, spread * std])


def _fixed(make: Any, rows: int, shape: tuple[int, ...], classes: list[Any] | None) -> Predictive:
    return Predictive(Blocks(make, rows, 8, rows), shape, torch.float64, classes=classes)
