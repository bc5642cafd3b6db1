"""The one way to hold rows out."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dubiety.data import Data
from dubiety.inference.method import Run
from dubiety.model.joint import Model
from dubiety.runtime import randomness

_PRIME = 1_000_003


def folds(
    rows: int, count: int, seed: int, *, classes: Any = None, groups: Any = None
) -> list[np.ndarray]:
    """The sorted row numbers of `count` random folds, of nearly equal size.

    The first of five is a held-out fifth. With `classes`, one label a row, each fold has its share
    of each class, and a class that is seen once is in no fold. With `groups`, which come before
    `classes`, each group lies within one fold; with too few groups, some folds are empty.
    """
    rng = np.random.default_rng(seed)
    if groups is not None:
        _, codes, sizes = np.unique(groups, return_inverse=True, return_counts=True)
        shuffled = rng.permutation(len(sizes))
        fold_of, filled = np.empty_like(sizes), np.zeros(count)
        for group in shuffled[np.argsort(-sizes[shuffled], kind="stable")]:
            fold_of[group] = filled.argmin()
            filled[fold_of[group]] += sizes[group]
        return [np.flatnonzero(fold_of[codes] == fold) for fold in range(count)]
    order = rng.permutation(rows)
    if classes is not None:
        _, codes, sizes = np.unique(
            np.asarray(classes)[order], return_inverse=True, return_counts=True
        )
        codes = codes.reshape(-1)
        repeated = sizes[codes] > 1
        order = order[repeated][codes[repeated].argsort(kind="stable")]
    return [np.sort(order[fold::count]) for fold in range(count)]


def others(rows: int, fold: np.ndarray) -> np.ndarray:
    """The row numbers outside `fold`."""
    return np.delete(np.arange(rows), fold)


def split(
    model: Model, run: Run, most: int = 2000, *, masking: bool = False
) -> tuple[Model, Data | None]:
    """A model to train, and at most `most` rows that it lacks, in the model's units.

    They are the user's validation rows if there are any, and otherwise a fifth of the model's own.
    None can be spared from fewer than ten rows. Rows that are streamed or sharded have no numbers:
    with `masking` the held-out ones stay with a weight of zero, and otherwise there are none.
    """
    data = model.data
    if run.validation is not None:
        return model, run.validation.spread(most)
    if len(data) < 10 or not (masking or isinstance(data, Data)):
        return model, None
    if not isinstance(data, Data):
        return _masked(model, max(5, len(data.sample) // most))
    labelled = model.likelihood.has_classes and data.y.shape[1] == 1
    classes = data.y[:, 0].numpy(force=True) if labelled else None
    count = max(5, -(-len(data) // most))
    held = folds(len(data), count, randomness.next_seed(run.generator), classes=classes)[0]
    if len(held) < 2:
        return model, None
    kept, unseen = (
        data[torch.from_numpy(numbers).to(data.y.device)]
        for numbers in (others(len(data), held), held)
    )
    return replace(model, data=kept), unseen


def _masked(model: Model, count: int) -> tuple[Model, Data | None]:
    """Hold out one row in `count`, by a checksum of its values."""

    def is_held(rows: Data) -> Tensor:
        total = torch.zeros(len(rows), dtype=torch.long, device=rows.y.device)
        for tensor in rows.tensors:
            bits = tensor.reshape(len(rows), -1).float().contiguous().view(torch.int32)
            total += (bits * torch.arange(1, bits.shape[1] + 1, device=bits.device)).sum(1)
        return total % _PRIME % count == 0

    def masked(rows: Data) -> Data:
        weight = (~is_held(rows)).to(rows.y.dtype)
        return replace(rows, weight=weight if rows.weight is None else weight * rows.weight)

    sample = model.data.sample
    held = sample[is_held(sample).nonzero()[:, 0]]
    if not 2 <= len(held) <= len(sample) / 2:
        return model, None
    return replace(model, data=model.data.mapped(masked)), held
