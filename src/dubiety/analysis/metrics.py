"""Scores of a `Predictive` against true targets. Each is a float: the mean over rows."""

from typing import Any

import torch
from torch import Tensor

from dubiety.errors import require_count
from dubiety.model.distributions.observation import PADDING
from dubiety.model.predictive import Predictive


def log_likelihood(predictive: Predictive, y: Any) -> float:
    """The log density of the targets under the true mixture. Higher is better."""
    return _mean(predictive.log_prob(y))


def rmse(predictive: Predictive, y: Any) -> float:
    """The root mean squared error of the mean."""
    return _mean((predictive.mean - _shaped(predictive, y)).square()) ** 0.5


def crps(predictive: Predictive, y: Any) -> float:
    """The continuous ranked probability score, in the targets' units. Lower is better."""
    return _mean(predictive.crps(y))


def coverage(predictive: Predictive, y: Any, level: float = 0.9) -> float:
    """The share of targets within the central interval."""
    (lower, upper), targets = predictive.interval(level), _shaped(predictive, y)
    return _mean((lower <= targets) & (targets <= upper))


def width(predictive: Predictive, level: float = 0.9) -> float:
    """The width of the central interval."""
    lower, upper = predictive.interval(level)
    return _mean(upper - lower)


def accuracy(predictive: Predictive, y: Any) -> float:
    """The share of labels that are the most probable one."""
    probs, labels = choices(predictive, y)
    return _mean(probs.argmax(1) == labels)


def brier_score(predictive: Predictive, y: Any) -> float:
    """The squared error of `probs`: summed over classes, or that of each Bernoulli label."""
    probs, labels = choices(predictive, y)
    errors = (probs - torch.nn.functional.one_hot(labels, probs.shape[1])).square()
    return _mean(errors[:, 1] if predictive.binary else errors.sum(1))


def calibration_error(predictive: Predictive, y: Any, bins: int = 15) -> float:
    """How far stated probabilities are from observed frequencies; 0 is perfect.

    For classes, the expected calibration error of the top class over `bins` equal bins of
    confidence (Guo et al. 2017). For numbers, the mean gap between a quantile's level and the
    share of targets below it, at `bins` evenly spaced levels.
    """
    require_count("bins", bins)
    if predictive.is_classification:
        probs, labels = choices(predictive, y)
        confidence, guess = probs.max(1)
        place = (confidence * bins).long().clamp(max=bins - 1)
        gaps = place.bincount((guess == labels).double() - confidence)
        return float(gaps.abs().sum()) / len(labels)
    levels = (torch.arange(bins).double() + 0.5) / bins
    return _mean((shares_below(predictive, y, levels) - levels).abs())


def shares_below(predictive: Predictive, y: Any, levels: Tensor) -> Tensor:
    """For each of `levels`, the share of targets below that quantile."""
    # A count sits on a step of the distribution function, and is spread evenly along it.
    targets = _shaped(predictive, y)
    top = predictive.cdf(targets).double().flatten()
    bottom = predictive.cdf(targets.nextafter(targets - 1)).double().flatten()
    below = [((q - bottom) / (top - bottom + 1e-300)).clamp(0, 1).mean() for q in levels.tolist()]
    return torch.stack(below).to(levels)


def scores(predictive: Predictive, y: Any, level: float = 0.9) -> dict[str, float]:
    """Every score that applies, by name."""
    found = {"log_likelihood": log_likelihood(predictive, y)}
    if predictive.is_classification:
        found |= {"accuracy": accuracy(predictive, y), "brier_score": brier_score(predictive, y)}
    else:
        found |= {"rmse": rmse(predictive, y), "crps": crps(predictive, y)}
        found |= {"coverage": coverage(predictive, y, level), "width": width(predictive, level)}
    return found | {"calibration_error": calibration_error(predictive, y)}


def _mean(values: Tensor) -> float:
    return float(values.detach().double().mean())


def _shaped(predictive: Predictive, y: Any) -> Tensor:
    return predictive.targets(y).reshape(predictive.shape)


def choices(predictive: Predictive, y: Any) -> tuple[Tensor, Tensor]:
    """Probabilities ``(labels, classes)`` and the true classes, without any padding."""
    probs = predictive.probs.double()
    if predictive.binary:
        probs = torch.stack([1 - probs.flatten(), probs.flatten()], 1)
    labels = predictive.targets(y).flatten().long()
    return probs.reshape(len(labels), -1)[labels != PADDING], labels[labels != PADDING]
