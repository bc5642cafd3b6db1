"""Spreading chains or members over processes that each have all the rows."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from dubiety import checkpoints, randomness
from dubiety.data import Shards
from dubiety.mcmc.target import Chains
from dubiety.model import Model
from dubiety.ranks import ALONE, Ranks


@dataclass(frozen=True)
class Share:
    """The `count` chains that this process runs, on its `model`."""

    model: Model
    count: int
    generator: torch.Generator
    ranks: Ranks = ALONE  # those that run the others

    @classmethod
    @contextmanager
    def of(
        cls, model: Model, chains: int, generator: torch.Generator, fewest: int = 1
    ) -> Iterator["Share"]:
        """A block in which to run them. With too few chains or rows, every process runs all."""
        data, ranks = model.data, model.data.ranks
        if not isinstance(data, Shards) or not data.everything or chains < fewest * ranks.size:
            yield cls(model, chains, generator)
            return
        own = randomness.seeded(randomness.next_seed(generator) + ranks.rank, generator.device)
        count = len(range(ranks.rank, chains, ranks.size))
        with checkpoints.apart():
            yield cls(replace(model, data=data.everything), count, own, ranks)

    def joined(self, states: Tensor, axis: int) -> Tensor:
        """Every process's `states`, along their `axis` of chains. BatchNorm's statistics follow."""
        statistics = self.model.network.reference.statistics
        if not self.model.pretrained:
            statistics |= {name: self.ranks.cat(stack) for name, stack in statistics.items()}
        return self.ranks.cat(states, axis)

    def chains(self, own: Chains) -> Chains:
        """Every process's chains."""
        cat = self.ranks.cat
        return Chains(
            self.joined(own.draws, 1),
            cat(own.log_density, 1),
            cat(own.step_size),
            cat(own.divergent),
            None if own.acceptance is None else cat(own.acceptance),
            self.ranks.first(own.steps),
        )
