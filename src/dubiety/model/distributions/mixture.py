"""Moments and quantiles of an equal mixture over draws, for one block of rows."""

import math
from collections.abc import Iterator
from dataclasses import fields, replace
from typing import TypeVar

import torch
from scipy import special
from torch import Tensor

from dubiety.model.distributions.observation import Counts, LocationScale, LogScale, Observation

Numeric = LocationScale | LogScale | Counts
_Continuous = TypeVar("_Continuous", LocationScale, LogScale)


def epistemic_variance(family: Numeric) -> Tensor:
    """The variance of the function."""
    mean = family.mean
    return ((mean - mean.mean(0)).square_() + family.latent_variance).mean(0)


def aleatoric_variance(family: Numeric) -> Tensor:
    """The expected variance of the noise."""
    return (family.variance - family.latent_variance).mean(0).clamp(min=0)


def variance(family: Numeric) -> Tensor:
    return epistemic_variance(family) + aleatoric_variance(family)


def log_prob(family: Observation, y: Tensor) -> Tensor:
    """The log density ``(N,)`` of whole rows, whose outputs share each draw."""
    joint = family.row_log_prob(y)
    return joint.logsumexp(0) - math.log(len(joint))


def crps(family: Numeric, y: Tensor) -> Tensor:
    """``E|Y - y| - integral of F (1 - F)``: the first in closed form, the second on a grid."""
    distance = family.distance(y).mean(0)
    if isinstance(family, Counts):
        grid = _count_grid(family)
    else:
        low, high = quantile(family, 0.25), quantile(family, 0.75)
        centre, half = (low + high) / 2, (high - low) / 2
        steps = (k / 10 for k in range(-80, 81))  # sinh carries them far into the tails
        grid = ((centre + half * math.sinh(t), half * math.cosh(t) / 10) for t in steps)
    for point, weight in grid:
        below = family.cdf(point).mean(0)
        distance = distance - weight * below * (1 - below)
    return distance


def _count_grid(family: Counts) -> Iterator[tuple[Tensor, Tensor]]:
    """Runs of counts, as (middle, length): single ones near the median, longer further out."""
    median = quantile(family, 0.5)
    above, below = quantile(family, 1 - 1e-7) - median + 1, median - quantile(family, 1e-7)
    for start, sign, reach in ((median, 1, above), (median - 1, -1, below)):
        edge = torch.zeros_like(median)
        for k in range(1, 129):
            following = ((reach + 1) ** (k / 128)).floor().maximum(edge + 1)
            yield start + sign * ((edge + following - 1) / 2).floor(), following - edge
            edge = following


def quantile(family: Numeric, q: float) -> Tensor:
    """The least ``y (N, O)`` at which the mixture's distribution function reaches `q`."""
    mean, std = family.mean.mean(0), variance(family).sqrt()
    # Cantelli's inequality brackets the quantile of any distribution.
    odds = math.sqrt(q / (1 - q))
    low, high = mean - std / odds, mean + std * odds
    if isinstance(family, Counts):
        return _bisect(family, q, low.floor() - 1, high.ceil())
    deviate = torch.special.ndtri(mean.new_tensor(q))
    if isinstance(family, LogScale):
        base = family.base
        guess = family.outward(base.mean.mean(0) + variance(base).sqrt() * deviate).mean(0)
        low = torch.zeros_like(mean)
        high = (2 * high).where(family.cdf(low).mean(0) < q, 0)  # the moments are approximate
        return _newton(family, q, guess.clamp(low, high), low, high)
    if family.df is not None:  # a t is narrower than its variance suggests, but for its far tails
        df = float(family.df.detach().mean())
        deviate = deviate.new_tensor(special.stdtrit(df, q))
        std = (epistemic_variance(family) * (df - 2) / df + family.scale.square().mean(0)).sqrt()
    guess = mean + std * deviate
    return _newton(family, q, guess.clamp(low, high), low, high)


def _bisect(family: Counts, q: float, low: Tensor, high: Tensor) -> Tensor:
    for _ in range(math.ceil(math.log2((high - low).max())) + 1):
        middle = ((low + high) / 2).ceil()
        reached = family.cdf(middle).mean(0) >= q
        low, high = low.where(reached, middle), middle.where(reached, high)
    return high


def _newton(family: _Continuous, q: float, y: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Newton's method on the logit of the distribution function, kept within a bracket."""
    result, rows = y.clone(), torch.arange(len(y), device=y.device)
    settled, last = torch.zeros_like(y, dtype=torch.bool), torch.full_like(y, math.inf)
    for _ in range(200):
        below = family.cdf(y).mean(0)
        density = family.log_prob(y).exp_().mean(0)
        low, high = y.where(below < q, low), high.where(below < q, y)
        miss = below.logit() - math.log(q / (1 - q))
        proposal = y - miss * below * (1 - below) / density
        helps = (proposal >= low) & (proposal <= high) & (miss.abs() < 0.9 * last)
        moved = proposal.where(helps, (low + high) / 2).where(~settled, y)
        # The error after a Newton step is about the square of the miss before it.
        settled |= (helps & (miss.abs() < 1e-4)) | (moved == y)
        result[rows], y, last = moved, moved, miss.abs().where(helps, math.inf)
        left = ~settled.all(1)
        if not left.any():
            break
        if not left.all():
            family = _rows(family, left)
            rows, y, low, high, settled, last = (
                t[left] for t in (rows, y, low, high, settled, last)
            )
    return result


def _rows(family: _Continuous, chosen: Tensor) -> _Continuous:
    if isinstance(family, LogScale):
        return replace(family, base=_rows(family.base, chosen))
    values = {field.name: getattr(family, field.name) for field in fields(family)}
    index = chosen.nonzero()[:, 0]
    changes = {
        name: value.index_select(1, index)
        for name, value in values.items()
        if isinstance(value, Tensor) and value.ndim == 3 and value.shape[1] == len(chosen)
    }
    return replace(family, **changes)
