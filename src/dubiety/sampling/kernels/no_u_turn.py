"""The No-U-Turn sampler (Hoffman and Gelman 2014), in Betancourt's multinomial form (2017).

A trajectory doubles, forwards or backwards at random, until it turns back on itself, and the
next state is drawn from along it. All chains double together, and those that have stopped wait.

A leaf of the tree lies `stride` leapfrog steps from the last. That map is as reversible and
volume-preserving as one step, so the sampler stays exact, while the density and the tree's
bookkeeping are needed some twenty times a trajectory rather than a thousand.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vecdot

from dubiety.runtime import randomness
from dubiety.sampling.kernels.density import LogDensity
from dubiety.sampling.kernels.hamiltonian import (
    DIVERGENCE,
    Point,
    Record,
    energy,
    leapfrog,
    uniform,
)
from dubiety.sampling.kernels.metric import Metric

_LEAVES = 16  # that the stride should leave in a typical tree


class _Span(NamedTuple):
    """The momenta ``(C, D)`` of a stretch of trajectory."""

    first: Tensor
    last: Tensor
    total: Tensor

    def joined(self, other: "_Span") -> tuple["_Span", Tensor]:
        """This and the stretch after it, and whether that still heads outwards ``(C,)``.

        Each half is also tested with the other's nearest state, to catch a turn at the seam.
        """
        total = self.total + other.total
        sums = torch.stack([total, self.total + other.first, self.last + other.total])
        ends = [self.first, self.first, self.last, other.last, other.first, other.last]
        outward = vecdot(torch.stack(ends).unflatten(0, (2, 3)), sums).amin((0, 1)) > 0
        return _Span(self.first, other.last, total), outward


class _Tree:
    """One transition's trajectories."""

    def __init__(
        self, target: LogDensity, start: Point, stride: int, generator: torch.Generator
    ) -> None:
        self.target, self.stride, self.generator = target, stride, generator
        self.momentum = randomness.normal(start.position, generator)
        self.energy = energy(start, self.momentum)
        self.tip = self.candidate = start
        self.log_weight = torch.zeros_like(self.energy)  # of the half that is being grown
        self.alive = torch.ones_like(self.energy, dtype=torch.bool)
        self.divergent = ~self.alive
        self.errors: list[Tensor] = []  # of each leaf; NaN for a chain that had stopped

    def sample(self, step: Metric, depth: int) -> Point:
        """Double up to `depth` times. Going backwards is going forwards from the reversed tail."""
        chosen = tail = self.tip
        span = _Span(self.momentum, self.momentum, self.momentum)
        log_weight = torch.zeros_like(self.energy)
        for level in range(depth):
            keep = uniform(log_weight, self.generator) < 0.5
            self.tip, tail = self.tip.where(keep, tail), tail.where(keep, self.tip)
            reverse = (-span.last, -span.first, -span.total)
            span = _Span(*(a.where(keep[:, None], b) for a, b in zip(span, reverse, strict=True)))
            self.momentum, self.log_weight = span.last, torch.full_like(log_weight, -math.inf)
            span, outward = span.joined(self._grow(step, level))
            # Favouring the new half moves further, and keeps detailed balance.
            chosen = self.candidate.where(
                self.alive & self._happens(self.log_weight - log_weight), chosen
            )
            log_weight = log_weight.logaddexp(self.log_weight)
            self.alive &= outward
            if not self.alive.any():
                break
        return chosen

    def _grow(self, step: Metric, level: int) -> _Span:
        """Add ``2**level`` leaves at the tip, drawing `candidate` from them by their weights."""
        if level:
            span = self._grow(step, level - 1)
            if self.alive.any():
                span, outward = span.joined(self._grow(step, level - 1))
                self.alive &= outward
            return span
        self.tip, self.momentum = leapfrog(self.target, self.tip, self.momentum, step, self.stride)
        error = energy(self.tip, self.momentum) - self.energy
        self.errors.append(error.where(self.alive, math.nan))
        self.divergent |= self.errors[-1] > DIVERGENCE
        self.alive &= ~self.divergent
        self.log_weight = self.log_weight.logaddexp(-error)
        self.candidate = self.tip.where(self._happens(-error - self.log_weight), self.candidate)
        return _Span(self.momentum, self.momentum, self.momentum)

    def _happens(self, log_chance: Tensor) -> Tensor:
        return uniform(log_chance, self.generator).log_() < log_chance


@dataclass
class NoUTurn:
    """The transition. No trajectory has more than `limit` steps."""

    acceptance: float
    limit: int
    length: float = 1.0  # a running mean of the trajectories' steps, which sets the stride

    def __call__(
        self,
        target: LogDensity,
        start: Point,
        step: Metric,
        generator: torch.Generator,
        tuning: bool,
    ) -> tuple[Point, Record]:
        stride = 2 ** max(0, round(math.log2(self.length / _LEAVES)))
        tree = _Tree(target, start, stride, generator)
        end = tree.sample(step, (self.limit // stride + 1).bit_length() - 1)
        errors = torch.stack(tree.errors)
        if tuning:
            typical = stride * float((~errors.isnan()).sum(0).double().mean())
            self.length = self.length**0.6 * typical**0.4
        acceptance = (-errors).exp_().clamp_(max=1).nanmean(0)
        return end, Record(acceptance, tree.divergent, stride * len(errors))
