"""Whether a run can be trusted. It is judged by its predictions: weights are not identifiable."""

import math
import warnings
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dubiety.errors import SamplingWarning
from dubiety.model.distributions.observation import Choices, Numeric
from dubiety.model.joint import Model
from dubiety.runtime import budget
from dubiety.sampling.kernels.density import Chains

MOST_RHAT = 1.05
LEAST_ESS = 100
MOST_DIVERGENT = 0.01
# Local chains abandon a trajectory at a far smaller error, and lose only time by it.
MOST_ABANDONED = 0.3
MOST_INSTABILITY = 1.0
_ROWS = 32
_LEAST_DRAWS = 4  # below which a chain's halves have no variance


@dataclass(frozen=True, eq=False, repr=False)
class Diagnostics:
    """How a run went. Printing it gives the figures and the verdict.

    R-hat and the effective sample size are the rank-normalised ones of Vehtari et al. (2021).
    `instability` is the Monte Carlo error of the pooled mean prediction, from the chains'
    disagreement and drift, over the predictive standard deviation of a typical chain.
    """

    predictions: Tensor  # (draws, C, P): means or probabilities at a few training rows
    log_joint: Tensor  # (draws, C)
    instability: float
    step_size: Tensor  # (C,)
    divergent: Tensor  # (C,): the share of transitions
    acceptance: Tensor | None  # (C,)
    local: bool  # whether each chain is expected to keep to a mode of its own
    asked_step: float | None = None  # the step size, if the user chose it

    @classmethod
    def of(
        cls, model: Model, chains: Chains, *, local: bool, asked_step: float | None = None
    ) -> "Diagnostics":
        """The diagnostics of `chains`. It warns if they show a problem."""
        mean, variance = _moments(model, chains.draws)
        made = cls(
            mean.to(model.network.dtype),
            chains.log_density,
            _instability(mean, variance),
            chains.step_size,
            chains.divergent,
            chains.acceptance,
            local,
            asked_step,
        )
        if made.problems:
            text = " ".join(["This run cannot be trusted.", *made.problems])
            warnings.warn(text, SamplingWarning, stacklevel=2)
        return made

    @cached_property
    def rhat(self) -> dict[str, float]:
        """The largest R-hat of the ``"predictions"``, and that of the ``"log_joint"``."""
        return {name: float(self._each("rhat", t, math.inf).max()) for name, t in self._traces}

    @cached_property
    def ess(self) -> dict[str, float]:
        """The least bulk effective sample size, under the same keys."""
        return {name: float(self._each("ess", t, 0).min()) for name, t in self._traces}

    @property
    def healthy(self) -> bool:
        return not self.problems

    @cached_property
    def problems(self) -> list[str]:
        """What is wrong, and the remedy, in plain words."""
        found, longer = [], "Use effort='thorough', or more warmup and draws"
        if self.asked_step and (least := float(self.step_size.min())) < 0.75 * self.asked_step:
            found.append(
                f"The chains diverged at step_size={self.asked_step:.3g}, which was cut to as "
                f"little as {least:.3g}. Leave it unset, and it will be chosen."
            )
        if (share := float(self.divergent.mean())) > self._most_divergent:
            remedy = "Take smaller steps" if self.local else "Raise acceptance to 0.95"
            found.append(
                f"{share:.0%} of its moves diverged, so part of the posterior may be missing. "
                f"{remedy}, or use a narrower prior."
            )
        if self.local:
            if self.instability > MOST_INSTABILITY:
                found.append(
                    "The pooled prediction would change with the seed, by about "
                    f"{self.instability:.1f} times a chain's error bar. {longer}, and more chains."
                )
        elif len(self.log_joint) < _LEAST_DRAWS:
            found.append(f"There are too few draws to judge it. {longer}.")
        elif (rhat := max(self.rhat.values())) > MOST_RHAT:
            found.append(
                f"The chains disagree: R-hat is {rhat:.2f}, and should be below {MOST_RHAT}. "
                f"{longer}. If they sit in different modes, as they often do on a network, "
                "method='mclmc' is built to pool such chains."
            )
        elif (ess := min(self.ess.values())) < LEAST_ESS:
            found.append(
                f"The draws are worth only {ess:.0f} independent ones, and {LEAST_ESS} are "
                f"needed. {longer}."
            )
        return found

    @property
    def verdict(self) -> str:
        """One line for a summary."""
        if self.problems:
            return " ".join(["not to be trusted.", *self.problems])
        if self.local:
            return f"the pooled prediction is stable, to {self.instability:.2f} of an error bar"
        rhat, ess = max(self.rhat.values()), min(self.ess.values())
        return f"converged: R-hat is at most {rhat:.3f}, with at least {ess:,.0f} effective draws"

    def __repr__(self) -> str:
        lines = {
            name.replace("_", " "): f"R-hat {self.rhat[name]:.3f}, {ess:,.0f} effective draws"
            for name, ess in self.ess.items()
        }
        lines["divergent"] = f"{float(self.divergent.mean()):.1%}"
        if self.acceptance is not None:
            lines["acceptance"] = f"{float(self.acceptance.mean()):.0%}"
        lines["verdict"] = self.verdict
        return "\n".join(f"{name:<13}{text}" for name, text in lines.items())

    @property
    def _most_divergent(self) -> float:
        return MOST_ABANDONED if self.local else MOST_DIVERGENT

    @property
    def _traces(self) -> list[tuple[str, Tensor]]:
        return [("predictions", self.predictions), ("log_joint", self.log_joint[..., None])]

    @staticmethod
    def _each(statistic: str, traces: Tensor, unknown: float) -> Any:
        """An ArviZ statistic of the traces that vary; `unknown` where it has no value."""
        from arviz_stats.base import array_stats  # slow to import, and most fits never need it

        varying = traces[..., traces.amax((0, 1)) > traces.amin((0, 1))]
        if len(traces) < _LEAST_DRAWS or not varying.numel():
            return np.array([unknown])
        if varying.shape[1] == 1:  # ArviZ compares chains, so a lone one is cut in two
            varying = torch.cat(varying[len(varying) % 2 :].chunk(2), 1)
        with np.errstate(all="ignore"):
            found = getattr(array_stats, statistic)(varying.double().numpy(force=True), 1, 0)
        return np.where(np.isnan(found), unknown, found)


def _moments(model: Model, draws: Tensor) -> tuple[Tensor, Tensor]:
    """Each draw's mean and variance ``(draws, C, P)`` of the targets at a few rows.

    For classes, the target is whether a row has the label that it was given.
    """
    network, sample, found = model.network, model.data.spread(_ROWS), []
    each = 8 * draws.shape[1] * len(sample) * math.prod(network.output_shape)
    for span in budget.spans(len(draws), budget.BLOCK_BYTES // each):
        states = draws[span].flatten(0, 1)
        f = network.forward_all(states, sample.x)
        family = model.likelihood.given(f.double(), states[:, network.size :].double())
        if isinstance(family, Choices):
            chance = family.log_prob(sample.y).exp()
            both = torch.stack([chance, chance * (1 - chance)]).flatten(2)
        else:
            assert isinstance(family, Numeric)
            both = torch.stack([family.mean, family.variance]).flatten(2)
        found.append(both[..., :: math.ceil(both.shape[2] / (2 * _ROWS))].clone())
    mean, variance = torch.cat(found, 1).unflatten(1, draws.shape[:2])
    return mean, variance


def _instability(mean: Tensor, variance: Tensor) -> float:
    chains, halves = mean.mean(0), mean.chunk(2)
    disagreement = (chains - chains.mean(0)).square().mean() / max(1, len(chains) - 1)
    drift = (halves[-1].mean((0, 1)) - halves[0].mean((0, 1))).square().mean() / 4
    typical = (variance + (mean - chains).square()).mean((0, 2)).quantile(0.5)
    return float(((disagreement + drift) / typical).sqrt().nan_to_num(0, math.inf))
