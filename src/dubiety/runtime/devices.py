"""The precision that inference needs of a device: float64, and no automatic rounding."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch

_AUTOCASTING = ("cpu", "cuda", "mps", "xpu")


@cache
def with_float64(device: torch.device) -> torch.device:
    """`device`, or the CPU if it has no float64, as Apple's MPS has not."""
    try:
        torch.zeros(1, dtype=torch.float64, device=device)
    except TypeError:
        return torch.device("cpu")
    return device


@contextmanager
def without_autocast() -> Iterator[None]:
    """A block, or a decorated function, that a caller's `torch.autocast` does not reach.

    An autocast within a module's own `forward` still applies.
    """
    enabled = [kind for kind in _AUTOCASTING if torch.is_autocast_enabled(kind)]
    for kind in enabled:
        torch.set_autocast_enabled(kind, False)
    try:
        yield
    finally:
        for kind in enabled:
            torch.set_autocast_enabled(kind, True)
