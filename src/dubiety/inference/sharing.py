"""Spreading chains or members over processes that each have all the rows."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch

from dubiety.data import Shards
from dubiety.model.joint import Model
from dubiety.runtime import checkpoints, randomness
from dubiety.runtime.ranks import ALONE, Ranks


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
        with checkpoints.unsynchronised():
            yield cls(replace(model, data=data.everything), count, own, ranks)
        if not model.pretrained:  # each chain's BatchNorm statistics go with it
            statistics = model.network.reference.statistics
            statistics |= {name: ranks.cat(stack) for name, stack in statistics.items()}
