"""The families that the loop searches: each lays a normal's parameters out in one vector."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from dubiety.data import Data
from dubiety.model.joint import Model
from dubiety.model.priors.base import Density, NormalDensity
from dubiety.runtime import budget, randomness
from dubiety.runtime.fast_normals import NormalPool
from dubiety.variational.gradients import Estimator, pathwise
from dubiety.variational.normal import VariationalNormal


class Covariance(Protocol):
    """A position holds the means, then the log scales, then any correlation parameters."""

    def correlations(self, mean: Tensor, generator: torch.Generator) -> Tensor:
        """The first values of the correlation parameters."""

    @property
    def correlation_rate(self) -> float:
        """Their step size."""

    def at(self, position: Tensor) -> VariationalNormal: ...

    def gradient(self, model: Model, prior: Density, position: Tensor, batch: Data) -> Tensor:
        """The bound's gradient. `model` has no prior on its weights."""


@dataclass(frozen=True)
class Factorised:
    """Independent normals. The divergence from a normal prior is analytic."""

    estimator: Estimator
    draws: int  # of any other prior
    noise: NormalPool

    def correlations(self, mean: Tensor, generator: torch.Generator) -> Tensor:
        return mean[:0]

    @property
    def correlation_rate(self) -> float:
        return 0.0

    def at(self, position: Tensor) -> VariationalNormal:
        mean, log_scale = position.chunk(2)
        return VariationalNormal(mean, log_scale.exp())

    def gradient(self, model: Model, prior: Density, position: Tensor, batch: Data) -> Tensor:
        q, size = self.at(position), model.network.size
        by_mean, by_scale = self.estimator(model, q.mean, q.scale, batch)
        mean, scale = q.mean[:size], q.scale[:size]
        if isinstance(prior, NormalDensity):
            by_mean[:size].addcmul_(mean, prior.precision, value=-1)
            by_scale[:size].addcmul_(scale.square_(), prior.precision, value=-1)
        else:
            offsets = scale * self.noise.mirrored(self.draws, size)
            prior.add_gradient(mean + offsets, pull := torch.zeros_like(offsets))
            for total, part in zip((by_mean, by_scale), pathwise(pull, offsets), strict=True):
                total[:size] += part
        return torch.cat([by_mean, by_scale.add_(1)])  # the 1 is the entropy's

    def __str__(self) -> str:
        return f"diagonal normal; {self.estimator}"


@dataclass(frozen=True)
class Correlated:
    """A normal over `size` entries, with a full covariance or one of low `rank` plus a diagonal.

    Gradients follow only the path through the draw, leaving out the score, whose mean is zero
    (Roeder et al. 2017). They then have no variance once the family matches the posterior.
    """

    size: int
    rank: int | None
    draws: int
    noise: NormalPool

    def correlations(self, mean: Tensor, generator: torch.Generator) -> Tensor:
        columns = self.rank or self.size
        budget.require(
            8 * self.size * columns * mean.dtype.itemsize,
            f"Training a covariance factor of {self.size:,} by {columns:,}",
            "Use covariance='lowrank' with a smaller rank, or parameters='last_layer'.",
        )
        if self.rank is None:
            return mean.new_zeros(self.size**2)
        factor = randomness.normal(mean, generator, self.rank).reshape(-1) / self.size**0.5
        return factor / 10

    @property
    def correlation_rate(self) -> float:
        return min(0.05, 0.3 / self.size**0.5 if self.rank else 1 / self.size)

    def at(self, position: Tensor) -> VariationalNormal:
        mean, log_scale, rest = position.tensor_split([self.size, 2 * self.size])
        factor = rest.view(self.size, -1)
        if self.rank is None:
            factor.fill_diagonal_(1)
        return VariationalNormal(mean, log_scale.exp(), factor, self.rank is None)

    def gradient(self, model: Model, prior: Density, position: Tensor, batch: Data) -> Tensor:
        q, size = self.at(position), model.network.size
        noise = self.noise.mirrored(self.draws, q.sources)
        u = q.correlate(noise)
        states = torch.addcmul(q.mean, q.scale, u)
        pull = model.gradient(states, batch)
        prior.add_gradient(states[:, :size], pull[:, :size])
        by_u = torch.addcmul(q.solve(noise, u), pull, q.scale).div_(len(u))
        total = torch.empty_like(position)
        by_mean, by_scale, by_factor = total.tensor_split([self.size, 2 * self.size])
        torch.div(by_u.sum(0), q.scale, out=by_mean)
        torch.sum(by_u * u, 0, out=by_scale)
        by_factor = by_factor.view(self.size, -1)
        torch.mm(by_u.T, noise[:, -by_factor.shape[1] :], out=by_factor)
        if self.rank is None:
            by_factor.tril_(-1)
        return total

    def __str__(self) -> str:
        kind = f"rank {self.rank} plus a diagonal" if self.rank else "a full covariance"
        return f"normal with {kind}; {self.draws} draws of the weights a step"
