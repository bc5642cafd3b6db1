"""The memory budget: work is cut into blocks, and what cannot be cut is checked beforehand."""

from collections.abc import Iterator
from typing import Any

from dubiety.errors import BudgetError

# The most that one stored object (data, draws, a matrix) may take.
LIMIT_BYTES = 4 << 30
# The most that is kept only to save computing it again.
CACHE_BYTES = 128 << 20
# One temporary array in a loop over blocks; small enough to stay in cache.
BLOCK_BYTES = 2 << 20


def require(size: int, what: str, remedy: str) -> None:
    """Refuse `what` if its `size` in bytes is beyond the limit."""
    if size > LIMIT_BYTES:
        raise BudgetError(
            f"{what} would take {size / 2**30:,.1f} GiB, and the limit is "
            f"{LIMIT_BYTES / 2**30:g} GiB. {remedy}"
        )


def for_device(size: int, device: Any) -> int:
    """A block's `size` on `device`. A GPU needs far larger ones to be kept busy."""
    return size if device.type == "cpu" else 8 * size


def spans(total: int, size: int) -> Iterator[slice]:
    """Consecutive slices of at most `size` that cover ``range(total)``."""
    size = max(1, size)
    return (slice(start, min(start + size, total)) for start in range(0, total, size))
