"""From a Gaussian over the network's outputs to the mixture that predicts the targets."""

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from scipy import optimize
from torch import Tensor

from dubiety.laplace.fisher import is_location_scale
from dubiety.model.distributions.observation import PADDING, Choices, LocationScale, Observation
from dubiety.model.likelihoods import Likelihood
from dubiety.model.predictor import Predictor


@dataclass(frozen=True)
class Outputs:
    """``mean (N, O)``, plus noise with this `spread`, plus one of the `deviations` ``(S, N, O)``.

    The spread is a covariance ``(N, O, O)``, or variances ``(N, O)``.
    """

    mean: Tensor
    spread: Tensor
    deviations: Tensor | None

    def __getitem__(self, rows: slice) -> "Outputs":
        deviations = None if self.deviations is None else self.deviations[:, rows]
        return Outputs(self.mean[rows], self.spread[rows], deviations)

    @property
    def variance(self) -> Tensor:
        own = self.spread if self.spread.ndim == 2 else self.spread.diagonal(0, 1, 2)
        own = own.double().clamp(min=0)
        return own if self.deviations is None else own + self.deviations.square().mean(0)

    def draws(self, count: int) -> Tensor:
        """Zero-mean draws ``(count, N, O)``. Every row has the same underlying numbers."""
        points = _points(count, self.mean.shape[1]).to(self.mean)
        if self.spread.ndim == 3:
            root = _cholesky(self.spread).to(points)
            return (points @ root.flatten(0, 1).T).view(len(points), *self.mean.shape)
        own = points[:, None] * self.spread.clamp(min=torch.finfo(points.dtype).tiny).sqrt()
        if self.deviations is None:
            return own.to(points)
        half = self.deviations[torch.arange(len(points) // 2) % len(self.deviations)]
        return own.to(points) + torch.cat([half, -half])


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
    predictor: Predictor, outputs: Outputs, h: Tensor, draws: int, narrowed: float, smoothing: float
) -> Observation:
    """The targets' distribution. Normal noise about a normal mean is integrated exactly.

    Under Student's noise, a share `smoothing` of the mean's variance widens each component, which
    smooths the mixture; the rest is drawn.
    """
    likelihood, f = predictor.likelihood, outputs.mean[None]
    if not is_location_scale(likelihood):
        f = f + narrowed * outputs.draws(draws)
        return predictor.given(f, h.expand(len(f), -1))
    f, h = f.double(), h[None].double()
    family: Any = likelihood.given(f, h)
    targets, normal = family.loc.shape[2], family.df is None
    latent = outputs.variance[None, :, :targets] * (1 if normal else smoothing)
    if likelihood.varies or not normal:
        drawn = outputs.draws(draws).double()
        drawn[..., :targets] *= 0 if normal else (1 - smoothing) ** 0.5
        family = likelihood.given(f + drawn, h.expand(len(drawn), -1))
    widening = latent if family.df is None else latent * (1 - 2 / family.df)
    scale = (family.scale.square() + widening).sqrt()
    family = replace(family, scale=scale, latent_variance=latent)
    if len(family.loc) == 1 and outputs.spread.ndim == 3 and targets > 1:
        correlation = outputs.spread / (scale[0, :, :, None] * scale[0, :, None])
        correlation = correlation.diagonal_scatter(torch.ones_like(scale[0]), 0, 1, 2)
        root = _cholesky(correlation, outputs.spread.dtype)[None]
        family = CorrelatedNormal(family.loc, scale, None, latent, root)
    return predictor.outward(family)


def narrowing(
    likelihood: Likelihood, mean: Tensor, deviations: Tensor, y: Tensor, h: Tensor, rows: int
) -> float:
    """The factor, at most 1, on `deviations` ``(S, N, O)`` of the logits of some training `rows`.

    A confident classifier has almost no curvature, but a loss that rises steeply further out, so
    its Gaussian misclassifies training rows that the posterior does not. A mean over the rows is
    known to about ``1 / sqrt(rows)``. That is the most, in nats for each label, by which the
    prediction may diverge from the mode's probabilities there.
    """
    mean, deviations, h = mean.double()[None], deviations.double(), h.double()[None]

    def log_probs(f: Tensor) -> Tensor:
        family = likelihood.given(f, h)
        assert isinstance(family, Choices)
        return family.log_probs.logsumexp(0)[y != PADDING] - math.log(len(f))

    at_mode = log_probs(mean)

    def excess(factor: float) -> float:
        gaps = at_mode - log_probs(mean + factor * deviations)
        return float((at_mode.exp() * gaps).sum(1).mean()) - rows**-0.5

    return float(optimize.brentq(excess, 0, 1, xtol=1e-6)) if excess(1) > 0 else 1.0


def _cholesky(covariance: Tensor, rounding: torch.dtype | None = None) -> Tensor:
    """Factors in float64, of matrices that may be singular and were summed in a type `rounding`."""
    eps = torch.finfo(rounding or covariance.dtype).eps
    covariance = covariance.double()
    jitter = covariance.diagonal(0, 1, 2).abs() * (8 * eps * covariance.shape[1]) + 1e-150
    return torch.linalg.cholesky_ex(covariance + jitter.diag_embed())[0]


@lru_cache(maxsize=8)
def _points(count: int, width: int) -> Tensor:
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
