"""Distributions of counts and of ordered levels."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import torch
from scipy import special
from torch import Tensor

from dubiety.model.distributions import pooling
from dubiety.model.distributions.observation import Choices, Numeric, pick


@dataclass(frozen=True)
class Counts(Numeric):
    """Poisson counts or, with a `shape`, negative binomial ones: Poisson at a Gamma rate."""

    log_rate: Tensor
    shape: Tensor | None = None

    @property
    def mean(self) -> Tensor:
        return self.log_rate.exp()

    @property
    def variance(self) -> Tensor:
        return self.mean * self._dispersion

    @property
    def is_nonnegative(self) -> bool:
        return True

    def quantile(self, q: float) -> Tensor:
        mean, epistemic, aleatoric = self.moments()
        low, high = pooling.bracket(mean, (epistemic + aleatoric).sqrt(), q)
        return pooling.bisect(self.pooled_cdf, q, low.floor().clamp(min=0) - 1, high.ceil())

    def crps(self, y: Tensor) -> Tensor:
        grid = pooling.count_grid(self.quantile)
        return self.distance(y).mean(0) - pooling.spread(self.pooled_cdf, grid)

    def exposed(self, exposure: Tensor) -> Self:
        return replace(self, log_rate=self.log_rate + exposure.log())

    def log_prob(self, y: Tensor) -> Tensor:
        value = y * self.log_rate - (y + 1).lgamma()
        if (k := self.shape) is None:
            value = value - self.mean
        else:
            value = value + (y + k).lgamma() - k.lgamma() - y * k.log()
            value = value - (y + k) * (self.mean / k).log1p()
        return value.masked_fill((y < 0) | (y != y.floor()), -math.inf)

    def cdf(self, y: Tensor) -> Tensor:
        counts = y.floor().clamp(min=0).numpy(force=True)
        if self.shape is None:
            below = special.pdtr(counts, self.mean.numpy(force=True))
        else:
            success = (1 / self._dispersion).numpy(force=True)
            below = special.betainc(self.shape.numpy(force=True), counts + 1, success)
        return torch.as_tensor(below).to(self.log_rate) * (y >= 0)

    def pooled_cdf(self, y: Tensor) -> Tensor:
        return self.cdf(y).mean(0)

    def distance(self, y: Tensor) -> Tensor:
        """``E|Y - y|``."""
        mass = self.log_prob(y.floor()).exp()
        if self.shape is not None:
            mass = mass * (1 + y.floor() / self.shape)
        return (y - self.mean) * (2 * self.cdf(y) - 1) + 2 * self.mean * mass

    def sample(self, n: int, seed: list[int]) -> Tensor:
        rng, rate = np.random.default_rng(seed), pick(self.mean, self.log_rate, n, seed)
        if self.shape is not None:
            shape = pick(self.shape, self.log_rate, n, seed)
            rate = rng.gamma(shape, rate / shape)
        # Beyond what NumPy draws from, a count is its rate to eight digits.
        return torch.as_tensor(np.where(rate < 1e16, rng.poisson(rate.clip(max=1e16)), rate))

    @property
    def _dispersion(self) -> Tensor:
        """The variance over the mean."""
        return torch.ones_like(self.log_rate) if self.shape is None else 1 + self.mean / self.shape


@dataclass(frozen=True)
class Levels(Numeric):
    """One of a few rising `values` ``(V,)``, with `log_probs` of shape ``(S, N, O, V)``."""

    log_probs: Tensor
    values: Tensor

    @property
    def mean(self) -> Tensor:
        return self.log_probs.exp() @ self.values

    @property
    def variance(self) -> Tensor:
        return (self.log_probs.exp() * (self.values - self.mean[..., None]).square()).sum(-1)

    @property
    def is_nonnegative(self) -> bool:
        return bool(self.values[0] >= 0)

    def log_prob(self, y: Tensor) -> Tensor:
        return self.log_probs.masked_fill(self.values != y[..., None], -math.inf).amax(-1)

    def pooled_cdf(self, y: Tensor) -> Tensor:
        return (self._pooled * (self.values <= y[..., None])).sum(-1)

    def quantile(self, q: float) -> Tensor:
        return self.values[(self._pooled.cumsum(-1)[..., :-1] < q).sum(-1)]

    def crps(self, y: Tensor) -> Tensor:
        below = self._pooled.cumsum(-1)[..., :-1]
        distance = (self._pooled * (self.values - y[..., None]).abs()).sum(-1)
        return distance - (below * (1 - below)) @ self.values.diff()

    def sample(self, n: int, seed: list[int]) -> Tensor:
        return self.values.cpu()[Choices(self.log_probs).sample(n, seed)]

    @cached_property
    def _pooled(self) -> Tensor:
        return self.log_probs.exp().mean(0)
