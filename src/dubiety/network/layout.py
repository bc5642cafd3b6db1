"""Which tensors are random, and where each lies in a flat weight vector."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

import torch
from torch import Tensor

from dubiety.errors import InputError


@dataclass(frozen=True)
class Slot:
    """One tensor's place."""

    name: str
    shape: tuple[int, ...]
    span: slice
    reads_input: bool  # a matrix with a column for each input
    writes_output: bool  # a matrix with a row for each output

    @property
    def fan_in(self) -> int:
        return math.prod(self.shape[1:])

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Layout:
    """The slots of `tensors`, in order. `first` and `last` name the outermost weight matrices."""

    def __init__(
        self, tensors: Mapping[str, Tensor], first: str | None = None, last: str | None = None
    ) -> None:
        self.slots: dict[str, Slot] = {}
        self.size = 0
        for name, tensor in tensors.items():
            span = slice(self.size, self.size + tensor.numel())
            self.slots[name] = Slot(name, tuple(tensor.shape), span, name == first, name == last)
            self.size = span.stop

    def __iter__(self) -> Iterator[Slot]:
        return iter(self.slots.values())

    def flatten(self, tensors: Mapping[str, Tensor]) -> Tensor:
        """Named tensors as one vector ``(D,)``."""
        return torch.cat([tensors[name].detach().reshape(-1) for name in self.slots])

    def unflatten(self, weights: Tensor) -> dict[str, Tensor]:
        """Views ``(..., *shape)`` of weights ``(..., D)``."""
        return {s.name: weights[..., s.span].reshape((*weights.shape[:-1], *s.shape)) for s in self}


def matching(free: Sequence[str], patterns: str | Sequence[str]) -> list[str]:
    """The names in `free` that match a shell-style pattern, or lie in a layer that does."""
    found = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns or [""]:
        names = {n for n in free if fnmatchcase(n, pattern) or fnmatchcase(n, pattern + ".*")}
        if not names:
            shown = ", ".join(free[:8]) + (", ..." if len(free) > 8 else "")
            raise InputError(f"No trainable parameter matches {pattern!r}. There are: {shown}.")
        found |= names
    return [name for name in free if name in found]
