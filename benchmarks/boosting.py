"""CatBoost as a careful user would run it, and the scores that it is compared by."""

import numpy as np
import pandas as pd

LEVELS = (np.arange(50) + 0.5) / 50


def crps(quantiles: np.ndarray, y: np.ndarray) -> float:
    """Twice the mean pinball loss of `quantiles` ``(levels, rows)``."""
    misses = y - quantiles
    return float(2 * (misses * (LEVELS[:, None] - (misses < 0))).mean())


def log_loss(classes: np.ndarray, probabilities: np.ndarray, y: np.ndarray) -> float:
    given = probabilities.T[classes.astype(str)[:, None] == y]
    return float(-np.log(np.append(given, np.zeros(len(y) - len(given))).clip(1e-6)).mean())


class CatBoost:
    """Its defaults, stopped early on a fifth of the rows, whose errors also give the quantiles."""

    def __init__(self, X: pd.DataFrame, y: np.ndarray, cores: int) -> None:
        import catboost

        self.labels = X.select_dtypes(exclude=["number", "bool"]).columns.tolist()
        X, held = self._filled(X), len(y) // 5
        kind = catboost.CatBoostRegressor if y.dtype.kind in "if" else catboost.CatBoostClassifier
        self.model = kind(thread_count=cores, allow_writing_files=False, verbose=False)
        self.held = X[:held], y[:held]
        self.model.fit(
            X[held:], y[held:], self.labels, eval_set=self.held, early_stopping_rounds=50
        )

    def predict(self, X: pd.DataFrame) -> np.ndarray:
        """The mean, or the classes' probabilities."""
        return getattr(self.model, "predict_proba", self.model.predict)(self._filled(X))

    def quantiles(self, mean: np.ndarray) -> np.ndarray:
        errors = self.held[1] - self.model.predict(self.held[0])
        return mean + np.quantile(errors, LEVELS)[:, None]

    def _filled(self, X: pd.DataFrame) -> pd.DataFrame:
        return X.fillna(dict.fromkeys(self.labels, "")).astype(dict.fromkeys(self.labels, str))
