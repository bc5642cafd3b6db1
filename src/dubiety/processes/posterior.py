"""A posterior over functions, with no weights: a Gaussian process."""

import math
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from dubiety.data import Inputs
from dubiety.errors import UndefinedError
from dubiety.inference.posterior import Posterior
from dubiety.model.distributions.observation import LocationScale, Observation
from dubiety.model.predictive import Blocks
from dubiety.processes.kernel import LayerVariances, NNGPKernel
from dubiety.processes.regression import Conditioned
from dubiety.runtime import budget, randomness

# Prior functions come from finite networks of this width, each of which serves this many.
_WIDTH, _SHARED = 512, 32
_DEVIATES = 64


@dataclass(eq=False, repr=False, kw_only=True)
class Process(Posterior):
    """The infinitely wide version of a network, `conditioned` on the data.

    For classes, logits are the process over the calibration's temperature, and are averaged over
    the standard normal `deviates` ``(S, 1, O)``. `hyperparameters` are the likelihood's.
    """

    variances: LayerVariances
    conditioned: Conditioned
    hyperparameters: Tensor | None = None
    deviates: Tensor | None = None

    def kernel(self, x: object, other: object = None) -> Tensor:
        """The prior covariance ``(N, M)`` of an output between rows, in float64.

        If targets were standardised, as they are under the automatic prior, so is this.
        """
        left, right = (_rows(self.predictor.inputs(v)) for v in (x, x if other is None else other))
        budget.require(8 * len(left) * len(right), "The kernel matrix", "Give fewer rows.")
        return self._kernel(left, right)

    @property
    def _kernel(self) -> NNGPKernel:
        return NNGPKernel(self.predictor.network.structure.dense, self.variances)

    def _blocks(self, x: Inputs) -> Blocks:
        predictor, calibration, noise = self.predictor, self.calibration, self.conditioned.noise
        if self.deviates is not None:
            return replace(self._mixture(x, 2 * len(self.deviates)), most_rows=512)
        if getattr(predictor.likelihood, "fixed_scale", None) is None:
            noise = noise * calibration.noise**2

        def make(rows: slice) -> Observation:
            mean, variance = self._moments(_rows(x)[rows])
            variance = variance * calibration.spread**2
            return predictor.outward(LocationScale(mean, (variance + noise).sqrt(), None, variance))

        outputs = math.prod(predictor.network.output_shape)
        return Blocks(make, len(_rows(x)), 24 * outputs, max(1, 512 // len(noise)))

    def _moments(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The function's mean and variance ``(1, N, O)``."""
        posterior, kernel = self.conditioned, self._kernel
        ours = kernel.diagonals(x)
        cross = kernel.between(x, posterior.points, ours, self._diagonals)
        mean, variance = posterior.moments(cross, ours[-1])
        self.predictor.require_finite(mean + variance)
        return columns(mean), columns(variance.expand_as(mean))

    @cached_property
    def _diagonals(self) -> Tensor:
        return self._kernel.diagonals(self.conditioned.points)

    def _draws_at(self, x: Inputs) -> tuple[Tensor, Tensor]:
        (mean, variance), deviates, h = self._moments(_rows(x)), self.deviates, self.hyperparameters
        if deviates is None:
            deviates = standard_normal(mean[0, :1], randomness.seeded(0, mean.device))
        f = mean + variance.sqrt() * deviates
        return f, f[:, 0, :0] if h is None else h.expand(len(f), -1)

    @property
    def _block_rows(self) -> int:
        return min(super()._block_rows, 512)

    def _draw(self, n: int, generator: torch.Generator) -> Tensor:
        raise UndefinedError("An infinitely wide network has no weights; use sample_functions.")

    @property
    def point_estimates(self) -> dict[str, Tensor]:
        return {}

    def _functions(self, x: Inputs, n: int, generator: torch.Generator) -> Tensor:
        """Prior functions, each corrected for its own misfit (Wilson et al. 2020)."""
        posterior, kernel, x = self.conditioned, self._kernel, _rows(x)
        groups, size, targets = posterior.weights.shape
        f = x.new_empty(n, len(x), groups * targets, dtype=self.predictor.network.dtype)
        for draws in budget.spans(n, _SHARED):
            seed = randomness.next_seed(generator)

            def features(rows: Tensor, seed: int = seed) -> Tensor:
                return kernel.features(rows, _WIDTH, randomness.seeded(seed, rows.device))

            known, count = features(posterior.points), draws.stop - draws.start
            last = randomness.normal(
                x.new_empty(groups, known.shape[1], count * targets), generator
            )
            noise = randomness.normal(x.new_empty(groups, size, count * targets), generator)
            if posterior.slack is None:
                seen = posterior.root @ (
                    known @ last + posterior.noise.sqrt()[:, None, None] * noise
                )
            else:
                seen = posterior.root @ (known @ last) + posterior.slack[..., None] * noise
            weights = posterior.weights.repeat(1, 1, count) - posterior.root.mT @ seen
            for rows in budget.spans(len(x), 1024):
                values = features(x[rows]) @ last + kernel(x[rows], posterior.points) @ weights
                values = values.unflatten(2, (count, targets))
                f[draws, rows] = values.permute(2, 1, 0, 3).flatten(2)
        return f


def standard_normal(like: Tensor, generator: torch.Generator) -> Tensor:
    """Deviates ``(S, *like.shape)`` in opposite pairs, with a variance of exactly 1."""
    half = randomness.normal(like, generator, _DEVIATES // 2)
    return torch.cat([half, -half]) / half.square().mean(0).sqrt()


def columns(grouped: Tensor) -> Tensor:
    """Values ``(G, N, T)`` as one draw of outputs, ``(1, N, G * T)``."""
    return grouped.transpose(0, 1).flatten(1)[None]


def _rows(x: Inputs) -> Tensor:
    assert isinstance(x, Tensor)
    return x.reshape(len(x), -1).double()
