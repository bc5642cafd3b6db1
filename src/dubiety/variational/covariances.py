"""The families that the loop searches: each lays a normal's parameters out in one vector."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from dubiety.data import Data
from dubiety.model.joint import Model
from dubiety.model.priors.base import Density, NormalDensity
from dubiety.runtime import budget, randomness
from dubiety.runtime.fast_normals import NormalPool
from dubiety.runtime.jit import cached, compilable
from dubiety.runtime.vectormath import exp
from dubiety.variational.gradients import Estimator, Sampled, pathwise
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
        one_draw = type(self.estimator) is Sampled and self.draws == 1
        if one_draw and isinstance(prior, NormalDensity) and compilable(position):
            values, noise = position.numpy(), self.noise(len(position) // 2).numpy()
            pull = model.gradient(torch.from_numpy(_draw(values, noise))[None], batch)[0]
            precision = prior.precision.expand(model.network.size).contiguous().numpy()
            return torch.from_numpy(_by_position(values, noise, pull.numpy(), precision))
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


# `Factorised.gradient` for one draw, in two passes over memory where torch makes nine.
_compiled: Any = cached(fastmath={"contract", "nsz"}, error_model="numpy")


@_compiled
def _draw(position: Any, noise: Any) -> Any:
    state, log_scale = np.empty_like(noise), position[len(noise) :]
    for i in range(len(noise)):
        state[i] = position[i] + exp(log_scale[i]) * noise[i]
    return state


@_compiled
def _by_position(position: Any, noise: Any, pull: Any, precision: Any) -> Any:
    total, one = np.empty_like(position), position.dtype.type(1)
    by_scale, log_scale = total[len(noise) :], position[len(noise) :]
    for i in range(len(precision)):
        scale = exp(log_scale[i])
        total[i] = pull[i] - precision[i] * position[i]
        by_scale[i] = one + scale * (noise[i] * pull[i] - precision[i] * scale)
    for i in range(len(precision), len(noise)):
        total[i], by_scale[i] = pull[i], one + exp(log_scale[i]) * noise[i] * pull[i]
    return total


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
