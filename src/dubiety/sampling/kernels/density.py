"""What a sampler needs of a density, and what it gives back."""

from dataclasses import dataclass
from typing import Any, Protocol, TypeGuard

from torch import Tensor

from dubiety.runtime.jit import instead_of
from dubiety.runtime.ranks import Ranks


class LogDensity(Protocol):
    """An unnormalised density, evaluated for all chains ``(C, D)`` at once."""

    def gradient(self, states: Tensor, /) -> Tensor:
        """The gradient of the log density."""

    def log_joint(self, states: Tensor, /) -> tuple[Tensor, Tensor]:
        """The log density ``(C,)`` in float64, and its gradient."""


class CompiledDensity(LogDensity, Protocol):
    """A density on the CPU that a Numba loop can evaluate, with no Python between its steps."""

    def run_loop(self, loop: Any, states: Any, /, *others: Any) -> None:
        """Share the chains among threads, which each call ``loop(own, chains, states, *others)``.

        `states` is an array ``(C, D)``. The loop gives `own`, and one state, to `log_joint_at`.
        """


def is_compiled(target: LogDensity) -> TypeGuard[CompiledDensity]:
    return hasattr(target, "run_loop")


def log_joint_at(target: LogDensity, states: Tensor) -> tuple[Tensor, Tensor]:
    return target.log_joint(states)


@instead_of(log_joint_at)
def _log_joint_at(target: Any, state: Any) -> Any:
    parts, function = target.content
    return function(parts, state)


def gradient_at(target: LogDensity, states: Tensor) -> Tensor:
    return target.gradient(states)


@instead_of(gradient_at)
def _gradient_at(target: Any, state: Any) -> Any:
    return log_joint_at(target, state)[1]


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
