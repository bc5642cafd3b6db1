"""The likelihood's curvature in the network's outputs.

It is the Fisher information where that has a closed form. For any other likelihood it is the
observed information of each row, less its negative eigenvalues.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from dubiety.model.distributions.counts import Counts
from dubiety.model.distributions.observation import PADDING, Choices, LocationScale
from dubiety.model.likelihoods import Categorical, Likelihood
from dubiety.model.likelihoods.base import differentiate
from dubiety.network.jacobians.layers import WeightBlock
from dubiety.runtime import budget, randomness

# Beyond this many outputs, the observed information is a diagonal, found from so many directions.
_MOST_COUPLED, _DIAGONAL_PROBES = 64, 8
_STEP = 1e-7  # of a finite difference, in float64


def is_location_scale(likelihood: Likelihood) -> bool:
    """Whether it is known to add normal or Student's noise to its first outputs."""
    return likelihood.is_built_in and likelihood.outputs_are_means


@dataclass(frozen=True)
class Fisher:
    """For each row, ``B @ B.T``, where ``B`` is ``diag(root)`` times one of three things.

    They are the identity; on the left, ``I - probs 1.T`` for classes; or on the left, `basis`.
    """

    root: Tensor  # (N, O)
    probs: Tensor | None = None  # (N, O)
    classes: Categorical | None = None  # which knows the outputs that share a softmax
    basis: Tensor | None = None  # (N, O, O), orthogonal

    def __getitem__(self, rows: slice) -> "Fisher":
        probs, basis = (None if t is None else t[rows] for t in (self.probs, self.basis))
        return replace(self, root=self.root[rows], probs=probs, basis=basis)

    def weighted(self, weights: Tensor | None) -> "Fisher":
        """With each row counted `weights` ``(N,)`` times."""
        return self if weights is None else replace(self, root=self.root * weights.sqrt()[:, None])

    @classmethod
    def of(cls, likelihood: Likelihood, f: Tensor, y: Tensor, h: Tensor) -> "Fisher":
        """At outputs ``(N, O)`` and hyperparameters ``(H,)``. Padding in `y` has none."""
        h = h[None].to(f)
        family = likelihood.given(f[None], h) if likelihood.is_built_in else None
        if isinstance(family, Counts) and y.shape == f.shape:  # else `y` holds exposures too
            return cls((family.mean / family.variance.sqrt())[0].nan_to_num(0))
        if isinstance(family, LocationScale) and is_location_scale(likelihood):
            # Lange, Little and Taylor (1989); the normal is the limit of infinite df.
            tail = 0 if family.df is None else 1 / (family.df + 3)
            root = ((1 - 2 * tail) ** 0.5 / family.scale).expand_as(family.loc)[0]
            if root.shape != f.shape:
                (slope,) = differentiate(lambda f: likelihood.given(f, h).scale.log(), f[None])  # type: ignore[attr-defined]
                offsets = (slope * (2 - 6 * tail) ** 0.5)[0, :, root.shape[1] :]
                root = torch.cat([root, offsets], 1)
            return cls(root)
        if not (isinstance(family, Choices) and likelihood.has_classes):
            return cls._observed(likelihood, f, y, h)
        if family.log_probs[0].numel() > f.numel():  # each logit is a choice of two
            return cls((family.log_probs[0].sum(-1) / 2).exp() * (y != PADDING))
        classes: Any = likelihood
        probs = family.log_probs[0].exp() * (y != PADDING)[..., None]
        probs = classes.as_outputs(probs.where(probs > 1e-15, 0))  # clear of denormals
        return cls(probs.sqrt(), probs, classes)

    @classmethod
    def _observed(cls, likelihood: Likelihood, f: Tensor, y: Tensor, h: Tensor) -> "Fisher":
        outputs = f.shape[1]
        if outputs <= _MOST_COUPLED:
            steps = torch.eye(outputs, dtype=torch.float64, device=f.device)
        else:
            like = f.new_empty(_DIAGONAL_PROBES, outputs, dtype=torch.float64)
            steps = signs(like, randomness.seeded(0, f.device))
        spans = budget.spans(len(f), budget.BLOCK_BYTES // (4 * steps.nbytes))
        parts = [_hessian_times(likelihood, f[rows], y[rows], h, steps) for rows in spans]
        score, products = (torch.cat(part) for part in zip(*parts, strict=True))
        diagonal = (products * steps).sum(1) / steps.square().sum(0)
        # A density with a kink, such as Laplace's, has all its curvature there. The squared score
        # has the same expectation.
        kinks = score.square() * (diagonal == 0)
        if outputs > _MOST_COUPLED:
            return cls((diagonal + kinks).clamp(min=0).sqrt().to(f))
        values, basis = torch.linalg.eigh((products + products.mT) / 2 + kinks.diag_embed())
        return cls(values.clamp(min=0).sqrt().to(f), basis=basis.to(f))

    def by_position(self, block: WeightBlock) -> "Fisher | None":
        """With each position of the output layer `block` as a row, if no two are coupled."""
        units = block.shape[1]
        if self.root.shape[1] == units:
            return self
        if self.basis is not None:
            return None
        root = block.by_position(self.root).flatten(0, 1)
        if self.probs is None or self.classes is None:
            return Fisher(root)
        if (self.classes.classes, self.classes.axis == 1) != (units, block.units_first):
            return None
        return Fisher(root, block.by_position(self.probs).flatten(0, 1), Categorical())

    def times(self, vectors: Tensor) -> Tensor:
        """A square root of each row's matrix, times `vectors` ``(..., N or 1, O)``."""
        scaled = self.root * vectors
        if self.basis is not None:
            return (self.basis * scaled[..., None, :]).sum(-1)
        if self.probs is None or self.classes is None:
            return scaled
        probs, sums = (self.classes.by_position(t) for t in (self.probs, scaled))
        return scaled - self.classes.as_outputs(probs * sums.sum(-1, keepdim=True))

    def directions(self, probes: int, generator: torch.Generator) -> Iterator[Tensor]:
        """Directions ``(N, O)`` whose outer products sum to each row's matrix.

        With fewer `probes` than outputs, they do so on average over random signs.
        """
        outputs = self.root.shape[1]
        if self.probs is not None and outputs == 2:  # a choice of two has one direction
            size = self.root[:, :1] * self.probs[:, 1:].sqrt()
            yield torch.cat([size, -size], 1)
            return
        for k in range(min(probes, outputs)):
            if probes >= outputs:
                yield self.times(torch.arange(outputs, device=self.root.device) == k)
            else:
                yield self.times(signs(self.root, generator) / probes**0.5)

    @property
    def diagonal(self) -> Tensor:
        if self.basis is not None:
            return (self.basis * self.root[:, None]).square().sum(2)
        return self.root.square() * (1 if self.probs is None else 1 - self.probs)

    def labelled(self, positions: int) -> Tensor:
        """Which of a layer's `positions` are not padding; all, unless each has a label."""
        root = self.root if self.basis is None else self.diagonal
        root = self.classes.by_position(root).amax(-1) if self.classes else root
        return root > 0 if root.shape[1] == positions > 1 else root.new_ones(len(root), positions)

    def summed(self) -> Tensor:
        """The sum ``(O, O)`` over rows."""
        if self.basis is not None:
            factors = (self.basis * self.root[:, None]).mT.flatten(0, 1)
            return factors.T @ factors
        if self.probs is None:
            return self.diagonal.sum(0).diag()
        others = (self.root.square().T @ self.probs).fill_diagonal_(0)
        if self.classes is not None and self.classes.classes:
            places = self.classes.by_position(self.root[0])
            places = self.classes.as_outputs(torch.ones_like(places).cumsum(0))
            others *= places[:, None] == places
        return others.sum(1).diag() - others  # a row sums to zero, and this does not cancel


def _hessian_times(
    likelihood: Likelihood, f: Tensor, y: Tensor, h: Tensor, steps: Tensor
) -> tuple[Tensor, Tensor]:
    """The score ``(N, O)``, and the observed information times `steps` ``(K, O)``, ``(N, K, O)``.

    Differences need no second derivative of the user's code. Of the two one-sided ones the smaller
    is taken, which is the one that does not cross a kink.
    """
    f, y, count = f.double(), y.double(), len(steps)
    width = _STEP * (1 + f.abs().amax(1, keepdim=True))
    points = f + width * torch.cat([0 * steps[:1], steps, -steps])[:, None]
    h = h.double().expand(len(points), -1)
    (scores,) = differentiate(lambda f: likelihood.log_prob(f, y, h), points)
    score, above, below = scores.nan_to_num(0, 0, 0).split([1, count, count])
    up, down = (score - above) / width, (below - score) / width
    return score[0], up.where(up.abs() < down.abs(), down).transpose(0, 1)


def signs(like: Tensor, generator: torch.Generator) -> Tensor:
    """Independent draws of 1 or -1."""
    return torch.empty_like(like).bernoulli_(generator=generator).mul_(2).sub_(1)
