"""Samplers that see only minibatch gradients, and have no accept step."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.linalg import vector_norm

from dubiety import randomness
from dubiety.mcmc import metric as metrics
from dubiety.mcmc.metric import Metric, Spread
from dubiety.mcmc.noise import normals
from dubiety.mcmc.target import Chains
from dubiety.progress import Advance

Gradient = Callable[[Tensor], Tensor]

# Steps between checks that the chains are still sound, at most.
_CHECK_EVERY = 100
# A network's layers trade scale as a chain runs, so its tuning is renewed after this many steps.
_RETUNE = 500
# Standard deviations at which a preconditioned gradient is cut. A unit that slept through the
# warm-up has long steps, and its first gradient would throw it far out.
_CLIP = 6.0


@dataclass(frozen=True)
class NoisyTarget:
    """A density that is known through estimates."""

    gradients: Iterator[Gradient]  # each on a fresh batch
    # The log density ``(C,)``, and a measure of fit that falls by 1 only if a chain diverges.
    assess: Callable[[Tensor], tuple[Tensor, Tensor]]
    least_curvature: Tensor  # (D,)
    heating: float  # what the gradients' noise may add, on average, to a temperature of 1


class Dynamics(Protocol):
    """One step of size ``size * L L'``, in the units of Welling and Teh's epsilon."""

    @property
    def stable(self) -> float:
        """A safe step size for a curvature of 1."""

    def __call__(
        self, position: Tensor, gradient: Tensor, noise: Tensor, metric: Metric, size: float
    ) -> Tensor:
        """The next position. `noise` is standard normal, and may be overwritten."""

    def rest(self) -> None:
        """Forget any motion."""


class Langevin:
    """``x += size / 2 * M gradient + N(0, size * M)`` (Welling and Teh 2011)."""

    stable = 1.5  # it diverges at 4

    def __call__(
        self, position: Tensor, gradient: Tensor, noise: Tensor, metric: Metric, size: float
    ) -> Tensor:
        root = math.sqrt(size)
        return metric.drift(position, metric.kick(noise, gradient, root / 2), root)

    def rest(self) -> None:
        pass


@dataclass
class Underdamped:
    """A momentum that loses the share `friction` each step (Chen, Fox and Guestrin 2014).

    Friction and noise act halfway through the drift (Leimkuhler and Matthews 2013), which with
    exact gradients samples a normal target without bias. The time step is such that gradient
    noise heats the chain as much as in `Langevin` at the same size.
    """

    friction: float
    momentum: Tensor | None = None

    @property
    def renewal(self) -> float:
        return 1 - (1 - self.friction) ** 2

    @property
    def stable(self) -> float:
        # It diverges at 16, and a momentum carries a chain into sharper places than it has seen.
        return 0.8 / self.renewal

    def __call__(
        self, position: Tensor, gradient: Tensor, noise: Tensor, metric: Metric, size: float
    ) -> Tensor:
        time = math.sqrt(size * self.renewal) / 2
        before = torch.zeros_like(noise) if self.momentum is None else self.momentum
        metric.kick(before, gradient, time)
        self.momentum = noise.mul_(math.sqrt(self.renewal)).add_(before, alpha=1 - self.friction)
        return metric.drift(position, before.add_(self.momentum), time / 2)

    def rest(self) -> None:
        self.momentum = None


@dataclass(frozen=True)
class Schedule:
    """Each step's size as a share of the largest, and the steps after which a draw is kept."""

    shares: np.ndarray
    warmup: int
    kept: np.ndarray

    @classmethod
    def cyclical(cls, warmup: int, steps: int, draws: int, cycles: int) -> "Schedule":
        """Half cosines (Zhang et al. 2020): long steps explore, and draws end each cycle."""
        shares, kept, start = [np.full(warmup, 0.5)], [], warmup
        for cycle in range(cycles):
            count = (draws + cycle) // cycles
            length = steps * count // draws
            shares.append((1 + np.cos(np.pi * np.arange(length) / length)) / 2)
            start += length
            kept.append(start - 1 - max(1, length // (3 * count)) * np.arange(count)[::-1])
        return cls(np.concatenate(shares), warmup, np.concatenate(kept))

    @classmethod
    def polynomial(
        cls, warmup: int, steps: int, draws: int, offset: float, decay: float
    ) -> "Schedule":
        """``(1 + t / offset) ** -decay``.

        Welling and Teh weight each state by its step size. Here the draws are evenly spaced in
        the sum of step sizes, which lets them count equally.
        """
        shares = (1 + np.arange(warmup + steps) / offset) ** -decay
        elapsed = shares[warmup:].cumsum()
        marks = elapsed[-1] * (np.arange(1, draws + 1) / draws)
        return cls(shares, warmup, warmup + elapsed.searchsorted(marks * (1 - 1e-12)))


def largest_step(
    target: NoisyTarget,
    position: Tensor,
    metric: Metric,
    stable: float,
    generator: torch.Generator,
) -> Tensor:
    """The step size ``(C,)`` that neither the top curvature nor the gradient's noise forbids.

    The curvature comes from power iteration on differences of gradients, taken a standard
    deviation apart so that they feel a ReLU's kinks as the chain will.
    """

    def whitened(gradient: Tensor) -> Tensor:
        return metric.kick(torch.zeros_like(gradient), gradient)

    direction, noise = randomness.normal(position, generator), []
    curvature, last = torch.full_like(position[:, :1], 100), next(target.gradients)(position)
    seen = []
    for _ in range(4):
        gradient = next(target.gradients)
        here = gradient(position)
        noise.append(whitened(here - last).square_().mean(1) / 2)
        last = here
        for _ in range(3):
            direction /= vector_norm(direction, dim=1, keepdim=True) * curvature.sqrt()
            change = whitened(here - gradient(metric.drift(position, direction)))
            found = vector_norm(change, dim=1, keepdim=True) * curvature.sqrt()
            sound = found.isfinite() & (found > 0)
            # The geometric mean settles where curvature grows with distance.
            curvature = (found * curvature).sqrt().where(sound, curvature * 100).clamp(1e-3, 1e30)
            direction = change.where(sound, direction)
        seen.append(found.where(sound, curvature).maximum(curvature)[:, 0])
    top = torch.stack(seen[2:]).amax(0)
    return (stable / top).minimum(4 * target.heating / torch.stack(noise).mean(0))


class _Guard:
    """Returns a chain that has diverged to its last sound state."""

    def __init__(self, target: NoisyTarget, start: Tensor) -> None:
        self._assess, self.position = target.assess, start
        self.log_density, self._fit = target.assess(start)

    def admit(self, position: Tensor) -> Tensor:
        """Take over the sound chains of `position`, and say which they are ``(C,)``."""
        log_density, fit = self._assess(position)
        sound = (fit > self._fit - 1) & log_density.isfinite()
        self.position = position.where(sound[:, None], self.position)
        self.log_density = log_density.where(sound, self.log_density)
        # The standard sinks only slowly, so that a run of smaller falls is caught too.
        self._fit = fit.where(sound, self._fit).maximum(self._fit - 0.05)
        return sound


def sample(
    dynamics: Dynamics,
    target: NoisyTarget,
    start: Tensor,
    schedule: Schedule,
    *,
    preconditioned: bool,
    step_size: float | None,
    generator: torch.Generator,
    advance: Advance,
) -> Chains:
    """Follow `schedule`, tuning during its warm-up whatever is left open.

    The preconditioner is the inverse of the gradient's covariance, which is proportional to the
    curvature. A chain that diverges is put back, and its step is halved.
    """
    position, guard, spread = start, _Guard(target, start), Spread(torch.zeros_like(start))
    floor, size = target.least_curvature, torch.full_like(start[:, 0], step_size or 1)
    metric = Metric((floor.rsqrt() if preconditioned else torch.ones_like(floor)).expand_as(start))
    tunings = {schedule.warmup >> k for k in range(1, 5) if schedule.warmup >> k >= 10}
    tunings |= {0, schedule.warmup}
    if preconditioned and not spread.dense:
        tunings |= set(range(schedule.warmup, len(schedule.shares) - _RETUNE // 2, _RETUNE))
    last_tuning = max(tunings) if preconditioned else 0
    counts = np.bincount(schedule.kept, minlength=len(schedule.shares)).tolist()
    kept, filled = start.new_empty(len(schedule.kept), *start.shape), 0
    log_density = guard.log_density.new_empty(kept.shape[:2])
    failures, bounds = torch.zeros_like(guard.log_density), None
    noise = normals(start, generator)
    for t, share in enumerate(schedule.shares.tolist()):
        if t in tunings:
            if spread.count >= 10:
                high = _CLIP * spread.variance().nan_to_num().maximum(floor).sqrt().to(start)
                bounds = (-high, high)
                metric, spread = metrics.inverse(spread, floor), Spread(torch.zeros_like(start))
            if step_size is None:
                size = largest_step(target, position, metric, dynamics.stable, generator)
            step = metric.scaled(size.sqrt())
        gradient = next(target.gradients)(position)
        if t < last_tuning and (spread.dense or t < schedule.warmup or t % 3 == 0):
            spread.add(gradient)
        if bounds:
            gradient.clamp_(*bounds)
        position = dynamics(position, gradient, next(noise), step, share)
        if counts[t] or t + 1 in tunings or (t + 1) % _CHECK_EVERY == 0:
            sound, position = guard.admit(position), guard.position
            if not sound.all():
                dynamics.rest()
                failures += ~sound & (t >= schedule.warmup)
                size, spread = size.where(sound, size / 2), Spread(torch.zeros_like(start))
                step = metric.scaled(size.sqrt())
            span = slice(filled, filled := filled + counts[t])
            kept[span], log_density[span] = position, guard.log_density
        advance(1)
    steps = (len(schedule.shares) - schedule.warmup) / len(kept)
    return Chains(kept, log_density, size, (failures / len(kept)).clamp(max=1), None, steps)
