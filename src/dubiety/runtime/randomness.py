"""Random numbers that leave the global generators alone."""

import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from dubiety.errors import require_count

_GLOBAL = threading.RLock()


def seeded(seed: int, device: torch.device | str = "cpu") -> torch.Generator:
    """A private generator."""
    require_count("seed", seed, 0)
    return torch.Generator(device).manual_seed(int(seed) % 2**64)


def next_seed(generator: torch.Generator) -> int:
    """A seed for a generator of its own."""
    return int(torch.randint(2**62, (), generator=generator, device=generator.device))


def shared(device: torch.device) -> torch.Generator:
    """The global generator that `global_seed` seeds for `device`."""
    if device.type == "cuda":
        return torch.cuda.default_generators[device.index]
    return torch.default_generator


def normal(like: Tensor, generator: torch.Generator, *leading: int) -> Tensor:
    """Standard normal draws of shape ``(*leading, *like.shape)``."""
    return like.new_empty((*leading, *like.shape)).normal_(generator=generator)


@contextmanager
def global_seed(seed: int, device: torch.device | str = "cpu") -> Iterator[None]:
    """Seed torch's global generator for users' code that draws from it, then restore it."""
    device = torch.device(device)
    with _GLOBAL, torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.set_rng_state(seeded(seed).get_state())
        if device.type == "cuda":
            torch.cuda.set_rng_state(seeded(seed, device).get_state(), device)
        yield


@contextmanager
def all_global_seeds(seed: int) -> Iterator[None]:
    """As `global_seed`, with Python's and NumPy's generators too, for a dataset that augments."""
    with global_seed(seed):
        before = random.getstate(), np.random.get_state()
        random.seed(seed)
        np.random.seed(seed % 2**32)
        try:
            yield
        finally:
            random.setstate(before[0])
            np.random.set_state(before[1])
