"""Calibrating local chains on their own training rows, each left out by importance sampling.

Chains that keep to modes of their own are no exact sample. Their logits spread too widely, and
each counts its own misfit as noise, which pooling then counts again. Within a chain, weighting a
draw by ``1 / p(y_i | draw)`` takes row ``i`` out of the fit (Vehtari, Gelman and Gabry 2017).
"""

import math
from typing import TypeVar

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
    affordable = _MOST_VALUES // (len(states) * math.prod(network.output_shape))
    rows = model.data.spread(max(4, min(_MOST_ROWS, affordable)))
    f = network.forward_all(states, rows.x)
    fit = weighted(likelihood.log_prob(f, rows.y, h), rows.weight).unflatten(0, draws.shape[:2])
    log_weights = (-fit).log_softmax(0).flatten(0, 1) - math.log(draws.shape[1])
    unseen = [Unseen(f, h, rows, log_weights)]
    best = calibration.measure(likelihood, unseen, [name])
    scores = [calibration.score(likelihood, unseen, factors) for factors in (best, Calibration())]
    factor = 1.0
    if len(rows) * (scores[0] - scores[1]) > 1:  # what Akaike's criterion charges for a parameter
        # So few draws cannot take a row out wholly, which overstates the correction.
        factor = math.sqrt(best.spread * min(1, best.noise / _NOISE_BIAS))
    found = Calibration(**{name: model.data.ranks.first(factor)})
    return posterior.calibrated(found, f"by leaving out each of {len(rows):,} rows")
