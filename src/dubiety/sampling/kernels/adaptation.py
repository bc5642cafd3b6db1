"""Running a Hamiltonian kernel: tune the step size and the metric, freeze them, and draw."""

import math
from types import SimpleNamespace

import torch
from torch import Tensor

from dubiety.errors import NumericalError
from dubiety.runtime import randomness
from dubiety.runtime.checkpoints import resuming
from dubiety.runtime.progress import Advance
from dubiety.sampling.kernels import metric as metrics
from dubiety.sampling.kernels.density import Chains, LogDensity
from dubiety.sampling.kernels.hamiltonian import Point, Transition, energy, leapfrog
from dubiety.sampling.kernels.metric import Metric, Spread

_SHORTEST_WINDOW = 8
_MOST_OBSERVED = 500  # states of a window that go into its metric


def windows(warmup: int) -> list[int]:
    """Lengths of the stretches of a warm-up: they double, and a last quarter follows."""
    lengths, left = [warmup // 4], warmup - warmup // 4
    while left >= 2 * _SHORTEST_WINDOW and len(lengths) < 7:
        lengths.append(left - left // 2)
        left //= 2
    return [length for length in (left, *lengths[::-1]) if length]


def first_step_size(
    target: LogDensity, point: Point, metric: Metric, guess: Tensor, generator: torch.Generator
) -> Tensor:
    """A step size ``(C,)`` near where one leapfrog step's error in energy reaches a half."""
    momentum = randomness.normal(point.position, generator)
    before = energy(point, momentum)

    def too_long(size: Tensor) -> Tensor:
        after = energy(*leapfrog(target, point, momentum, metric.scaled(size), 1))
        return (after - before).abs() > 0.5

    size, shrinking = guess, too_long(guess)
    searching = torch.ones_like(shrinking)
    for _ in range(30):
        trial = (size / 3).where(shrinking, size * 3)
        failed = too_long(trial)
        size = trial.where(searching & (shrinking | ~failed), size)
        searching &= failed == shrinking
        if not searching.any():
            break
    return size


def warm_up(
    kernel: Transition,
    target: LogDensity,
    point: Point,
    warmup: int,
    generator: torch.Generator,
    advance: Advance,
) -> tuple[Point, Metric, Tensor]:
    """The last point, the metric and the step sizes.

    Each window but the last ends with a new metric. Within one, the log step size seeks the
    kernel's acceptance by stochastic approximation, and its second half is averaged.
    """
    metric, size = Metric(torch.ones_like(point.position)), torch.ones_like(point.position[:, 0])
    lengths, now = windows(warmup), SimpleNamespace(point=point, metric=metric, size=size)

    def skipped(count: int) -> None:
        advance(sum(lengths[:count]))

    for window, length in resuming(enumerate(lengths), now, kernel, generator, skipped=skipped):
        log_size = first_step_size(target, now.point, now.metric, now.size, generator).log()
        mean, stride = log_size.clone(), math.ceil(length / _MOST_OBSERVED)
        positions, gradients = Spread(now.point.position), Spread(now.point.gradient)
        state = (now, kernel, generator, log_size, mean, positions, gradients)
        for t in resuming(range(length), *state, skipped=advance):
            step = now.metric.scaled(log_size.exp())
            now.point, record = kernel(target, now.point, step, generator, True)
            log_size.add_(record.acceptance - kernel.acceptance, alpha=2.5 / (t + 2) ** 0.6)
            mean.lerp_(log_size, 1 / max(1, t + 1 - length // 2))
            if t % stride == 0:
                positions.add(now.point.position)
                gradients.add(now.point.gradient)
            advance(1)
        now.size = mean.exp()
        if window < len(lengths) - 1 and length >= _SHORTEST_WINDOW:
            now.metric = metrics.matched(positions, gradients, now.metric)
    return now.point, now.metric, now.size


def sample(
    kernel: Transition,
    target: LogDensity,
    start: Tensor,
    *,
    warmup: int,
    draws: int,
    thinning: int,
    generator: torch.Generator,
    advance: Advance,
) -> Chains:
    """Tune for `warmup` transitions, then keep a draw every `thinning`."""
    point = Point(start, *target.log_joint(start))
    if not (point.log_density.isfinite().all() and point.gradient.isfinite().all()):
        raise NumericalError(
            "The log joint or its gradient is not finite where the chains start. Check that X "
            "and y are not huge for the network's precision, and that the priors allow the data."
        )
    point, metric, size = warm_up(kernel, target, point, warmup, generator, advance)
    step, kept = metric.scaled(size), start.new_zeros(draws, *start.shape)
    log_density = point.log_density.new_zeros(draws, len(start))
    accepted, diverged = log_density.new_zeros(2, len(start))
    now = SimpleNamespace(point=point, steps=0)
    state = (now, kept, log_density, accepted, diverged, generator)
    for draw in resuming(range(draws), *state, skipped=lambda n: advance(n * thinning)):
        for _ in range(thinning):
            now.point, record = kernel(target, now.point, step, generator, False)
            accepted += record.acceptance
            diverged += record.divergent
            now.steps += record.steps
        kept[draw], log_density[draw] = now.point.position, now.point.log_density
        advance(thinning)
    count = draws * thinning
    return Chains(kept, log_density, size, diverged / count, accepted / count, now.steps / draws)
