"""Data at the door: any accepted form becomes checked tensors, which are cut into batches."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from dubiety import budget, randomness
from dubiety.errors import InputError, InputTypeError

# A module is called as module(x), module(*x) or module(**x).
Inputs = Tensor | tuple[Tensor, ...] | dict[str, Tensor]


def parts(x: Inputs) -> list[Tensor]:
    """The tensors of `x`."""
    return list(x.values() if isinstance(x, dict) else x if isinstance(x, tuple) else [x])


def each(function: Callable[..., Tensor], x: Any, *others: Any) -> Inputs:
    """Apply `function` to each tensor of `x`, beside its counterparts in `others`."""
    if isinstance(x, Mapping):
        return {key: function(part, *(o[key] for o in others)) for key, part in x.items()}
    if isinstance(x, tuple):
        return tuple(function(*group) for group in zip(x, *others, strict=True))
    return function(x, *others)


def count(x: Inputs) -> int:
    """The number of rows."""
    return len(parts(x)[0])


def take(x: Inputs, rows: slice | Tensor) -> Inputs:
    """Some rows of `x`."""
    return each(lambda part: part[rows], x)


def describe(x: Inputs) -> str:
    """The form of `x`, for a message."""

    def shape(part: Tensor) -> str:
        return f"({', '.join(['rows', *map(str, part.shape[1:])])})"

    if isinstance(x, dict):
        return "a mapping of " + ", ".join(f"{key} {shape(x[key])}" for key in sorted(x))
    return (
        "a tuple of " + ", ".join(map(shape, x)) if isinstance(x, tuple) else f"shaped {shape(x)}"
    )


def as_tensor(value: Any, name: str) -> Tensor:
    """`value` as a tensor of real numbers."""
    if isinstance(value, Tensor):
        tensor = value.to_dense()
    else:
        try:
            array = np.asarray(value)
            numeric = array.astype(float) if array.dtype == object else array
            tensor = torch.from_numpy(np.array(numeric, order="C"))
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputTypeError(
                f"{name} must be a rectangular array of numbers ({str(error).split('.')[0]}). "
                "BayesianRegressor and BayesianClassifier take tables with text."
            ) from error
    if tensor.is_complex():
        raise InputTypeError(f"{name} holds complex numbers; give real ones.")
    return tensor


def checked(value: Any, name: str) -> Tensor:
    """`value` as a finite tensor with at least one row."""
    tensor = as_tensor(value, name)
    if tensor.ndim == 0 or len(tensor) == 0:
        raise InputError(f"{name} has no rows.")
    if not tensor.sum().isfinite() and not tensor.isfinite().all():  # the sum is quicker
        row, *column = (~tensor.isfinite()).nonzero()[0].tolist()
        kind = "NaN (a missing value)" if tensor[(row, *column)].isnan() else "infinity"
        place = f"row {row}" + (f", column {', '.join(map(str, column))}" if column else "")
        raise InputError(f"{name} holds {kind} at {place}, counting from 0.")
    return tensor


def column_names(x: Any) -> list[str] | None:
    """A data frame's column names, if they are distinct and all text."""
    names = list(getattr(x, "columns", ()))
    named = names and all(isinstance(name, str) for name in names)
    return names if named and len(set(names)) == len(names) else None


def as_inputs(x: Any) -> Inputs:
    """Checked inputs, whose tensors agree on the number of rows."""
    if isinstance(x, list) and x and all(isinstance(part, Tensor) for part in x):
        x = tuple(x)  # what a DataLoader makes of a tuple
    inputs = each(lambda part: checked(part, "X"), x)
    lengths = sorted({len(part) for part in parts(inputs)})
    if len(lengths) != 1:
        raise InputError(f"The parts of X must have one number of rows, and they have {lengths}.")
    return inputs


@dataclass(frozen=True)
class Data:
    """Inputs and targets, rows first."""

    x: Inputs
    y: Tensor
    columns: list[str] | None = None  # the names of X's columns, if it had any

    def __len__(self) -> int:
        return len(self.y)

    def __getitem__(self, rows: slice | Tensor) -> "Data":
        return Data(take(self.x, rows), self.y[rows])

    def spread(self, most: int) -> "Data":
        """At most `most` rows, evenly spaced."""
        return self[:: -(-len(self) // most)]

    def chunks(self, size: int) -> Iterator["Data"]:
        """All rows in order, `size` at a time. A lone last row joins in: BatchNorm needs two."""
        if len(self) <= size + 1:
            yield self
            return
        starts = range(0, len(self) - 1, size)
        yield from (self[a:b] for a, b in pairwise([*starts, len(self)]))

    def batches(self, size: int, generator: torch.Generator) -> Iterator["Data"]:
        """Endless shuffled passes, each cut into nearly equal batches of at most `size`."""
        while True:
            if len(self) <= size:
                yield self
                continue
            order = torch.randperm(len(self), generator=generator, device=generator.device)
            yield from (self[rows] for rows in order.tensor_split(-(-len(self) // size)))


def as_data(data: Any, seed: int) -> Data:
    """Read ``(X, y)``, a mapping with ``labels``, a `Dataset` or a `DataLoader`."""
    if isinstance(data, Dataset | DataLoader):
        with randomness.borrowed(seed):
            data = _collect(data)
    x, y = _split(data)
    inputs, targets = as_inputs(x), checked(y, "y")
    if count(inputs) != len(targets):
        raise InputError(f"X has {count(inputs)} rows, but y has {len(targets)}.")
    return Data(each(Tensor.detach, inputs), targets.detach(), column_names(x))


def _split(batch: Any) -> tuple[Any, Any]:
    if isinstance(batch, Mapping) and "labels" in batch:
        return {key: part for key, part in batch.items() if key != "labels"}, batch["labels"]
    if isinstance(batch, tuple | list) and len(batch) >= 2:
        return batch[0] if len(batch) == 2 else tuple(batch[:-1]), batch[-1]
    raise InputTypeError(
        "data must be (X, y), a mapping with its targets under 'labels', or a Dataset or "
        f"DataLoader of those; got {type(batch).__name__}."
    )


def _collect(source: Dataset[Any] | DataLoader[Any]) -> tuple[Inputs, Tensor]:
    loader = source if isinstance(source, DataLoader) else DataLoader(source, batch_size=256)
    if loader.drop_last:  # those rows are data too
        options: Any = {"sampler": loader.sampler} if hasattr(loader.sampler, "__len__") else {}
        loader = DataLoader(
            loader.dataset, loader.batch_size, collate_fn=loader.collate_fn, **options
        )
    xs, ys, size = [], [], 0
    for batch in loader:
        x, y = _split(batch)
        xs.append(each(lambda part: as_tensor(part, "X"), tuple(x) if isinstance(x, list) else x))
        ys.append(as_tensor(y, "y"))
        size += sum(part.nbytes for part in parts(xs[-1]))
        budget.require(size, "Holding the data", "Fit on fewer rows.")
    if not ys:
        raise InputError("data has no rows.")
    try:
        return each(lambda *pieces: torch.cat(pieces), *xs), torch.cat(ys)
    except RuntimeError as error:
        raise InputError(f"The batches differ in shape; pad them alike. {error}") from error
