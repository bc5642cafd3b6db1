"""scikit-learn estimators: a table in, error bars out."""

from dubiety.estimators.base import BayesianEstimator, SavedEstimator
from dubiety.estimators.classifier import BayesianClassifier
from dubiety.estimators.regressor import BayesianRegressor

__all__ = ["BayesianClassifier", "BayesianEstimator", "BayesianRegressor", "SavedEstimator"]
