"""Distributions of one observation given one draw of the weights.

Parameters have shape ``(S, N, O)``: draws, rows and outputs. `Predictive` mixes over the draws.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
import torch
from scipy import special
from torch import Tensor
from torch.nn import functional

from dubiety.errors import InputError
from dubiety.model.distributions import pooling, student_cdf

# A label that stands for nothing, as in `torch.nn.CrossEntropyLoss`.
PADDING = -100
LOG_ROOT_TWO_PI = 0.5 * math.log(2 * math.pi)


def pick(parameter: Tensor, like: Tensor, n: int, seed: list[int]) -> np.ndarray:
    """Values ``(n, N, O)`` of `parameter`, for each row from `n` draws that depend on `seed`."""
    draws = np.random.default_rng([*seed, 1]).integers(len(like), size=(n, like.shape[1]))
    return parameter.expand_as(like).numpy(force=True)[draws, np.arange(like.shape[1])]


class Observation(ABC):
    """Outputs that are independent given a draw, unless a subclass says otherwise."""

    @abstractmethod
    def log_prob(self, y: Tensor) -> Tensor:
        """The log density ``(S, N, O)`` of targets ``(N, O)``."""

    @abstractmethod
    def sample(self, n: int, seed: list[int]) -> Tensor:
        """Draws ``(n, N, O)`` from the mixture. A row's outputs share a draw of the weights."""

    def row_log_prob(self, y: Tensor) -> Tensor:
        """The log density ``(S, N)`` of whole rows."""
        return self.log_prob(y).sum(2)

    def pooled_log_prob(self, y: Tensor) -> Tensor:
        """The mixture's log density ``(N,)`` of whole rows."""
        joint = self.row_log_prob(y)
        return joint.logsumexp(0) - math.log(len(joint))

    @property
    def plain(self) -> "Observation":
        """This distribution with its parameters in torch, if a compiled form stands in for it."""
        return self

    @property
    def device(self) -> torch.device:
        values = vars(self).values()
        return next(v.device for v in values if isinstance(v, Tensor | Observation))

    def affine(self, shift: Tensor, scale: Tensor) -> "Observation":
        """The distribution of ``shift + scale * y``."""
        raise InputError(f"A {type(self).__name__} cannot be moved to the targets' units.")

    def exposed(self, exposure: Tensor) -> "Observation":
        """The distribution at an `exposure` ``(N, 1)``, to which its mean is proportional."""
        return self.affine(torch.zeros_like(exposure), exposure)


class Numeric(Observation):
    """A distribution of numbers. The methods that pool over the draws give ``(N, O)``."""

    # The part of the variance that comes from the function and not from noise, for a posterior
    # that has integrated the function out.
    latent_variance: Any = 0.0

    @property
    @abstractmethod
    def mean(self) -> Tensor: ...

    @property
    @abstractmethod
    def variance(self) -> Tensor: ...

    @abstractmethod
    def pooled_cdf(self, y: Tensor) -> Tensor:
        """The mixture's probability of a value at or below `y`."""

    @abstractmethod
    def quantile(self, q: float) -> Tensor:
        """The least value at which `pooled_cdf` reaches `q`."""

    @abstractmethod
    def crps(self, y: Tensor) -> Tensor:
        """The mixture's continuous ranked probability score."""

    @property
    def is_nonnegative(self) -> bool:
        return False

    def pooled_density(self, y: Tensor) -> Tensor:
        return self.log_prob(y).exp_().mean(0)

    def quantiles(self, levels: Sequence[float]) -> Tensor:
        """The `quantile` at each of `levels`, along a new first axis."""
        return torch.stack([self.quantile(q) for q in levels])

    def moments(self) -> Tensor:
        """The mixture's mean, the function's variance and the noise's, stacked as ``(3, N, O)``."""
        each, latent = self.mean, self.latent_variance
        mean = each.mean(0)
        epistemic = ((each - mean).square() + latent).mean(0)
        return torch.stack([mean, epistemic, (self.variance - latent).mean(0).clamp(min=0)])


@dataclass(frozen=True)
class LocationScale(Numeric):
    """Student's t with `df` degrees of freedom, or the normal if `df` is `None`."""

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

    def pooled_cdf(self, y: Tensor) -> Tensor:
        return self.cdf(y).mean(0)

    def quantile(self, q: float) -> Tensor:
        mean, epistemic, aleatoric = self.moments()
        std, deviate = (epistemic + aleatoric).sqrt(), special.ndtri(q)
        low, high = pooling.bracket(mean, std, q)
        if self.df is not None:  # a t is narrower than its variance suggests, but for its far tails
            df = float(self.df.detach().mean())
            deviate = special.stdtrit(df, q)
            std = (epistemic * (df - 2) / df + self.scale.square().mean(0)).sqrt()
        return pooling.newton(self, q, mean + std * deviate, low, high)

    def crps(self, y: Tensor) -> Tensor:
        grid = pooling.stretched_grid(self.quantile)
        return self.distance(y).mean(0) - pooling.spread(self.pooled_cdf, grid)

    def rows(self, index: Tensor) -> Self:
        """That of some of the rows."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        own: dict[str, Any] = {
            name: value.index_select(1, index)
            for name, value in values.items()
            if isinstance(value, Tensor) and value.shape[1:2] == self.loc.shape[1:2]
        }
        return replace(self, **own)

    def distance(self, y: Tensor) -> Tensor:
        """``E|Y - y|``."""
        error, spread = y - self.loc, self.scale.square()
        if self.df is not None:
            spread = (self.df * spread + error.square()) / (self.df - 1)
        return error * (2 * self.cdf(y) - 1) + 2 * spread * self.log_prob(y).exp()

    def sample(self, n: int, seed: list[int]) -> Tensor:
        rng = np.random.default_rng(seed)
        loc, scale = (pick(p, self.loc, n, seed) for p in (self.loc, self.scale))
        if self.df is None:
            return torch.as_tensor(rng.normal(loc, scale))
        return torch.as_tensor(loc + scale * rng.standard_t(pick(self.df, self.loc, n, seed)))


@dataclass(frozen=True)
class Choices(Observation):
    """Choices among classes, with normalised `log_probs` of shape ``(S, N, O, classes)``."""

    log_probs: Tensor

    @classmethod
    def binary(cls, logits: Tensor) -> "Choices":
        return cls(functional.logsigmoid(torch.stack([-logits, logits], -1)))

    def log_prob(self, y: Tensor) -> Tensor:
        index = y.long().expand(self.log_probs.shape[:-1])
        found = self.log_probs.gather(-1, index.clamp(min=0)[..., None])[..., 0]
        return found.where(index != PADDING, 0)

    def pooled_probs(self) -> Tensor:
        return self.log_probs.exp().mean(0)

    def entropy(self) -> Tensor:
        """That of the mixture, in nats."""
        return _entropy(self.pooled_probs())

    def mutual_information(self) -> Tensor:
        """The part of the entropy that is doubt about the draw."""
        probs = self.log_probs.exp()
        return (_entropy(probs.mean(0)) - _entropy(probs).mean(0)).clamp(min=0)

    def sample(self, n: int, seed: list[int]) -> Tensor:
        cumulative = self.log_probs.exp().cumsum(-1)[..., :-1]
        edges = pick(cumulative, cumulative, n, seed)
        uniform = np.random.default_rng(seed).random((*edges.shape[:-1], 1))
        return torch.as_tensor((uniform >= edges).sum(-1))


def _entropy(probs: Tensor) -> Tensor:
    return torch.special.entr(probs).sum(-1)
