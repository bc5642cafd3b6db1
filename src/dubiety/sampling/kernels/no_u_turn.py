"""The No-U-Turn sampler (Hoffman and Gelman 2014), in Betancourt's multinomial form (2017).

A trajectory doubles, forwards or backwards at random, until it turns back on itself, and the
next state is drawn from along it. In torch all chains double together, and those that have
stopped wait. A compiled density runs the same code for one chain at a time.

A leaf of the tree lies `stride` leapfrog steps from the last. That map is as reversible and
volume-preserving as one step, so the sampler stays exact, while the density and the tree's
bookkeeping are needed some twenty times a trajectory rather than a thousand.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from numba.extending import register_jitable
from torch import Tensor

from dubiety.runtime import randomness
from dubiety.runtime.jit import cached
from dubiety.sampling.kernels import density, hamiltonian, metric, stacks
from dubiety.sampling.kernels.density import LogDensity, is_compiled
from dubiety.sampling.kernels.hamiltonian import (
    DIVERGENCE,
    Point,
    Record,
    energy,
    integrate,
    point_of,
    store_point,
    uniform,
)
from dubiety.sampling.kernels.metric import Metric
from dubiety.sampling.kernels.stacks import chance, dot, log_sum, plus, some, times, where

_LEAVES = 16  # that the stride should leave in a typical tree
_DEEPEST = 10  # doublings. A longer trajectory has a longer stride.
_LOG_HALF = math.log(0.5)


class _Span(NamedTuple):
    """The momenta ``(C, D)`` of a stretch of trajectory."""

    first: Tensor
    last: Tensor
    total: Tensor


@register_jitable
def _heads_outward(first: Tensor, last: Tensor, total: Tensor) -> Tensor:
    return (dot(first, total) > 0) & (dot(last, total) > 0)


@register_jitable
def _joined(one: _Span, other: _Span) -> tuple[_Span, Tensor]:
    """A stretch and the one after it, and whether that still heads outwards ``(C,)``.

    Each half is also tested with the other's nearest state, to catch a turn at the seam.
    """
    total = plus(one.total, other.total)
    outward = _heads_outward(one.first, other.last, total)
    outward &= _heads_outward(one.first, other.first, plus(one.total, other.first))
    outward &= _heads_outward(one.last, other.last, plus(one.last, other.total))
    return _Span(one.first, other.last, total), outward


@register_jitable
def _sample(
    target: LogDensity, start: Point, momentum: Tensor, step: Metric, stride: int, thresholds: Any
) -> tuple[Point, Tensor, Tensor, Tensor]:
    """The next point; and the leaves' number, their summed acceptance, and whether one diverged.

    `thresholds` ``(2**depth, 3, C)`` are logs of uniform numbers: an event of chance ``exp(x)``
    happens if ``x`` is above one. The start is leaf 0, and each later leaf has a row. That row
    serves the leaf itself and, if a doubling begins there, its direction and its choice of half.
    """
    first = energy(start, momentum)
    leaves = accepted = log_weight = 0 * first
    alive, divergent = first < math.inf, first < -math.inf
    chosen = tip = tail = start
    span, size = _Span(momentum, momentum, momentum), 1
    while size < len(thresholds) and some(alive):
        # Going backwards is going forwards from the reversed tail.
        keep = thresholds[size, 1] < _LOG_HALF
        tip, tail = where(keep, tip, tail), where(keep, tail, tip)
        reverse = _Span(times(span.last, -1.0), times(span.first, -1.0), times(span.total, -1.0))
        span = where(keep, span, reverse)
        candidate, momentum, new_weight, subtrees = tip, span.last, log_weight - math.inf, [span]
        for leaf in range(size):
            tip, momentum = integrate(target, tip, momentum, step, stride)
            error = energy(tip, momentum) - first
            leaves, accepted = leaves + alive, accepted + alive * chance(error)
            divergent = divergent | (alive & (error > DIVERGENCE))
            alive = alive & (error <= DIVERGENCE)
            new_weight = log_sum(new_weight, -error)
            candidate = where(-error - new_weight > thresholds[size + leaf, 0], tip, candidate)
            subtree, count = _Span(momentum, momentum, momentum), leaf + 1
            while count % 2 == 0:  # once for each subtree that this leaf completes
                subtree, outward = _joined(subtrees.pop(), subtree)
                alive, count = alive & outward, count // 2
            subtrees.append(subtree)
            if not some(alive):
                break
        # Favouring the new half moves further, and keeps detailed balance.
        chosen = where(alive & (new_weight - log_weight > thresholds[size, 2]), candidate, chosen)
        span, outward = _joined(span, subtrees.pop())
        alive, log_weight, size = alive & outward, log_sum(log_weight, new_weight), 2 * size
    return chosen, leaves, accepted, divergent


@cached(calls=[density, hamiltonian, metric, stacks])
def _sample_each(target: Any, chains: Any, x: Any, value: Any, slope: Any, given: Any) -> None:
    momentum, step, stride, thresholds, tally = given
    for c in chains:
        start = point_of(c, x, value, slope)
        found = _sample(target, start, momentum[c], step[c], stride, thresholds[:, :, c])
        store_point(c, found[0], x, value, slope)
        tally[0, c], tally[1, c], tally[2, c] = found[1], found[2], found[3]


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
        depth = min(_DEEPEST, (self.limit // stride + 1).bit_length() - 1)
        momentum = randomness.normal(start.position, generator)
        thresholds = uniform(start.log_density.expand(2**depth, 3, -1), generator).log_()
        if is_compiled(target):
            end, tally = start.cloned(), torch.empty_like(thresholds[0])
            given = (momentum.numpy(), step.array, stride, thresholds.numpy(), tally.numpy())
            target.run_loop(_sample_each, *(part.numpy() for part in end), given)
            leaves, accepted, divergent = tally[0], tally[1], tally[2] > 0
        else:
            found = _sample(target, start, momentum, step, stride, thresholds)
            end, leaves, accepted, divergent = found
        steps = stride * float(leaves.mean())
        if tuning:
            self.length = self.length**0.6 * steps**0.4
        return end, Record(accepted / leaves, divergent, steps)
