"""Maximising the evidence lower bound, for any family, prior and objective."""

import math
from dataclasses import dataclass, replace
from itertools import islice
from types import SimpleNamespace

import torch
from torch import Tensor

from dubiety.data import Data
from dubiety.inference import training
from dubiety.inference.method import Run
from dubiety.model.joint import Model
from dubiety.model.priors.base import Density, NormalDensity
from dubiety.model.priors.hierarchical import GroupDensity
from dubiety.model.priors.scale_mixture import MixtureDensity
from dubiety.variational import annealing
from dubiety.variational.covariances import Covariance
from dubiety.variational.normal import VariationalNormal
from dubiety.variational.objectives import GammaNoise, Tilted
from dubiety.variational.posterior import Variational
from dubiety.variational.schedule import Schedule, Stage, magnitudes, rates_for

# Steps between updates of a learned prior.
_REFRESH = 20
# Scales start at this share of their tensor's size, and their logs move by this much a step.
_FIRST_SCALE, _SCALE_RATE = 0.02, 0.03
# Only a flat prior lets a scale grow this far, on a weight that has no effect.
_LARGEST_LOG_SCALE = 15.0
_FEWEST_ROUNDS = 4


class _NoPrior:
    def log_prob(self, weights: Tensor) -> Tensor:
        return weights.new_zeros(len(weights), dtype=torch.float64)

    def add_gradient(self, weights: Tensor, total: Tensor) -> None:
        pass

    def for_warm_start(self) -> Density:
        return self


@dataclass(frozen=True)
class Solution:
    """A family's `position`, and the weights' prior as it was last learned.

    Where the noise has a Gamma factor, and so is not in the position, `level` is its log scale.
    """

    position: Tensor
    prior: Density
    level: Tensor | None


@dataclass(frozen=True)
class Ascent:
    """Climbs the bound from a narrow normal about the state `first`, tilted if `alpha` is positive.

    A learned prior is updated in closed form between gradient steps.
    """

    family: Covariance
    first: Tensor
    generator: torch.Generator
    alpha: float = 0.0
    level: Tensor | None = None  # as in `Solution`

    def fit(self, model: Model, schedule: Schedule, run: Run) -> Variational:
        """The posterior, with its bound."""
        annealed = annealing.anneal(self, model, schedule, run)
        solution = annealed.state
        posterior = self.posterior(model, solution, Variational.draws_for(model))
        posterior.notes["family"] = str(self.family)
        q = self.family.at(solution.position)
        found = bound(self._with_noise(model, solution), q, solution.prior, self.generator)
        return annealed.describe(posterior).with_bound(*found)

    def start(self, model: Model) -> Solution:
        log_scale = (_FIRST_SCALE * magnitudes(model, self.first)).log()
        extra = self.family.correlations(self.first, self.generator)
        learned = isinstance(model.prior, GroupDensity)
        prior = model.prior.for_warm_start() if learned else model.prior
        return Solution(torch.cat([self.first, log_scale, extra]), prior, self.level)

    def train(self, solution: Solution, stage: Stage) -> Solution:
        if stage.starts > 1:
            return self._at_best_mode(solution, stage)
        family, width, warm = self.family, len(self.first), stage.is_warm_start
        model = self._with_noise(stage.model, solution)
        objective = replace(training.optimisable(model) if warm else model, prior=_NoPrior())
        if self.alpha:
            objective = objective.using(likelihood=Tilted(objective.likelihood, self.alpha))
        objective, steady = stage.tempered(objective), model.prior.for_warm_start()
        memory = SimpleNamespace(prior=solution.prior, family=family, likelihood=model.likelihood)

        def gradient(positions: Tensor, batch: Data, step: int) -> Tensor:
            position = positions[0]
            if step % _REFRESH == 0:
                position[width : 2 * width].clamp_(max=_LARGEST_LOG_SCALE)
                if not warm:
                    q = family.at(position)
                    memory.prior = _learned(model, memory.prior, q, self.generator)
            prior = steady if warm else memory.prior
            return family.gradient(objective, prior, position, batch)[None]

        rates = torch.full_like(solution.position, family.correlation_rate)
        rates[:width], rates[width : 2 * width] = rates_for(model, self.first), _SCALE_RATE
        # After the warm start, a batch's own statistics would hide noise that predictions meet.
        stage = replace(stage, model=model)
        position = stage.ascend(gradient, solution.position, rates, width, memory, statistics=warm)
        prior, level = memory.prior, None
        if isinstance(prior, MixtureDensity):  # each process has refitted it to draws of its own
            prior = replace(prior, parts=model.data.ranks.first(prior.parts))
        if isinstance(model.likelihood, GammaNoise):
            level = model.data.pooled(model.likelihood.level)
        return Solution(
            position, _learned(model, prior, family.at(position), self.generator), level
        )

    def posterior(self, model: Model, solution: Solution, draws: int) -> Variational:
        posterior = Variational.of(model, self.family.at(solution.position), draws)
        if solution.level is None:
            return posterior
        return replace(posterior, levels=GammaNoise(model, solution.level).levels(draws))

    def _at_best_mode(self, solution: Solution, stage: Stage) -> Solution:
        """`solution`, moved to the best of several point estimates."""
        width, level = len(self.first), solution.level
        state = stage.best_mode(self.first if level is None else torch.cat([self.first, level]))
        position = torch.cat([state[:width], solution.position[width:]])
        return Solution(position, solution.prior, None if level is None else state[width:])

    def _with_noise(self, model: Model, solution: Solution) -> Model:
        if solution.level is None:
            return model
        return model.using(likelihood=GammaNoise(model, solution.level))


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


def bound(
    model: Model, q: VariationalNormal, prior: Density, generator: torch.Generator
) -> tuple[float, float]:
    """The bound in the user's units, and the weights' divergence from their prior, in nats.

    The bound is the mean of ``log p(y, w) - log q(w)``, which is constant where `q` is exact.
    Each batch meets new draws, and a large problem is estimated from some of its rows.
    """
    network, rows = model.network, len(model.data)
    size = min(rows, 1024, network.rows_at_once(1))
    affordable = min(2e8 / network.size, 5e5) / rows
    draws = int(min(1024, max(1, affordable))) if network.is_compiled else 1
    passes = min(math.floor(affordable) or affordable, 1 if network.is_compiled else 64)
    rounds = max(math.ceil(passes * rows / size), min(math.ceil(rows / size), _FEWEST_ROUNDS))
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
