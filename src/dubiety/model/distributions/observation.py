"""Distributions of one observation given one draw of the weights.

Parameters have shape ``(S, N, O)``: draws, rows and outputs. `Predictive` mixes over the draws.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from scipy import special
from torch import Tensor
from torch.nn import functional

from dubiety.model.distributions import student_cdf

# A label that stands for nothing, as in `torch.nn.CrossEntropyLoss`.
PADDING = -100
LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)


def _pick(parameter: Tensor, like: Tensor, n: int, seed: list[int]) -> np.ndarray:
    """Values ``(n, N, O)`` of `parameter`, for each row from `n` draws that depend on `seed`."""
    draws = np.random.default_rng([*seed, 1]).integers(len(like), size=(n, like.shape[1]))
    return parameter.expand_as(like).numpy(force=True)[draws, np.arange(like.shape[1])]


class _Outputs(ABC):
    """Outputs that are independent given a draw, unless a subclass says otherwise."""

    @abstractmethod
    def log_prob(self, y: Tensor) -> Tensor: ...

    def row_log_prob(self, y: Tensor) -> Tensor:
        """The log density ``(S, N)`` of whole rows."""
        return self.log_prob(y).sum(2)


@dataclass(frozen=True)
class LocationScale(_Outputs):
    """Student's t with `df` degrees of freedom, or the normal if `df` is `None`.

    `latent_variance` is the part of the variance that comes from the function and not from
    noise, for a posterior that has integrated the function out.
    """

    loc: Tensor
    scale: Tensor
    df: Tensor | None = None
    latent_variance: Tensor | float = 0.0

    @property
    def mean(self) -> Tensor:
        return self.loc

    @property
    def variance(self) -> Tensor:
        inflation = 1.0 if self.df is None else self.df / (self.df - 2)
        return (self.scale.square() * inflation).expand_as(self.loc)

    def affine(self, shift: Tensor, scale: Tensor) -> Self:
        """The distribution of ``shift + scale * y``."""
        latent = self.latent_variance * scale.square()
        return replace(
            self, loc=shift + scale * self.loc, scale=scale * self.scale, latent_variance=latent
        )

    def log_prob(self, y: Tensor) -> Tensor:
        squared = ((y - self.loc) / self.scale).square()
        if self.df is None:
            return -0.5 * squared - (self.scale.log() + LOG_ROOT_TWO_PI)
        # The two gamma functions nearly cancel, and their error is multiplied by the rows.
        half = self.df.double() / 2
        constant = (half + 0.5).lgamma() - half.lgamma() - 0.5 * half.log() - LOG_ROOT_TWO_PI
        tail = (self.df + 1) / 2 * (squared / self.df).log1p()
        return constant.to(tail.dtype) - self.scale.log() - tail

    def cdf(self, y: Tensor) -> Tensor:
        z = (y - self.loc) / self.scale
        if self.df is None:
            return 0.5 * torch.erfc(z * -math.sqrt(0.5))
        return student_cdf.cdf(z, self.df)

    def distance(self, y: Tensor) -> Tensor:
        """``E|Y - y|``."""
        error, spread = y - self.loc, self.scale.square()
        if self.df is not None:
            spread = (self.df * spread + error.square()) / (self.df - 1)
        return error * (2 * self.cdf(y) - 1) + 2 * spread * self.log_prob(y).exp()

    def sample(self, n: int, seed: list[int]) -> Tensor:
        """Draws ``(n, N, O)`` from the mixture."""
        rng = np.random.default_rng(seed)
        loc, scale = (_pick(p, self.loc, n, seed) for p in (self.loc, self.scale))
        if self.df is None:
            return torch.as_tensor(rng.normal(loc, scale))
        return torch.as_tensor(loc + scale * rng.standard_t(_pick(self.df, self.loc, n, seed)))


@dataclass(frozen=True)
class LogScale(_Outputs):
    """``y = exp(z) - shift``, and never below zero, where z follows `base`.

    With Student's t for z, that alone would have no mean. So far out in the upper tail, past a
    knee, exp goes on as a square root, and y has a mean and a variance that the tail does not
    swamp. The knee is one plus three scales above the centre, or at `ceiling` if that is lower,
    which keeps an extrapolating network from overflowing.
    """

    base: LocationScale
    shift: Tensor
    ceiling: Tensor

    @cached_property
    def knee(self) -> Tensor:
        return (self.base.loc + 1 + 3 * self.base.scale).minimum(self.ceiling)

    def outward(self, z: Tensor) -> Tensor:
        y = tamed_exp(z, self.knee)
        return (y - self.shift).clamp(min=0) if self.shift.any() else y

    def inward(self, y: Tensor) -> Tensor:
        """The z that gives `y`; for zero, the greatest such z."""
        logs = (y.clamp(min=0) + self.shift).clamp(min=1e-300).log()
        beyond = (logs - self.knee).clamp(min=0, max=150)
        return logs.minimum(self.knee) + (2 * beyond).expm1() / 2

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
        """Draws ``(n, N, O)`` from the mixture."""
        knee = torch.as_tensor(_pick(self.knee, self.base.loc, n, seed))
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
class Counts(_Outputs):
    """Poisson counts."""

    log_rate: Tensor
    latent_variance = 0.0

    @property
    def mean(self) -> Tensor:
        return self.log_rate.exp()

    variance = mean

    def log_prob(self, y: Tensor) -> Tensor:
        value = y * self.log_rate - self.mean - (y + 1).lgamma()
        return value.masked_fill((y < 0) | (y != y.floor()), -math.inf)

    def cdf(self, y: Tensor) -> Tensor:
        counts = y.floor().clamp(min=0).numpy(force=True)
        below = torch.as_tensor(special.pdtr(counts, self.mean.numpy(force=True)))
        return below.to(self.log_rate) * (y >= 0)

    def distance(self, y: Tensor) -> Tensor:
        """``E|Y - y|``."""
        mass = self.log_prob(y.floor()).exp()
        return (y - self.mean) * (2 * self.cdf(y) - 1) + 2 * self.mean * mass

    def sample(self, n: int, seed: list[int]) -> Tensor:
        """Draws ``(n, N, O)`` from the mixture."""
        rate = _pick(self.mean, self.log_rate, n, seed)
        return torch.as_tensor(np.random.default_rng(seed).poisson(rate))


@dataclass(frozen=True)
class Choices(_Outputs):
    """Choices among classes, with normalised `log_probs` of shape ``(S, N, O, classes)``."""

    log_probs: Tensor

    @classmethod
    def binary(cls, logits: Tensor) -> "Choices":
        return cls(functional.logsigmoid(torch.stack([-logits, logits], -1)))

    def log_prob(self, y: Tensor) -> Tensor:
        index = y.long().expand(self.log_probs.shape[:-1])
        found = self.log_probs.gather(-1, index.clamp(min=0)[..., None])[..., 0]
        return found.where(index != PADDING, 0)

    def sample(self, n: int, seed: list[int]) -> Tensor:
        """Draws ``(n, N, O)`` from the mixture. A row's outputs share a draw of the weights."""
        cumulative = self.log_probs.exp().cumsum(-1)[..., :-1]
        edges = _pick(cumulative, cumulative, n, seed)
        uniform = np.random.default_rng(seed).random((*edges.shape[:-1], 1))
        return torch.as_tensor((uniform >= edges).sum(-1))


Observation = LocationScale | LogScale | Counts | Choices
