"""Preconditioners, and their estimation from a stretch of a run. Each chain has its own."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dubiety.runtime.jit import FUSING, SUMMING, instead_of

# Up to this many dimensions the preconditioner is a full matrix.
DENSE_SIZE = 64


@dataclass(frozen=True)
class Metric:
    """A factor ``L`` of the inverse mass matrix: a diagonal ``(C, D)``, or ``(C, D, D)``.

    Momenta are kept in the whitened coordinates ``L^-1 x``, where they are standard normal.
    """

    factor: Tensor

    @property
    def dense(self) -> bool:
        return self.factor.ndim == 3

    @property
    def array(self) -> np.ndarray:
        """For compiled loops, where each chain's metric is a matrix: a diagonal is one row."""
        return (self.factor if self.dense else self.factor[:, None]).contiguous().numpy()

    def scaled(self, step: Tensor) -> "Metric":
        """``step * L``, for steps ``(C,)``."""
        return Metric(self.factor * step.view(-1, *[1] * (self.factor.ndim - 1)))

    def drift(self, position: Tensor, momentum: Tensor, time: float = 1.0) -> Tensor:
        """``position + time * L momentum``."""
        if self.dense:
            return position.add((self.factor * momentum[:, None]).sum(2), alpha=time)
        return torch.addcmul(position, self.factor, momentum, value=time)

    def kick(self, momentum: Tensor, gradient: Tensor, time: float = 1.0) -> Tensor:
        """Add ``time * L' gradient`` to `momentum`, in place."""
        if self.dense:
            return momentum.add_((self.factor * gradient[:, :, None]).sum(1), alpha=time)
        return momentum.addcmul_(self.factor, gradient, value=time)

    def whiten(self, displacement: Tensor) -> Tensor:
        """``L^-1 displacement``."""
        if self.dense:
            return torch.linalg.solve_ex(self.factor, displacement[:, :, None]).result[:, :, 0]
        return displacement / self.factor


drift, kick = Metric.drift, Metric.kick  # as functions, which a compiled loop can call


@instead_of(drift, **SUMMING)
def _drift(factor: Any, position: Any, momentum: Any) -> Any:
    moved = np.empty_like(position)
    if len(factor) == 1:
        for i in range(len(moved)):
            moved[i] = position[i] + factor[0, i] * momentum[i]
        return moved
    for i in range(len(moved)):
        speed = position.dtype.type(0)
        for j in range(len(moved)):
            speed += factor[i, j] * momentum[j]
        moved[i] = position[i] + speed
    return moved


@instead_of(kick, **FUSING)
def _kick(factor: Any, momentum: Any, gradient: Any, time: Any) -> Any:
    time = momentum.dtype.type(time)
    if len(factor) == 1:
        for i in range(len(momentum)):
            momentum[i] += time * gradient[i] * factor[0, i]
        return momentum
    for i in range(len(momentum)):
        force = time * gradient[i]
        for j in range(len(momentum)):
            momentum[j] += force * factor[i, j]
    return momentum


class Spread:
    """The running variance of vectors ``(C, D)`` and, if they are short, their correlations."""

    resumable = ("count", "_origin", "_sum", "_squares")

    def __init__(self, origin: Tensor) -> None:
        self.count, self.dense = 0, origin.shape[1] <= DENSE_SIZE
        self._origin = origin.clone()  # near the mean, so that the sums below do not cancel
        self._sum = torch.zeros_like(origin, dtype=torch.float64 if self.dense else None)
        self._squares = self._sum.diag_embed() if self.dense else self._sum.clone()

    def add(self, vectors: Tensor) -> None:
        offsets = (vectors - self._origin).to(self._sum)
        self.count += 1
        self._sum += offsets
        if self.dense:
            self._squares.addcmul_(offsets[:, :, None], offsets[:, None])
        else:
            self._squares.addcmul_(offsets, offsets)

    def variance(self) -> Tensor:
        squares = self._squares.diagonal(dim1=1, dim2=2) if self.dense else self._squares
        return (squares / self.count - (self._sum / self.count).square()).clamp_(min=0)

    def covariance(self, scale: Tensor) -> Tensor:
        """The covariance of the vectors times `scale`, with a ridge that fades as they mount up."""
        mean = self._sum / self.count
        raw = self._squares / self.count - mean[:, :, None] * mean[:, None]
        ridge = torch.full_like(mean, 0.1 * (mean.shape[1] / self.count) ** 2 + 1e-9).diag_embed()
        return (raw * scale[:, :, None] * scale[:, None]).nan_to_num(0, 0, 0) + ridge


def matched(positions: Spread, gradients: Spread, previous: Metric) -> Metric:
    """The metric under which positions and gradients have the same spread.

    It is the geometric mean of the positions' covariance and the inverse of the gradients'. For
    a normal target that is the true covariance, however little of it the chain has covered. A
    chain that has not moved keeps the scales that it had.
    """
    scale = (positions.variance() / gradients.variance()).pow(0.25)
    before = previous.factor.norm(dim=2) if previous.dense else previous.factor
    scale = scale.where(scale.isfinite() & (scale > 0), before)
    if not positions.dense:
        return Metric(scale)
    # Only the ratio of the two spreads matters, and the ridge is relative to their size.
    size = (gradients.variance() * scale.square()).mean(1, keepdim=True).sqrt()
    root = _power(gradients.covariance(scale / size), 0.5)
    middle = _power(root @ positions.covariance(1 / (scale * size)) @ root, 0.25)
    factor = scale[:, :, None] * torch.linalg.solve(root, middle)
    return Metric(factor.to(before.dtype).contiguous())  # as a checkpoint gives it back


def inverse(gradients: Spread, floor: Tensor) -> Metric:
    """The inverse of the gradients' covariance, whose diagonal is first raised to `floor`."""
    variance = gradients.variance().nan_to_num()
    scale = variance.maximum(floor).rsqrt()
    if not gradients.dense:
        return Metric(scale)
    correlation = gradients.covariance(scale) + (1 - variance * scale.square()).diag_embed()
    return Metric((scale[:, :, None] * _power(correlation, -0.5)).to(floor.dtype))


def _power(matrices: Tensor, exponent: float) -> Tensor:
    values, vectors = torch.linalg.eigh(matrices)
    return vectors * values.clamp(min=1e-18).pow(exponent)[:, None] @ vectors.mT
