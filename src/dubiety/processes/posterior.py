"""A posterior over functions, with no weights: a Gaussian process."""

import math
from dataclasses import dataclass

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


@dataclass(eq=False, repr=False, kw_only=True)
class Process(Posterior):
    """The infinitely wide version of a network, `conditioned` on the data.

    For classes, logits are `sharpness` times the process, and are averaged over the standard
    normal `deviates` ``(S, 1, O)``.
    """

    variances: LayerVariances
    conditioned: Conditioned
    sharpness: float = 1.0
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
        predictor, posterior, kernel, x = self.predictor, self.conditioned, self._kernel, _rows(x)
        theirs = kernel.diagonals(posterior.points)

        def make(rows: slice) -> Observation:
            ours = kernel.diagonals(x[rows])
            cross = kernel.between(x[rows], posterior.points, ours, theirs)
            mean, variance = posterior.moments(cross, ours[-1])
            total = variance + posterior.noise[:, None, None]
            mean, variance, total = (columns(t.expand_as(mean)) for t in (mean, variance, total))
            predictor.require_finite(mean + variance)
            if self.deviates is None:
                return predictor.outward(LocationScale(mean, total.sqrt(), None, variance))
            f = self.sharpness * (mean + variance.sqrt() * self.deviates)
            return predictor.given(f, f[:, 0, :0])

        outputs = math.prod(predictor.network.output_shape)
        draws = 3 if self.deviates is None else 2 * len(self.deviates)
        return Blocks(make, len(x), 8 * outputs * draws, max(1, 512 // len(posterior.noise)))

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
                values = self.sharpness * values.unflatten(2, (count, targets))
                f[draws, rows] = values.permute(2, 1, 0, 3).flatten(2)
        return f


def columns(grouped: Tensor) -> Tensor:
    """Values ``(G, N, T)`` as one draw of outputs, ``(1, N, G * T)``."""
    return grouped.transpose(0, 1).flatten(1)[None]


def _rows(x: Inputs) -> Tensor:
    assert isinstance(x, Tensor)
    return x.reshape(len(x), -1).double()
