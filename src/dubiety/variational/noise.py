"""Standard normal noise for gradient estimates, at almost no cost."""

import math

import torch
from torch import Tensor

from dubiety import randomness

_SLACK, _USES = 1 << 16, 128


class Noise:
    """Windows, at random offsets, on a pool of normal numbers that is renewed now and then.

    Each window is exactly standard normal, and an entry almost never meets the same number twice.
    Fresh numbers for every weight would cost as much as a network's forward and backward pass.
    """

    resumable = ("_pool", "_offsets")

    def __init__(self, like: Tensor, generator: torch.Generator) -> None:
        self._pool, self._generator = like.new_empty(0), generator
        self._offsets: list[int] = []

    def __call__(self, *shape: int) -> Tensor:
        """A view, which must not be written to."""
        size, generator = math.prod(shape), self._generator
        if not self._offsets or size + _SLACK > len(self._pool):
            like = self._pool.new_empty(max(size + _SLACK, len(self._pool)))
            self._pool = randomness.normal(like, generator)
            offsets = torch.randint(_SLACK, (_USES,), generator=generator, device=like.device)
            self._offsets = offsets.tolist()
        start = self._offsets.pop()
        return self._pool[start : start + size].view(shape)

    def mirrored(self, draws: int, size: int) -> Tensor:
        """Noise ``(draws, size)`` in opposite pairs, which cancel an estimate's linear part."""
        half = self(-(-draws // 2), size)
        return half if draws == 1 else torch.cat([half, -half])[:draws]
