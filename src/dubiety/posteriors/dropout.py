"""One set of weights, made random by dropout."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from dubiety import data, randomness
from dubiety.data import Inputs
from dubiety.families import Family
from dubiety.network import dropout
from dubiety.posteriors.base import Posterior
from dubiety.posteriors.parametric import Parametric
from dubiety.predictive import Blocks
from dubiety.storage import storable
from dubiety.variational.concrete import Columns


@storable
@dataclass(eq=False, repr=False, kw_only=True)
class ColumnDropout(Parametric):
    """`weights` ``(D,)`` whose input columns are dropped, with one of `rates` for each matrix."""

    weights: Tensor
    rates: dict[str, float]

    def _draw(self, n: int, generator: torch.Generator) -> Tensor:
        rates = self.weights.new_tensor(list(self.rates.values()))
        columns = Columns(self.predictor.network.layout, self.weights)
        return columns.draw(self.weights, rates, n, generator)


@storable
@dataclass(eq=False, repr=False, kw_only=True)
class NetworkDropout(Posterior):
    """One `state` ``(D + H,)``, run `draws` times with the network's own dropout on.

    A draw gives every row the same masks: all at once if `shared`, and otherwise one row at a
    time. The masks act on activations, so every draw of the weights is the same.
    """

    state: Tensor
    draws: int
    shared: bool

    def _blocks(self, x: Inputs) -> Blocks:
        predictor, network = self.predictor, self.predictor.network
        levels = self.state[network.size :].expand(self.draws, -1)

        def make(rows: slice) -> Family:
            generator = randomness.seeded(0, network.device)
            return predictor.given(
                self._functions(data.take(x, rows), self.draws, generator), levels
            )

        row_bytes = 8 * self.draws * math.prod(network.output_shape)
        return Blocks(make, data.count(x), row_bytes, network.rows_forward)

    def _draw(self, n: int, generator: torch.Generator) -> Tensor:
        return self.state[: self.predictor.network.size].repeat(n, 1)

    def _functions(self, x: Inputs, n: int, generator: torch.Generator) -> Tensor:
        seeds = torch.randint(2**31, (n,), generator=generator, device=generator.device).tolist()
        return dropout.functions(self.predictor.network, self.state, x, seeds, self.shared)
