"""Maximising the evidence lower bound, for any family, prior and objective."""

import math
from dataclasses import dataclass, replace
from itertools import islice
from types import SimpleNamespace

import torch
from torch import Tensor

from dubiety.data import Data
from dubiety.inference import training
from dubiety.model.joint import Model
from dubiety.model.priors.base import Density, NormalDensity
from dubiety.model.priors.hierarchical import GroupDensity
from dubiety.model.priors.scale_mixture import MixtureDensity
from dubiety.runtime.progress import Progress
from dubiety.variational.covariances import Covariance
from dubiety.variational.normal import VariationalNormal
from dubiety.variational.schedule import TrainingPlan, magnitudes, stacks_cheaply

# Steps between updates of a learned prior.
_REFRESH = 20
# Scales start at this share of their tensor's size, and their logs move by this much a step.
_FIRST_SCALE, _SCALE_RATE = 0.02, 0.03
# Only a flat prior lets a scale grow this far, on a weight that has no effect.
_LARGEST_LOG_SCALE = 15.0


class _NoPrior:
    def log_prob(self, weights: Tensor) -> Tensor:
        return weights.new_zeros(len(weights), dtype=torch.float64)

    def add_gradient(self, weights: Tensor, total: Tensor) -> None:
        pass

    def for_warm_start(self) -> Density:
        return self


@dataclass(frozen=True)
class Solution:
    """A distribution over states, and the weights' prior as it was last learned."""

    q: VariationalNormal
    prior: Density


def maximise(
    model: Model,
    family: Covariance,
    start: Tensor,
    schedule: TrainingPlan,
    generator: torch.Generator,
    progress: Progress,
) -> Solution:
    """Climb the bound from a narrow normal about the state `start`.

    A learned prior is updated in closed form between gradient steps.
    """
    extra, extra_rate = family.correlations(start, generator)
    position = torch.cat([start, (_FIRST_SCALE * magnitudes(model, start)).log(), extra])[None]
    rates = torch.full_like(position[0], extra_rate)
    rates[: len(start)], rates[len(start) : 2 * len(start)] = (
        schedule.rates(model, start),
        _SCALE_RATE,
    )
    bare, steady = replace(model, prior=_NoPrior()), model.prior.for_warm_start()
    early, late = schedule.objective(bare.for_warm_start(), early=True), schedule.objective(bare)
    first = steady if isinstance(model.prior, GroupDensity) else model.prior
    memory = SimpleNamespace(prior=first, family=family, likelihood=model.likelihood)

    def gradient(positions: Tensor, batch: Data, step: int) -> Tensor:
        step, position = step - schedule.steady_steps, positions[0]
        if step >= 0:  # a batch's own statistics would hide noise that predictions then meet
            model.network.reference.freeze_statistics()
        if step % _REFRESH == 0:
            position[len(start) : 2 * len(start)].clamp_(max=_LARGEST_LOG_SCALE)
            if step >= 0:
                memory.prior = _learned(model, memory.prior, family.at(position), generator)
        if step < 0:
            return family.gradient(early, steady, position, batch)[None]
        return family.gradient(late, memory.prior, position, batch)[None]

    with progress("Training", schedule.plan.steps) as advance:
        position = training.ascend(
            model, gradient, position, rates, schedule.plan, generator, advance, memory
        )
    q = family.at(position[0])
    prior = memory.prior
    if isinstance(prior, MixtureDensity):  # each process has refitted it to draws of its own
        prior = replace(prior, parts=model.data.ranks.first(prior.parts))
    return Solution(q, _learned(model, prior, q, generator))


def _learned(
    model: Model, prior: Density, q: VariationalNormal, generator: torch.Generator
) -> Density:
    """The prior that the weights see, once its own parameters have been fitted to `q`."""
    weights = q.first(model.network.size)
    if isinstance(model.prior, GroupDensity):
        # Each precision's free-form factor is a Gamma, of which the weights see the mean.
        return NormalDensity(
            model.prior.precisions(_root_mean_square(weights))[0][model.prior.group]
        )
    if isinstance(prior, MixtureDensity) and prior.learn:
        return prior.refitted(weights.sample(1 + 4096 // len(weights.mean), generator))
    return prior


def _root_mean_square(q: VariationalNormal) -> Tensor:
    """Weights ``(1, D)`` at which a normal prior's log density equals its expectation."""
    return q.variance.addcmul_(q.mean, q.mean).sqrt_()[None]


def bound(model: Model, solution: Solution, generator: torch.Generator) -> tuple[float, float]:
    """The bound in the user's units, and the weights' divergence from their prior, in nats.

    The bound is the mean of ``log p(y, w) - log q(w)``, which is constant where `q` is exact.
    Each batch meets new draws, so that one pass is enough for a large problem.
    """
    q, prior, network, rows = solution.q, solution.prior, model.network, len(model.data)
    size = min(rows, 1024, network.rows_at_once(1))
    affordable = min(2e8 / network.size, 5e5) / rows
    draws = int(min(1024, max(1, affordable))) if stacks_cheaply(model) else 1
    rounds = math.ceil(rows / size) * (
        1 if stacks_cheaply(model) else int(min(64, max(1, affordable)))
    )
    sums = q.mean.new_zeros(2, dtype=torch.float64)
    for batch in islice(model.data.batches(size, generator), rounds):
        noise = q.mean.new_empty(draws, q.sources).normal_(generator=generator)
        weights, h = q.at(noise).tensor_split([network.size], 1)
        fit = model.log_likelihood(network.forward(weights, batch.x), h, batch)
        density = prior.log_prob(weights)
        terms = fit + density + model.likelihood.log_prior(h) - q.log_prob_at(noise)
        sums += torch.stack([terms.mean(), density.mean()])
    total, expected_prior = model.data.pooled(sums / rounds).tolist()
    marginal = q.first(network.size)
    if isinstance(prior, NormalDensity):
        # For a hierarchical prior, this includes the divergence of the precisions' factors.
        typical = _root_mean_square(marginal)
        expected_prior = float(model.prior.log_prob(typical))
        total += expected_prior - float(prior.log_prob(typical))
    return total + model.log_jacobian, -marginal.entropy - expected_prior
