"""Scores of a `Predictive` against true targets. Each is a float: the mean over rows."""

from typing import Any

from torch import Tensor

from dubiety.analysis.scoring import Scored
from dubiety.errors import require_count
from dubiety.model.predictive import Predictive


def log_likelihood(predictive: Predictive, y: Any) -> float:
    """The log density of the targets under the true mixture. Higher is better."""
    return _mean(predictive.log_prob(y))


def rmse(predictive: Predictive, y: Any) -> float:
    """The root mean squared error of the mean."""
    return Scored(predictive, y).rmse


def crps(predictive: Predictive, y: Any) -> float:
    """The continuous ranked probability score, in the targets' units. Lower is better."""
    return _mean(predictive.crps(y))


def coverage(predictive: Predictive, y: Any, level: float = 0.9) -> float:
    """The share of targets within the central interval, its ends included."""
    return _mean(_inside(predictive, y, level))


def width(predictive: Predictive, level: float = 0.9) -> float:
    """The width of the central interval."""
    lower, upper = predictive.interval(level)
    return _mean(upper - lower)


def accuracy(predictive: Predictive, y: Any) -> float:
    """The share of labels that are the most probable one."""
    return Scored(predictive, y).accuracy


def brier_score(predictive: Predictive, y: Any) -> float:
    """The squared error of `probs`: summed over classes, or that of each Bernoulli label."""
    return Scored(predictive, y).brier_score


def calibration_error(predictive: Predictive, y: Any, bins: int = 15) -> float:
    """How far stated probabilities are from observed frequencies; 0 is perfect.

    For classes, the expected calibration error of the top class over `bins` equal bins of
    confidence (Guo et al. 2017). For numbers, the mean gap between a quantile's level and the
    share of targets below it, at `bins` evenly spaced levels.
    """
    require_count("bins", bins)
    return Scored(predictive, y).calibration_error(bins)


def scores(
    predictive: Predictive,
    y: Any,
    level: float = 0.9,
    *,
    sample_weight: Any = None,
    censored: Any = None,
) -> dict[str, float]:
    """Every score that applies, by name.

    Args:
        predictive: The prediction.
        y: The true targets.
        level: That of the interval, for ``coverage`` and ``width``.
        sample_weight: A relative weight for each row.
        censored: True where the real value is at least `y`. Such a row is scored by the
            probability of that, and ``binned_log_loss`` replaces ``rmse`` and ``crps``.
    """
    scored = Scored.of(predictive, y, sample_weight, censored)
    found = scored.summary(level)
    if "coverage" in found and not scored.is_censored:
        inside = _inside(predictive, y, level).reshape(len(predictive), -1).double().mean(1)
        found["coverage"] = scored.averages.mean(inside.numpy(force=True))
    return found


def _inside(predictive: Predictive, y: Any, level: float) -> Tensor:
    lower, upper = predictive.interval(level)
    targets = predictive.targets(y).reshape(predictive.shape)
    return (lower <= targets) & (targets <= upper)


def _mean(values: Tensor) -> float:
    return float(values.detach().double().mean())
