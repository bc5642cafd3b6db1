"""The one training loop, on a stack of vectors, and the one warm start.

Begin from `starts.initial` or `starts.dispersed`. For the noise given the outputs, see
`hyperparameters.fitted_hyperparameters`.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from itertools import count, takewhile
from types import SimpleNamespace
from typing import Any, Protocol

import torch
from numba.extending import register_jitable
from torch import Tensor, nn

from dubiety.data import Data
from dubiety.errors import NumericalError
from dubiety.inference import starts
from dubiety.model.joint import Model
from dubiety.model.priors.base import NormalDensity
from dubiety.model.priors.hierarchical import GroupDensity
from dubiety.runtime.checkpoints import resuming
from dubiety.runtime.jit import cached, compilable
from dubiety.runtime.progress import Advance

Gradient = Callable[[Tensor, Data, int], Tensor]

_MOMENTUM, _MEMORY, _TINY = 0.9, 0.99, 1e-24
_FEW_ROWS = 1024
WEAKEST_PRIOR, _STAGES = 1 / 1024, 5
# For one fit by autograd: in the units of `Network.work_per_row`, and for each batch of an epoch.
_MOST_WORK, _FEWEST_GRADIENTS = 1.3e11, 4000
_OUTPUT_WORK = 300  # the likelihood's, for one output


@dataclass(frozen=True)
class Plan:
    """How long to train."""

    steps: int
    batch_size: int

    @classmethod
    def for_model(
        cls,
        model: Model,
        effort: float,
        epochs: int | None = None,
        batch_size: int | None = None,
        least: int = 0,
    ) -> "Plan":
        """The user's choices, completed: more rows get more steps, but fewer passes.

        Without `epochs`, there are at least ``least * effort`` steps.
        """
        rows = len(model.data)
        size = min(rows, batch_size or max(128, 64 * round(rows ** (1 / 3) / 5)))
        per_epoch = math.ceil(rows / size)
        steps = math.ceil(effort * max(least, 400 * per_epoch**0.75))
        return cls(epochs * per_epoch if epochs else steps, size)

    def __str__(self) -> str:
        return f"{self.steps:,} Adam steps on batches of {self.batch_size:,} rows"


class Rule(Protocol):
    """An optimiser. `resumable` names the attributes that it changes, for a checkpoint."""

    resumable: tuple[str, ...]

    def update(self, position: Tensor, gradient: Tensor, step: int, share: float) -> None:
        """Move `position` uphill in place, at this `share` of the full rate. Steps count from 1."""


class Adam:
    """Kingma and Ba (2015), for positions like `start`, with one of `rates` for each column."""

    resumable: tuple[str, ...] = ("mean", "square")

    def __init__(self, start: Tensor, rates: Tensor) -> None:
        self.mean, self.square, self.rates = torch.zeros_like(start), torch.zeros_like(start), rates

    def update(self, position: Tensor, gradient: Tensor, step: int, share: float) -> None:
        debias = (1 - _MEMORY**step) ** 0.5 / (1 - _MOMENTUM**step)
        _adam(position, gradient, self.mean, self.square, self.rates, debias * share)


@dataclass
class Plateau:
    """Training has converged when `patience` checks in a row gain less than `tolerance`.

    A check calls ``score(position)``, `every` so many steps, but only `after` so many.
    """

    score: Callable[[Tensor], float]
    every: int
    tolerance: float
    patience: int = 3
    after: int = 0

    def __post_init__(self) -> None:
        self.record = SimpleNamespace(best=-math.inf, failures=0)

    def is_reached(self, position: Tensor, step: int) -> bool:
        record = self.record
        if step > self.after and step % self.every == 0:
            if (found := self.score(position)) > record.best + self.tolerance:
                record.best, record.failures = found, 0
            else:
                record.failures += 1
        return bool(record.failures >= self.patience)


def ascend(
    model: Model,
    gradient: Gradient,
    start: Tensor,
    rates: Tensor | Rule,
    plan: Plan,
    generator: torch.Generator,
    advance: Advance,
    memory: Any = None,
    until: Plateau | None = None,
) -> Tensor:
    """Climb ``gradient(position, batch, step)`` from `start`, by Adam at `rates` or by a `Rule`.

    The rates fall linearly to zero over the second half. If `until` is reached sooner, they fall
    over half as many steps as have been taken. A network that is not pretrained learns its
    BatchNorm statistics meanwhile, one set for each row of `start`. `memory` is whatever
    `gradient` changes, for a checkpoint.
    """
    position, rule = start.clone(), Adam(start, rates) if isinstance(rates, Tensor) else rates
    batches, end = model.data.batches(plan.batch_size, generator), SimpleNamespace(step=plan.steps)
    data, reference, end.slope = model.data, model.network.reference, 2.0
    with nullcontext() if model.pretrained else _learning_statistics(model, len(start)):
        record = until.record if until else None
        state = (position, rule, end, record, batches, generator, memory, *reference.running)
        steps = takewhile(lambda step: step <= end.step, count(1))
        for step in resuming(steps, *state, skipped=advance):
            g = data.pooled(gradient(position, next(batches), step - 1))
            share = min(1, step / 10, end.slope * (end.step + 1 - step) / end.step)
            rule.update(position, g, step, share)
            advance(1)
            watching = until and end.step == plan.steps and 3 * step < 2 * plan.steps
            if until and watching and until.is_reached(position, step):
                end.step, end.slope = step + step // 2, 3.0 * share
    advance(plan.steps - end.step)
    if data.ranks.size > 1:  # each has seen other rows, and may have drawn more noise for them
        generator.set_state(data.ranks.first(generator.get_state()))
        for stack in () if model.pretrained else reference.statistics.values():
            stack.copy_(data.pooled(stack))
    if not position.isfinite().all():
        raise NumericalError(
            "Training left the finite numbers. Check that the network gives finite outputs for "
            "X, and that X and y are not huge for its precision."
        )
    return position


@contextmanager
def _learning_statistics(model: Model, stack: int) -> Iterator[None]:
    """A block in which BatchNorm learns. Each state goes on from its own statistics, if any."""
    reference = model.network.reference
    before = {name: old for name, old in reference.statistics.items() if len(old) == stack}
    with reference.estimating_statistics(stack):
        for name, old in before.items():
            reference.statistics[name].copy_(old)
        yield


def converged(model: Model, plan: Plan) -> Plateau | None:
    """A stop for when the log joint no longer rises, if the rows are few enough to tell."""
    if len(model.data) > _FEW_ROWS or not isinstance(model.data, Data):
        return None
    if model.network.reference.norms and not model.pretrained:  # a check would move the statistics
        return None

    def score(states: Tensor) -> float:
        return float(model.log_joint(states)[0].mean())

    return Plateau(score, max(20, plan.steps // 25), tolerance=0.01)


def affordable_steps(model: Model, effort: float, stack: int, batch_size: int) -> float:
    """The most steps that a default length may give each of a `stack` of states.

    The usual lengths suit the dense kernel. A pass by autograd can cost a hundred times as much.
    The limit depends on sizes alone, so that a seed still fixes the result.
    """
    network = model.network
    if network.is_compiled:
        return math.inf
    work = batch_size * (network.work_per_row + _OUTPUT_WORK * math.prod(network.output_shape))
    if any(isinstance(layer, nn.RNNBase) for layer in network.reference.module.modules()):
        work = 6 * work + 10_000_000  # the trace does not see the steps within such a layer
    least = _FEWEST_GRADIENTS * math.ceil(len(model.data) / batch_size) ** 0.75
    return effort * max(least, _MOST_WORK / work) / stack


def of_joint(model: Model) -> Gradient:
    """The gradient of the log joint, as `ascend` takes it."""
    return lambda position, batch, _: model.gradient(position, batch)


def _moments(g: Any, mean: Any, square: Any, fast: Any, slow: Any, tiny: Any) -> tuple[Any, Any]:
    """The running moments, for numbers or tensors. `tiny` keeps idle ones clear of denormals."""
    return mean + fast * (g - mean + tiny), square + slow * (g * g - square + tiny)


register_jitable(_moments)


def _adam(x: Tensor, g: Tensor, mean: Tensor, square: Tensor, rates: Tensor, size: float) -> None:
    if compilable(x):  # one pass over memory, where torch makes a dozen
        x_, g_, m, v, r = [t.detach().numpy() for t in (x, g.contiguous(), mean, square, rates)]
        _adam_compiled(x_, g_, m, v, r, size)
        return
    mean[:], square[:] = _moments(g, mean, square, 1 - _MOMENTUM, 1 - _MEMORY, _TINY)
    x.addcmul_(mean / square.sqrt(), rates, value=size)


@cached(fastmath={"contract", "nsz"}, error_model="numpy")
def _adam_compiled(x: Any, g: Any, mean: Any, square: Any, rates: Any, size: float) -> None:
    real = x.dtype.type
    constants = (real(1 - _MOMENTUM), real(1 - _MEMORY), real(_TINY))
    for s in range(len(x)):
        for i in range(len(rates)):
            m, v = _moments(g[s, i], mean[s, i], square[s, i], *constants)
            mean[s, i], square[s, i] = m, v
            x[s, i] += real(size) * rates[i] * m / math.sqrt(v)


def rates_for(model: Model, states: Tensor) -> Tensor:
    """A step size for each entry of a state, in proportion to its natural scale."""
    rates = torch.full_like(states[0], 0.02)
    for slot in model.network.layout:
        rates[slot.span] = min(0.02, 0.14 / slot.fan_in**0.5, 1.0 / slot.fan_in)
    return rates


def prior_weight(model: Model) -> float:
    """Below 1 where rows are so few that the automatic prior would flatten a network."""
    return min(1.0, len(model.data) / 1000)


def optimisable(model: Model, *, varying_noise: bool = False) -> Model:
    """The model to optimise: with fixed prior scales, and by default a constant noise level."""
    likelihood = model.likelihood if varying_noise else model.likelihood.for_warm_start()
    return replace(model.using(likelihood=likelihood), prior=model.prior.for_warm_start())


def warm_start(
    model: Model,
    states: Tensor,
    plan: Plan,
    generator: torch.Generator,
    advance: Advance,
    *,
    varying_noise: bool = False,
) -> Tensor:
    """Move `states` to near modes of the log joint. Pretrained weights are at one already.

    Noise is constant across inputs: throughout, or with `varying_noise` for the first half.

    A normal prior can pull a deep network to zero before it has learned anything, and zero is a
    mode. So its weight starts small, and rises geometrically over the first half.
    """
    if model.pretrained:
        advance(plan.steps)
        return states
    first, rates = optimisable(model), rates_for(model, states)
    varying_noise = varying_noise and model.likelihood.varies
    if varying_noise:
        plan = replace(plan, steps=-(-plan.steps // 2))
    stages = [first]
    if isinstance(first.prior, NormalDensity):
        # Classes have no noise level to shrink, so on few rows the automatic prior stays weak.
        weak = model.likelihood.has_classes and isinstance(model.prior, GroupDensity)
        last = prior_weight(model) if weak else 1.0
        weights = [last * WEAKEST_PRIOR ** (1 - stage / _STAGES) for stage in range(_STAGES + 1)]
        precisions = (first.prior.precision * weight for weight in weights)
        stages = [replace(first, prior=NormalDensity(precision)) for precision in precisions]

    def gradient(position: Tensor, batch: Data, step: int) -> Tensor:
        stage = min(len(stages) - 1, 2 * _STAGES * step // plan.steps)
        return stages[stage].gradient(position, batch)

    states = ascend(first, gradient, states, rates, plan, generator, advance)
    if not varying_noise:
        return states
    free = optimisable(model, varying_noise=True)
    return ascend(free, of_joint(free), states, rates / 2, plan, generator, advance)


def find_mode(model: Model, plan: Plan, generator: torch.Generator, advance: Advance) -> Tensor:
    """`warm_start`, for one state ``(1, D + H)``."""
    start = starts.initial(model, 1, generator)
    return warm_start(model, start, plan, generator, advance, varying_noise=True)
