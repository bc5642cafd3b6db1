"""The distribution of a skewed target in a model file of format version 1."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from dubiety.model.distributions import pooling
from dubiety.model.distributions.observation import LocationScale, Numeric, pick


@dataclass(frozen=True)
class LogScale(Numeric):
    """``y = exp(z) - shift``, and never below zero, where z follows `base`.

    With Student's t for z, that alone would have no mean. So far out in the upper tail, past a
    knee, exp goes on as a square root, and y has a mean and a variance that the tail does not
    swamp. The knee is ``margin @ (1, scale)`` above the centre, or at `ceiling` if that is lower,
    which keeps an extrapolating network from overflowing.
    """

    base: LocationScale
    shift: Tensor
    ceiling: Tensor
    margin: tuple[float, float] = (1.0, 3.0)

    @cached_property
    def knee(self) -> Tensor:
        return (self.base.loc + self.margin[0] + self.margin[1] * self.base.scale).minimum(
            self.ceiling
        )

    def outward(self, z: Tensor) -> Tensor:
        y = tamed_exp(z, self.knee)
        return (
            (y - self.shift).clamp(min=0)
            if torch.compiler.is_exporting() or self.shift.any()
            else y
        )

    def inward(self, y: Tensor) -> Tensor:
        """The z that gives `y`; for zero, the greatest such z."""
        logs = (y.clamp(min=0) + self.shift).clamp(min=1e-300).log()
        beyond = (logs - self.knee).clamp(min=0, max=150)
        return logs.minimum(self.knee) + (2 * beyond).expm1() / 2

    @property
    def is_nonnegative(self) -> bool:
        return True

    @property
    def mean(self) -> Tensor:
        return self._moments[0]

    @property
    def variance(self) -> Tensor:
        return self._moments[1]

    @property
    def latent_variance(self) -> Tensor:
        """The function's share of the variance of y is taken to be its share of that of z."""
        return self.variance * (self.base.latent_variance / self.base.variance)

    def log_prob(self, y: Tensor) -> Tensor:
        """The log density; at zero, the log probability of exactly zero."""
        z = self.inward(y)
        density = self.base.log_prob(z) - self._log_slope(z)
        if (y > 0).all():
            return density
        at_zero = self.base.cdf(z).clamp(min=1e-300).log()
        return density.where(y > 0, at_zero).masked_fill(y < 0, -math.inf)

    def cdf(self, y: Tensor) -> Tensor:
        return self.base.cdf(self.inward(y)) * ((y >= 0) & (y + self.shift > 0))

    def pooled_cdf(self, y: Tensor) -> Tensor:
        return self.cdf(y).mean(0)

    def quantile(self, q: float) -> Tensor:
        mean, epistemic, aleatoric = self.moments()
        low, high = (
            torch.zeros_like(mean),
            pooling.bracket(mean, (epistemic + aleatoric).sqrt(), q)[1],
        )
        high = (2 * high).where(self.pooled_cdf(low) < q, 0)  # the moments are approximate
        guess = self.outward(self.base.quantile(q)).mean(0)
        return pooling.newton(self, q, guess, low, high)

    def crps(self, y: Tensor) -> Tensor:
        grid = pooling.stretched_grid(self.quantile)
        return self.distance(y).mean(0) - pooling.spread(self.pooled_cdf, grid)

    def rows(self, index: Tensor) -> Self:
        return replace(self, base=self.base.rows(index))

    def distance(self, y: Tensor) -> Tensor:
        """``E|Y - y|``. The kink at y is taken out of the quadrature, and done in closed form."""
        z, floor = self.inward(y), y.clamp(min=0)
        slope = self._log_slope(z).exp()
        smooth = sum(
            weight * ((self.outward(node) - floor).abs() - slope * (node - z).abs())
            for node, weight in self._nodes()
        )
        return smooth + slope * self.base.distance(z) + (floor - y)

    def sample(self, n: int, seed: list[int]) -> Tensor:
        knee = torch.as_tensor(pick(self.knee, self.base.loc, n, seed))
        return (tamed_exp(self.base.sample(n, seed), knee) - self.shift.cpu()).clamp(min=0)

    def _log_slope(self, z: Tensor) -> Tensor:
        held = z.minimum(self.knee)
        return held - (2 * (z - held)).log1p() / 2

    @cached_property
    def _moments(self) -> tuple[Tensor, Tensor]:
        centre = self.outward(self.base.loc)
        first, second = torch.zeros_like(centre), torch.zeros_like(centre)
        for node, weight in self._nodes():
            gap = self.outward(node).sub_(centre)
            weighted = weight * gap
            first += weighted
            second.addcmul_(weighted, gap)
        return centre + first, (second - first.square()).clamp(min=1e-300)

    def _nodes(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Values of z and their weights: a trapezoid rule, stretched twice to reach a t's tails."""
        base = self.base
        steps = torch.arange(-17, 30).to(base.loc)[:, None, None, None] / 10
        stretched = 3 * steps.sinh()
        standard = LocationScale(base.loc.new_zeros(1, 1, 1), base.loc.new_ones(1, 1, 1), base.df)
        t = stretched.sinh()
        weights = (standard.log_prob(t) + (stretched.cosh() * steps.cosh()).log()).softmax(0)
        return ((base.loc.addcmul(base.scale, t[i]), weights[i]) for i in range(len(t)))


def tamed_exp(z: Tensor, knee: Tensor) -> Tensor:
    """``exp(z)`` up to `knee`, and a square root with the same slope beyond."""
    held = z.minimum(knee)
    return held.exp() * (z - held).mul_(2).add_(1).sqrt_()


@dataclass(frozen=True)
class LogTarget:
    """The fit sees ``log(y + shift)``. Each field has a value for each target."""

    shift: list[float]  # zero, unless the target itself can be zero
    ceiling: list[float]
    margin: tuple[float, float] = (1.0, 3.0)

    def family(self, base: LocationScale) -> LogScale:
        return LogScale(
            base, base.loc.new_tensor(self.shift), base.loc.new_tensor(self.ceiling), self.margin
        )

    def outward(self, z: Tensor) -> Tensor:
        return (tamed_exp(z, z.new_tensor(self.ceiling)) - z.new_tensor(self.shift)).clamp(min=0)
