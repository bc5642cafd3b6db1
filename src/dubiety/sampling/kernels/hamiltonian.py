"""The leapfrog integrator, and Hamiltonian Monte Carlo with an accept step (Neal 2011)."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numba
import torch
from numba.extending import register_jitable
from torch import Tensor
from torch.linalg import vecdot

from dubiety.runtime import randomness
from dubiety.runtime.jit import cached
from dubiety.sampling.kernels import density, metric, stacks
from dubiety.sampling.kernels.density import LogDensity, gradient_at, is_compiled, log_joint_at
from dubiety.sampling.kernels.metric import Metric, drift, kick
from dubiety.sampling.kernels.stacks import chance, dot, finite_or_inf, store, times, where

# An error in energy beyond this is a divergence, as in Stan.
DIVERGENCE = 1000.0
# The share of trajectories that should end on their way back.
_TURNING = 0.15


class Point(NamedTuple):
    position: Tensor  # (C, D)
    log_density: Tensor  # (C,)
    gradient: Tensor  # (C, D)

    def cloned(self) -> "Point":
        """A copy, for a compiled loop to overwrite."""
        return Point(*(part.clone(memory_format=torch.contiguous_format) for part in self))


@numba.njit
def point_of(chain: int, position: Any, log_density: Any, gradient: Any) -> Point:
    """One chain's point, in a compiled loop."""
    return Point(position[chain], log_density[chain], gradient[chain])


@numba.njit
def store_point(chain: int, point: Any, position: Any, log_density: Any, gradient: Any) -> None:
    store(position, chain, point.position)
    store(gradient, chain, point.gradient)
    log_density[chain] = point.log_density


class Record(NamedTuple):
    """How a transition went."""

    acceptance: Tensor  # (C,)
    divergent: Tensor  # (C,)
    steps: float  # the mean length of the chains' trajectories


class Transition(Protocol):
    """A transition that leaves the target invariant, unless it is `tuning` itself."""

    @property
    def acceptance(self) -> float:
        """The mean acceptance probability that the step size should give."""

    def __call__(
        self,
        target: LogDensity,
        start: Point,
        step: Metric,
        generator: torch.Generator,
        tuning: bool,
    ) -> tuple[Point, Record]:
        """Move from `start`. `step` is the metric times the step size."""


def leapfrog(
    target: LogDensity, start: Point, momentum: Tensor, step: Metric, steps: int
) -> tuple[Point, Tensor]:
    """The point and momentum after `steps`, in a compiled loop if the `target` allows."""
    if not is_compiled(target):
        return integrate(target, start, momentum, step, steps)
    end, last = start.cloned(), momentum.clone(memory_format=torch.contiguous_format)
    target.run_loop(_integrate_each, *(part.numpy() for part in (*end, last)), step.array, steps)
    return end, last


@register_jitable
def integrate(
    target: LogDensity, start: Point, momentum: Tensor, step: Metric, steps: int
) -> tuple[Point, Tensor]:
    """Between the steps the half kicks merge. Only the last step needs the density."""
    momentum = kick(step, times(momentum, 1.0), start.gradient, 0.5)
    position = drift(step, start.position, momentum)
    for _ in range(steps - 1):
        kick(step, momentum, gradient_at(target, position), 1.0)
        position = drift(step, position, momentum)
    log_density, gradient = log_joint_at(target, position)
    return Point(position, log_density, gradient), kick(step, momentum, gradient, 0.5)


@cached(calls=[density, metric, stacks])
def _integrate_each(
    target: Any, chains: Any, x: Any, value: Any, slope: Any, momentum: Any, step: Any, steps: int
) -> None:
    for c in chains:
        end, last = integrate(target, point_of(c, x, value, slope), momentum[c], step[c], steps)
        store_point(c, end, x, value, slope)
        store(momentum, c, last)


@register_jitable
def energy(point: Point, momentum: Tensor) -> Tensor:
    """The Hamiltonian ``(C,)`` in float64; infinite where the trajectory broke down."""
    return finite_or_inf(0.5 * dot(momentum, momentum) - point.log_density)


def uniform(like: Tensor, generator: torch.Generator) -> Tensor:
    return torch.empty_like(like).uniform_(generator=generator)


@dataclass
class Metropolis:
    """A trajectory from a fresh momentum, accepted with probability ``exp(-energy error)``.

    Its number of steps is drawn evenly up to `length`, so that no period of the target can
    resonate with it. If `limit` is given, `length` is tuned below it, until the longest
    trajectories just begin to turn back.
    """

    acceptance: float
    length: float
    limit: int | None = None

    def __call__(
        self,
        target: LogDensity,
        start: Point,
        step: Metric,
        generator: torch.Generator,
        tuning: bool,
    ) -> tuple[Point, Record]:
        steps = 1
        if self.length > 1:
            steps += int(self.length * float(uniform(start.log_density[0], generator)))
        first = randomness.normal(start.position, generator)
        end, last = leapfrog(target, start, first, step, steps)
        error = energy(end, last) - energy(start, first)
        acceptance, divergent = chance(error), error > DIVERGENCE
        if tuning and self.limit:
            turned = vecdot(step.whiten(end.position - start.position), last) < 0
            growth = math.exp(0.6 * (_TURNING - float(turned.double().mean())))
            self.length = min(self.limit, max(2, self.length * growth))
        moved = where(uniform(error, generator) < acceptance, end, start)
        return moved, Record(acceptance, divergent, steps)
