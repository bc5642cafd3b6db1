"""Classification on a table."""

from typing import Any, Self

import numpy as np
import torch
from sklearn.base import ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.utils import column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from torch import Tensor

from dubiety.errors import InputError
from dubiety.estimators.base import BayesianEstimator, Fitted, Targets
from dubiety.estimators.design import Design
from dubiety.estimators.validation import as_refusals, as_targets
from dubiety.inference.method import Method
from dubiety.model import likelihoods
from dubiety.model.distributions.observation import Choices
from dubiety.model.likelihoods import Categorical, Likelihood, Ordinal
from dubiety.model.predictive import Predictive
from dubiety.runtime.files import PathLike

MAX_CLASSES = 1000


class BayesianClassifier(ClassifierMixin, BayesianEstimator):
    """Predicts a class, with honest probabilities.

    The default likelihood is categorical. ``"ordinal"`` takes numbers or an ordered `Categorical`.

    >>> x = np.linspace(-3, 3, 60)[:, None]
    >>> model = dubiety.BayesianClassifier().fit(x, np.where(x[:, 0] > 0, "warm", "cold"))
    >>> model.predict([[-2], [2]]).tolist()
    ['cold', 'warm']
    """

    __module__ = "dubiety"  # for pickles
    kind = "classifier"

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, *, checkpoint: PathLike | None = None
    ) -> Self:
        """Fit to a pandas or Polars frame, or an array. If that fails, an earlier fit is kept.

        Args:
            X: The inputs.
            y: A label for each row.
            sample_weight: Relative weights. Multiplying them all changes nothing; zero drops a row.
            checkpoint: As for `dubiety.fit`.
        """
        return self._fit(X, y, checkpoint, sample_weight=sample_weight)

    def predict(self, X: Any) -> np.ndarray:
        """The most probable class."""
        best = self.predict_proba(X).argmax(1)
        return self.classes_[best]

    def predict_proba(self, X: Any) -> np.ndarray:
        """The probability of each of `classes_`."""
        return self.predict_dist(X).probs.numpy()

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The share of `y` that is the most probable class."""
        weight = None if sample_weight is None else as_targets(sample_weight, X, "sample_weight")
        return float(accuracy_score(as_targets(y, X), self.predict(X), sample_weight=weight))

    def predict_encoded(self, inputs: np.ndarray, exposure: Any = None) -> Predictive:
        """The predictive distribution. Its `log_prob` takes labels, as `fit` did."""
        predictive = super().predict_encoded(inputs, exposure)
        if not predictive.is_classification:  # ordered levels
            predictive = predictive.through(lambda f: Choices(f.log_probs))
        predictive.classes, predictive.binary = self.classes_.tolist(), False
        return predictive

    def sample_encoded(self, inputs: np.ndarray, n: int, seed: int = 0) -> Tensor:
        likelihood = self.posterior_.predictor.likelihood
        if not isinstance(likelihood, Ordinal):
            return super().sample_encoded(inputs, n, seed)
        # Its means are of the levels, so the probabilities come from the prediction's own draws.
        each = self.predict_encoded(inputs).map(
            "probs", lambda f, _: f.log_probs.exp()[:, :, 0].movedim(0, 1)
        )
        return each.movedim(1, 0)[np.random.default_rng(seed).integers(each.shape[1], size=n)]

    def _targets(
        self, y: np.ndarray, given: Any, fields: dict[str, Tensor]
    ) -> tuple[Tensor, Targets]:
        with as_refusals():
            y = column_or_1d(y, warn=True)
            check_classification_targets(y)
            classes, numbers = np.unique(y, return_inverse=True)
        if not 2 <= len(classes) <= MAX_CLASSES:
            raise InputError(f"y has {len(classes):,} class(es); it needs 2 to {MAX_CLASSES:,}.")
        if self.likelihood == "ordinal" or isinstance(self.likelihood, Ordinal):
            order = _order(classes, getattr(given, "dtype", None))
            classes, numbers = classes[order], order.argsort()[numbers]
        return torch.from_numpy(numbers), Targets(classes=classes.tolist(), dtype=classes.dtype.str)

    def _likelihood(self, design: Design, method: Method | None, seed: int) -> Likelihood:
        likelihood = (
            Categorical() if self.likelihood == "auto" else likelihoods.resolve(self.likelihood)
        )
        if not (likelihood.has_classes or isinstance(likelihood, Ordinal)):
            raise InputError(
                f"The {likelihood.name} likelihood is for BayesianRegressor. Classes take "
                "categorical, bernoulli or ordinal."
            )
        return likelihood

    def _adopt(self, fitted: Fitted, posterior: Any) -> None:
        super()._adopt(fitted, posterior)
        self.classes_ = np.array(fitted.targets.classes, fitted.targets.dtype)


def _order(classes: np.ndarray, dtype: Any) -> np.ndarray:
    """The places of the sorted `classes`, from the lowest to the highest."""
    if getattr(dtype, "ordered", False):
        return np.argsort(dtype.categories.get_indexer(classes))
    if classes.dtype.kind in "OSU" and len(classes) > 2:
        raise InputError(
            "The ordinal likelihood needs classes in an order. Give numbers, or a pandas "
            "Categorical with ordered=True."
        )
    return np.arange(len(classes))


__test__ = {"BayesianClassifier": BayesianClassifier.__doc__}
