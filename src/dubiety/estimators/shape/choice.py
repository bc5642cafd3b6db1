"""Choosing the likelihood that suits a numeric target.

A quick network ranks the rows by their target and its noise, each from other rows. Along those two
indices each candidate likelihood is a model of a few dozen parameters. They are compared by
their likelihood, less a penalty for each parameter. The winner is the start of the real fit.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from dubiety.data import Data
from dubiety.errors import InputError
from dubiety.estimators.shape.candidates import Candidates
from dubiety.estimators.shape.trials import Trial, Trials, normal_scores
from dubiety.inference.posterior import Posterior
from dubiety.model.distributions.support import Support, grid_step
from dubiety.model.distributions.transform import Transform
from dubiety.model.likelihoods import Likelihood, NegativeBinomial, Ordinal, StudentT
from dubiety.model.likelihoods.mixture import Mixture
from dubiety.model.likelihoods.separate import Separate

# Gives each row's location and log noise ``(N, 2)``, from inputs and the targets' normal scores.
Ranker = Callable[[Tensor, Tensor], Tensor]

SIMPLEST = StudentT(heteroscedastic=True)
_ROWS, _EXTREME, _OUTLIERS, _FEWEST_ROWS = 4000, 8, 2, 20
_MOST_LEVELS, _LEAST_REPEATS = 30, 4


def choose(rows: Data, rank: Ranker, seed: int) -> Likelihood:
    """The likelihood for `rows`, whose targets are in float64."""
    if rows.exposure is rows.censored is None and _has_uneven_levels(rows.y):
        return Ordinal()
    parts = [_for_target(replace(rows, y=y), rank, seed) for y in rows.y.view(len(rows), -1).T]
    if rows.exposure is rows.censored is None and all(map(_is_simplest, parts)):
        return SIMPLEST  # the same model, which more methods can solve exactly
    if NegativeBinomial() in parts:
        if (rows.y < 0).any() or (rows.y != rows.y.round()).any():
            raise InputError("With an exposure, counts and amounts need a model each.")
        return NegativeBinomial()
    if len(parts) == 1:
        return parts[0]
    return Separate(tuple(parts))  # type: ignore[arg-type]


def without_idle_bounds(posterior: Posterior, rows: Data) -> Posterior:
    """`posterior`, less any bound that no row is at, and that it would hardly have passed.

    The rough fit that suggested the bound overstates the noise. No row's likelihood changes.
    """
    likelihood, sample = posterior.predictor.likelihood, rows.spread(512)
    if not isinstance(likelihood, Mixture | Separate):
        return posterior
    parts = likelihood.parts if isinstance(likelihood, Separate) else (likelihood,)
    columns = rows.y.view(len(rows), -1).T
    loose = [_unbounded(part, y) for part, y in zip(parts, columns, strict=True)]
    if loose == list(parts):
        return posterior

    def having(parts: list[Mixture]) -> Posterior:
        own = Separate(tuple(parts)) if len(parts) > 1 else parts[0]
        return replace(posterior, predictor=replace(posterior.predictor, likelihood=own))

    predictive, supports = (
        having(loose).predictive(sample.x, torch.float64),
        [p.support for p in parts],
    )
    for side in ("low", "high"):
        limits = [s.low - s.step / 2 if side == "low" else s.high for s in supports]
        points = columns.new_tensor(limits).clamp(-1e300, 1e300).expand(len(sample), -1)
        below = predictive.cdf(points.reshape(predictive.shape)).view(len(sample), -1).mean(0)
        for t, share in enumerate((below if side == "low" else 1 - below).tolist()):
            if share * len(rows) > 1:
                kept = replace(loose[t].support, **{side: getattr(supports[t], side)})
                loose[t] = replace(loose[t], support=kept)
    return having(loose)


def _unbounded(part: Mixture, y: Tensor) -> Mixture:
    """`part` with only the bounds that a row is at, or that its scale is built on."""
    support, transform = part.support, part.transform
    if transform.power is None or (transform.power != 1 and transform.origin == 0):
        return part
    low = support.low if support.low == y.min() else -math.inf
    high = support.high if support.high == y.max() else math.inf
    return replace(part, support=replace(support, low=low, high=high))


def describe(likelihood: Likelihood) -> str:
    """What `choose` found, for the summary."""
    if isinstance(likelihood, NegativeBinomial):
        return "counts, with a negative binomial's spread"
    if isinstance(likelihood, Ordinal):
        return "a few values, unevenly spaced"
    return "one hump" if likelihood == SIMPLEST else repr(likelihood)


def _for_target(rows: Data, rank: Ranker, seed: int) -> Likelihood:
    target = Candidates.of(rows)
    if target.is_counts and rows.censored is None and float(rows.y[rows.y > 0].median()) < 20:
        return NegativeBinomial()  # no density can stand in for such small counts
    if len(rows) < _FEWEST_ROWS or target.values.min() == target.values.max():
        return target.untried()
    ends, target, identity = target.support, target.opened(), Transform().fitted(target.values)
    some = _some(rows, seed)
    trials = Trials(some, rank(some.x, normal_scores(_per_exposure(some))))  # type: ignore[arg-type]
    # The bulk of the rows chooses the scale: a lone outlier is no skew.
    bulk = trials.of(_per_exposure(some).argsort(stable=True)[_OUTLIERS:-_OUTLIERS])
    plain = trials.one_hump(target.likelihood(identity))
    straight = bulk.one_hump(plain.likelihood)
    best = max([straight, *map(bulk.one_hump, target.bent(straight.skew))], key=Trial.criterion)
    single = plain if best is straight else trials.one_hump(best.likelihood)
    bounded = target.bounded(single, len(rows), ends)
    found = list(dict.fromkeys([plain, single]))
    if bounded.support != target.support:
        found = [trials.one_hump(bounded.within(trial.likelihood)) for trial in found]
    found += map(trials.one_hump, bounded.logit())
    found += [trials.humps(trial) for trial in found]
    if target.is_counts and rows.censored is None:
        found.append(trials.counts())
    return max(found, key=Trial.criterion).likelihood


def _some(rows: Data, seed: int) -> Data:
    """A sample, with the most extreme rows: a rare outcome may hold much of the mean."""
    ranked = _per_exposure(rows).argsort(stable=True).numpy()
    drawn = np.random.default_rng(seed).permutation(len(rows))[:_ROWS]
    return rows[torch.from_numpy(np.union1d(drawn, [ranked[:_EXTREME], ranked[-_EXTREME:]]))]


def _has_uneven_levels(y: Tensor) -> bool:
    """Whether one target takes only a few values, each of them often, that fill no grid."""
    values, counts = np.unique(y.numpy(), return_counts=True)
    if y[0].numel() > 1 or not 2 < len(values) <= _MOST_LEVELS or counts.min() < _LEAST_REPEATS:
        return False
    step = grid_step(y.numpy())
    return not step or float(values[-1] - values[0]) > 1.5 * step * len(values)


def _is_simplest(likelihood: Likelihood) -> bool:
    if not isinstance(likelihood, Mixture):
        return False
    plain = likelihood.support == Support() and likelihood.transform.power == 1
    return plain and len(likelihood.locs) == 1


def _per_exposure(rows: Data) -> Tensor:
    return rows.y if rows.exposure is None else rows.y / rows.exposure
