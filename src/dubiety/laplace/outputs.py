"""From a Gaussian over the network's outputs to the mixture that predicts the targets."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dubiety.inference.calibration import Calibration
from dubiety.laplace.fisher import is_location_scale
from dubiety.model.distributions.observation import LocationScale, Observation
from dubiety.model.predictor import Predictor
from dubiety.network.jacobians.layers import WeightBlock

Points = Callable[[int, int], Tensor]


@lru_cache(maxsize=8)
def normal_points(count: int, width: int) -> Tensor:
    """About `count` standard normal points in opposite pairs, evenly spread.

    They are whitened where there are enough, so that their covariance is the identity.
    """
    half = max(1, count // 2)
    with torch.inference_mode(False):
        generator = torch.Generator().manual_seed(0)
        # A Latin hypercube: each coordinate takes every quantile once.
        ranks = torch.rand(half, width, generator=generator, device="cpu").argsort(0)
        points = torch.special.ndtri((ranks.double() + 0.5) / (2 * half))
        points *= torch.randint(2, points.shape, generator=generator, device="cpu") * 2 - 1
        points /= points.square().mean(0).sqrt()
        if half >= 2 * width:
            u, _, vh = torch.linalg.svd(points, full_matrices=False)
            points = u @ vh * half**0.5
        return torch.cat([points, -points])


@dataclass(frozen=True)
class LayerSpread:
    """The output layer's deviations, at each of ``P`` positions of its ``U`` units.

    They are independent along the columns of `basis`, with variances `along` ``(N, P, U)``.
    Positions are correlated about as their `whitened` inputs ``(N, P, K)`` are.
    """

    block: WeightBlock
    along: Tensor
    basis: Tensor | None  # `None` for the identity
    whitened: Tensor

    def __getitem__(self, rows: slice) -> "LayerSpread":
        return replace(self, along=self.along[rows], whitened=self.whitened[rows])

    @property
    def variance(self) -> Tensor:
        return self.along if self.basis is None else self.along @ self.basis.square().T

    @property
    def covariance(self) -> Tensor:
        if self.basis is None:
            return self.along.diag_embed()
        return (self.basis * self.along[:, :, None]) @ self.basis.T

    def halves(self, count: int, source: Points) -> Tensor:
        """One of each opposite pair among `count` draws, ``(count / 2, N, O)``.

        Every position has the same points, so its own distribution depends on no other. A random
        projection of its inputs says which of a pair comes first, which couples the positions.
        """
        units, columns = self.along.shape[2], self.whitened.shape[2]
        points, planes = (source(count, n)[: count // 2].to(self.along) for n in (units, columns))
        std = (self.along + torch.finfo(points.dtype).tiny).sqrt()
        sides = torch.ones_like(points[0, 0]).copysign(self.whitened @ planes.T)
        drawn = points[:, None, None] * std
        drawn = drawn if self.basis is None else drawn @ self.basis.T
        return self.block.as_outputs(drawn * sides.movedim(2, 0)[..., None])


@dataclass(frozen=True)
class Outputs:
    """``mean (N, O)``, plus noise with this `spread`, plus one of the `deviations` ``(S, N, O)``.

    The spread is a covariance ``(N, O, O)``, variances ``(N, O)``, or that of the output layer.
    """

    mean: Tensor
    spread: Tensor | LayerSpread | None
    deviations: Tensor | None
    points: Points = normal_points

    def __getitem__(self, rows: slice) -> "Outputs":
        spread = None if self.spread is None else self.spread[rows]
        deviations = None if self.deviations is None else self.deviations[:, rows]
        return Outputs(self.mean[rows], spread, deviations, self.points)

    @property
    def covariance(self) -> Tensor | None:
        """Each row's, if it is held whole."""
        return self.spread if isinstance(self.spread, Tensor) and self.spread.ndim == 3 else None

    @property
    def variance(self) -> Tensor:
        assert isinstance(self.spread, Tensor)
        own = self.spread if self.spread.ndim == 2 else self.spread.diagonal(0, 1, 2)
        own = own.double().clamp(min=0)
        return own if self.deviations is None else own + self.deviations.square().mean(0)

    def corrected(self, calibration: Calibration) -> "Outputs":
        factor, spread = calibration.spread / calibration.temperature, self.spread
        if isinstance(spread, LayerSpread):
            spread = replace(spread, along=spread.along * factor**2)
        elif spread is not None:
            spread = spread * factor**2
        deviations = None if self.deviations is None else self.deviations * factor
        return Outputs(self.mean / calibration.temperature, spread, deviations, self.points)

    def draws(self, count: int) -> Tensor:
        return self.mean + self.offsets(count)

    def offsets(self, count: int) -> Tensor:
        """Zero-mean draws ``(count, N, O)``, in opposite pairs. All rows share their numbers."""
        parts = [] if self.spread is None else [self._halves(self.spread, count)]
        if self.deviations is not None:
            parts.append(self.deviations[torch.arange(count // 2) % len(self.deviations)])
        half = sum(parts[1:], parts[0])
        return torch.cat([half, -half])

    def _halves(self, spread: Tensor | LayerSpread, count: int) -> Tensor:
        if isinstance(spread, LayerSpread):
            return spread.halves(count, self.points)
        points = self.points(count, self.mean.shape[1])[: count // 2].to(self.mean)
        if spread.ndim == 3:
            root = _cholesky(spread).to(points)
            return (points @ root.flatten(0, 1).T).view(len(points), *self.mean.shape)
        return (points[:, None] * spread.clamp(min=torch.finfo(points.dtype).tiny).sqrt()).to(
            points
        )


@dataclass(frozen=True)
class CorrelatedNormal(LocationScale):
    """One normal for each row, whose correlation matrix has the Cholesky factor `root`."""

    root: Tensor = None  # type: ignore[assignment]  # (1, N, O, O)

    def row_log_prob(self, y: Tensor) -> Tensor:
        z = ((y - self.loc) / self.scale)[..., None]
        white = torch.linalg.solve_triangular(self.root, z, upper=False)
        gain = (z.square() - white.square())[..., 0] / 2 - self.root.diagonal(0, 2, 3).log()
        return (self.log_prob(y) + gain).sum(2)

    def sample(self, n: int, seed: list[int]) -> Tensor:
        white = np.random.default_rng(seed).normal(size=(n, *self.loc.shape[1:]))
        z = torch.einsum("rop,nrp->nro", self.root[0], torch.as_tensor(white).to(self.root))
        return (self.loc + self.scale * z).detach()


def integrate(
    predictor: Predictor, outputs: Outputs, h: Tensor, draws: int, smoothing: float
) -> Observation:
    """The targets' distribution. Normal noise about a normal mean is integrated exactly.

    Under Student's noise, a share `smoothing` of the mean's variance widens each component, which
    smooths the mixture; the rest is drawn.
    """
    likelihood, f = predictor.likelihood, outputs.mean[None]
    if not is_location_scale(likelihood):
        f = outputs.draws(draws)
        return predictor.given(f, h.expand(len(f), -1))
    f, h = f.double(), h.double()
    family: Any = likelihood.given(f, h)
    targets, normal = family.loc.shape[2], family.df is None
    latent = outputs.variance[None, :, :targets] * (1 if normal else smoothing)
    if likelihood.varies or not normal:
        drawn = outputs.offsets(draws).double()
        drawn[..., :targets] *= 0 if normal else (1 - smoothing) ** 0.5
        family = likelihood.given(f + drawn, h.expand(len(drawn), -1))
    widening = latent if family.df is None else latent * (1 - 2 / family.df)
    scale = (family.scale.square() + widening).sqrt()
    family = replace(family, scale=scale, latent_variance=latent)
    if len(family.loc) == 1 and outputs.covariance is not None and targets > 1:
        correlation = outputs.covariance / (scale[0, :, :, None] * scale[0, :, None])
        diagonal = torch.eye(targets, dtype=torch.bool, device=scale.device)
        correlation = correlation.masked_fill(diagonal, 1)
        root = _cholesky(correlation, outputs.covariance.dtype)[None]
        family = CorrelatedNormal(family.loc, scale, None, latent, root)
    return predictor.outward(family)


def _cholesky(covariance: Tensor, rounding: torch.dtype | None = None) -> Tensor:
    """Factors in float64, of matrices that may be singular and were summed in a type `rounding`."""
    eps = torch.finfo(rounding or covariance.dtype).eps
    covariance = covariance.double()
    jitter = covariance.diagonal(0, 1, 2).abs() * (8 * eps * covariance.shape[1]) + 1e-150
    return torch.linalg.cholesky_ex(covariance + jitter.diag_embed())[0]
