"""A posterior held as a set of states: a sampler's draws, an ensemble's members, or one mode."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from dubiety.data import Inputs
from dubiety.inference.module import Components
from dubiety.inference.posterior import Posterior
from dubiety.model.predictive import Blocks
from dubiety.network.standalone import AtWeights


@dataclass(eq=False, repr=False, kw_only=True)
class Samples(Posterior):
    """Equally weighted `states` ``(draws, chains, D + H)``."""

    states: Tensor

    def _blocks(self, x: Inputs) -> Blocks:
        return self._mixture(x, math.prod(self.states.shape[:2]))

    def _draws_at(self, x: Inputs) -> tuple[Tensor, Tensor]:
        network, states = self.predictor.network, self.states.flatten(0, 1)
        return network.forward(states, x), states[:, network.size :]

    def _components(self) -> Components:
        network, states = self.predictor.network, self.states.flatten(0, 1)
        return self._mixing(AtWeights(network, states), states[:, network.size :])

    def _draw(self, n: int, generator: torch.Generator) -> Tensor:
        return self.states.flatten(0, 1)[self._chains(n, generator), : self.predictor.network.size]

    def _functions(self, x: Inputs, n: int, generator: torch.Generator) -> Tensor:
        # All states run, in order, because their chains may differ in BatchNorm statistics.
        chosen, network = self._chains(n, generator), self.predictor.network
        return network.forward_all(self.states.flatten(0, 1), x, chosen)

    def _hyperparameters_for(self, x: Inputs, n: int, generator: torch.Generator) -> Tensor:
        return self.states.flatten(0, 1)[self._chains(n, generator), self.predictor.network.size :]

    def _chains(self, n: int, generator: torch.Generator) -> Tensor:
        """Indices of `n` states; none repeats until all have been used."""
        total = self.states.shape[0] * self.states.shape[1]
        order = torch.randperm(total, generator=generator, device=generator.device)
        return order.repeat(-(-n // total))[:n]
