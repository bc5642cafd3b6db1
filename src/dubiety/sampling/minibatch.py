"""Running a sampler on minibatches: its options, lengths and target."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from dubiety import optimize
from dubiety.errors import require_count, require_positive
from dubiety.mcmc import stochastic
from dubiety.mcmc.stochastic import Schedule
from dubiety.model import Model
from dubiety.run import Run
from dubiety.sampling import starts
from dubiety.sampling.diagnostics import Diagnostics
from dubiety.sampling.driver import Outcome, draws_within_budget, outcome
from dubiety.sampling.sharing import Share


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
        return outcome(model, result, diagnostics, plan, text)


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
