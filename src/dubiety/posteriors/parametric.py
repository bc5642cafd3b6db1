"""Posteriors that make their draws afresh from a few parameters."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from dubiety import budget, data, randomness
from dubiety.data import Inputs
from dubiety.families import Family
from dubiety.model import Model
from dubiety.posteriors.base import Posterior
from dubiety.predictive import Blocks
from dubiety.variational.schedule import stacks_cheaply


@dataclass(eq=False, repr=False, kw_only=True)
class Parametric(Posterior):
    """Predicts with the same draws every time, of which only a few are held at once."""

    levels: Tensor  # (draws, H): the likelihood's hyperparameters, for each draw

    @staticmethod
    def draws_for(model: Model) -> int:
        """How many draws a prediction should mix."""
        if not stacks_cheaply(model):
            return 64
        return 2 * min(1024, max(32, int(5e5 / model.network.size**0.5) // 100))

    def _blocks(self, x: Inputs) -> Blocks:
        predictor, draws = self.predictor, len(self.levels)
        network = predictor.network

        def stacks() -> Iterator[Tensor]:
            return self._stacks(draws, randomness.seeded(0, network.device))

        small = draws * network.size * network.dtype.itemsize <= budget.CACHE_BYTES
        kept = list(stacks()) if small else None

        def make(rows: slice) -> Family:
            forward = network.at(data.take(x, rows))
            return predictor.given(torch.cat([*map(forward, kept or stacks())]), self.levels)

        row_bytes = 8 * draws * math.prod(network.output_shape)
        return Blocks(make, data.count(x), row_bytes, network.rows_forward)

    def _functions(self, x: Inputs, n: int, generator: torch.Generator) -> Tensor:
        network = self.predictor.network
        return torch.cat(
            [network.forward_all(stack, x) for stack in self._stacks(n, generator, False)]
        )

    def _stacks(
        self, n: int, generator: torch.Generator, balanced: bool = True
    ) -> Iterator[Tensor]:
        size = 2 * max(1, budget.BLOCK_BYTES // (8 * self.predictor.network.size))
        draw = self._balanced if balanced else self._draw
        return (draw(span.stop - span.start, generator) for span in budget.spans(n, size))

    def _balanced(self, n: int, generator: torch.Generator) -> Tensor:
        """Draws that need not be independent."""
        return self._draw(n, generator)
