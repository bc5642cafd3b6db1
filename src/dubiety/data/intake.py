"""Telling the accepted forms of data apart."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.utils import data as loading
from torch.utils.data import DataLoader, Dataset

from dubiety.data import sources
from dubiety.data.rows import Change, Data, Rows, joined
from dubiety.data.shards import Shards
from dubiety.data.sources import Indexed, Iterated
from dubiety.data.stream import survey
from dubiety.runtime import randomness
from dubiety.runtime.ranks import ALONE, Ranks

# Rows derived from ones in memory stay there, up to this size.
_DERIVED_BYTES = 1 << 30


def as_rows(data: Any, seed: int, ranks: Ranks = ALONE) -> Rows:
    """Read ``(X, y)``, a mapping with ``labels``, a `Dataset`, or a loader or other iterable."""
    if isinstance(data, Dataset):
        data = DataLoader(data, batch_size=256)
    if isinstance(data, DataLoader):
        rows = _loaded(data, seed, ranks)
    elif _is_batches(data):
        rows = survey(Iterated(data), seed, once=isinstance(data, Iterator))
    else:
        rows = sources.parsed(data)
    return Shards.of(rows, ranks)


def as_data(data: Any, seed: int) -> Data:
    """As `as_rows`, but in memory."""
    return as_rows(data, seed).whole()


def derived(rows: Rows, change: Change, size: int) -> Rows:
    """`rows` after a `change` that is dear, so is made only once, to `size` rows at a time."""
    if isinstance(rows, Shards):
        if rows.everything is None:
            return Shards.of(derived(rows.own, change, size), rows.ranks)
        # Devices may round differently, and these are copies all the same.
        return Shards.of_copies(derived(rows.everything, change, size), rows.ranks)
    changed = map(change, rows.chunks(size))
    if isinstance(rows, Data) and len(rows) * change(rows[:1]).nbytes <= _DERIVED_BYTES:
        return replace(joined(changed)[0], columns=rows.columns)
    return survey(lambda _: changed, 0, once=True)


def _loaded(loader: DataLoader[Any], seed: int, ranks: Ranks) -> Rows:
    dataset: Any = loader.dataset
    sampler: Any = loader.sampler
    if loader.batch_size is None:  # the batches are the user's own affair
        return survey(Iterated(loader), seed)
    if isinstance(dataset, loading.IterableDataset):
        return survey(Iterated(sources.like(loader)), seed)
    indices: Sequence[Any]
    if isinstance(sampler, loading.DistributedSampler) and sampler.num_replicas == ranks.size:
        indices = range(sampler.rank, len(dataset), ranks.size)  # it would pad with repeats
    elif isinstance(sampler, loading.SubsetRandomSampler):
        indices = sampler.indices
    elif type(sampler) in (loading.SequentialSampler, loading.RandomSampler):
        indices = range(len(sampler.data_source))
    elif isinstance(sampler, loading.WeightedRandomSampler):  # one draw would repeat and miss rows
        indices = sampler.weights.nonzero()[:, 0].tolist()
    else:
        with randomness.global_seed(seed):
            indices = list(sampler)
    if type(dataset) is loading.TensorDataset and loader.collate_fn is loading.default_collate:
        held = sources.parsed(dataset.tensors)  # these are in memory already
        return held if indices == range(len(dataset)) else held[torch.as_tensor(indices)]
    return survey(Indexed(loader, indices), seed)


def _is_batches(data: Any) -> bool:
    if isinstance(data, list | tuple):  # ``(X, y)`` ends in numbers, and not in a batch
        last = data[-1] if data else None
        if isinstance(last, tuple | list) and last and type(data[0]) is type(last):
            return getattr(last[-1], "ndim", 0) > 0
        return isinstance(last, Mapping)
    return isinstance(data, Iterable) and not (
        isinstance(data, Mapping | str) or hasattr(data, "shape")
    )
