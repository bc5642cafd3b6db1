"""Leave-one-out cross-validation without refitting (Vehtari, Gelman and Gabry 2017)."""

import math
import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from dubiety.model.distributions.observation import LocationScale, Observation
from dubiety.model.predictive import Predictive

# Pareto smoothing needs a tail to fit.
_FEWEST_DRAWS = 25
# A row's estimate is doubtful beyond this Pareto shape, or this leverage.
_SHAPE, _LEVERAGE = 0.7, 0.9


@dataclass(frozen=True)
class LeaveOneOut:
    """Each training row's log predictive density as if it had been left out."""

    scores: Tensor
    doubtful: Tensor


def leave_one_out(predictive: Predictive, y: Any) -> LeaveOneOut | None:
    """From the prediction for training rows; `None` if it mixes too few draws to tell.

    Draws are reweighted by Pareto-smoothed importance sampling. A normal mean that has been
    integrated out is divided by the row's likelihood in closed form.
    """
    targets = predictive.targets(y)
    found = predictive.map("leave-one-out", lambda family, rows: _rows(family, targets[rows]))
    return LeaveOneOut(found[:, 0], found[:, 1] > 0) if found.shape[1] else None


def _rows(family: Observation, y: Tensor) -> Tensor:
    """Scores and doubts ``(N, 2)``."""
    latent = torch.as_tensor(getattr(family, "latent_variance", 0.0))
    doubtful = y.new_zeros(len(y), dtype=torch.bool)
    if integrated := isinstance(family, LocationScale) and family.df is None and bool(latent.any()):
        assert isinstance(family, LocationScale)
        noise = (family.variance - latent).clamp(min=1e-300)
        leverage = latent / noise
        doubtful = (leverage > _LEVERAGE).any(2).any(0)
        left = 1 - leverage.clamp(max=_LEVERAGE**0.25)
        family = LocationScale(y - (y - family.loc) / left, (noise / left).sqrt())
    each = family.log_prob(y).sum(2)
    if len(each) < _FEWEST_DRAWS and not integrated:
        return y.new_zeros(len(y), 0)
    if len(each) < _FEWEST_DRAWS:
        return torch.stack([math.log(len(each)) - (-each).logsumexp(0), doubtful], 1)
    weights, shapes = _smoothed(each.T)
    return torch.stack([(weights + each.T).logsumexp(1), doubtful | (shapes > _SHAPE)], 1)


def _smoothed(log_likelihood: Tensor) -> tuple[Tensor, Tensor]:
    """Normalised log weights ``(N, S)`` and Pareto shapes. A row without a tail keeps its own."""
    from arviz_stats.base import array_stats

    weights, shapes = (-log_likelihood).log_softmax(1), torch.zeros_like(log_likelihood[:, 0])
    top = weights.topk(5).values
    varied = (top[:, 0] - top[:, -1] > 1e-9) & weights.isfinite().all(1)
    if varied.any():
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the shapes say the same
            found = array_stats.psislw(log_likelihood[varied].numpy(force=True))
        weights[varied], shapes[varied] = (torch.as_tensor(part).to(weights) for part in found)
    return weights, shapes
