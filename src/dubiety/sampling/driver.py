"""From a model and a sampler to draws: lengths, memory, starts, progress and the verdict."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from dubiety import budget, optimize
from dubiety.errors import InputError, require_count, require_positive
from dubiety.mcmc import adaptation, stochastic
from dubiety.mcmc.hamiltonian import Kernel
from dubiety.mcmc.metric import DENSE_SIZE
from dubiety.mcmc.stochastic import Schedule
from dubiety.mcmc.target import Chains
from dubiety.model import Model
from dubiety.progress import Progress
from dubiety.sampling import starts
from dubiety.sampling.diagnostics import Diagnostics
from dubiety.sampling.sharing import Share

# What the draws may take, unless the user asks for a number of them.
_DRAW_BYTES = 256 << 20
# Vectors that a chain works with, besides its draws.
_WORKING = 16


class Run(Protocol):
    """The circumstances of a fit."""

    @property
    def generator(self) -> torch.Generator: ...
    @property
    def progress(self) -> Progress: ...
    @property
    def effort(self) -> float: ...


@dataclass(frozen=True)
class Outcome:
    """A finished run."""

    draws: Tensor
    diagnostics: Diagnostics
    notes: dict[str, str]


def check_trajectories(acceptance: float, max_steps: int | None = None) -> None:
    if max_steps is not None:
        require_count("max_steps", max_steps)
    require_positive("acceptance", acceptance)
    if acceptance >= 1:
        raise InputError(f"acceptance is a probability, so must be below 1, not {acceptance}.")


def affordable(model: Model, effort: float) -> int:
    """The gradients that a full-batch chain takes by default: fewer if they are dear."""
    work = model.network.size * len(model.data)
    return math.ceil(effort * min(100_000, max(2000, 4e7 / math.sqrt(work))))


def transitions(model: Model, effort: float) -> int:
    """How many long trajectories to take by default, in warm-up and again for draws."""
    usual = 500 if model.network.size <= DENSE_SIZE else min(200, affordable(model, 1) / 100)
    return math.ceil(max(40, usual) * math.sqrt(effort))


def longest(model: Model, effort: float) -> int:
    """The most steps in a trajectory that the default budget allows."""
    share = affordable(model, effort) / (2 * transitions(model, effort))
    return 2 ** min(10, max(4, round(math.log2(share))))


def draws_within_budget(model: Model, chains: int, asked: int | None, usual: int) -> int:
    """The number of draws, within the memory budget."""
    size = model.network.size
    each = chains * size * model.network.dtype.itemsize
    draws = asked or min(usual, max(4, _DRAW_BYTES // each))
    budget.require(
        (draws + _WORKING) * each,
        f"{chains} chains of {draws:,} draws of {size:,} weights",
        "Use fewer draws or chains, or parameters='last_layer'.",
    )
    return draws


def _outcome(
    model: Model, chains: Chains, diagnostics: Diagnostics, plan: optimize.Plan, text: str
) -> Outcome:
    notes = {
        "warm start": "the weights given" if model.pretrained else str(plan),
        "sampling": text,
        "diagnostics": diagnostics.verdict,
    }
    return Outcome(chains.draws, diagnostics, notes)


def exact(
    model: Model,
    run: Run,
    kernel: Kernel,
    *,
    chains: int,
    warmup: int | None,
    draws: int | None,
    thinning: int = 1,
) -> Outcome:
    """Run a Hamiltonian kernel on all rows."""
    usual = transitions(model, run.effort)
    draws, warmup = draws_within_budget(model, chains, draws, usual), warmup or usual * thinning
    plan = optimize.Plan.for_model(model, min(1, run.effort))
    with (
        run.progress("Sampling", warmup + draws * thinning + 1) as advance,
        Share.of(model, chains, run.generator) as share,
    ):
        start = starts.trained(
            share.model, share.count, plan, share.generator, lambda _: advance(0)
        )
        advance(1)
        result = adaptation.sample(
            kernel,
            share.model,
            start,
            warmup=warmup,
            draws=draws,
            thinning=thinning,
            generator=share.generator,
            advance=advance,
        )
    result = share.chains(result)
    mass = "dense" if start.shape[1] <= DENSE_SIZE else "diagonal"
    text = (
        f"{chains} chains; each tuned its step and {mass} mass matrix for {warmup:,} moves, then "
        f"took {draws:,} draws about {result.steps:,.0f} steps apart"
    )
    return _outcome(model, result, Diagnostics.of(model, result, local=False), plan, text)


@dataclass(frozen=True, kw_only=True)
class Minibatch:
    """The options that the minibatch samplers share. `SGLD` describes them."""

    chains: int | None = None
    warmup: int | None = None
    draws: int | None = None
    epochs: int | None = None
    batch_size: int | None = None
    cycles: int | None = None
    step_size: float | None = None
    preconditioned: bool = True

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
        decaying: Callable[[int, int, int], Schedule] | None = None,
    ) -> Outcome:
        """Run `dynamics` in cycles, or else by ``decaying(warmup, steps, draws)``."""
        size, rows = model.network.size, len(model.data)
        chains = self.chains or (8 if size <= 10_000 else 4 if size <= 2_000_000 else 2)
        plan = optimize.Plan.for_model(model, run.effort, None, self.batch_size)
        per_epoch = math.ceil(rows / plan.batch_size)
        # Dear steps are fewer, but many rows still get a few passes.
        least = min(6000, max(1500, 8 * per_epoch))
        usual = run.effort * min(12_000, max(least, 4e6 / math.sqrt(size * plan.batch_size)))
        steps = self.epochs * per_epoch if self.epochs else math.ceil(usual)
        plan = optimize.Plan(min(plan.steps, max(100, steps)), plan.batch_size)
        warmup = self.warmup or math.ceil(steps / 3)
        # A cycle must outlast an epoch by far, or its end is still hot from the batches' noise.
        cycles = self.cycles or max(4, steps // max(60, 15 * per_epoch))
        draws = draws_within_budget(model, chains, self.draws, max(cycles, math.ceil(160 / chains)))
        steps, cycles = max(steps, draws), min(cycles, draws)
        if decaying:
            schedule = decaying(warmup, steps, draws)
        else:
            schedule = Schedule.cyclical(warmup, steps, draws, cycles)
        with (
            run.progress("Sampling", plan.steps + len(schedule.shares)) as advance,
            Share.of(model, chains, run.generator) as share,
        ):
            start = starts.trained(share.model, share.count, plan, share.generator, advance)
            result = stochastic.sample(
                dynamics,
                noisy(share.model, start, plan.batch_size, share.generator),
                start,
                schedule,
                preconditioned=self.preconditioned,
                step_size=self.step_size,
                generator=share.generator,
                advance=advance,
            )
        result = share.chains(result)
        text = (
            f"{chains} local chains on batches of {plan.batch_size:,} rows; each took {warmup:,} "
            f"steps to warm up, then {draws:,} draws in {steps:,} steps"
        )
        diagnostics = Diagnostics.of(model, result, local=True, asked_step=self.step_size)
        text += "" if decaying else f" and {cycles} cycles"
        return _outcome(model, result, diagnostics, plan, text)


def noisy(
    model: Model, start: Tensor, batch_size: int, generator: torch.Generator
) -> stochastic.NoisyTarget:
    """The model as a minibatch sampler sees it."""
    size, rows, sample = model.network.size, len(model.data), model.data.spread(1024)
    ruin = rows / 2 + 10 * math.sqrt(min(size, rows)) + 20  # nats of log-likelihood

    def assess(states: Tensor) -> tuple[Tensor, Tensor]:
        weights, h = states.tensor_split([size], 1)
        family = model.likelihood.given(model.network.forward_all(weights, sample.x), h)
        fit = rows * family.log_prob(sample.y).sum(2, dtype=torch.float64).mean(1)
        return fit + model.prior.log_prob(weights) + model.likelihood.log_prior(h), fit / ruin

    # Where the data say nothing, the prior's precision is left.
    ones = torch.ones_like(start[:1])
    floor = torch.zeros_like(ones[:, :size])
    model.prior.steady().add_gradient(-ones[:, :size], floor)
    return stochastic.NoisyTarget(
        model.data.batches(batch_size, generator),
        lambda states, batch: model.data.pooled(model.gradient(states, batch)),
        assess,
        torch.cat([floor[0].clamp(min=1e-4), ones[0, size:]]),
        # Each degree of heat costs half a nat for every weight, which the rows must bear.
        heating=0.5 * min(1, rows / (10 * size)),
    )
