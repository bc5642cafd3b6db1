"""What the variational methods choose for themselves: length, draws and step sizes."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any, Literal, Protocol, TypeVar

import torch
from torch import Tensor

from dubiety.errors import require_count, require_positive
from dubiety.inference import starts, training
from dubiety.inference.posterior import Posterior
from dubiety.model.joint import Model
from dubiety.runtime.progress import Advance
from dubiety.variational.objectives import Tempered

State = TypeVar("State")
# A retrial is a trial after one that overfitted badly.
Role = Literal["first", "trial", "retrial", "last"]

# The first stage is checked this many times, and has converged when it stops gaining so many nats
# on a row.
_CHECKS, _TOLERANCE = 15, 0.002
# With fewer rows, those held out cannot find the temperature between a deep network's collapse
# and its overfitting.
FEW_ROWS = 100
# The most networks that the first stage trains, and the weights times rows that a step may cost.
_MOST_STARTS, _STEP_WORK = 8, 1e6


def is_linear(model: Model) -> bool:
    """Whether the outputs are linear in the weights, so that no unit can be pruned away."""
    layers = model.network.structure.dense
    return len(layers) == 1 and layers[0].activation is None


def magnitudes(model: Model, state: Tensor) -> Tensor:
    """A typical size for each entry of a `state`: its tensor's root mean square."""
    sizes = torch.ones_like(state)
    for slot in model.network.layout:
        size = float(state[slot.span].square().mean().sqrt())
        sizes[slot.span] = size or 0.1 / math.sqrt(slot.fan_in)
    return sizes


def rates_for(model: Model, state: Tensor) -> Tensor:
    """Step sizes for a state's entries. Trained weights move gently, the more so if many."""
    rates, size = training.rates_for(model, state[None]), model.network.size
    if model.pretrained:
        gentle = 2e-3 * min(1, 0.2 * len(model.data) / size) * magnitudes(model, state)
        rates[:size] = rates.minimum(gentle)[:size]
    return rates


@dataclass(frozen=True)
class Schedule:
    """A whole run. Its `temperature` is `None` if that is to be chosen."""

    plan: training.Plan
    draws: int  # in each step
    temperature: float | None
    stops_early: bool
    warmth: float = 1.0  # multiplies the temperatures that are tried

    def part(self, share: float) -> "Schedule":
        steps = max(1, round(share * self.plan.steps))
        return replace(self, plan=replace(self.plan, steps=steps))


@dataclass(frozen=True)
class Stage:
    """A part of a run, at one temperature, whose step sizes fall to zero."""

    model: Model
    temperature: float
    schedule: Schedule
    generator: torch.Generator
    advance: Advance
    role: Role
    taken: SimpleNamespace = field(default_factory=lambda: SimpleNamespace(steps=0))

    @property
    def plan(self) -> training.Plan:
        return self.schedule.plan

    @property
    def is_warm_start(self) -> bool:
        """Whether the weights are still random, so that prior scales and noise must hold still."""
        return self.role == "first" and not self.model.pretrained

    def tempered(self, model: Model) -> Model:
        return model.using(likelihood=Tempered(model.likelihood, self.temperature))

    @property
    def starts(self) -> int:
        """How many random starts to train at once.

        A small network often ends in a local optimum, and on the dense kernel several cost little
        more than one.
        """
        network = self.model.network
        if not (self.is_warm_start and network.is_compiled) or is_linear(self.model):
            return 1
        affordable = int(_STEP_WORK / (network.size * self.plan.batch_size))
        return max(1, min(_MOST_STARTS, affordable))

    def best_mode(self, state: Tensor) -> Tensor:
        """The best point estimate from so many `starts`, of which `state` is one."""
        states = starts.initial(self.model, self.starts, self.generator)
        states[0] = state
        gradient = training.of_joint(self.tempered(training.optimisable(self.model)))
        states = self.ascend(gradient, states, rates_for(self.model, state), len(state))
        return states[self.model.data.ranks.first(int(self._fits(len(state))(states).argmax()))]

    def ascend(
        self,
        gradient: training.Gradient,
        start: Tensor,
        rule: Tensor | training.Rule,
        width: int,
        memory: Any = None,
        *,
        statistics: bool = True,
    ) -> Tensor:
        """`training.ascend`, for a position or a stack, whose first `width` entries are a state.

        Without `statistics`, BatchNorm keeps those that it has.
        """
        model, plan = self.model, self.plan

        def counted(position: Tensor, batch: Any, step: int) -> Tensor:
            self.taken.steps = step + 1
            return gradient(position, batch, step)

        until = self._plateau(width) if self.is_warm_start and self.schedule.stops_early else None
        model = model if statistics else replace(model, pretrained=True)
        settings = (plan, self.generator, self.advance, (memory, self.taken), until)
        end = training.ascend(model, counted, torch.atleast_2d(start), rule, *settings)
        return end.view_as(start)

    def _plateau(self, width: int) -> training.Plateau:
        fits, ranks = self._fits(width), self.model.data.ranks

        def score(positions: Tensor) -> float:
            return ranks.first(float(fits(positions).mean()))

        return training.Plateau(score, max(20, self.plan.steps // _CHECKS), _TOLERANCE)

    def _fits(self, width: int) -> Callable[[Tensor], Tensor]:
        """A function that gives each position's mean log likelihood, on some training rows."""
        model = training.optimisable(self.model)
        rows, size = model.data.spread(2 * self.plan.batch_size), model.network.size

        def fits(positions: Tensor) -> Tensor:
            f = model.network.forward_all(positions[:, :size], rows.x)
            return model.log_likelihood(f, positions[:, size:width], rows) / model.total_weight

        return fits


class Learner(Protocol[State]):
    """A method that can go on training at another temperature, and on other rows."""

    def start(self, model: Model) -> State: ...

    def train(self, state: State, stage: Stage) -> State:
        """A new state; `state` is left as it was."""

    def posterior(self, model: Model, state: State, draws: int) -> Posterior: ...


@dataclass(frozen=True, kw_only=True)
class Training:
    """The options that the methods trained by gradients share."""

    epochs: int | None = None
    batch_size: int | None = None
    samples: int | None = None
    temperature: float | None = None

    def check(self) -> None:
        if self.samples is not None:
            require_count("samples", self.samples)
        if self.temperature is not None:
            require_positive("temperature", self.temperature)

    def most_hidden_layers(self, rows: int) -> int | None:
        return 1 if rows < FEW_ROWS else None

    def schedule(self, model: Model, effort: float) -> Schedule:
        """The user's choices, completed."""
        rows, compiled, batch_size = len(model.data), model.network.is_compiled, self.batch_size
        if batch_size is None and (rows <= 256 or (compiled and rows < 10_000)):
            batch_size = 256  # such a step's time is nearly all overhead
        if model.pretrained:
            effort, least = effort / 8, 8000
        else:  # scales settle more slowly than a mode does
            least = 5000 if compiled else 1500
        plan = training.Plan.for_model(model, effort, self.epochs, batch_size, least)
        pairs = min(4, math.ceil(4e5 / (model.network.size * plan.batch_size)))
        draws = self.samples or (2 * pairs if compiled else 1)
        return Schedule(plan, draws, self.temperature, stops_early=self.epochs is None)
