"""Microcanonical Langevin Monte Carlo (Robnik, De Luca, Silverstein and Seljak 2023).

A particle moves at unit speed, and the gradient only turns it:

    dx/dt = u,    du/dt = (I - u u') grad log p(x) / (D - 1).

With the direction partly randomised now and then, its positions follow ``p``. There is no
accept step; the bias is held down by keeping the energy error small.
"""

import math
from dataclasses import dataclass, replace
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from numba.extending import register_jitable
from torch import Tensor
from torch.linalg import vecdot, vector_norm

from dubiety.runtime import randomness
from dubiety.runtime.checkpoints import resuming
from dubiety.runtime.jit import cached, compilable
from dubiety.runtime.progress import Advance
from dubiety.sampling.kernels.density import Chains, LogDensity

# Leapfrog steps in a trajectory. Between them the half turns merge, and neither the density
# nor fresh noise is needed.
STEPS = 8
_LONGEST = 1000.0  # the most steps for which a direction persists


class Particle(NamedTuple):
    position: Tensor  # (C, D)
    direction: Tensor  # (C, D), of unit length
    log_density: Tensor  # (C,)
    gradient: Tensor  # (C, D)


@dataclass(frozen=True)
class Tuning:
    """The sampler's settings, for each chain."""

    step_size: Tensor  # (C, 1)
    scale: Tensor  # (C, D): the diagonal preconditioner
    persistence: Tensor  # (C, 1): the steps over which the direction is forgotten
    tolerance: float  # the variance of a trajectory's energy error, per dimension


def _rotation(strength: Any, along: Any, time: Any) -> tuple[Any, Any]:
    """The exact flow of the direction over ``time * (D - 1)``, for numbers or tensors.

    For a force of norm `strength`, whose product with the direction is `along`, the direction
    becomes ``(direction + push * force) / growth``. Returns `push` and `growth`.
    """
    cosine, rise = along / strength, math.e ** (strength * time)
    sinh, cosh = (rise - 1 / rise) / 2, (rise + 1 / rise) / 2
    return (sinh + cosine * (cosh - 1)) / strength, cosh + cosine * sinh


register_jitable(error_model="numpy")(_rotation)


def _advance(
    position: Tensor,
    direction: Tensor,
    gradient: Tensor,
    motion: Tensor,
    scale: Tensor,
    total: Tensor,
) -> None:
    """Turn for the time ``motion[:, 0]`` and drift for ``motion[:, 1]``, in place.

    `total` ``(C,)`` is multiplied by the growth of the momentum.
    """
    if compilable(position):
        tensors = (position, direction, gradient.contiguous(), motion, scale, total)
        _advance_compiled(*[tensor.numpy() for tensor in tensors])
        return
    force = gradient * scale
    strength = vector_norm(force, dim=1).double() + 1e-30
    push, growth = _rotation(strength, vecdot(direction, force), motion[:, 0])
    direction.addcmul_(force, push.to(force)[:, None]).div_(growth[:, None])
    position.addcmul_(direction * scale, motion[:, 1:])
    total *= growth


@cached(fastmath={"contract", "reassoc", "nsz"}, error_model="numpy")
def _advance_compiled(x: Any, u: Any, g: Any, motion: Any, scale: Any, total: Any) -> None:
    real = x.dtype.type
    for c in range(len(x)):
        squares, along = real(0), real(0)
        for i in range(x.shape[1]):
            force = g[c, i] * scale[c, i]
            squares += force * force
            along += force * u[c, i]
        push, growth = _rotation(math.sqrt(squares) + 1e-30, along, motion[c, 0])
        keep, pull, drift = real(1 / growth), real(push / growth), motion[c, 1]
        for i in range(x.shape[1]):
            u[c, i] = keep * u[c, i] + pull * g[c, i] * scale[c, i]
            x[c, i] += drift * u[c, i] * scale[c, i]
        total[c] *= growth


def trajectory(
    target: LogDensity, start: Particle, step_size: Tensor, scale: Tensor, steps: int = STEPS
) -> tuple[Particle, Tensor]:
    """Take isokinetic leapfrog steps; return the end, and the error in energy ``(C,)``."""
    freedom = start.position.shape[1] - 1
    turn = step_size / freedom
    first, middle, last = (
        torch.cat(pair, 1)
        for pair in ((turn / 2, step_size), (turn, step_size), (turn / 2, 0 * turn))
    )
    position, direction = start.position.clone(), start.direction.clone()
    growth = torch.ones_like(start.log_density)
    _advance(position, direction, start.gradient, first, scale, growth)
    for _ in range(steps - 1):
        _advance(position, direction, target.gradient(position), middle, scale, growth)
    log_density, gradient = target.log_joint(position)
    _advance(position, direction, gradient, last, scale, growth)
    end = Particle(position, direction, log_density, gradient)
    return end, freedom * growth.log() - (log_density - start.log_density)


def _replayed_trajectory(
    target: LogDensity, start: Particle, step_size: Tensor, scale: Tensor
) -> tuple[Particle, Tensor]:
    """`trajectory`, as one CUDA graph if the target can be recorded."""
    if not (replayed := getattr(target, "replayed", None)):
        return trajectory(target, start, step_size, scale)

    def flat(step_size: Tensor, scale: Tensor, *start: Tensor) -> tuple[Tensor, ...]:
        end, error = trajectory(target, Particle(*start), step_size, scale)
        return *end, error

    *end, error = replayed(flat, step_size, scale, *start, key="trajectory")
    return Particle(*end), error


def transition(
    target: LogDensity,
    particle: Particle,
    error: Tensor,
    tuning: Tuning,
    generator: torch.Generator,
) -> tuple[Particle, Tensor]:
    """A trajectory and a partial refreshment.

    `error` goes in and comes out: the last squared energy error relative to the tolerance, which
    is infinite if the trajectory diverged. Such a chain stays where it was, turns back, and takes
    one trajectory of short steps, without which it could stick in a tight spot.
    """
    size = particle.position.shape[1]
    step_size = tuning.step_size.where(error.isfinite()[:, None], tuning.step_size / 4)
    end, error = _replayed_trajectory(target, particle, step_size, tuning.scale)
    sound = error.abs() < 30 * math.sqrt(tuning.tolerance * size) + 5  # false for NaN too
    keep = sound[:, None]
    direction = end.direction.where(keep, -particle.direction)
    memory = (-STEPS / tuning.persistence).exp()
    noise = randomness.normal(direction, generator).mul_(((1 - memory**2) / size).sqrt())
    direction = noise.addcmul_(direction, memory)
    moved = Particle(
        end.position.where(keep, particle.position),
        direction.div_(vector_norm(direction, dim=1, keepdim=True)),
        end.log_density.where(sound, particle.log_density),
        end.gradient.where(keep, particle.gradient),
    )
    return moved, (error.square() / (tuning.tolerance * size)).where(sound, math.inf)


def warm_up(
    target: LogDensity,
    particle: Particle,
    tuning: Tuning,
    trajectories: int,
    generator: torch.Generator,
    advance: Advance,
) -> tuple[Particle, Tuning]:
    """Run the chains while tuning them.

    The step size seeks the tolerance by stochastic approximation. The preconditioner is the
    inverse root of the gradient's variance, which estimates the mean curvature; a mean square
    would slow the very coordinates that still have far to go. The direction persists for a few
    crossings of the region that the chain has lately covered.
    """
    curvature, trend = torch.ones_like(particle.position), particle.gradient.clone()
    centre, spread = particle.position.clone(), torch.zeros_like(particle.position)
    now = SimpleNamespace(
        particle=particle, error=torch.zeros_like(particle.log_density), tuning=tuning
    )
    state = (now, curvature, trend, centre, spread, generator)
    for t in resuming(range(trajectories), *state, skipped=lambda n: advance(n * STEPS)):
        particle, error = transition(target, now.particle, now.error, now.tuning, generator)
        done = t / trajectories
        gain = max(0.3 * (1 - 4 * done), 0.1 * (1.2 - done))
        surprise = (1 - error).clamp(min=-5).to(curvature)[:, None]
        tuning = replace(now.tuning, step_size=now.tuning.step_size * (gain * surprise).exp())
        if done < 0.85:  # the step size needs the rest, to settle on the final preconditioner
            weight = max(0.03, 1 / (t + 2))
            curvature.lerp_((particle.gradient - trend).square_().clamp_(max=1e30), weight)
            trend.lerp_(particle.gradient, 0.3)
            scale = curvature.rsqrt().clamp_(max=1e10)
            scale /= scale.mean(1, keepdim=True)
            spread.lerp_((particle.position - centre).square_(), weight)
            centre.lerp_(particle.position, weight)
            width = (spread / scale.square()).sum(1, keepdim=True).sqrt()
            persistence = (5 * width / tuning.step_size).clamp(STEPS, _LONGEST)
            tuning = replace(tuning, scale=scale, persistence=persistence)
        now.particle, now.error, now.tuning = particle, error, tuning
        advance(STEPS)
    # On a network the tuned step sits at the edge of stability, where a frozen one cannot stay.
    return now.particle, replace(now.tuning, step_size=0.6 * now.tuning.step_size)


def sample(
    target: LogDensity,
    start: Tensor,
    *,
    warmup: int,
    draws: int,
    thinning: int,
    tolerance: float,
    generator: torch.Generator,
    advance: Advance,
) -> Chains:
    """Tune for `warmup` steps, freeze the tuning, then keep a draw every `thinning` steps."""
    size = start.shape[1]
    if size == 1:  # a direction cannot turn in one dimension
        target, start = _Widened(target), torch.cat([start, torch.zeros_like(start)], 1)
    direction = randomness.normal(start, generator)
    direction /= vector_norm(direction, dim=1, keepdim=True)
    particle = Particle(start, direction, *target.log_joint(start))
    one = torch.ones_like(start[:, :1])
    tuning = Tuning(0.01 * one, torch.ones_like(start), _LONGEST * one, tolerance)
    particle, tuning = warm_up(target, particle, tuning, -(-warmup // STEPS), generator, advance)

    between = -(-thinning // STEPS)
    kept = start.new_zeros(draws, len(start), size)
    log_density = particle.log_density.new_zeros(draws, len(start))
    error, divergences = particle.log_density.new_zeros(2, len(start))
    now = SimpleNamespace(particle=particle, error=error)
    state = (now, kept, log_density, divergences, generator)
    for t in resuming(range(draws * between), *state, skipped=lambda n: advance(n * STEPS)):
        now.particle, now.error = transition(target, now.particle, now.error, tuning, generator)
        divergences += now.error.isinf()
        if (t + 1) % between == 0:
            kept[t // between] = now.particle.position[:, :size]
            log_density[t // between] = now.particle.log_density
        advance(STEPS)
    return Chains(kept, log_density, tuning.step_size[:, 0], divergences / (draws * between))


@dataclass(frozen=True)
class _Widened:
    """A one-dimensional target, beside an independent standard normal."""

    target: LogDensity

    def gradient(self, states: Tensor, /) -> Tensor:
        return self.log_joint(states)[1]

    def log_joint(self, states: Tensor, /) -> tuple[Tensor, Tensor]:
        value, gradient = self.target.log_joint(states[:, :1])
        return value - 0.5 * states[:, 1].square(), torch.cat([gradient, -states[:, 1:]], 1)
