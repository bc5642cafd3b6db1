"""Split conformal prediction: coverage that holds whether or not the model is right."""

import math
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor

from dubiety.errors import InputError, InputTypeError, UndefinedError, require_level
from dubiety.inference.posterior import Posterior
from dubiety.model.predictive import Predictive


def calibrate(model: Any, X: Any, y: Any, *, exposure: Any = None) -> "Conformal":
    """Calibrate a posterior or a fitted estimator on rows that it was **not** fitted to.

    If later rows are exchangeable with these, an interval or set at `level` holds the truth with
    at least that probability (Vovk et al. 2005). That is an average over rows, and for each
    target separately; it is no promise about any one row.

    Args:
        model: A posterior, or a fitted estimator.
        X: The held-out inputs, or the model's `Predictive` at them.
        y: Their targets, none of them censored.
        exposure: Each row's, for an estimator that was fitted with exposure.

    >>> x, noise = torch.rand(600, 1), torch.randn(600)
    >>> too_sure = dubiety.likelihoods.Gaussian(std=0.01)
    >>> line = torch.nn.Linear(1, 1)
    >>> posterior = dubiety.fit(line, (x[:100], noise[:100]), too_sure, method="map")
    >>> lower, upper = dubiety.calibrate(posterior, x[100:], noise[100:]).interval([[0.5]], 0.95)
    >>> round((upper - lower).item())
    4
    """
    predictive = _predict(model, X, exposure)
    targets = predictive.targets(y)
    if predictive.is_classification:
        scores = -_probabilities(predictive).gather(2, targets.long()[..., None])[..., 0]
    else:
        middle, below, above = _anchors(predictive)
        scores = ((middle - targets) / below).maximum((targets - middle) / above)
    nonnegative = predictive.is_nonnegative and bool((targets >= 0).all())
    return Conformal(model, scores.sort(0).values, nonnegative)


@dataclass(frozen=True, eq=False, repr=False)
class Conformal:
    """A model, with the sorted `scores` ``(n, T)`` of how badly it missed `n` held-out rows.

    For numbers, a score is the distance from the median, in units of the model's own 90%
    interval on that side, so intervals keep their shape and still vary from row to row. For
    classes it is minus the true class's probability, which gives the smallest sets on average
    (Sadinle et al. 2019).

    The methods take inputs, or the model's `Predictive` at them. Results are tensors for a
    posterior, and arrays for an estimator.
    """

    model: Any
    scores: Tensor
    nonnegative: bool = False

    def interval(self, X: Any, level: float = 0.9, *, exposure: Any = None) -> tuple[Any, Any]:
        """(lower, upper), which holds a new observation with probability at least `level`."""
        limit, predictive = self._limit(level), _predict(self.model, X, exposure)
        if predictive.is_classification:
            raise UndefinedError("A prediction of classes has no interval; use sets.")
        middle, below, above = _anchors(predictive)
        limit = limit * (1 + 1e-12)  # a count whose score ties with the limit stays inside
        lower = (middle - limit * below).clamp(min=0 if self.nonnegative else -math.inf)
        ends = (end.reshape(predictive.shape) for end in (lower, middle + limit * above))
        lower, upper = (self._returned(end.to(predictive.dtype)) for end in ends)
        return lower, upper

    def sets(self, X: Any, level: float = 0.9) -> Any:
        """Booleans ``(N, classes)``: the classes that cannot be ruled out, the likeliest always.

        For a Bernoulli likelihood, the last axis is the labels 0 and 1.
        """
        limit, predictive = self._limit(level), _predict(self.model, X)
        if not predictive.is_classification:
            raise UndefinedError("A prediction of numbers has no sets; use interval.")
        probs = _probabilities(predictive)
        kept = (-probs <= limit[:, None]) | (probs == probs.amax(2, keepdim=True))
        return self._returned(kept.reshape(*predictive.shape, -1))

    def _limit(self, level: float) -> Tensor:
        require_level(level)
        share, n = Fraction(float(level)).limit_denominator(10**9), len(self.scores)
        if (rank := math.ceil((n + 1) * share)) > n:
            raise InputError(
                f"A guarantee at level {level} needs at least {math.ceil(share / (1 - share)):,} "
                f"held-out rows, and there are {n:,}."
            )
        return self.scores[rank - 1]

    def _returned(self, result: Tensor) -> Any:
        return result if isinstance(self.model, Posterior) else result.numpy(force=True)


def _predict(model: Any, X: Any, exposure: Any = None) -> Predictive:
    if not isinstance(model, Posterior) and not hasattr(model, "predict_dist"):
        raise InputTypeError(f"A {type(model).__name__} is not a posterior or a dubiety estimator.")
    if exposure is not None and (isinstance(X, Predictive) or isinstance(model, Posterior)):
        raise InputError(
            "exposure goes with an estimator's inputs, and not a posterior or a Predictive."
        )
    if isinstance(X, Predictive):
        return X
    return (
        model.predict(X)
        if isinstance(model, Posterior)
        else model.predict_dist(X, exposure=exposure)
    )


def _probabilities(predictive: Predictive) -> Tensor:
    """``(N, T, classes)``."""
    probs = predictive.probs.double().reshape(len(predictive), -1)
    return torch.stack([1 - probs, probs], 2) if predictive.binary else probs[:, None]


def _anchors(predictive: Predictive) -> tuple[Tensor, Tensor, Tensor]:
    """The median ``(N, T)``, and the model's reach below and above it, which is never zero."""
    quantiles = predictive.quantile([0.05, 0.5, 0.95]).double().reshape(3, len(predictive), -1)
    low, middle, high = quantiles
    std = predictive.std.double().reshape(middle.shape)
    least = (std.where(high == low, high - low) / 10).clamp(min=1e-150)
    return middle, (middle - low).maximum(least), (high - middle).maximum(least)
