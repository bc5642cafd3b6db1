"""Gaussian-process regression, exact or through inducing points, in float64.

Targets ``(G, N, T)`` come in ``G`` groups, each with one noise variance and one factorisation.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from dubiety.errors import NumericalError
from dubiety.model.distributions.observation import LOG_ROOT_TWO_PI
from dubiety.processes.kernel import NNGPKernel
from dubiety.runtime import budget

# Of the mean prior variance: added to the noise, and the least that an inducing point explains.
_JITTER = 1e-10
_CANDIDATES = 8192
_BLOCK = 1024


@dataclass(frozen=True, eq=False)
class Conditioned:
    """For ``k = kernel(x, points)``, the mean is ``k weights`` and the variance falls by
    ``|root k|**2``."""

    points: Tensor  # (M, K)
    weights: Tensor  # (G, M, T)
    root: Tensor  # (G, M, M)
    noise: Tensor  # (G,): variances
    # (G, M), for inducing points: the spread that noise gives `root` times the observations.
    slack: Tensor | None = None

    def moments(self, cross: Tensor, prior_variance: Tensor) -> tuple[Tensor, Tensor]:
        """The function's mean ``(G, N, T)`` and variance ``(G, N, 1)``."""
        explained = (cross @ self.root.mT).square_().sum(2)
        return cross @ self.weights, (prior_variance - explained).clamp(min=0)[..., None]


def cholesky(covariance: Tensor, noise: Tensor) -> Tensor:
    """The factors ``(G, N, N)`` of the targets' covariances."""
    total = covariance.repeat(len(noise), 1, 1)
    total.diagonal(dim1=1, dim2=2).add_(noise[:, None] + _JITTER * covariance.diagonal().mean())
    factor, failed = torch.linalg.cholesky_ex(total)
    if failed.any():
        raise NumericalError(
            "The kernel matrix cannot be factorised. Check that X is not huge for the prior."
        )
    return factor


def log_density(factor: Tensor, y: Tensor, weights: Tensor) -> Tensor:
    """``log p(y)``, where `weights` are the inverse covariance times `y`."""
    half_log_det = factor.diagonal(dim1=1, dim2=2).log().sum()
    return -0.5 * (y * weights).sum() - y.shape[2] * half_log_det - y.numel() * LOG_ROOT_TWO_PI


def exact(kernel: NNGPKernel, x: Tensor, y: Tensor, noise: Tensor) -> tuple[Conditioned, float]:
    """The posterior and the log evidence."""
    factor = cholesky(kernel(x, x), noise)
    weights, identity = torch.cholesky_solve(y, factor), torch.ones_like(x[:, 0]).diag()
    root = torch.linalg.solve_triangular(factor, identity, upper=False).contiguous()
    return Conditioned(x, weights.contiguous(), root, noise), float(log_density(factor, y, weights))


def sparse(
    kernel: NNGPKernel, x: Tensor, y: Tensor, noise: Tensor, most: int
) -> tuple[Conditioned, float]:
    """Titsias's (2009) posterior on at most `most` inducing points, and his bound."""
    points, factor = _pivots(kernel, x[:: math.ceil(len(x) / max(most, _CANDIDATES))], most)
    whiten = torch.linalg.solve_triangular(factor, torch.ones_like(factor[0]).diag(), upper=False)
    gram, projected, missed, theirs = (
        0 * factor,
        0 * y[:, : len(factor)],
        0.0,
        kernel.diagonals(points),
    )
    for rows in budget.spans(len(x), _BLOCK):
        ours = kernel.diagonals(x[rows])
        features = whiten @ kernel.between(x[rows], points, ours, theirs).T
        gram.addmm_(features, features.T)
        projected += features @ y[:, rows]
        missed += float(ours[-1].sum() - features.square().sum())
    values, vectors = torch.linalg.eigh(gram)
    values, basis, projected = values.clamp(min=0), vectors.T @ whiten, vectors.T @ projected
    total = values + noise[:, None]
    solved = projected / total[..., None]
    misfit = (y.square().sum((1, 2)) - (projected * solved).sum((1, 2))) / noise
    log_det = (total / noise[:, None]).log().sum(1) + len(x) * noise.log()
    bound = -0.5 * (misfit + y.shape[2] * (log_det + missed / noise)).sum()
    root, slack = (values / total).sqrt()[..., None] * basis, (noise[:, None] / total).sqrt()
    posterior = Conditioned(points, basis.T @ solved, root.contiguous(), noise, slack)
    return posterior, float(bound) - y.numel() * LOG_ROOT_TWO_PI


def _pivots(kernel: NNGPKernel, x: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """Rows taken in turn where the others explain least, and their kernel's Cholesky factor."""
    diagonals = kernel.diagonals(x)
    left, least = diagonals[-1].clone(), 100 * _JITTER * float(diagonals[-1].mean())
    columns, chosen = x.new_zeros(min(most, len(x)), len(x)), list[int]()
    for k in range(len(columns)):
        # Relative to the prior's variance, or the rows far from the origin would take them all.
        i = int((left.where(left > least, 0) / (diagonals[-1] + least)).argmax())
        if chosen and left[i] <= least:
            break
        column = kernel.between(x[i, None], x, diagonals[:, i, None], diagonals)[0]
        columns[k] = (column - columns[:k, i] @ columns[:k]) / left[i].sqrt()
        left -= columns[k].square()
        chosen.append(i)
    return x[chosen], columns[: len(chosen), chosen].T.tril()


def left_out(
    posterior: Conditioned, kernel: NNGPKernel, x: Tensor, y: Tensor
) -> tuple[Tensor, Tensor]:
    """The function's moments at training rows, each as if that row had not been seen."""
    noise = posterior.noise[:, None, None]
    if posterior.slack is None:
        precision = posterior.root.square().sum(1)[..., None]
        return y - posterior.weights / precision, (1 / precision - noise).clamp(min=0)
    cross = kernel(x, posterior.points)
    mean, variance = posterior.moments(cross, kernel.diagonals(x)[-1])
    # The inducing values' posterior covariance, in the basis of `root`.
    share = posterior.slack.square() / (1 - posterior.slack.square()).clamp(min=1e-12)
    seen = (cross @ posterior.root.mT).square() @ share[..., None]
    leverage = (seen / noise).clamp(max=0.99)
    return y - (y - mean) / (1 - leverage), variance + seen * leverage / (1 - leverage)
