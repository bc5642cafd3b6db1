"""The rows that a `DataLoader` chooses, each once, however it repeats, pads or drops them."""

from collections.abc import Iterable, Sequence
from itertools import accumulate, count
from typing import Any

import torch
from torch.utils import data as loading
from torch.utils.data import DataLoader

from dubiety.data import sources
from dubiety.data.rows import Rows
from dubiety.data.sources import Indexed, Iterated
from dubiety.data.stream import survey
from dubiety.errors import InputError
from dubiety.runtime import randomness
from dubiety.runtime.ranks import Ranks

# A sampler of an unknown kind has shown all its rows once so many passes in turn add none. One
# that is still adding rows after the most passes is refused.
_QUIET_PASSES, _MOST_PASSES = 16, 400
_KEPT = "dataset collate_fn num_workers worker_init_fn multiprocessing_context timeout"


def rows_of(loader: DataLoader[Any], seed: int, ranks: Ranks) -> Rows:
    """This process's rows of `loader`."""
    dataset: Any = loader.dataset
    if isinstance(dataset, loading.IterableDataset):
        return _iterated(loader, seed)
    is_whole = loader.batch_sampler is None  # the dataset is asked for a whole batch at once
    batches: Any = loader.sampler if is_whole else loader.batch_sampler
    if is_whole and not isinstance(batches, loading.BatchSampler):
        return survey(Iterated(loader), seed)
    share = slice(None)
    if _is_shard(batches):
        share = slice(batches.process_index, None, batches.num_processes)
        batches = batches.batch_sampler

    def load(order: Iterable[Any]) -> DataLoader[Any]:
        if is_whole:
            return _like(loader, sampler=order, batch_size=None)
        return _like(loader, batch_sampler=order)

    if type(batches) is not loading.BatchSampler:  # its batches may be of rows of one length
        return survey(Indexed(load, _distinct(batches, dataset, seed)[share]), seed)
    indices = _indices(batches.sampler, dataset, seed, ranks)[share]
    if type(dataset) is loading.TensorDataset and loader.collate_fn is loading.default_collate:
        held = sources.parsed(dataset.tensors)  # these are in memory already
        return held if indices == range(len(dataset)) else held[torch.as_tensor(indices)]
    size = batches.batch_size
    return survey(
        Indexed(lambda rows: load(loading.BatchSampler(rows, size, False)), indices), seed
    )


def _indices(sampler: Any, dataset: Any, seed: int, ranks: Ranks) -> Sequence[Any]:
    if isinstance(sampler, loading.DistributedSampler) and sampler.num_replicas == ranks.size:
        return range(sampler.rank, len(dataset), ranks.size)  # it would pad with repeats
    if isinstance(sampler, loading.SubsetRandomSampler):
        return sampler.indices
    if type(sampler) in (loading.SequentialSampler, loading.RandomSampler):
        return range(len(sampler.data_source))
    if isinstance(sampler, loading.WeightedRandomSampler):  # one draw would repeat and miss rows
        return sampler.weights.nonzero()[:, 0].tolist()
    batches = _distinct(loading.BatchSampler(sampler, 256, False), dataset, seed)
    return [index for batch in batches for index in batch]


def _distinct(sampler: Iterable[Iterable[Any]], dataset: Any, seed: int) -> list[list[Any]]:
    """The batches of as many passes as show every row of `sampler`, less the rows seen before."""
    total = len(dataset) if hasattr(dataset, "__len__") else None
    seen: set[Any] = set()
    found, latest = [], 0
    for number in count():
        with randomness.all_global_seeds(seed + number):
            for batch in sampler:
                indices = dict.fromkeys(map(_hashable, batch))
                if new := [index for index in indices if index not in seen]:
                    seen.update(new)
                    found.append(new)
                    latest = number
                if len(seen) == total:
                    return found
        # The longer that new rows went on coming, the rarer those that are left.
        if number - latest >= max(_QUIET_PASSES, latest):
            break
        if latest >= _MOST_PASSES:
            raise InputError(
                "The loader's sampler chooses other rows at each pass, so they cannot each be "
                "counted once. Give its dataset, or a Subset of it."
            )
    return found


def _hashable(index: Any) -> Any:
    index = index.tolist() if hasattr(index, "tolist") else index
    return tuple(index) if isinstance(index, list) else index


def _iterated(loader: DataLoader[Any], seed: int) -> Rows:
    """The rows of an `IterableDataset`. Unless it divides them, each worker gives them all."""
    dataset: Any = loader.dataset
    options = {"dataset": dataset.dataset if _is_shard(dataset) else dataset}
    options["batch_size"] = loader.batch_size
    rows, workers = survey(Iterated(_like(loader, **options)), seed), loader.num_workers
    if workers < 2 or len(rows) % workers:
        return rows
    alone = Iterated(_like(loader, **options, num_workers=1))
    with randomness.all_global_seeds(seed):
        if any(seen > len(rows) // workers for seen in accumulate(map(len, alone(None)))):
            return rows
    once = survey(alone, seed)
    if once.fingerprint()[0] * workers != rows.fingerprint()[0]:
        raise InputError(
            f"The IterableDataset gives {len(once):,} rows with one worker, and {len(rows):,} with "
            f"{workers}. Divide its rows by get_worker_info(), or use num_workers=0."
        )
    return once


def _is_shard(part: Any) -> bool:
    """Whether it is Accelerate's, which pads each process's share of a sampler or dataset."""
    wraps = hasattr(part, "batch_sampler") or hasattr(part, "dataset")
    return wraps and hasattr(part, "num_processes") and hasattr(part, "process_index")


def _like(loader: DataLoader[Any], **options: Any) -> DataLoader[Any]:
    return DataLoader(**{name: getattr(loader, name) for name in _KEPT.split()} | options)
