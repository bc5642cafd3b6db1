"""Telling the accepted forms of data apart."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from torch.utils.data import DataLoader, Dataset

from dubiety.data import loaders, sources
from dubiety.data.rows import Change, Data, Rows, joined
from dubiety.data.shards import Shards
from dubiety.data.sources import Iterated
from dubiety.data.stream import survey
from dubiety.runtime.ranks import ALONE, Ranks

# Rows derived from ones in memory stay there, up to this size.
_DERIVED_BYTES = 1 << 30


def as_rows(data: Any, seed: int, ranks: Ranks = ALONE) -> Rows:
    """Read ``(X, y)``, a mapping with ``labels``, a `Dataset`, or a loader or other iterable."""
    if isinstance(data, Dataset):
        data = DataLoader(data, batch_size=256)
    if isinstance(data, DataLoader):
        rows = loaders.rows_of(data, seed, ranks)
    elif _is_batches(data):
        rows = survey(Iterated(data), seed, once=isinstance(data, Iterator))
    else:
        rows = sources.parsed(data)
    return Shards.of(rows, ranks)


def as_data(data: Any, seed: int) -> Data:
    """As `as_rows`, but in memory."""
    return as_rows(data, seed).whole()


def derived(rows: Rows, change: Change, size: int) -> Rows:
    """`rows` after a `change` that is expensive, so is made only once, to `size` rows at a time."""
    if isinstance(rows, Shards):
        if rows.everything is None:
            return Shards.of(derived(rows.own, change, size), rows.ranks)
        # Devices may round differently, and these are copies all the same.
        return Shards.of_copies(derived(rows.everything, change, size), rows.ranks)
    changed = map(change, rows.chunks(size))
    if isinstance(rows, Data) and len(rows) * change(rows[:1]).nbytes <= _DERIVED_BYTES:
        return replace(joined(changed)[0], columns=rows.columns)
    return survey(lambda _: changed, 0, once=True)


def _is_batches(data: Any) -> bool:
    if isinstance(data, list | tuple):  # ``(X, y)`` ends in numbers, and not in a batch
        last = data[-1] if data else None
        if isinstance(last, tuple | list) and last and type(data[0]) is type(last):
            return getattr(last[-1], "ndim", 0) > 0
        return isinstance(last, Mapping)
    return isinstance(data, Iterable) and not (
        isinstance(data, Mapping | str) or hasattr(data, "shape")
    )
