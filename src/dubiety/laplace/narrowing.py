"""A classifier's spread, where there are no unseen rows to measure it on.

A true posterior predicts its training rows about as well as its mode does. But a confident
classifier has almost no curvature, and a loss that rises steeply further out, so its Gaussian
misclassifies rows that the posterior does not. The spread is cut until that stops.
"""

import math
from functools import cache
from typing import TYPE_CHECKING

from scipy import optimize

from dubiety.data import Data
from dubiety.inference.calibration import Calibration
from dubiety.model.distributions.observation import PADDING, Choices
from dubiety.model.joint import Model
from dubiety.model.likelihoods.base import weighted

if TYPE_CHECKING:
    from dubiety.laplace.posterior import Linearised

# The log-loss of a label may rise by this share, or by so many nats if that is more.
_SHARE, _NATS = 0.01, 0.001
# The rows that are scored: fewer than usual if they take many multiply-adds, or have many outputs.
_ROWS, _FEWEST_ROWS, _WORK, _OUTPUTS = 512, 100, 3e9, 1 << 17


def predicts_classes(posterior: "Linearised") -> bool:
    """Also true of a function of the user's own that gives classes."""
    h, predictor = posterior.hyperparameters[None], posterior.predictor
    f = h.new_ones(1, 1, math.prod(predictor.network.output_shape))
    return isinstance(predictor.likelihood.given(f, h), Choices)


def scored_rows(model: Model, most: int) -> Data:
    """As many training rows as a calibration can afford, up to `most`."""
    outputs = math.prod(model.network.output_shape)
    affordable = max(_FEWEST_ROWS, int(_WORK / (model.network.work_per_row * outputs)))
    return model.data.spread(max(4, min(most, affordable, _OUTPUTS // outputs)))


def narrowed(posterior: "Linearised", model: Model) -> "Linearised":
    """A classifier's `posterior`, calibrated on the `model`'s training rows."""
    parts = posterior.unseen(scored_rows(model, _ROWS))
    labels = sum(weighted((p.rows.y != PADDING)[None].to(p.f), p.rows.weight).sum() for p in parts)

    @cache
    def loss(spread: float) -> float:
        total = sum(float(part.score(model.likelihood, spread, 1.0, 1.0)) for part in parts)
        return -total / max(float(labels), 1e-9)

    at_mode = loss(0)
    limit = at_mode + max(_SHARE * at_mode, _NATS)
    if loss(1) <= limit:
        return posterior

    def excess(log_spread: float) -> float:  # nearly linear, so that few steps find its root
        return math.log(max(loss(math.exp(log_spread)) - at_mode, 1e-9) / (limit - at_mode))

    low = next((low for low in range(-2, -40, -2) if excess(low) < 0), None)
    spread = 0.0 if low is None else math.exp(optimize.brentq(excess, low, low + 2, xtol=0.02))
    return posterior.calibrated(Calibration(spread), "so that it fits the training rows")
