"""Scores of a `Predictive` against true targets. Each is a float: the mean over rows."""

from dubiety.analysis.metrics import (
    accuracy,
    brier_score,
    calibration_error,
    coverage,
    crps,
    log_likelihood,
    rmse,
    scores,
    width,
)

__all__ = [
    "accuracy",
    "brier_score",
    "calibration_error",
    "coverage",
    "crps",
    "log_likelihood",
    "rmse",
    "scores",
    "width",
]
