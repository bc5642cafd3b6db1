"""What every sampler's run has: a number of draws that fits in memory, and an outcome."""

from dataclasses import dataclass

from torch import Tensor

from dubiety import budget, optimize
from dubiety.mcmc.target import Chains
from dubiety.model import Model
from dubiety.sampling.diagnostics import Diagnostics

# What the draws may take, unless the user asks for a number of them.
_DRAW_BYTES = 256 << 20
# Vectors that a chain works with, besides its draws.
_WORKING = 16


@dataclass(frozen=True)
class Outcome:
    """A finished run."""

    draws: Tensor
    diagnostics: Diagnostics
    notes: dict[str, str]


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


def outcome(
    model: Model, chains: Chains, diagnostics: Diagnostics, plan: optimize.Plan, text: str
) -> Outcome:
    notes = {
        "warm start": "the weights given" if model.pretrained else str(plan),
        "sampling": text,
        "diagnostics": diagnostics.verdict,
    }
    return Outcome(chains.draws, diagnostics, notes)
