"""Kronecker products, and diagonal matrices as a special case.

They act on stacks of matrices ``(groups, units, columns)``. A basis of `None` is the identity.
"""

from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from dubiety.runtime import randomness

# For the evidence, more units than this are binned by eigenvalue, with so many bins to a factor e.
_MOST_UNITS, _BINS = 4096, 32


@dataclass(frozen=True, eq=False)
class KroneckerCovariance:
    """The covariance of ``left @ (sqrt(variance) * noise) @ right.mT``."""

    left: Tensor | None
    right: Tensor | None
    variance: Tensor

    def inward(self, matrices: Tensor) -> Tensor:
        """Gradients, in the coordinates that are independent."""
        matrices = matrices if self.left is None else self.left.mT @ matrices
        return matrices if self.right is None else matrices @ self.right

    def solve(self, matrices: Tensor) -> Tensor:
        """The covariance times each of `matrices`."""
        return self._outward(self.inward(matrices) * self.variance)

    def draw(self, n: int, generator: torch.Generator) -> Tensor:
        noise = randomness.normal(self.variance, generator, n)
        return self._outward(noise.mul_(self.variance.sqrt()))

    def _outward(self, matrices: Tensor) -> Tensor:
        matrices = matrices if self.left is None else self.left @ matrices
        return matrices if self.right is None else matrices @ self.right.mT


class Kronecker:
    """The curvature ``units (x) columns``. A factor is a stack of matrices, or of diagonals.

    The prior has a precision for each column. Where those differ, the column factor is whitened
    by them before it is diagonalised, so that adding the prior is still exact.
    """

    def __init__(self, units: Tensor, columns: Tensor, dtype: torch.dtype) -> None:
        self._units, self._left = _diagonalise(units, dtype)
        self._columns, self._dtype = columns, dtype
        self._binned, self.counts = _binned(self._units)
        self._relative: Tensor | None = None

    def spectrum(self, precision: Tensor, binned: bool) -> tuple[Tensor, Tensor | None]:
        """The eigenvalues ``(groups, units, columns)`` of curvature over prior, and their basis.

        If `binned`, each unit may stand for `counts` of them.
        """
        relative = precision / precision[0]
        if self._relative is None or not torch.allclose(relative, self._relative, 1e-12, 0):
            std = relative.rsqrt()
            scale = std[:, None] * std if self._columns.ndim == 3 else std.square()
            self._values, self._right = _diagonalise(
                self._columns * scale.to(self._columns), self._dtype
            )
            self._relative = relative
        units = (self._binned if binned else self._units) / float(precision[0])
        return units[:, :, None] * self._values[:, None], self._right

    @property
    def left(self) -> Tensor | None:
        return self._left


class Diagonal:
    """A diagonal curvature, given in the shape of its weights."""

    left = counts = None

    def __init__(self, values: Tensor) -> None:
        self._values = values

    def spectrum(self, precision: Tensor, binned: bool) -> tuple[Tensor, None]:
        return self._values / precision.to(self._values), None


class Damped:
    """``scale * curvature + diag(precision)``, for a `precision` for each column."""

    def __init__(self, curvature: Kronecker | Diagonal, precision: Tensor, scale: float) -> None:
        self._curvature, self._precision, self._scale = curvature, precision, scale
        self._ratios, self._right = curvature.spectrum(precision / scale, binned=True)

    def determined(self) -> Tensor:
        """How many of each column's weights the data determine: MacKay's gamma."""
        shares = self._counted(self._ratios / (1 + self._ratios)).sum(1)
        if self._right is not None:
            shares = (self._right.square() @ shares[:, :, None])[:, :, 0]
        return shares.sum(0).double()

    def log_det(self) -> float:
        """The log determinant, less that of the prior's precision."""
        return float(self._counted(self._ratios.log1p()).sum(dtype=torch.float64))

    def inverse(self) -> KroneckerCovariance:
        ratios, right = self._curvature.spectrum(self._precision / self._scale, binned=False)
        variance, std = ratios.add_(1).reciprocal_(), self._precision.rsqrt().to(ratios)
        if right is None:
            return KroneckerCovariance(self._curvature.left, None, variance.mul_(std.square()))
        return KroneckerCovariance(self._curvature.left, std[:, None] * right, variance)

    def _counted(self, values: Tensor) -> Tensor:
        counts = self._curvature.counts
        return values if counts is None else values.mul_(counts[:, None])


def _binned(values: Tensor) -> tuple[Tensor, Tensor | None]:
    """The mean ``(1, B)`` and the count ``(B,)`` of each bin, if `values` ``(1, U)`` are many."""
    if len(values) > 1 or values.shape[1] <= _MOST_UNITS:
        return values, None
    ordered = values[0].double().sort().values
    counts = (_BINS * ordered.log()).round().unique_consecutive(return_counts=True)[1]
    means = torch.stack([part.mean() for part in ordered.split(counts.tolist())])
    return means[None].to(values), counts.to(values)


def _diagonalise(factor: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    if factor.ndim == 2:
        return factor.clamp(min=0).to(dtype), None
    size = factor.diagonal(0, 1, 2).amax(1, keepdim=True).clamp(min=1e-30)
    scaled = factor / size[..., None]
    scaled = scaled.where(scaled.abs() > torch.finfo(factor.dtype).eps ** 2, 0)
    # A sum in float32 has no further digits to find, and float32 takes half the time. But LAPACK
    # can fail in it, with or without an error, when dead units leave many rows near zero.
    values = basis = scaled.new_tensor(torch.nan)
    with suppress(torch.linalg.LinAlgError):
        values, basis = torch.linalg.eigh(scaled)
    if not (values.sum() + basis.sum()).isfinite():
        values, basis = torch.linalg.eigh(scaled.double())
    return (values * size).clamp(min=0).to(dtype), basis.to(dtype).contiguous()
