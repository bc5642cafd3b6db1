"""The rows of a table that have a target, with whatever else is known of each."""

from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import pandas as pd
from sklearn.base import is_classifier

from dubiety.data.weights import as_censored, as_exposure, as_weights
from dubiety.errors import InputError
from dubiety.estimators import BayesianEstimator
from dubiety.estimators.validation import as_frame, as_targets
from dubiety.model.predictive import Predictive


@dataclass(frozen=True, eq=False)
class Observed:
    """Inputs and targets. Each other field has a value for each row, or is `None`."""

    X: pd.DataFrame
    y: np.ndarray
    weight: np.ndarray | None = None
    exposure: np.ndarray | None = None
    censored: np.ndarray | None = None
    group: np.ndarray | None = None
    time: np.ndarray | None = None

    @classmethod
    def of(cls, X: Any, y: Any, **roles: Any) -> "Observed":
        """Checked rows, without those whose weight is zero."""
        checks = {"weight": as_weights, "exposure": as_exposure, "censored": as_censored}
        frame = as_frame(X)
        for role in checks.keys() & roles.keys():
            roles[role] = checks[role](roles[role], len(frame)).numpy()
        if "group" in roles:
            roles["group"] = np.asarray(roles["group"])
        rows = cls(frame, as_targets(y, X), **roles)
        return rows if rows.weights.all() else rows[np.flatnonzero(rows.weights)]

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, rows: np.ndarray) -> "Observed":
        arrays = {field.name: getattr(self, field.name) for field in fields(self)[1:]}
        taken = {name: values[rows] for name, values in arrays.items() if values is not None}
        return replace(self, X=self.X.iloc[rows], **taken)

    @property
    def weights(self) -> np.ndarray:
        return np.ones(len(self)) if self.weight is None else self.weight

    @property
    def exposures(self) -> np.ndarray:
        return np.ones(len(self)) if self.exposure is None else self.exposure

    def fit(self, model: BayesianEstimator, **options: Any) -> BayesianEstimator:
        for name in ("exposure", "censored"):
            if (values := getattr(self, name)) is not None:
                if is_classifier(model):
                    raise InputError(f"Only a numeric target takes --{name}. See --task.")
                options[name] = values
        return model.fit(self.X, self.y, sample_weight=self.weight, **options)

    def predict(self, model: BayesianEstimator) -> Predictive:
        return model.predict_dist(self.X, exposure=self.exposure)
