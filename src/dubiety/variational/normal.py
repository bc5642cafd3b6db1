"""A normal distribution over states, with a diagonal, low-rank or full covariance."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from dubiety.model.distributions.observation import LOG_ROOT_TWO_PI
from dubiety.runtime import randomness


@dataclass(frozen=True, eq=False)
class VariationalNormal:
    """The distribution of ``mean + scale * u``, where ``u`` is normal with covariance ``C``.

    ``C`` is the identity without a `factor` ``F``. It is ``F F'`` if `triangular`, for a lower
    triangle with a unit diagonal, and otherwise ``I + F F'``, for a few columns.
    """

    mean: Tensor
    scale: Tensor
    factor: Tensor | None = None
    triangular: bool = False

    @property
    def variance(self) -> Tensor:
        if self.factor is None:
            return self.scale.square()
        rows = torch.linalg.vector_norm(self.factor, dim=1).square_()
        return self.scale.square() * (rows if self.triangular else rows + 1)

    @property
    def covariance(self) -> Tensor:
        """The dense matrix."""
        c = torch.eye(len(self.mean), dtype=self.mean.dtype, device=self.mean.device)
        if self.factor is not None:
            c = c.addmm_(self.factor, self.factor.T, beta=not self.triangular)
        return self.scale[:, None] * c * self.scale

    @property
    def sources(self) -> int:
        """How many standard normal numbers make one draw."""
        low_rank = self.factor is not None and not self.triangular
        return len(self.mean) + (
            self.factor.shape[1] if low_rank and self.factor is not None else 0
        )

    @property
    def entropy(self) -> float:
        total = self.scale.double().log().sum() + len(self.mean) * (0.5 + LOG_ROOT_TWO_PI)
        if self.factor is not None and not self.triangular:
            total += _capacitance(self.factor).diagonal().log().sum()
        return float(total)

    def first(self, size: int) -> "VariationalNormal":
        """The marginal of the first `size` entries."""
        factor = self.factor
        if factor is not None:
            factor = factor[:size, :size] if self.triangular else factor[:size]
        return replace(self, mean=self.mean[:size], scale=self.scale[:size], factor=factor)

    def correlate(self, noise: Tensor) -> Tensor:
        """Values of ``u`` from standard normal `noise` ``(S, sources)``."""
        if self.factor is None:
            return noise
        if self.triangular:
            return noise @ self.factor.T
        own, shared = noise.tensor_split([len(self.mean)], 1)
        return torch.addmm(own, shared, self.factor.T)

    def solve(self, noise: Tensor, u: Tensor) -> Tensor:
        """``C^-1 u``, where `u` is ``correlate(noise)``."""
        if self.factor is None:
            return u
        if self.triangular:
            return torch.linalg.solve_triangular(
                self.factor, noise, upper=False, left=False, unitriangular=True
            )
        inner = torch.cholesky_solve((u @ self.factor).double().T, _capacitance(self.factor))
        return torch.addmm(u, inner.T.to(u), self.factor.T, alpha=-1)

    def sample(self, n: int, generator: torch.Generator) -> Tensor:
        """`n` draws."""
        return self.at(randomness.normal(self.mean.new_empty(self.sources), generator, n))

    def at(self, noise: Tensor) -> Tensor:
        """The draws that standard normal `noise` stands for."""
        return torch.addcmul(self.mean, self.scale, self.correlate(noise))

    def log_prob_at(self, noise: Tensor) -> Tensor:
        """The log density ``(S,)`` of ``at(noise)``, in float64."""
        u = self.correlate(noise)
        distance = (u * self.solve(noise, u)).sum(1, dtype=torch.float64)
        return (len(self.mean) - distance) / 2 - self.entropy


def _capacitance(factor: Tensor) -> Tensor:
    """The Cholesky factor of ``I + F' F``, in float64."""
    columns = factor.double()
    gram = columns.T @ columns
    gram.diagonal().add_(1)
    return torch.linalg.cholesky_ex(gram).L  # a diverged run is reported when it ends
