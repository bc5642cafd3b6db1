"""What the variational methods choose for themselves: length, draws, step sizes, temperature."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from dubiety.errors import require_count, require_positive
from dubiety.inference import training
from dubiety.model.joint import Model
from dubiety.model.likelihoods import Continuous, Likelihood
from dubiety.variational.objectives import Tempered, Tilted

# Each independent source of noise costs up to half a nat of fit, so many of them drown the data.
# Tempering holds their cost to that of so many sources for each row or, where the means are free
# to make room for the noise, of so many in all.
_SOURCES_PER_ROW, _SOURCES = 0.2, 10_000
# So few rows cannot pay for a path through a network with so many weights for each of them, and
# the plain bound prefers a constant. Too cold, and a network threads them all and finds no noise.
_FEW_ROWS, _MANY_WEIGHTS, _COLDEST_FOR_NOISE = 250, 5, 0.35


def stacks_cheaply(model: Model) -> bool:
    """Whether several draws cost little more than one."""
    return model.network.path == "dense kernel"


def noise_allowance(model: Model, sources: int) -> float:
    """The share of the noise of so many independent `sources` that a fitted network can bear."""
    return min(1, _SOURCES_PER_ROW * len(model.data) / sources)


def temperature_for(model: Model) -> float:
    """The weight of the divergence from the prior."""
    rows, size = len(model.data), model.network.size
    if model.pretrained:
        return noise_allowance(model, size)
    coldest = _COLDEST_FOR_NOISE if isinstance(model.likelihood, Continuous) else 0
    if_few = max(rows / _FEW_ROWS, _MANY_WEIGHTS * rows / size, coldest)
    return min(1, if_few, max(noise_allowance(model, size), _SOURCES / size))


def magnitudes(model: Model, state: Tensor) -> Tensor:
    """A typical size for each entry of a `state`: its tensor's root mean square."""
    sizes = torch.ones_like(state)
    for slot in model.network.layout:
        size = float(state[slot.span].square().mean().sqrt())
        sizes[slot.span] = size or 0.1 / math.sqrt(slot.fan_in)
    return sizes


@dataclass(frozen=True)
class TrainingPlan:
    """One run of training. A positive `alpha` tilts its data term."""

    plan: training.Plan
    draws: int  # in each step
    temperature: float
    steady_steps: int  # for which the prior keeps its first scales, and the noise is level
    alpha: float = 0.0

    @classmethod
    def for_model(
        cls,
        model: Model,
        effort: float,
        epochs: int | None,
        batch_size: int | None,
        samples: int | None = None,
        temperature: float | None = None,
    ) -> "TrainingPlan":
        """The user's choices, completed."""
        size, cheap = model.network.size, stacks_cheaply(model)
        if batch_size is None and (len(model.data) <= 256 or (cheap and len(model.data) < 10_000)):
            batch_size = 256  # such a step's time is nearly all overhead
        if model.pretrained:
            plan = training.Plan.for_model(model, effort / 8, epochs, batch_size, 8000)
        else:  # scales settle more slowly than a mode does
            plan = training.Plan.for_model(model, effort, epochs, batch_size, 1500)
        draws = 2 * min(4, math.ceil(4e5 / (size * plan.batch_size))) if cheap else 1
        steady = 0 if model.pretrained else plan.steps // 5
        return cls(plan, samples or draws, temperature or temperature_for(model), steady)

    def rates(self, model: Model, state: Tensor) -> Tensor:
        """Step sizes for a state's entries. Trained weights move gently, the more so if many."""
        rates, size = training.rates_for(model, state[None]), model.network.size
        if model.pretrained:
            gentle = 2e-3 * noise_allowance(model, size) * magnitudes(model, state)
            rates[:size] = rates.minimum(gentle)[:size]
        return rates

    def objective(self, model: Model, *, early: bool = False) -> Model:
        """`model` with the data term that is climbed; in the steady steps if `early`."""
        # On few rows, the prior would flatten a network before it had learned anything.
        temperature = self.temperature * (min(1, len(model.data) / _FEW_ROWS) if early else 1)
        likelihood: Likelihood = model.likelihood
        if self.alpha:
            likelihood = Tilted(likelihood, self.alpha)
        return model.using(likelihood=Tempered(likelihood, temperature))

    def notes(self) -> dict[str, str]:
        notes = {"training": str(self.plan)}
        if self.temperature != 1:
            notes["temperature"] = (
                f"{self.temperature:.2g}, the weight of the prior against the data"
            )
        return notes


@dataclass(frozen=True, kw_only=True)
class Training:
    """The options that the methods with a normal family share. `VI` describes them."""

    epochs: int | None = None
    batch_size: int | None = None
    samples: int | None = None
    temperature: float | None = None

    def check(self) -> None:
        if self.samples is not None:
            require_count("samples", self.samples)
        if self.temperature is not None:
            require_positive("temperature", self.temperature)

    def schedule(self, model: Model, effort: float) -> TrainingPlan:
        options = (self.epochs, self.batch_size, self.samples, self.temperature)
        return TrainingPlan.for_model(model, effort, *options)
