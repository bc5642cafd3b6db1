"""Likelihoods of counts and of ordered levels."""

from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from dubiety.data import Data
from dubiety.errors import InputError, require_positive
from dubiety.model.distributions.counts import Counts, Levels
from dubiety.model.likelihoods.base import (
    Gradients,
    Likelihood,
    normal_log_prior,
    require_whole,
    weighted,
)

# The normal prior of the log of one over the root of a negative binomial's shape.
_EXTRA_NOISE = (-1.0, 1.5)
_GAP_PRIOR = 1.0  # the standard deviation of the log of a gap between cut points
MOST_LEVELS = 100


@dataclass(frozen=True, kw_only=True)
class Rate(Likelihood):
    """Counts whose mean is ``exposure * exp(f)``. Encoded targets end with the log exposure."""

    applies = ("exp", "softplus")
    limit: float = field(default=40.0, repr=False)

    def given(self, f: Tensor, h: Tensor) -> Counts:
        return Counts(f.clamp(max=self.limit))

    def targets(self, y: Tensor, output_shape: tuple[int, ...]) -> Tensor:
        require_whole(y, "counts (whole numbers from 0)")
        return super().targets(y, output_shape)

    def encode(self, rows: Data) -> Tensor:
        y = super().encode(replace(rows, exposure=None))
        return y if rows.exposure is None else torch.cat([y, rows.exposure.log()[:, None]], 1)

    def log_prob(self, f: Tensor, y: Tensor, h: Tensor) -> Tensor:
        f, y = _offset(f, y)
        return super().log_prob(f, y, h)

    def initial_outputs(self, y: Tensor, outputs: int) -> Tensor:
        exposure = y[:, outputs].exp().mean() if y.shape[1] > outputs else 1
        return ((y[:, :outputs].mean(0) + 1e-3) / exposure).log()


def _offset(f: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    """Log means, and the counts alone."""
    return (f, y) if y.shape[1] == f.shape[2] else (f + y[:, -1:], y[:, :-1])


@dataclass(frozen=True)
class Poisson(Rate):
    """Counts with mean ``exp(f)``, and a variance that equals it.

    Args:
        limit: The most that `f` counts for, so that an extrapolating network has finite moments.
    """

    name = "poisson"

    def _closed_form(self, f: Tensor, y: Tensor, h: Tensor, weight: Tensor | None) -> Gradients:
        f, y = _offset(f, y)
        return weighted(self.given(f, h).mean.neg_().add_(y), weight), h


@dataclass(frozen=True)
class NegativeBinomial(Rate):
    """Counts with mean ``m = exp(f)`` and variance ``m + m**2 / shape``.

    Args:
        shape: By default it is learned, one for each target. A large one gives `Poisson`.
        limit: As for `Poisson`.

    >>> x = torch.randn(500, 1)
    >>> y = torch.distributions.NegativeBinomial(2.0, logits=x[:, 0]).sample()
    >>> posterior = dubiety.fit(torch.nn.Linear(1, 1), (x, y), "negative_binomial", effort="quick")
    >>> round(posterior.predict([[0.0]]).mean.item())
    2
    """

    name = "negative_binomial"
    shape: float | None = None

    def __post_init__(self) -> None:
        if self.shape is not None:
            require_positive("shape", self.shape)

    def given(self, f: Tensor, h: Tensor) -> Counts:
        return replace(super().given(f, h), shape=self._shape(h))

    def start(self, f: Tensor, y: Tensor) -> Tensor:
        return f.new_zeros(len(f), 0 if self.shape else f.shape[2])

    def log_prior(self, h: Tensor) -> Tensor:
        return normal_log_prior(h, *_EXTRA_NOISE)

    def prior_gradient(self, h: Tensor) -> Tensor:
        return (_EXTRA_NOISE[0] - h) / _EXTRA_NOISE[1] ** 2

    def noise_levels(self, h: Tensor) -> Tensor:
        return h

    def _shape(self, h: Tensor) -> Tensor:
        if self.shape:
            return h.new_full((len(h), 1, 1), self.shape)
        return (-2 * h.clamp(-8, 8))[:, None].exp()

    def _closed_form(self, f: Tensor, y: Tensor, h: Tensor, weight: Tensor | None) -> Gradients:
        f, y = _offset(f, y)
        mean, k = f.clamp(max=self.limit).exp().double(), self._shape(h.double())
        pull = (y - mean) / (k + mean)
        by_f = weighted((k * pull).to(f), weight)
        if self.shape:
            return by_f, h
        by_shape = (y + k).digamma() - k.digamma() - (mean / k).log1p() - pull
        return by_f, (-2 * k[:, 0] * weighted(by_shape, weight).sum(1)).to(h)


@dataclass(frozen=True)
class Ordinal(Likelihood):
    """Ordered levels: ``p(y <= level) = sigmoid(cut - f)``, with learned cuts (McCullagh 1980).

    The network has one output for each target. A prediction is of numbers: the levels' values.

    Args:
        levels: The possible values. By default, those that the targets hold.
        cuts: Where the cuts begin. The fit sets them from the levels' shares.

    >>> x = torch.randn(300, 1)
    >>> y = torch.bucketize(x[:, 0] + torch.randn(300) / 3, torch.tensor([-1.0, 1.0])) + 1
    >>> posterior = dubiety.fit(torch.nn.Linear(1, 1), (x, y), "ordinal", effort="quick")
    >>> posterior.predict([[-2.0], [0.0], [2.0]]).quantile(0.5).tolist()
    [1.0, 2.0, 3.0]
    """

    name = "ordinal"
    levels: tuple[float, ...] | None = None
    cuts: tuple[float, ...] | None = field(default=None, repr=False)

    def bind(self, y: Tensor, unit: Tensor) -> Self:
        values = (
            y.double().unique() if self.levels is None else unit.new_tensor(self.levels).unique()
        )
        if not 2 <= len(values) <= MOST_LEVELS:
            raise InputError(
                f"The ordinal likelihood takes 2 to {MOST_LEVELS} levels, not {len(values):,}."
            )
        counts = (y.reshape(-1, 1) == values).sum(0).double() + 0.5
        cuts = (counts.cumsum(0)[:-1] / counts.sum()).logit()
        return replace(self, levels=tuple(values.tolist()), cuts=tuple(cuts.tolist()))

    def encode(self, rows: Data) -> Tensor:
        """Each target's place among the levels."""
        y = super().encode(rows).double()
        matches = y[..., None] == y.new_tensor(self.levels)
        if not (known := matches.any(-1)).all():
            raise InputError(f"y holds {float(y[~known][0]):g}, which is not one of the levels.")
        return matches.byte().argmax(-1)

    def given(self, f: Tensor, h: Tensor) -> Levels:
        edges = self._edges(h)[:, None, None] - f[..., None]
        return Levels(_between(edges[..., :-1], edges[..., 1:]), f.new_tensor(self.levels))

    def log_prob(self, f: Tensor, y: Tensor, h: Tensor) -> Tensor:
        if not self.is_built_in:
            return super().log_prob(f, f.new_tensor(self.levels)[y.long()], h)
        edges, place = self._edges(h), y.long()
        return _between(edges[:, place] - f, edges[:, place + 1] - f).sum(2)

    def start(self, f: Tensor, y: Tensor) -> Tensor:
        """A common stretch of the cuts, then a shift of them, then a stretch of each gap."""
        return f.new_zeros(len(f), len(self.cuts or ()) + 1)

    def log_prior(self, h: Tensor) -> Tensor:
        return normal_log_prior(h, 0, _GAP_PRIOR)

    def prior_gradient(self, h: Tensor) -> Tensor:
        return -h / _GAP_PRIOR**2

    @property
    def pure(self) -> bool:
        return False  # it copies the cuts to the device

    def _edges(self, h: Tensor) -> Tensor:
        """The cuts ``(S, V + 1)``, between two that are as good as infinite."""
        cuts = h.new_tensor(self.cuts)
        steps = torch.cat([cuts[:1] + h[:, 1:2], cuts.diff() * h[:, 2:].exp()], 1)
        inner, far = steps.cumsum(1) * h[:, :1].exp(), torch.full_like(h[:, :1], 1e30)
        return torch.cat([-far, inner, far], 1)


def _between(low: Tensor, high: Tensor) -> Tensor:
    """``log(sigmoid(high) - sigmoid(low))``."""
    ends = functional.logsigmoid(high) + functional.logsigmoid(-low)
    return ends + (low - high).clamp(max=-1e-12).expm1().neg().log()
