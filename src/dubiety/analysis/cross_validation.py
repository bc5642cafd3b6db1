"""Predictions for rows that the model did not see, beside simple baselines."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.base import clone, is_classifier

from dubiety.analysis import baselines, dependence, splits
from dubiety.analysis.averages import CLAIM, Averages, Estimate
from dubiety.analysis.baselines import BLIND, LATEST, Baselines
from dubiety.analysis.dependence import Dependence
from dubiety.analysis.observed import Observed
from dubiety.analysis.scoring import Scored
from dubiety.analysis.splits import LEAST_ROWS, Fold
from dubiety.errors import DubietyError, InputError
from dubiety.estimators.base import BayesianEstimator
from dubiety.model.distributions.observation import Choices
from dubiety.model.predictive import Predictive

MODEL = "dubiety"
_BASELINE_ROWS, _MOST_ROWS_TO_RETRY = 50_000, 10_000


@dataclass(frozen=True)
class Evaluation:
    """Each contestant's predictions of the held-out `rows`, and `how` they were held out.

    `further` has an evaluation for each way in which the rows seem to depend on each other, or
    the reason that there could be none.
    """

    predictions: dict[str, Predictive]
    rows: Observed
    how: str
    model: BayesianEstimator  # the last one fitted
    is_split: bool = True  # whether the rows' groups and times are known to be unlike the fit's
    further: dict[Dependence, "Evaluation | str"] = field(default_factory=dict)

    @property
    def y(self) -> np.ndarray:
        return self.rows.y

    @cached_property
    def averages(self) -> Averages:
        return Averages(self.rows.weights, splits.clusters(self.rows))

    @cached_property
    def scored(self) -> dict[str, Scored]:
        return {
            name: Scored(predictive, self.y, self.averages, self.rows.censored)
            for name, predictive in self.predictions.items()
        }

    def scores(self, level: float = 0.9) -> dict[str, dict[str, float]]:
        """By contestant. A baseline's density is NaN if the model gives probabilities instead."""
        found = {name: scored.summary(level) for name, scored in self.scored.items()}
        ours = self.scored[MODEL]
        if not ours.predictive.is_classification and (ours.has_masses or ours.is_censored):
            for name in found.keys() - {MODEL}:
                found[name]["log_likelihood"] = math.nan
        return found

    def lead(self, rival: str) -> Estimate:
        """How much lower the model's `Scored.loss` is than a baseline's."""
        gaps, periods = self.scored[rival].loss - self.scored[MODEL].loss, self.averages.cluster
        lead = self.averages.estimate(gaps)
        if periods is None or self.rows.group is not None or not 0 < lead.error < math.inf:
            return lead
        # A lucky forecast stays ahead from one period to the next, so widen as for an AR(1) series.
        sums = np.bincount(periods, self.averages.shares * (gaps - lead.mean)) / lead.error
        follows = max(0.0, float(sums[1:] @ sums[:-1] / (sums @ sums or 1)))
        return replace(lead, error=lead.error * math.sqrt((1 + follows) / (1 - follows)))


def cross_validate(
    model: BayesianEstimator, X: Any, y: Any, folds: int | None = None, seed: int = 0, **roles: Any
) -> Evaluation:
    """Fit copies of `model`, each without some rows, and predict those rows.

    `roles` are the fields of `Observed`, and `folds` is as for `splits.split`.
    """
    return _cross_validate(model, Observed.of(X, y, **roles), folds, seed, rivals=True)


def score_on(
    model: BayesianEstimator, rows: Observed, train: Observed | None = None, seed: int = 0
) -> Evaluation:
    """Predict new `rows` with a fitted `model`.

    The baselines are fitted to the rows `train`. Without those, there is only the baseline
    without inputs, which is given the advantage of seeing `rows`.
    """
    how = "rows that the model was not fitted to"
    if train is not None and rows.group is not None:
        assert train.group is not None
        rows = rows[np.flatnonzero(~pd.Index(rows.group).isin(train.group))]
        how += ", of new groups"
    if train is not None and rows.time is not None:
        assert train.time is not None
        rows = rows[np.flatnonzero(rows.time > train.time.max())]
        how += ", later than any that it was"
    if len(rows) < LEAST_ROWS:
        raise InputError(f"Scores need at least {LEAST_ROWS} {how}, and there are {len(rows)}.")
    classes = classes_of(model.classes_, rows.y) if is_classifier(model) else None
    found = _contestants(model, train or rows, rows, classes, seed, rivals=train is not None)
    return Evaluation(found, rows, f"{len(rows):,} {how}", model, is_split=train is not None)


def with_further_splits(
    evaluation: Evaluation,
    rows: Observed,
    unused: pd.DataFrame | None = None,
    folds: int | None = None,
    seed: int = 0,
) -> Evaluation:
    """`evaluation`, with the splits of `rows` by any time or groups that they seem to have."""
    model = evaluation.model
    further: dict[Dependence, Evaluation | str] = {}
    for found in dependence.notice(rows, is_classifier(model), unused):
        try:
            further[found] = _cross_validate(model, found.apply(rows), folds, seed, rivals=False)
        except DubietyError as error:
            further[found] = str(error)
    return replace(evaluation, further=further)


def _cross_validate(
    model: BayesianEstimator, rows: Observed, count: int | None, seed: int, rivals: bool
) -> Evaluation:
    folds = splits.split(rows, is_classifier(model), count, seed)
    found = _evaluate(model, rows, folds, seed, rivals)
    if count is None and len(folds) == 1 and len(rows) <= _MOST_ROWS_TO_RETRY:
        # A fifth may be too few rows to show a real gain, as where events are rare.
        lead = found.lead(BLIND)
        if lead.mean + lead.error > 0 and not lead.exceeds_zero(CLAIM):
            return _cross_validate(model, rows, 5, seed, rivals)
    return found


def _evaluate(
    model: BayesianEstimator, rows: Observed, folds: list[Fold], seed: int, rivals: bool
) -> Evaluation:
    classes = classes_of(rows.y) if is_classifier(model) else None
    parts = []
    for fold in folds:
        train = rows[fold.train]
        fitted = train.fit(clone(model))
        parts.append(_contestants(fitted, train, rows[fold.test], classes, seed, rivals))
    names = [name for name in parts[0] if all(name in part for part in parts)]
    predictions = {name: Predictive.joined([part[name] for part in parts]) for name in names}
    tested = rows[np.concatenate([fold.test for fold in folds])]
    return Evaluation(predictions, tested, splits.describe(rows, folds), fitted)


def _contestants(
    model: BayesianEstimator,
    train: Observed,
    test: Observed,
    classes: list[Any] | None,
    seed: int,
    rivals: bool,
) -> dict[str, Predictive]:
    found = {MODEL: over_classes(test.predict(model), classes, len(train))}
    if len(train) > _BASELINE_ROWS:
        train = train[np.random.default_rng(seed).permutation(len(train))[:_BASELINE_ROWS]]
    x, new = (model.encode(part.X).astype(float) for part in (train, test))
    inner = _inner_folds(train, classes is not None, seed)
    if inner and rivals:
        for name in baselines.affordable(x.shape[1], classes):
            found[name] = Baselines(train, x, inner, classes).predict(name, new, test.exposures)
    if inner and classes is None and train.time is not None:
        latest = Baselines(train, train.time[:, None], inner, None)
        found[LATEST] = latest.predict(LATEST, new, test.exposures)
    return found | {BLIND: Baselines(train, x, [], classes).predict(BLIND, new, test.exposures)}


def _inner_folds(train: Observed, stratify: bool, seed: int) -> list[Fold]:
    """Folds on which to tune the baselines; none if the rows are too few for that."""
    try:
        return splits.split(train, stratify, 3 if len(train) < 300 else 1, seed, 0.25)
    except InputError:
        return []


def classes_of(*labels: Sequence[Any] | np.ndarray) -> list[Any]:
    return list(dict.fromkeys(label for part in labels for label in np.unique(part).tolist()))


def over_classes(predictive: Predictive, classes: list[Any] | None, fitted_rows: int) -> Predictive:
    """A prediction over all `classes`. One that the fit did not see counts as half a row."""
    if classes is None or predictive.classes == classes:
        return predictive
    places = [classes.index(label) for label in predictive.classes or []]

    def widen(family: Choices) -> Choices:
        logs = family.log_probs
        whole = logs.new_full((*logs.shape[:-1], len(classes)), math.log(0.5 / fitted_rows))
        return Choices(
            whole.index_copy(-1, torch.tensor(places).to(logs.device), logs).log_softmax(-1)
        )

    widened = predictive.through(widen)
    widened.classes = classes
    return widened
