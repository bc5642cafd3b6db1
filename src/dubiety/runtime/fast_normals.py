"""Standard normal noise in bulk. torch's own costs half a network's gradient on the CPU."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dubiety.runtime import randomness
from dubiety.runtime.jit import cached
from dubiety.runtime.vectormath import f32, log

# Below this many numbers the call's overhead is all that counts.
_BULK = 4096
_SINE = tuple(f32((-1) ** k / math.factorial(2 * k + 1)) for k in range(5, -1, -1))
_COSINE = tuple(f32((-1) ** k / math.factorial(2 * k)) for k in range(6, -1, -1))


class Normals:
    """Endless independent draws shaped as `like`, which the caller may overwrite."""

    resumable = ("_source",)

    def __init__(self, like: Tensor, generator: torch.Generator) -> None:
        self._like = like
        self._source: Any = generator
        if like.is_cpu and like.dtype == torch.float32 and like.numel() >= _BULK:
            self._source = np.random.SFC64(randomness.next_seed(generator))

    def __next__(self) -> Tensor:
        like, size = self._like, self._like.numel()
        if isinstance(self._source, torch.Generator):
            return randomness.normal(like, self._source)
        bits = self._source.random_raw(-(-size // 2))
        _box_muller(bits.view(np.int32))
        return torch.from_numpy(bits.view(f32)[:size]).view(like.shape)


@cached(fastmath={"contract"}, error_model="numpy")
def _box_muller(bits: np.ndarray) -> None:
    """Turn random 32-bit integers into normal numbers, in place."""
    half = len(bits) // 2
    first, second = bits[:half].view(f32), bits[half:].view(f32)
    for i in range(half):
        uniform = (abs(f32(f32(first[i]).view(np.int32))) + f32(0.5)) * f32(2.0**-31)
        radius = np.sqrt(abs(f32(2) * log(uniform)))
        # Half the angle, which keeps the two series short.
        angle = f32(f32(second[i]).view(np.int32)) * f32(math.pi / 2**32)
        sine, cosine = f32(0), f32(0)
        for coefficient in _SINE:
            sine = sine * angle * angle + coefficient
        for coefficient in _COSINE:
            cosine = cosine * angle * angle + coefficient
        sine *= angle
        first[i] = radius * (cosine * cosine - sine * sine)
        second[i] = radius * f32(2) * sine * cosine


_SLACK, _USES = 1 << 16, 128


class NormalPool:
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
