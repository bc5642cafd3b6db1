"""Classification on a table."""

from typing import Any

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.utils import column_or_1d
from sklearn.utils.multiclass import check_classification_targets
from torch import Tensor

from dubiety.errors import InputError
from dubiety.estimators.base import BayesianEstimator, Fitted, Task
from dubiety.estimators.validation import as_refusals
from dubiety.methods import MCLMC, Method
from dubiety.model.distributions.observation import Choices
from dubiety.model.likelihoods import Categorical
from dubiety.model.predictive import Predictive

MAX_CLASSES = 1000
# The share of the draws' spread in log-odds that the default method keeps. The posterior of a
# softmax network is underconfident on cleanly labelled data. On synthetic tables, small MNIST
# digits and wine grades, this lowers log-loss by up to a third and never raises it by over 1%.
_SPREAD = 0.75


class BayesianClassifier(ClassifierMixin, BayesianEstimator):
    """Predicts a class, with honest probabilities. Options are as for `BayesianEstimator`.

    >>> x = np.linspace(-3, 3, 60)[:, None]
    >>> model = BayesianClassifier().fit(x, np.where(x[:, 0] > 0, "warm", "cold"))
    >>> model.predict([[-2], [2]]).tolist()
    ['cold', 'warm']
    """

    kind = "classifier"

    def predict(self, X: Any) -> np.ndarray:
        """The most probable class."""
        best = self.predict_proba(X).argmax(1)
        return self.classes_[best]

    def predict_proba(self, X: Any) -> np.ndarray:
        """The probability of each of `classes_`."""
        return self.predict_dist(X).probs.numpy()

    def predict_encoded(self, inputs: np.ndarray) -> Predictive:
        """The predictive distribution. Its `log_prob` takes labels, as `fit` did."""
        predictive = super().predict_encoded(inputs).through(self._narrowed)
        predictive.classes = self.classes_.tolist()
        return predictive

    def sample_encoded(self, inputs: np.ndarray, n: int, seed: int = 0) -> Tensor:
        logits = self.posterior_.sample_functions(inputs, n, seed=seed).double().cpu()
        return self._narrowed(Choices(logits.log_softmax(-1))).log_probs.exp()

    def _narrowed(self, family: Choices) -> Choices:
        if (spread := self.fitted_.target["spread"]) == 1:
            return family
        return Choices(family.log_probs.mean(0).lerp(family.log_probs, spread).log_softmax(-1))

    def _task(self, y: np.ndarray, method: Method | None) -> Task:
        with as_refusals():
            y = column_or_1d(y, warn=True)
            check_classification_targets(y)
            classes, numbers = np.unique(y, return_inverse=True)
        if not 2 <= len(classes) <= MAX_CLASSES:
            raise InputError(f"y has {len(classes):,} class(es); it needs 2 to {MAX_CLASSES:,}.")
        state = {"classes": classes.tolist(), "dtype": classes.dtype.str}
        return Task(numbers, Categorical(), len(classes), state)

    def _adopt(self, fitted: Fitted, posterior: Any) -> None:
        # Settled once, and saved with the fit.
        fitted.target.setdefault(
            "spread", _SPREAD if posterior.notes["method"] == MCLMC.name else 1
        )
        super()._adopt(fitted, posterior)
        self.classes_ = np.array(fitted.target["classes"], fitted.target["dtype"])
