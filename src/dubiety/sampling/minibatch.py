"""Samplers on minibatches: Langevin and Hamiltonian dynamics."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from dubiety.errors import InputError, require_count, require_positive
from dubiety.inference import training
from dubiety.inference.method import Method, Run
from dubiety.model.joint import Model
from dubiety.runtime.progress import Advance
from dubiety.sampling import leave_one_out
from dubiety.sampling.chains import MarkovChains, anchored_plan, draws_within_budget, run_chains
from dubiety.sampling.kernels import stochastic
from dubiety.sampling.kernels.density import Chains
from dubiety.sampling.kernels.stochastic import Langevin, StepSizes, Underdamped


@dataclass(frozen=True, kw_only=True)
class Minibatch:
    """The options that the minibatch samplers share."""

    chains: int | None = None
    warmup: int | None = None
    draws: int | None = None
    epochs: int | None = None
    batch_size: int | None = None
    cycles: int | None = None
    step_size: float | None = None
    preconditioned: bool = True
    calibrate: bool = True

    def check(self) -> None:
        if self.cycles is not None:
            require_count("cycles", self.cycles)
        if self.step_size is not None:
            require_positive("step_size", self.step_size)

    def sample(
        self,
        model: Model,
        run: Run,
        dynamics: stochastic.Dynamics,
        decaying: Callable[[int, int, int], StepSizes] | None = None,
    ) -> MarkovChains:
        """Run `dynamics` in cycles, or else by ``decaying(warmup, steps, draws)``."""
        size, rows = model.network.size, len(model.data)
        plan = training.Plan.for_model(model, run.effort, None, self.batch_size)
        per_epoch = math.ceil(rows / plan.batch_size)
        # Fewer steps where each is expensive, but many rows still get a few passes.
        least = min(6000, max(1500, 8 * per_epoch))
        usual = run.effort * min(12_000, max(least, 4e6 / math.sqrt(size * plan.batch_size)))
        most = 0.75 * training.affordable_steps(model, run.effort, 1, plan.batch_size)
        cheap = size <= 10_000 and 8 * usual <= most
        chains = self.chains or (8 if cheap else 4 if size <= 2_000_000 else 2)
        usual = min(usual, most / chains)
        steps = self.epochs * per_epoch if self.epochs else math.ceil(usual)
        plan = anchored_plan(model, run.effort, chains, self.batch_size)
        plan = training.Plan(min(plan.steps, max(100, steps)), plan.batch_size)
        warmup = self.warmup or math.ceil(steps / 3)
        # A cycle must outlast an epoch by far, or its end is still hot from the batches' noise.
        cycles = self.cycles or max(4, steps // max(60, 15 * per_epoch))
        draws = draws_within_budget(model, chains, self.draws, max(cycles, math.ceil(160 / chains)))
        steps, cycles = max(steps, draws), min(cycles, draws)
        if decaying:
            schedule = decaying(warmup, steps, draws)
        else:
            schedule = StepSizes.cyclical(warmup, steps, draws, cycles)

        def sampler(
            own: Model, start: Tensor, generator: torch.Generator, advance: Advance
        ) -> Chains:
            return stochastic.sample(
                dynamics,
                noisy(own, start, plan.batch_size, generator),
                start,
                schedule,
                preconditioned=self.preconditioned,
                step_size=self.step_size,
                generator=generator,
                advance=advance,
            )

        result = run_chains(model, run, chains, plan, sampler, len(schedule.shares), anchored=True)
        text = (
            f"{chains} local chains on batches of {plan.batch_size:,} rows; each took {warmup:,} "
            f"steps to warm up, then {draws:,} draws in {steps:,} steps"
        )
        if not decaying:
            text += f" and {cycles} cycles"
        posterior = MarkovChains.of(
            model, result, plan, text, local=True, asked_step=self.step_size
        )
        return leave_one_out.calibrated(posterior, model) if self.calibrate else posterior


def noisy(
    model: Model, start: Tensor, batch_size: int, generator: torch.Generator
) -> stochastic.NoisyDensity:
    """The model as a minibatch sampler sees it."""
    size, rows, sample = model.network.size, len(model.data), model.data.spread(1024)
    divergence = rows / 2 + 10 * math.sqrt(min(size, rows)) + 20  # nats of log-likelihood

    def assess(states: Tensor) -> tuple[Tensor, Tensor]:
        weights, h = states.tensor_split([size], 1)
        fit = model.log_likelihood(model.network.forward_all(weights, sample.x), h, sample)
        return fit + model.prior.log_prob(weights) + model.likelihood.log_prior(h), fit / divergence

    # Where the data say nothing, the prior's precision is left.
    ones = torch.ones_like(start[:1])
    floor = torch.zeros_like(ones[:, :size])
    model.prior.for_warm_start().add_gradient(-ones[:, :size], floor)
    return stochastic.NoisyDensity(
        model.data.batches(batch_size, generator),
        lambda states, batch: model.data.pooled(model.gradient(states, batch)),
        assess,
        torch.cat([floor[0].clamp(min=1e-4), ones[0, size:]]),
        # Excess temperature costs half a nat a weight, so fewer rows allow less of it.
        heating=0.5 * min(1, rows / (10 * size)),
    )


@dataclass(frozen=True, kw_only=True)
class SGLD(Minibatch, Method):
    """Stochastic gradient Langevin dynamics (Welling and Teh 2011).

    For a batch of ``M`` of the ``N`` rows, a step of size ``e`` is

        w += e / 2 * P (grad log p(w) + N / M * sum of grad log p(y_i | x_i, w)) + N(0, e P).

    Args:
        chains: How many run side by side, from separately trained modes.
        warmup: The steps in which a chain chooses its step size and preconditioner.
        draws: The states that each chain keeps, where the step is small.
        epochs: The passes over the rows after the warm-up.
        batch_size: The rows in one step.
        cycles: How many times the step falls to zero and restarts.
        step_size: The largest step.
        preconditioned: Whether a diagonal preconditioner is learned.
        calibrate: As for `MCLMC`.
        decay: In place of cycles, take steps of ``step_size * (1 + t / offset) ** -decay``.
        offset: The steps over which that decay sets in.

    >>> x = torch.linspace(-1, 1, 100)[:, None]
    >>> noise, method = dubiety.likelihoods.Gaussian(std=1.0), SGLD(epochs=500, batch_size=50)
    >>> posterior = dubiety.fit(torch.nn.Linear(1, 1), (x, 2 * x), noise, method=method)
    >>> round(posterior.sample_weights(1000)["bias"].std().item(), 1)  # 1 / sqrt(100)
    0.1
    """

    name = "sgld"
    decay: float | None = None
    offset: float = 100.0

    def check(self) -> None:
        super().check()
        require_positive("offset", self.offset)
        if self.decay is not None:
            require_positive("decay", self.decay, above=-1)
            if not 0 <= self.decay <= 1 or self.cycles is not None:
                raise InputError("decay must lie between 0 and 1, and cannot go with cycles.")

    @classmethod
    def welling_teh(cls, a: float, b: float, gamma: float = 0.55, **options: Any) -> Self:
        """The paper's algorithm: no preconditioner, and steps of ``a * (b + t) ** -gamma``."""
        require_positive("a", a)
        require_positive("b", b)
        return cls(step_size=a * b**-gamma, offset=b, decay=gamma, preconditioned=False, **options)

    def fit(self, model: Model, run: Run) -> MarkovChains:
        decaying = None
        if self.decay is not None:
            decaying = partial(StepSizes.polynomial, offset=self.offset, decay=self.decay)
        return self.sample(model, run, Langevin(), decaying)


@dataclass(frozen=True, kw_only=True)
class SGHMC(Minibatch, Method):
    """Stochastic gradient Hamiltonian Monte Carlo (Chen, Fox and Guestrin 2014).

    It is `SGLD` with a momentum, which crosses long valleys sooner.

    Args:
        chains: How many run side by side, from separately trained modes.
        warmup: The steps in which a chain chooses its step size and preconditioner.
        draws: The states that each chain keeps, where the step is small.
        epochs: The passes over the rows after the warm-up.
        batch_size: The rows in one step.
        cycles: How many times the step falls to zero and restarts.
        step_size: The largest step.
        preconditioned: Whether a diagonal preconditioner is learned.
        calibrate: As for `MCLMC`.
        friction: The share of the momentum that each step replaces with noise.

    >>> x = torch.linspace(-1, 1, 100)[:, None]
    >>> noise, method = dubiety.likelihoods.Gaussian(std=1.0), SGHMC(epochs=500, batch_size=50)
    >>> posterior = dubiety.fit(torch.nn.Linear(1, 1), (x, 2 * x), noise, method=method)
    >>> round(posterior.sample_weights(1000)["bias"].std().item(), 1)  # 1 / sqrt(100)
    0.1
    """

    name = "sghmc"
    friction: float = 0.1

    def check(self) -> None:
        super().check()
        require_positive("friction", self.friction)
        if self.friction > 1:
            raise InputError(f"friction is a share, so at most 1, not {self.friction}.")

    def fit(self, model: Model, run: Run) -> MarkovChains:
        return self.sample(model, run, Underdamped(self.friction))
