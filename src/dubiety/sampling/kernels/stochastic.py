"""Samplers that see only minibatch gradients, and have no accept step."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.linalg import vector_norm

from dubiety.runtime import randomness
from dubiety.runtime.checkpoints import resuming
from dubiety.runtime.fast_normals import Normals
from dubiety.runtime.progress import Advance
from dubiety.sampling.kernels import metric as metrics
from dubiety.sampling.kernels.density import Chains
from dubiety.sampling.kernels.metric import Metric, Spread

# Steps between checks that the chains are still sound, at most.
_CHECK_EVERY = 100
# A network's layers trade scale as a chain runs, so its tuning is renewed after this many steps.
_RETUNE = 500
# Standard deviations at which a preconditioned gradient is cut. A unit that slept through the
# warm-up has long steps, and its first gradient would throw it far out.
_CLIP = 6.0


@dataclass(frozen=True)
class NoisyDensity:
    """A density that is known through estimates."""

    batches: Iterator[Any]
    gradient: Callable[[Tensor, Any], Tensor]  # at some states, from one batch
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
class StepSizes:
    """Each step's size as a share of the largest, and the steps after which a draw is kept."""

    shares: np.ndarray
    warmup: int
    kept: np.ndarray

    @classmethod
    def cyclical(cls, warmup: int, steps: int, draws: int, cycles: int) -> "StepSizes":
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
    ) -> "StepSizes":
        """``(1 + t / offset) ** -decay``.

        Welling and Teh weight each state by its step size. Here the draws are evenly spaced in
        the sum of step sizes, which lets them count equally.
        """
        shares = (1 + np.arange(warmup + steps) / offset) ** -decay
        elapsed = shares[warmup:].cumsum()
        marks = elapsed[-1] * (np.arange(1, draws + 1) / draws)
        return cls(shares, warmup, warmup + elapsed.searchsorted(marks * (1 - 1e-12)))


def largest_step(
    target: NoisyDensity,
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
    curvature = torch.full_like(position[:, :1], 100)
    last = target.gradient(position, next(target.batches))
    seen = []
    for _ in range(4):
        batch = next(target.batches)
        here = target.gradient(position, batch)
        noise.append(whitened(here - last).square_().mean(1) / 2)
        last = here
        for _ in range(3):
            direction /= vector_norm(direction, dim=1, keepdim=True) * curvature.sqrt()
            change = whitened(here - target.gradient(metric.drift(position, direction), batch))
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

    resumable = ("position", "log_density", "_fit")

    def __init__(self, target: NoisyDensity, start: Tensor) -> None:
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
    target: NoisyDensity,
    start: Tensor,
    schedule: StepSizes,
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
    guard, floor, noise = _Guard(target, start), target.least_curvature, Normals(start, generator)
    metric = Metric((floor.rsqrt() if preconditioned else torch.ones_like(floor)).expand_as(start))
    now = SimpleNamespace(position=start, metric=metric, step=metric, bounds=None, filled=0)
    now.size, now.spread = torch.full_like(start[:, 0], step_size or 1), Spread(0 * start)
    tunings = {schedule.warmup >> k for k in range(1, 5) if schedule.warmup >> k >= 10}
    tunings |= {0, schedule.warmup}
    if preconditioned and not now.spread.dense:
        tunings |= set(range(schedule.warmup, len(schedule.shares) - _RETUNE // 2, _RETUNE))
    last_tuning = max(tunings) if preconditioned else 0
    counts = np.bincount(schedule.kept, minlength=len(schedule.shares)).tolist()
    kept = start.new_zeros(len(schedule.kept), *start.shape)
    log_density, failures = (
        guard.log_density.new_zeros(kept.shape[:2]),
        torch.zeros_like(guard.log_density),
    )

    def tune() -> None:
        if now.spread.count >= 10:
            high = _CLIP * now.spread.variance().nan_to_num().maximum(floor).sqrt().to(start)
            now.bounds = (-high, high)
            now.metric, now.spread = metrics.inverse(now.spread, floor), Spread(0 * start)
        if step_size is None:
            now.size = largest_step(target, now.position, now.metric, dynamics.stable, generator)
        now.step = now.metric.scaled(now.size.sqrt())

    def check(t: int) -> None:
        sound, now.position = guard.admit(now.position), guard.position
        if not sound.all():
            dynamics.rest()
            failures.add_(~sound & (t >= schedule.warmup))
            now.size, now.spread = now.size.where(sound, now.size / 2), Spread(0 * start)
            now.step = now.metric.scaled(now.size.sqrt())
        span = slice(now.filled, now.filled + counts[t])
        kept[span], log_density[span], now.filled = now.position, guard.log_density, span.stop

    state = (now, guard, dynamics, noise, generator, target.batches, kept, log_density, failures)
    for t, share in resuming(enumerate(schedule.shares.tolist()), *state, skipped=advance):
        if t in tunings:
            tune()
        gradient = target.gradient(now.position, next(target.batches))
        if t < last_tuning and (now.spread.dense or t < schedule.warmup or t % 3 == 0):
            now.spread.add(gradient)
        if now.bounds:
            gradient.clamp_(*now.bounds)
        now.position = dynamics(now.position, gradient, next(noise), now.step, share)
        if counts[t] or t + 1 in tunings or (t + 1) % _CHECK_EVERY == 0:
            check(t)
        advance(1)
    steps = (len(schedule.shares) - schedule.warmup) / len(kept)
    return Chains(kept, log_density, now.size, (failures / len(kept)).clamp(max=1), None, steps)
