"""A classifier's spread, where there are no unseen rows to measure it on.

A true posterior predicts its training rows about as well as its mode does. But a confident
classifier has almost no curvature, and a loss that rises steeply further out, so its Gaussian
misclassifies rows that the posterior does not. The spread is cut until that stops.
"""

import math
from functools import cache

import torch
from scipy import optimize

from dubiety.inference.calibration import Calibration
from dubiety.laplace.posterior import Linearised
from dubiety.model.distributions.observation import PADDING, Choices
from dubiety.model.joint import Model
from dubiety.model.likelihoods.base import weighted

# The log-loss of a label may rise by this share, or by so many nats if that is more.
_SHARE, _NATS = 0.01, 0.001
# The rows that are scored: at most so many, and their outputs, and multiply-adds for one output.
_ROWS, _OUTPUTS, _WORK = 512, 1 << 17, 6e8


def narrowed(posterior: Linearised, model: Model) -> Linearised:
    """`posterior`, calibrated on the `model`'s training rows if it predicts classes."""
    likelihood, network = model.likelihood, model.network
    outputs = math.prod(network.output_shape)
    count = min(_ROWS, _OUTPUTS // outputs, max(64, int(_WORK / (network.size * outputs))))
    one = torch.ones(1, 1, outputs, dtype=network.dtype, device=network.device)
    if not isinstance(likelihood.given(one, posterior.hyperparameters[None]), Choices):
        return posterior
    parts = posterior.unseen(model.data.spread(max(4, count)))
    labels = sum(weighted((p.rows.y != PADDING)[None].to(p.f), p.rows.weight).sum() for p in parts)

    @cache
    def loss(spread: float) -> float:
        total = 0.0
        for part in parts:
            f = part.centre.lerp(part.f, spread) if spread else part.centre[None]
            each = likelihood.given(f, part.h[: len(f)]).log_prob(part.rows.y)
            each = each.logsumexp(0, keepdim=True) - math.log(len(f))
            total -= float(weighted(each, part.rows.weight).sum(dtype=torch.float64))
        return total / max(float(labels), 1e-9)

    limit = max((at_mode := loss(0)) * (1 + _SHARE), at_mode + _NATS)
    if loss(1) <= limit:
        return posterior

    def excess(log_spread: float) -> float:  # nearly linear, so that few steps find its root
        return math.log(max(loss(math.exp(log_spread)) - at_mode, 1e-9) / (limit - at_mode))

    low = next((low for low in range(-2, -40, -2) if excess(low) < 0), None)
    spread = 0.0 if low is None else math.exp(optimize.brentq(excess, low, low + 2, xtol=0.02))
    return posterior.calibrated(Calibration(spread), "so that it fits the training rows")
