"""Calibrating local chains on their own training rows, each left out by importance sampling.

Chains that keep to modes of their own are no exact sample. Their logits spread too widely, and
each counts its own misfit as noise, which pooling then counts again. Within a chain, weighting a
draw by ``1 / p(y_i | draw)`` takes row ``i`` out of the fit (Vehtari, Gelman and Gabry 2017).
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import torch
from torch import Tensor

from dubiety.data import Data
from dubiety.inference import calibration
from dubiety.inference.calibration import Calibration, Unseen
from dubiety.inference.samples import Samples
from dubiety.model.joint import Model
from dubiety.model.likelihoods.base import weighted
from dubiety.model.priors.hierarchical import GroupDensity

_Samples = TypeVar("_Samples", bound=Samples)

_MOST_DRAWS, _FEWEST_DRAWS = 32, 8  # of each chain
_MOST_ROWS, _MOST_VALUES = 1024, 1 << 21
# The noise's factor comes out as low as this where new rows need none, so only the rest is applied.
_NOISE_BIAS = 0.7


@dataclass(frozen=True)
class LeftOut:
    """`draws` ``(draws, chains, D + H)``, and how they fit some of the training `rows`."""

    draws: Tensor
    rows: Data
    f: Tensor
    fit: Tensor  # (draws, chains, rows): the weighted log density

    @classmethod
    def of(cls, model: Model, draws: Tensor) -> "LeftOut":
        network, states = model.network, draws.flatten(0, 1)
        affordable = _MOST_VALUES // (len(states) * math.prod(network.output_shape))
        rows = model.data.spread(max(4, min(_MOST_ROWS, affordable)))
        f = network.forward_all(states, rows.x)
        fit = weighted(model.likelihood.log_prob(f, rows.y, states[:, network.size :]), rows.weight)
        return cls(draws, rows, f, fit.unflatten(0, draws.shape[:2]))

    @property
    def log_weights(self) -> Tensor:
        """Those of the draws ``(draws * chains, rows)`` that leave each row out."""
        return (-self.fit).log_softmax(0).flatten(0, 1) - math.log(self.draws.shape[1])

    @cached_property
    def scores(self) -> Tensor:
        """Each row's log density, had it been left out."""
        return (self.log_weights + self.fit.flatten(0, 1)).logsumexp(0)

    def log_joint(self, model: Model) -> Tensor:
        """An estimate for each draw."""
        weights, h = self.draws.flatten(0, 1).tensor_split([model.network.size], 1)
        prior = model.prior.log_prob(weights) + model.likelihood.log_prior(h)
        fit = self.fit.sum(2, dtype=torch.float64) * model.batch_factor(len(self.rows))
        return fit + prior.view_as(fit)


def calibrated(posterior: _Samples, model: Model) -> _Samples:
    """`posterior` with a measured spread for classes, or else noise.

    A prior that the user has stated defines the posterior that they want, and it is left alone.
    """
    network, likelihood = model.network, model.likelihood
    draws = posterior.states[:: math.ceil(len(posterior.states) / _MOST_DRAWS)]
    states, name = draws.flatten(0, 1), "spread" if likelihood.has_classes else "noise"
    h, automatic = states[:, network.size :], isinstance(model.prior, GroupDensity)
    if (
        not automatic
        or len(draws) < _FEWEST_DRAWS
        or name not in calibration.adjustable(likelihood, h)
    ):
        return posterior
    left_out = LeftOut.of(model, draws)
    rows, unseen = left_out.rows, [Unseen(left_out.f, h, left_out.rows, left_out.log_weights)]
    best = calibration.if_better(
        likelihood, unseen, calibration.measure(likelihood, unseen, [name])
    )
    # So few draws cannot take a row out wholly, which overstates the correction.
    factor = math.sqrt(best.spread * min(1, best.noise / _NOISE_BIAS))
    found = Calibration(**{name: model.data.ranks.first(factor)})
    return posterior.calibrated(found, f"by leaving out each of {len(rows):,} rows")
