"""Each row's scores, for rows that may have weights or censored targets."""

from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from dubiety.analysis.averages import Averages
from dubiety.data.weights import as_censored, as_weights
from dubiety.model.distributions.observation import PADDING
from dubiety.model.predictive import Predictive

_BINS = 10
# Whole numbers that are each less likely than this are as good as a density.
_LEAST_MASS = 0.004


class Scored:
    """A `predictive` beside the true targets `y`. Arrays have one value for each row.

    Where a row is `censored`, its real value is at least `y`. Nothing is then said of errors in
    the target's units, since leaving those rows out would leave out the largest values.
    """

    def __init__(
        self,
        predictive: Predictive,
        y: Any,
        averages: Averages | None = None,
        censored: np.ndarray | None = None,
    ) -> None:
        self.predictive, self.y = predictive, y
        self.targets = predictive.targets(y)
        self.averages = averages or Averages(np.ones(len(predictive)))
        self.censored = np.zeros(len(predictive), bool) if censored is None else censored
        self.is_censored = bool(self.censored.any())

    @classmethod
    def of(
        cls, predictive: Predictive, y: Any, sample_weight: Any = None, censored: Any = None
    ) -> "Scored":
        """From weights and marks as a user gives them."""
        rows = len(predictive)
        weight = np.ones(rows) if sample_weight is None else as_weights(sample_weight, rows).numpy()
        marks = None if censored is None else as_censored(censored, rows).numpy()
        return cls(predictive, y, Averages(weight), marks)

    def summary(self, level: float = 0.9) -> dict[str, float]:
        """Every score that applies, by name."""
        mean = self.averages.mean
        found = {"log_likelihood": mean(self.log_likelihood)}
        if self.predictive.is_classification:
            found |= {"accuracy": self.accuracy, "brier_score": self.brier_score}
        else:
            if not self.is_censored:
                found["rmse"] = self.rmse
            found[self.loss_name] = mean(self.loss)
            lower, upper = self.predictive.interval(level)
            found |= {"coverage": mean(self.held(level)), "width": mean(self._rows(upper - lower))}
        return found | {"calibration_error": self.calibration_error()}

    @cached_property
    def log_likelihood(self) -> np.ndarray:
        """The log density or probability; for a censored row, that of reaching `y`."""
        found = self._rows(self.predictive.log_prob(self.y))
        if not self.is_censored:
            return found
        return np.where(self.censored, _log(1 - self._step[0]).sum(1), found)

    @property
    def loss_name(self) -> str:
        """The key of the mean `loss` in a `summary` of numbers."""
        return "binned_log_loss" if self.is_censored else "crps"

    @cached_property
    def loss(self) -> np.ndarray:
        """A proper score that can compare any two predictions, be they densities or masses.

        It is the log loss for classes, and the CRPS for numbers. With censoring, it is the log
        loss of the tenth of the known values that a row falls in, or of reaching it.
        """
        if self.predictive.is_classification:
            return -self.log_likelihood
        if not self.is_censored:
            return self._rows(self.predictive.crps(self.y))
        y = self.actual
        known = y if self.censored.all() else y[~self.censored]
        edges = np.unique(np.quantile(known, np.arange(1, _BINS + 1) / _BINS, method="lower"))
        below = [self._rows(self.predictive.cdf(edge)) for edge in edges]
        table, rows = np.stack([0 * y, *below, 0 * y + 1]), np.arange(len(y))
        place = np.searchsorted(edges, y)
        top = np.where(self.censored, 1, table[place + 1, rows])
        # The floor keeps one surprise from deciding a comparison.
        return np.asarray(-np.log((top - table[place, rows]).clip(min=0.1 / len(y))))

    # Numbers.

    @cached_property
    def actual(self) -> np.ndarray:
        return self._rows(self.targets)

    @cached_property
    def predicted(self) -> np.ndarray:
        return self._rows(self.predictive.mean)

    @cached_property
    def squared_error(self) -> np.ndarray:
        return self._rows((self.predictive.mean.reshape(self.targets.shape) - self.targets) ** 2)

    @property
    def rmse(self) -> float:
        return float(self.averages.mean(self.squared_error) ** 0.5)

    @cached_property
    def has_masses(self) -> bool:
        """Whether some targets have a probability of their own, and not a density."""
        if self.predictive.is_classification:
            return True
        bottom, top = self._step
        return bool((top - bottom).max() > _LEAST_MASS)

    def below(self, q: float) -> np.ndarray:
        """The chance that the row's randomised rank is below `q` (Czado et al. 2009).

        That is 0 or 1 for a value with a density. One with a mass, such as a count or a zero,
        sits on a step of the distribution function, and is spread evenly along it. A censored
        one is spread from there to the top. The mean is `q` for any true prediction.
        """
        bottom, top = self._step
        top = np.where(self.censored[:, None], 1, top)
        return np.asarray(((q - bottom) / (top - bottom + 1e-300)).clip(0, 1).mean(1))

    def held(self, level: float) -> np.ndarray:
        """As `below`, for the central interval."""
        return np.asarray(self.below((1 + level) / 2) - self.below((1 - level) / 2))

    @cached_property
    def _step(self) -> tuple[np.ndarray, np.ndarray]:
        """The distribution function ``(N, T)`` just before each target, and at it."""
        y = _array(self.targets)
        # Predictions forgive a rounding error in a value on a grid, so the next float will not do.
        gaps = [np.diff(np.unique(column)) for column in y.T]
        gap = np.array([np.median(each) if len(each) else 1.0 for each in gaps])
        nudge = 1e-4 * np.where(y == 0, gap, np.minimum(gap, np.abs(y)))
        top, near, far = (
            _array(self.predictive.cdf(at.reshape(self.predictive.shape))).reshape(y.shape)
            for at in (y, y - nudge, y - 10 * nudge)
        )
        # A mass is all there at once, where a density adds up with the distance.
        return np.where(top - near > np.abs(near - far), near, top), top

    # Classes. Arrays have a value for each label that is not padding.

    @cached_property
    def choices(self) -> tuple[np.ndarray, np.ndarray, Averages]:
        """Probabilities ``(labels, classes)``, the true classes, and how to average over them."""
        probs = _array(self.predictive.probs)
        if self.predictive.binary:
            probs = np.stack([1 - probs.ravel(), probs.ravel()], 1)
        labels = _array(self.targets).astype(int)
        rows, kept = np.nonzero(labels != PADDING)[0], labels.ravel() != PADDING
        return probs.reshape(labels.size, -1)[kept], labels.ravel()[kept], self.averages[rows]

    @property
    def right(self) -> np.ndarray:
        probs, labels, _ = self.choices
        return np.asarray(probs.argmax(1) == labels, float)

    @property
    def confidence(self) -> np.ndarray:
        return np.asarray(self.choices[0].max(1))

    @property
    def accuracy(self) -> float:
        return self.choices[2].mean(self.right)

    @property
    def brier_score(self) -> float:
        probs, labels, averages = self.choices
        errors = np.square(probs - (labels[:, None] == np.arange(probs.shape[1])))
        return averages.mean(errors[:, 1] if self.predictive.binary else errors.sum(1))

    def calibration_error(self, bins: int = 15) -> float:
        if self.predictive.is_classification:
            place = (self.confidence * bins).astype(int).clip(max=bins - 1)
            gaps = np.bincount(place, self.choices[2].shares * (self.right - self.confidence))
            return float(np.abs(gaps).sum())
        levels = (np.arange(bins) + 0.5) / bins
        return float(np.mean([abs(self.averages.mean(self.below(q)) - q) for q in levels]))

    def _rows(self, values: Tensor) -> np.ndarray:
        return np.asarray(_array(values).reshape(len(self.predictive), -1).mean(1))


def _array(values: Tensor) -> np.ndarray:
    return values.double().numpy(force=True)


def _log(probability: np.ndarray) -> np.ndarray:
    return np.asarray(np.log(probability.clip(min=1e-16)))
