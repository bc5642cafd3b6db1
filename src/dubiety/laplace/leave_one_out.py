"""Widening a regression until it predicts each training row as if that row were unseen.

Linearised, a row's outputs are normal with covariance ``S``. Without the row, whose score is ``g``
and whose information is ``F``, that becomes ``C = inv(inv(S) - F)``, and their mean moves by
``-C g``. The features and the prior's scales have still seen the row, so the errors are
understated, and can only show that a fit is too sure.
"""

import math

import torch

from dubiety.data import Data
from dubiety.inference import calibration
from dubiety.inference.calibration import Calibration, Unseen
from dubiety.laplace.fisher import Fisher
from dubiety.laplace.narrowing import scored_rows
from dubiety.laplace.outputs import Outputs
from dubiety.laplace.posterior import Linearised
from dubiety.model.joint import Model
from dubiety.runtime import budget

_ROWS, _DRAWS = 1024, 32
_PRIOR_STD = 0.3  # of a correction's logarithm
# The most of its own precision that a row is taken to supply. Beyond it, the step that removes the
# row is too long for a quadratic approximation.
_MOST_LEVERAGE = 0.75


def widened(posterior: Linearised, model: Model) -> Linearised:
    """`posterior` with a measured spread and noise, if each row has a whole covariance."""
    likelihood, outputs = model.likelihood, math.prod(model.network.output_shape)
    if posterior.by_layer or outputs > posterior.few_outputs:
        return posterior
    rows = scored_rows(model, _ROWS)
    h, unseen = posterior.hyperparameters.expand(_DRAWS, -1), []
    for span in budget.spans(len(rows), posterior._rows_at_once()):
        unseen.append(Unseen(left_out(posterior, rows[span]).draws(_DRAWS), h, rows[span]))
    best = calibration.measure(likelihood, unseen, prior_std=_PRIOR_STD, widening=True)
    found = model.data.ranks.first(calibration.if_better(likelihood, unseen, best))
    if found == Calibration():
        return posterior
    return posterior.calibrated(found, f"by leaving out each of {len(rows):,} rows")


def left_out(posterior: Linearised, rows: Data) -> Outputs:
    """The outputs at each of these training `rows`, given all the others."""
    likelihood, h = posterior.predictor.likelihood, posterior.hyperparameters
    seen = posterior._outputs(rows.x)
    mean, covariance = seen.mean, seen.covariance
    assert covariance is not None
    score = likelihood.gradient(mean[None], rows.y, h[None].to(mean), rows.weight)[0][0]
    axes = torch.eye(mean.shape[1], dtype=mean.dtype, device=mean.device)[:, None]
    root = Fisher.of(likelihood, mean, rows.y, h).weighted(rows.weight).times(axes)
    root, covariance = root.permute(1, 2, 0).double(), covariance.double()
    # Woodbury's identity, in the directions where the row's leverages are independent.
    leverages, directions = torch.linalg.eigh(root.mT @ covariance @ root)
    lost = covariance @ root @ directions
    covariance = covariance + lost / (1 - leverages.clamp(max=_MOST_LEVERAGE))[:, None] @ lost.mT
    shift = (covariance @ score.double()[..., None])[..., 0]
    return Outputs(mean - shift.to(mean), covariance.to(mean), None)
