"""What a sampler needs of a density, and what it gives back."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from dubiety.runtime.ranks import Ranks


class LogDensity(Protocol):
    """An unnormalised density, evaluated for all chains ``(C, D)`` at once."""

    def gradient(self, states: Tensor, /) -> Tensor:
        """The gradient of the log density."""

    def log_joint(self, states: Tensor, /) -> tuple[Tensor, Tensor]:
        """The log density ``(C,)`` in float64, and its gradient."""


@dataclass(frozen=True)
class Chains:
    """The kept part of a run."""

    draws: Tensor  # (draws, C, D)
    log_density: Tensor  # (draws, C)
    step_size: Tensor  # (C,)
    divergent: Tensor  # (C,): the share of trajectories that were abandoned
    acceptance: Tensor | None = None  # (C,), for a sampler with an accept step
    steps: float | None = None  # gradients that a chain took for each draw

    def gathered(self, ranks: Ranks) -> "Chains":
        """Every process's chains."""
        return Chains(
            ranks.cat(self.draws, 1),
            ranks.cat(self.log_density, 1),
            ranks.cat(self.step_size),
            ranks.cat(self.divergent),
            None if self.acceptance is None else ranks.cat(self.acceptance),
            ranks.first(self.steps),
        )
