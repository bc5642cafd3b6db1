"""The one training loop: Adam, on a stack of vectors."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from numba.extending import register_jitable
from torch import Tensor

from dubiety.data import Data
from dubiety.errors import NumericalError
from dubiety.model.joint import Model
from dubiety.model.likelihoods import Continuous
from dubiety.model.priors.base import NormalDensity
from dubiety.runtime.checkpoints import resuming
from dubiety.runtime.jit import cached, compilable
from dubiety.runtime.progress import Advance

Gradient = Callable[[Tensor, Data, int], Tensor]

_MOMENTUM, _MEMORY, _TINY = 0.9, 0.99, 1e-24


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


def ascend(
    model: Model,
    gradient: Gradient,
    start: Tensor,
    rates: Tensor,
    plan: Plan,
    generator: torch.Generator,
    advance: Advance,
    memory: Any = None,
) -> Tensor:
    """Climb ``gradient(position, batch, step)`` from `start` with Adam (Kingma and Ba 2015).

    The `rates` fall linearly to zero over the second half. A network that is not pretrained
    learns its BatchNorm statistics meanwhile, one set for each row of `start`. `memory` is
    whatever `gradient` changes, for a checkpoint.
    """
    position, mean, square = start.clone(), torch.zeros_like(start), torch.zeros_like(start)
    steps, batches = plan.steps, model.data.batches(plan.batch_size, generator)
    data, reference = model.data, model.network.reference
    with nullcontext() if model.pretrained else reference.estimating_statistics(len(start)):
        state = (position, mean, square, batches, generator, memory, *reference.running)
        for step in resuming(range(1, steps + 1), *state, skipped=advance):
            g = data.pooled(gradient(position, next(batches), step - 1))
            debias = (1 - _MEMORY**step) ** 0.5 / (1 - _MOMENTUM**step)
            schedule = min(1, step / 10, 2 * (steps + 1 - step) / steps)
            _adam(position, g, mean, square, rates, debias * schedule)
            advance(1)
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


def train(
    model: Model, states: Tensor, plan: Plan, generator: torch.Generator, advance: Advance
) -> Tensor:
    """Climb the log joint of a steady model, from random `states`.

    With few rows, a normal prior would pull a deep network to zero before it had learned
    anything, and zero is a mode. So the prior is faint for the first third of the steps.
    """
    faint = model
    if isinstance(model.prior, NormalDensity) and model.prior_weight < 1:
        precision = model.prior.precision * model.prior_weight**2
        faint = replace(model, prior=NormalDensity(precision))

    def gradient(position: Tensor, batch: Data, step: int) -> Tensor:
        return (faint if 3 * step < plan.steps else model).gradient(position, batch)

    return ascend(model, gradient, states, rates_for(model, states), plan, generator, advance)


def find_mode(model: Model, plan: Plan, generator: torch.Generator, advance: Advance) -> Tensor:
    """A state ``(1, D + H)`` at a mode of the log joint.

    Noise is held constant across inputs for the first half. Pretrained weights are a mode already.
    """
    states = model.start(1, generator)
    if model.pretrained:
        advance(plan.steps)
        return _with_fitted_hyperparameters(model, states, generator)
    if not (isinstance(model.likelihood, Continuous) and model.likelihood.varies):
        return train(model.for_warm_start(), states, plan, generator, advance)
    half, varying = replace(plan, steps=-(-plan.steps // 2)), model.for_warm_start(noise=False)
    states = train(model.for_warm_start(), states, half, generator, advance)
    return ascend(
        varying, of_joint(varying), states, rates_for(model, states), half, generator, advance
    )


def _with_fitted_hyperparameters(
    model: Model, states: Tensor, generator: torch.Generator
) -> Tensor:
    """`states`, which share their weights, with the hyperparameters moved to their mode."""
    likelihood, h = model.likelihood, states[:1, model.network.size :]
    if h.numel():
        sample = model.data.spread(16_384)
        f, factor = model.network.forward_all(states[:1], sample.x), len(model.data) / len(sample)

        def gradient(h: Tensor, *_: Any) -> Tensor:
            return factor * likelihood.gradient(f, sample.y, h)[1] + likelihood.prior_gradient(h)

        plan, rates = Plan(200, len(sample)), torch.full_like(h[0], 0.05)
        small = replace(model, data=sample)
        fitted = ascend(small, gradient, h.contiguous(), rates, plan, generator, lambda _: None)
        states[:, model.network.size :] = fitted
    return states
