"""A whole curvature ``J.T @ J``, in float64: by weights, or by rows if those are fewer."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dubiety.errors import NumericalError
from dubiety.laplace.linalg.gram import add_gram
from dubiety.runtime import randomness

# Added to a diagonal, in proportion, to outweigh the rounding errors of a singular matrix.
_JITTER = 1e-13


@dataclass(frozen=True, eq=False)
class DenseCovariance:
    """``root.T @ root``. Vectors are ``(..., D)``."""

    root: Tensor

    def factors(self, vectors: Tensor) -> tuple[Tensor, Tensor | None]:
        """``(a, b)``: the covariance's inner products are those of `a` less those of `b`."""
        return vectors @ self.root.T, None

    def solve(self, vectors: Tensor) -> Tensor:
        return vectors @ self.root.T @ self.root

    def draw(self, n: int, generator: torch.Generator) -> Tensor:
        return randomness.normal(self.root[0], generator, n) @ self.root


@dataclass(frozen=True, eq=False)
class WoodburyCovariance:
    """``std (I - basis.T @ basis) std``: the prior, less what ``R`` observations explain.

    ``basis (R, D)`` is the whitened Jacobian, divided by the `cholesky` factor of its kernel.
    """

    std: Tensor
    basis: Tensor
    cholesky: Tensor

    def factors(self, vectors: Tensor) -> tuple[Tensor, Tensor | None]:
        whitened = vectors * self.std
        return whitened * (1 + _JITTER), whitened @ self.basis.T

    def solve(self, vectors: Tensor) -> Tensor:
        whitened = vectors * self.std
        return (whitened - whitened @ self.basis.T @ self.basis) * self.std

    def draw(self, n: int, generator: torch.Generator) -> Tensor:
        """Draws from the prior, conditioned by Matheron's rule."""
        prior = randomness.normal(self.std, generator, n)
        noise = randomness.normal(self.cholesky[0], generator, n)
        noise = torch.linalg.solve_triangular(self.cholesky.T, noise, upper=True, left=False)
        return (prior - (prior @ self.basis.T + noise) @ self.basis) * self.std


class ByWeights:
    """``scale * gram + diag(precision)``, where the upper triangle of `gram` is ``J.T @ J``."""

    def __init__(self, gram: Tensor, precision: Tensor, scale: float) -> None:
        self._std = precision.rsqrt()
        self._lower = _cholesky((gram * self._std).mul_(scale * self._std[:, None]))
        identity = torch.eye(len(gram), dtype=gram.dtype, device=gram.device)
        self._root = torch.linalg.solve_triangular(self._lower, identity, upper=False)

    def determined(self) -> Tensor:
        """How far the data determine each weight, from 0 to 1: MacKay's gamma."""
        return (1 - self._root.norm(dim=0).square()).clamp(min=0)

    def log_det(self) -> float:
        """The log determinant, less that of the prior's precision."""
        return 2 * float(self._lower.diagonal().log().sum())

    def inverse(self) -> DenseCovariance:
        return DenseCovariance(self._root * self._std)


class ByRows:
    """The same matrix, from the `jacobian` ``(R, D)`` itself, by Woodbury's identity."""

    def __init__(self, jacobian: Tensor, precision: Tensor, scale: float) -> None:
        self._std, rows = precision.rsqrt(), len(jacobian)
        whitened = jacobian * (self._std * scale**0.5)
        self._lower = _cholesky(add_gram(jacobian.new_zeros(rows, rows), whitened.T))
        self._basis = torch.linalg.solve_triangular(self._lower, whitened, upper=False)

    def determined(self) -> Tensor:
        return self._basis.norm(dim=0).square()

    def log_det(self) -> float:
        return 2 * float(self._lower.diagonal().log().sum())

    def inverse(self) -> WoodburyCovariance:
        return WoodburyCovariance(self._std, self._basis, self._lower)


def _cholesky(upper: Tensor) -> Tensor:
    """The lower factor of the identity plus the matrix with this `upper` triangle."""
    upper.diagonal().mul_(1 + _JITTER).add_(1)
    factor, failure = torch.linalg.cholesky_ex(upper, upper=True)
    if failure:
        raise NumericalError(
            "The curvature is too ill-conditioned to factorise. Standardise X, or use a narrower "
            "prior or structure='kronecker'."
        )
    return factor.T
