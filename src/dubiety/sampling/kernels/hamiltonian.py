"""The leapfrog integrator, and Hamiltonian Monte Carlo with an accept step (Neal 2011)."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.linalg import vecdot

from dubiety.runtime import randomness
from dubiety.sampling.kernels.density import LogDensity
from dubiety.sampling.kernels.metric import Metric

# An error in energy beyond this is a divergence, as in Stan.
DIVERGENCE = 1000.0
# The share of trajectories that should end on their way back.
_TURNING = 0.15


class Point(NamedTuple):
    position: Tensor  # (C, D)
    log_density: Tensor  # (C,)
    gradient: Tensor  # (C, D)

    def where(self, keep: Tensor, other: "Point") -> "Point":
        """This point for the chains in `keep` ``(C,)``, and `other` for the rest."""
        rows = keep[:, None]
        return Point(
            self.position.where(rows, other.position),
            self.log_density.where(keep, other.log_density),
            self.gradient.where(rows, other.gradient),
        )


class Record(NamedTuple):
    """How a transition went."""

    acceptance: Tensor  # (C,)
    divergent: Tensor  # (C,)
    steps: int  # gradients taken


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
    """The point and momentum after `steps`. Only the last of them needs the density."""
    momentum = step.kick(momentum.clone(), start.gradient, 0.5)
    position = step.drift(start.position, momentum)
    for _ in range(steps - 1):
        position = step.drift(position, step.kick(momentum, target.gradient(position)))
    end = Point(position, *target.log_joint(position))
    return end, step.kick(momentum, end.gradient, 0.5)


def energy(point: Point, momentum: Tensor) -> Tensor:
    """The Hamiltonian ``(C,)`` in float64; infinite where the trajectory broke down."""
    total = 0.5 * momentum.square().sum(1, dtype=torch.float64) - point.log_density
    return total.nan_to_num_(math.inf, math.inf, math.inf)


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
        acceptance, divergent = (-error).exp_().clamp_(max=1), error > DIVERGENCE
        if tuning and self.limit:
            turned = vecdot(step.whiten(end.position - start.position), last) < 0
            growth = math.exp(0.6 * (_TURNING - float(turned.double().mean())))
            self.length = min(self.limit, max(2, self.length * growth))
        moved = end.where(uniform(error, generator) < acceptance, start)
        return moved, Record(acceptance, divergent, steps)
