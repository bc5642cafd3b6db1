"""The one way to hold rows out."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from dubiety.data import Data
from dubiety.inference.method import Run
from dubiety.model.joint import Model
from dubiety.runtime import randomness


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


def split(model: Model, run: Run, most: int = 2000) -> tuple[Model, Data | None]:
    """A model to train, and at most `most` rows that it lacks, in the model's units.

    They are the user's validation rows if there are any, and otherwise a fifth of the model's own.
    None can be spared from fewer than ten rows, or from rows that are streamed or sharded.
    """
    data = model.data
    if run.validation is not None:
        return model, run.validation.spread(most)
    if not isinstance(data, Data) or len(data) < 10:
        return model, None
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
