"""Running a sampler that has an accept step, on all rows: its options and lengths."""

import math
from dataclasses import dataclass

from dubiety import optimize
from dubiety.errors import InputError, require_count, require_positive
from dubiety.mcmc import adaptation
from dubiety.mcmc.hamiltonian import Kernel
from dubiety.mcmc.metric import DENSE_SIZE
from dubiety.model import Model
from dubiety.run import Run
from dubiety.sampling import starts
from dubiety.sampling.diagnostics import Diagnostics
from dubiety.sampling.driver import Outcome, draws_within_budget, outcome
from dubiety.sampling.sharing import Share


@dataclass(frozen=True, kw_only=True)
class Trajectories:
    """The options that `HMC` and `NUTS` share. The latter describes them."""

    chains: int = 4
    warmup: int | None = None
    draws: int | None = None
    max_steps: int | None = None
    acceptance: float = 0.8

    def check(self) -> None:
        check_trajectories(self.acceptance, self.max_steps)

    def sample(self, model: Model, run: Run, kernel: Kernel) -> Outcome:
        return sample(model, run, kernel, chains=self.chains, warmup=self.warmup, draws=self.draws)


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


def sample(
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
    return outcome(model, result, Diagnostics.of(model, result, local=False), plan, text)
