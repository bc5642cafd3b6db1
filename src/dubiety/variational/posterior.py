"""Posteriors that make their draws afresh from a few parameters."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Self

import torch
from torch import Tensor

from dubiety.data import Inputs
from dubiety.errors import InputError
from dubiety.inference.module import Components
from dubiety.inference.posterior import Posterior
from dubiety.model.joint import Model
from dubiety.model.predictive import Blocks
from dubiety.network.standalone import AtWeights
from dubiety.runtime import budget, randomness, storage
from dubiety.variational.normal import VariationalNormal


@dataclass(eq=False, repr=False, kw_only=True)
class Parametric(Posterior):
    """Predicts with the same draws every time, of which only a few are held at once."""

    levels: Tensor  # (draws, H): the likelihood's hyperparameters, for each draw
    # Which draws a prediction mixes depends on both of these, so a saved file holds them.
    seed: int = 0
    stack_weights: int = 1 << 18  # draws are made in pairs, about so many weights' worth at once
    kept: list[Tensor] | None = field(default=None, metadata=storage.UNSAVED)  # for one prediction

    @staticmethod
    def draws_for(model: Model) -> int:
        """How many draws a prediction should mix."""
        if not model.network.is_compiled:
            return 64
        return 2 * min(1024, max(32, int(5e5 / model.network.size**0.5) // 100))

    def _blocks(self, x: Inputs) -> Blocks:
        network, draws = self.predictor.network, len(self.levels)
        small = draws * network.size * network.dtype.itemsize <= budget.CACHE_BYTES
        return replace(self, kept=list(self._mixed()) if small else None)._mixture(x, draws)

    def _draws_at(self, x: Inputs) -> tuple[Tensor, Tensor]:
        forward = self.predictor.network.at(x)
        return torch.cat([*map(forward, self.kept or self._mixed())]), self.levels

    def _components(self) -> Components:
        network, draws = self.predictor.network, len(self.levels)
        size = draws * network.size * network.dtype.itemsize
        budget.require(size, f"A module of {draws:,} draws", "Make fewer parameters random.")
        return self._mixing(AtWeights(network, torch.cat(list(self._mixed()))), self.levels)

    def _mixed(self) -> Iterator[Tensor]:
        """The weights that a prediction mixes."""
        generator = randomness.seeded(self.seed, self.predictor.network.device)
        return self._stacks(len(self.levels), generator)

    def _functions(self, x: Inputs, n: int, generator: torch.Generator) -> Tensor:
        network = self.predictor.network
        return torch.cat(
            [network.forward_all(stack, x) for stack in self._stacks(n, generator, False)]
        )

    def _stacks(
        self, n: int, generator: torch.Generator, balanced: bool = True
    ) -> Iterator[Tensor]:
        size = 2 * max(1, self.stack_weights // self.predictor.network.size)
        draw = self._balanced if balanced else self._draw
        return (draw(span.stop - span.start, generator) for span in budget.spans(n, size))

    def _balanced(self, n: int, generator: torch.Generator) -> Tensor:
        """Draws that need not be independent."""
        return self._draw(n, generator)


@dataclass(eq=False, repr=False, kw_only=True)
class Variational(Parametric):
    """A normal distribution `q` over the weights, in the model's units."""

    q: VariationalNormal

    @classmethod
    def of(cls, model: Model, q: VariationalNormal, draws: int) -> Self:
        """The posterior for `q` over whole states, whose predictions mix so many `draws`."""
        size = model.network.size
        spread = randomness.normal(q.mean[size:], randomness.seeded(1, q.mean.device), draws)
        levels = q.mean[size:] + q.variance[size:].sqrt() * spread
        return cls(predictor=model.predictor, q=q.first(size), levels=levels)

    def with_bound(self, elbo: float, divergence: float) -> Self:
        """A copy that reports the bound, given it and the weights' divergence in nats."""
        bits = {"weights": divergence / math.log(2), "data": (-elbo - divergence) / math.log(2)}
        lengths = ", ".join(f"{length:,.0f} bits for the {part}" for part, length in bits.items())
        notes = self.notes | {"elbo": f"{elbo:,.2f}", "description": lengths}
        return replace(self, notes=notes, results={"elbo": elbo, "description_length": bits})

    @property
    def description_length(self) -> dict[str, float]:
        """The bits that describe the ``"weights"``, and the ``"data"`` given them.

        Their sum is ``-elbo / log(2)`` (Hinton and van Camp 1993). Real targets are sent to a
        precision of one of their units, so the second is negative for errors far below that.
        """
        return dict(self._result("description_length"))

    @property
    def signal_to_noise(self) -> dict[str, Tensor]:
        """``|mean| / std`` of each random parameter; zero where it has been pruned."""
        return self.predictor.network.layout.unflatten(self._ratios())

    def prune(self, fraction: float) -> Self:
        """A copy in which a `fraction` of the weights, of least signal to noise, are exactly zero.

        Vectors, such as biases, are neither counted nor pruned.
        """
        if not (hasattr(fraction, "__float__") and 0 <= fraction <= 1):
            raise InputError(f"fraction must be a number from 0 to 1, not {fraction!r}.")
        ratios, total = self._ratios(), 0
        for slot in self.predictor.network.layout:
            if len(slot.shape) > 1:
                total += slot.size
            else:
                ratios[slot.span] = math.inf
        pruned = ratios.argsort(stable=True)[: round(fraction * total)]
        mean, scale = (values.index_fill(0, pruned, 0) for values in (self.q.mean, self.q.scale))
        notes = {k: text for k, text in self.notes.items() if k not in ("elbo", "description")}
        gone = max(len(pruned), int((scale == 0).sum()))
        notes["pruned"] = f"{gone:,} of {total:,} weights"
        return replace(self, q=replace(self.q, mean=mean, scale=scale), notes=notes, results={})

    def _ratios(self) -> Tensor:
        return (self.q.mean.abs() / self.q.variance.sqrt()).nan_to_num(0)

    def _draw(self, n: int, generator: torch.Generator) -> Tensor:
        return self.q.sample(n, generator)

    def _balanced(self, n: int, generator: torch.Generator) -> Tensor:
        half = self.q.sample(n // 2, generator)
        return torch.cat([half, 2 * self.q.mean - half])
