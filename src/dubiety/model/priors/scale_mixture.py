"""A spike and a slab, both normal."""

import math
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from dubiety.errors import InputError, require_positive
from dubiety.model.distributions.observation import LOG_ROOT_TWO_PI
from dubiety.model.priors.base import Density, NormalDensity, Prior
from dubiety.network import Layout

# When the components are learned, their present values count for this many weights each.
_INERTIA = 10.0


@dataclass(frozen=True)
class ScaleMixture(Prior):
    """``pi N(0, wide**2) + (1 - pi) N(0, narrow**2)`` on every weight (Blundell et al. 2015).

    Args:
        pi: The wide component's share.
        wide: Its standard deviation.
        narrow: That of the other.
        learn: Whether the variational methods start from these values and fit all three, for each
            tensor, to the evidence bound. Other methods keep them as they are.
    """

    pi: float = 0.5
    wide: float = 1.0
    narrow: float = math.exp(-6)
    learn: bool = False

    def __post_init__(self) -> None:
        require_positive("pi", self.pi)
        require_positive("narrow", self.narrow)
        require_positive("wide", self.wide, above=self.narrow)
        if self.pi >= 1:
            raise InputError(f"pi is the wide component's share, below 1; got {self.pi}.")

    def bind(self, layout: Layout, like: Tensor) -> "MixtureDensity":
        parts = {slot.name: (self.pi, self.wide, self.narrow) for slot in layout}
        return MixtureDensity(layout, parts, like.new_empty(0), self.learn)


@dataclass(frozen=True, eq=False)
class MixtureDensity:
    """A scale mixture whose `parts` give each tensor's ``(pi, wide, narrow)``."""

    layout: Layout
    parts: dict[str, tuple[float, float, float]]
    like: Tensor
    learn: bool

    def log_prob(self, weights: Tensor) -> Tensor:
        total = weights.new_zeros(len(weights), dtype=torch.float64)
        for slot in self.layout:
            (pi, wide, narrow), w = self.parts[slot.name], weights[:, slot.span].double()
            slab = math.log(pi / wide) - 0.5 * (w / wide).square()
            spike = math.log((1 - pi) / narrow) - 0.5 * (w / narrow).square()
            total += (slab.logaddexp(spike) - LOG_ROOT_TWO_PI).sum(1)
        return total

    def add_gradient(self, weights: Tensor, total: Tensor) -> None:
        _, slab, excess = self._terms
        precision = self._in_spike(weights).mul_(excess).add_(slab)
        total.addcmul_(weights, precision, value=-1)

    def for_warm_start(self) -> Density:
        # The spike is a local mode for every weight, and would trap those that start in it.
        return NormalDensity(self._terms[1])

    def refitted(self, weights: Tensor) -> "MixtureDensity":
        """The mixture after one damped step of expectation-maximisation on draws ``(S, D)``."""
        spike, squares = self._in_spike(weights), weights.square()
        terms = torch.stack([1 - spike, (1 - spike) * squares, spike * squares]).mean(1)
        totals = torch.stack([terms[:, slot.span].sum(1) for slot in self.layout]).tolist()
        parts = {}
        for slot, (count, in_slab, in_spike) in zip(self.layout, totals, strict=True):
            pi, wide, narrow = self.parts[slot.name]
            parts[slot.name] = (
                min(max((count + _INERTIA * pi) / (slot.size + _INERTIA), 1e-3), 1 - 1e-3),
                math.sqrt((in_slab + _INERTIA * wide**2) / (count + _INERTIA)),
                math.sqrt(
                    (in_spike + _INERTIA * narrow**2) / (max(0, slot.size - count) + _INERTIA)
                ),
            )
        return MixtureDensity(self.layout, parts, self.like, self.learn)

    @cached_property
    def _terms(self) -> Tensor:
        """For each weight: the spike's log odds at 0, the slab's precision, the spike's excess."""
        terms = self.like.new_empty(3, self.layout.size)
        for slot in self.layout:
            pi, wide, narrow = self.parts[slot.name]
            odds = math.log((1 - pi) * wide / (pi * narrow))
            for row, value in zip(terms, (odds, wide**-2, narrow**-2 - wide**-2), strict=True):
                row[slot.span].fill_(value)
        return terms

    def _in_spike(self, weights: Tensor) -> Tensor:
        """The probability that each weight comes from the narrow component."""
        odds, _, excess = self._terms
        logit = torch.addcmul(odds, weights.square(), excess, value=-0.5)
        return logit.clamp_(min=-60).sigmoid_()  # clear of denormals, which are slow
