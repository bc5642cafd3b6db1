"""Microcanonical Langevin Monte Carlo (Robnik, De Luca, Silverstein and Seljak 2023).

A particle moves at unit speed, and the gradient only turns it:

    dx/dt = u,    du/dt = (I - u u') grad log p(x) / (D - 1).

With the direction partly randomised now and then, its positions follow ``p``. There is no
accept step; the bias is held down by keeping the energy error small.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import vecdot, vector_norm

from dubiety import randomness
from dubiety.mcmc.target import Chains, Target
from dubiety.progress import Advance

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


def _turn(direction: Tensor, force: Tensor, time: Tensor) -> tuple[Tensor, Tensor]:
    """The exact flow of the direction for ``time * (D - 1)``, and its growth of the momentum."""
    strength = vector_norm(force, dim=1, keepdim=True).clamp_(min=1e-30)
    cosine = vecdot(direction, force).unsqueeze_(1).div_(strength)
    angle = strength * time
    sinh, cosh = angle.sinh(), angle.cosh()
    growth = torch.addcmul(cosh, cosine, sinh)
    push = sinh.addcmul_(cosine, cosh).sub_(cosine).div_(strength)
    return torch.addcmul(direction, force, push).div_(growth), growth


def trajectory(
    target: Target, start: Particle, step_size: Tensor, scale: Tensor, steps: int = STEPS
) -> tuple[Particle, Tensor]:
    """Take isokinetic leapfrog steps; return the end, and the error in energy ``(C,)``."""
    freedom = start.position.shape[1] - 1
    stride, time = step_size * scale, step_size / freedom
    direction, growth = _turn(start.direction, start.gradient * scale, time / 2)
    position, growths = torch.addcmul(start.position, stride, direction), [growth]
    for _ in range(steps - 1):
        direction, growth = _turn(direction, target.gradient(position).mul_(scale), time)
        position = torch.addcmul(position, stride, direction)
        growths.append(growth)
    log_density, gradient = target.log_joint(position)
    direction, growth = _turn(direction, gradient * scale, time / 2)
    kinetic = freedom * torch.cat([*growths, growth], 1).double().log().sum(1)
    end = Particle(position, direction, log_density, gradient)
    return end, kinetic - (log_density - start.log_density)


def transition(
    target: Target, particle: Particle, error: Tensor, tuning: Tuning, generator: torch.Generator
) -> tuple[Particle, Tensor]:
    """A trajectory and a partial refreshment.

    `error` goes in and comes out: the last squared energy error relative to the tolerance, which
    is infinite if the trajectory diverged. Such a chain stays where it was, turns back, and takes
    one trajectory of short steps, without which it could stick in a tight spot.
    """
    size = particle.position.shape[1]
    step_size = tuning.step_size.where(error.isfinite()[:, None], tuning.step_size / 4)
    end, error = trajectory(target, particle, step_size, tuning.scale)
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
    target: Target,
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
    error = torch.zeros_like(particle.log_density)
    for t in range(trajectories):
        particle, error = transition(target, particle, error, tuning, generator)
        done = t / trajectories
        gain = max(0.3 * (1 - 4 * done), 0.1 * (1.2 - done))
        surprise = (1 - error).clamp(min=-5).to(curvature)[:, None]
        tuning = replace(tuning, step_size=tuning.step_size * (gain * surprise).exp())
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
        advance(STEPS)
    # On a network the tuned step sits at the edge of stability, where a frozen one cannot stay.
    return particle, replace(tuning, step_size=0.6 * tuning.step_size)


def sample(
    target: Target,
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
    kept = start.new_empty(draws, len(start), size)
    log_density = particle.log_density.new_empty(draws, len(start))
    error, divergences = particle.log_density.new_zeros(2, len(start))
    for draw in range(draws):
        for _ in range(between):
            particle, error = transition(target, particle, error, tuning, generator)
            divergences += error.isinf()
            advance(STEPS)
        kept[draw], log_density[draw] = particle.position[:, :size], particle.log_density
    return Chains(kept, log_density, tuning.step_size[:, 0], divergences / (draws * between))


@dataclass(frozen=True)
class _Widened:
    """A one-dimensional target, beside an independent standard normal."""

    target: Target

    def gradient(self, states: Tensor, /) -> Tensor:
        return self.log_joint(states)[1]

    def log_joint(self, states: Tensor, /) -> tuple[Tensor, Tensor]:
        value, gradient = self.target.log_joint(states[:, :1])
        return value - 0.5 * states[:, 1].square(), torch.cat([gradient, -states[:, 1:]], 1)
