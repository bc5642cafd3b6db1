"""Samplers with an accept step, on all rows: Hamiltonian, No-U-Turn and Langevin."""

import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from dubiety.errors import InputError, require_count, require_positive
from dubiety.inference import training
from dubiety.inference.method import Method, Run
from dubiety.model.compiled_density import quickest
from dubiety.model.joint import Model
from dubiety.sampling.chains import MarkovChains, anchored_plan, draws_within_budget, run_chains
from dubiety.sampling.kernels import adaptation
from dubiety.sampling.kernels.density import Chains
from dubiety.sampling.kernels.hamiltonian import Metropolis, Transition
from dubiety.sampling.kernels.metric import DENSE_SIZE
from dubiety.sampling.kernels.no_u_turn import NoUTurn

_FEWEST_STEPS = 16  # that a trajectory is allowed


@dataclass(frozen=True, kw_only=True)
class Trajectories:
    """The options that `HMC` and `NUTS` share."""

    chains: int = 4
    warmup: int | None = None
    draws: int | None = None
    max_steps: int | None = None
    acceptance: float = 0.8

    def check(self) -> None:
        check_trajectories(self.acceptance, self.max_steps)

    def sample(self, model: Model, run: Run, kernel: Transition) -> MarkovChains:
        return sample(model, run, kernel, chains=self.chains, warmup=self.warmup, draws=self.draws)


def check_trajectories(acceptance: float, max_steps: int | None = None) -> None:
    if max_steps is not None:
        require_count("max_steps", max_steps)
    require_positive("acceptance", acceptance)
    if acceptance >= 1:
        raise InputError(f"acceptance is a probability, so must be below 1, not {acceptance}.")


def lengths(model: Model, effort: float, chains: int) -> tuple[int, int]:
    """The default number of trajectories, in warm-up and again for draws, and their most steps."""
    size, rows = model.network.size, len(model.data)
    gradients = min(100_000, max(2000, 4e7 / math.sqrt(size * rows)))  # fewer if each is expensive
    count = max(40, 500 if size <= DENSE_SIZE else min(200, math.ceil(gradients) / 100))
    most = training.affordable_steps(model, effort, chains, rows)
    count = math.ceil(min(count * math.sqrt(effort), max(20, most / (2 * _FEWEST_STEPS))))
    each = min(math.ceil(effort * gradients), most / 1.5) / (2 * count)
    return count, min(1024, max(_FEWEST_STEPS, 2 ** round(math.log2(each))))


def sample(
    model: Model,
    run: Run,
    kernel: Transition,
    *,
    chains: int,
    warmup: int | None,
    draws: int | None,
    thinning: int = 1,
) -> MarkovChains:
    """Run a Hamiltonian kernel on all rows."""
    usual = lengths(model, run.effort, chains)[0]
    draws, warmup = draws_within_budget(model, chains, draws, usual), warmup or usual * thinning
    plan = anchored_plan(model, min(1, run.effort), chains, None)
    options: dict[str, Any] = {"warmup": warmup, "draws": draws, "thinning": thinning}

    def sampler(model: Model, start: Tensor, **given: Any) -> Chains:
        target = quickest(model, len(start))
        return adaptation.sample(kernel, target, start, **options, **given)

    result = run_chains(model, run, chains, plan, sampler, warmup + draws * thinning, anchored=True)
    mass = "dense" if result.draws.shape[2] <= DENSE_SIZE else "diagonal"
    text = (
        f"{chains} chains; each tuned its step and {mass} mass matrix for {warmup:,} moves, then "
        f"took {draws:,} draws about {result.steps:,.0f} steps apart"
    )
    return MarkovChains.of(model, result, plan, text, local=False)


@dataclass(frozen=True, kw_only=True)
class HMC(Trajectories, Method):
    """Leapfrog trajectories under ``H = -log p(w | y) + p' M^-1 p / 2`` (Neal 1995).

    The end of each is accepted with probability ``min(1, exp(-change in H))``. Warm-up tunes
    the step size, the mass matrix ``M`` and the trajectories' length, which is drawn afresh each
    time and stays within `max_steps`.

    Args:
        chains: How many run side by side.
        warmup: The trajectories in which a chain tunes its step size and mass matrix.
        draws: The states that each chain keeps.
        max_steps: The most steps in one trajectory.
        acceptance: The mean acceptance probability to aim at. Higher gives smaller steps.

    >>> x = torch.linspace(-1, 1, 100)[:, None]
    >>> noise, method = dubiety.likelihoods.Gaussian(std=1.0), HMC(warmup=100, draws=200)
    >>> posterior = dubiety.fit(torch.nn.Linear(1, 1), (x, 2 * x), noise, method=method)
    >>> round(posterior.sample_weights(800)["bias"].std().item(), 1)  # 1 / sqrt(100)
    0.1
    """

    name = "hmc"

    def fit(self, model: Model, run: Run) -> MarkovChains:
        limit = (
            self.max_steps or 2 * lengths(model, run.effort, self.chains)[1]
        )  # the mean is half of it
        kernel = Metropolis(self.acceptance, min(8, limit), limit)
        return self.sample(model, run, kernel)


@dataclass(frozen=True, kw_only=True)
class NUTS(Trajectories, Method):
    """The No-U-Turn sampler (Hoffman and Gelman 2014): the reference for small models.

    A trajectory runs until it turns back. It warns unless the chains agree.

    Args:
        chains: How many run side by side.
        warmup: The trajectories in which a chain tunes its step size and mass matrix.
        draws: The states that each chain keeps.
        max_steps: The most steps in one trajectory.
        acceptance: The mean acceptance probability to aim at. Higher gives smaller steps.

    >>> x = torch.linspace(-1, 1, 100)[:, None]
    >>> noise, method = dubiety.likelihoods.Gaussian(std=1.0), NUTS(warmup=60, draws=150)
    >>> posterior = dubiety.fit(torch.nn.Linear(1, 1), (x, 2 * x), noise, method=method)
    >>> round(posterior.sample_weights(600)["bias"].std().item(), 1)  # 1 / sqrt(100)
    0.1
    """

    name = "nuts"

    def fit(self, model: Model, run: Run) -> MarkovChains:
        kernel = NoUTurn(
            self.acceptance, self.max_steps or lengths(model, run.effort, self.chains)[1]
        )
        return self.sample(model, run, kernel)


@dataclass(frozen=True, kw_only=True)
class MALA(Method):
    """The Metropolis-adjusted Langevin algorithm (Roberts and Tweedie 1996).

    It proposes ``w + e**2 / 2 * S grad log p(w | y) + N(0, e**2 S)``, and accepts or rejects.
    It moves as a random walk does, so it needs far more steps than `NUTS`.

    Args:
        chains: How many run side by side.
        warmup: The steps in which a chain tunes ``e`` and the matrix ``S``.
        draws: The states that each chain keeps.
        thinning: The steps from one draw to the next.
        acceptance: The mean acceptance probability to aim at.

    >>> x = torch.linspace(-1, 1, 100)[:, None]
    >>> noise, method = dubiety.likelihoods.Gaussian(std=1.0), MALA(warmup=200, thinning=1)
    >>> posterior = dubiety.fit(torch.nn.Linear(1, 1), (x, 2 * x), noise, method=method)
    >>> round(posterior.sample_weights(2000)["bias"].std().item(), 1)  # 1 / sqrt(100)
    0.1
    """

    name = "mala"
    chains: int = 4
    warmup: int | None = None
    draws: int | None = None
    thinning: int | None = None
    acceptance: float = 0.574  # the best in many dimensions (Roberts and Rosenthal 1998)

    def check(self) -> None:
        check_trajectories(self.acceptance)

    def fit(self, model: Model, run: Run) -> MarkovChains:
        thinning = min(2 + model.network.size, lengths(model, run.effort, self.chains)[1] // 3)
        return sample(
            model,
            run,
            Metropolis(self.acceptance, 1),
            chains=self.chains,
            warmup=self.warmup,
            draws=self.draws,
            thinning=self.thinning or thinning,
        )
