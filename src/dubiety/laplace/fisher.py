"""The likelihood's curvature in the network's outputs: its Fisher information."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from dubiety.model.distributions.counts import Counts
from dubiety.model.distributions.observation import PADDING, Choices, LocationScale
from dubiety.model.likelihoods import Categorical, Likelihood
from dubiety.model.likelihoods.base import differentiate


@dataclass(frozen=True)
class Fisher:
    """For each row, ``B @ B.T`` with ``B = (I - probs 1.T) diag(root)``; classes have `probs`."""

    root: Tensor  # (N, O)
    probs: Tensor | None = None  # (N, O)
    classes: Categorical | None = None  # which knows the outputs that share a softmax

    def __getitem__(self, rows: slice) -> "Fisher":
        probs = None if self.probs is None else self.probs[rows]
        return replace(self, root=self.root[rows], probs=probs)

    def weighted(self, weights: Tensor) -> "Fisher":
        """With each row counted `weights` ``(N,)`` times."""
        return replace(self, root=self.root * weights.sqrt()[:, None])

    @classmethod
    def of(cls, likelihood: Likelihood, f: Tensor, y: Tensor, h: Tensor) -> "Fisher":
        """At outputs ``(N, O)`` and hyperparameters ``(H,)``. Padding in `y` has none."""
        h = h[None].to(f)
        family = likelihood.given(f[None], h)
        if isinstance(family, Counts):
            return cls(family.mean[0].sqrt())
        if isinstance(family, LocationScale):
            # Lange, Little and Taylor (1989); the normal is the limit of infinite df.
            tail = 0 if family.df is None else 1 / (family.df + 3)
            root = ((1 - 2 * tail) ** 0.5 / family.scale).expand_as(family.loc)[0]
            if root.shape != f.shape:
                (slope,) = differentiate(lambda f: likelihood.given(f, h).scale.log(), f[None])  # type: ignore[attr-defined]
                offsets = (slope * (2 - 6 * tail) ** 0.5)[0, :, root.shape[1] :]
                root = torch.cat([root, offsets], 1)
            return cls(root)
        assert isinstance(family, Choices)
        if not isinstance(likelihood, Categorical):
            return cls((family.log_probs[0].sum(-1) / 2).exp() * (y != PADDING))
        probs = family.log_probs[0].exp() * (y != PADDING)[..., None]
        probs = likelihood.as_outputs(probs.where(probs > 1e-15, 0))  # clear of denormals
        return cls(probs.sqrt(), probs, likelihood)

    def times(self, vectors: Tensor) -> Tensor:
        """A square root of each row's matrix, times `vectors` ``(..., N or 1, O)``."""
        scaled = self.root * vectors
        if self.probs is None or self.classes is None:
            return scaled
        probs, sums = (self.classes.by_position(t) for t in (self.probs, scaled))
        return scaled - self.classes.as_outputs(probs * sums.sum(-1, keepdim=True))

    def directions(self, probes: int, generator: torch.Generator) -> Iterator[Tensor]:
        """Directions ``(N, O)`` whose outer products sum to each row's matrix.

        With fewer `probes` than outputs, they do so on average over random signs.
        """
        outputs = self.root.shape[1]
        for k in range(min(probes, outputs)):
            if probes >= outputs:
                yield self.times(torch.arange(outputs, device=self.root.device) == k)
            else:
                yield self.times(signs(self.root, generator) / probes**0.5)

    @property
    def diagonal(self) -> Tensor:
        return self.root.square() * (1 if self.probs is None else 1 - self.probs)

    def labelled(self, positions: int) -> Tensor:
        """Which of a layer's `positions` are not padding; all, unless each has a label."""
        root = self.classes.by_position(self.root).amax(-1) if self.classes else self.root
        return root > 0 if root.shape[1] == positions > 1 else root.new_ones(len(root), positions)

    def summed(self) -> Tensor:
        """The sum ``(O, O)`` over rows."""
        if self.probs is None:
            return self.diagonal.sum(0).diag()
        others = (self.root.square().T @ self.probs).fill_diagonal_(0)
        if self.classes is not None:
            places = self.classes.by_position(self.root[0])
            places = self.classes.as_outputs(torch.ones_like(places).cumsum(0))
            others *= places[:, None] == places
        return others.sum(1).diag() - others  # a row sums to zero, and this does not cancel


def signs(like: Tensor, generator: torch.Generator) -> Tensor:
    """Independent draws of 1 or -1."""
    return torch.empty_like(like).bernoulli_(generator=generator).mul_(2).sub_(1)
