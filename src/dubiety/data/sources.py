"""Where a stream's batches come from: a dataset, an iterable, or a temporary file."""

import pickle
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from dubiety.data.inputs import as_inputs, checked, column_names, count, each
from dubiety.data.rows import Data
from dubiety.errors import BudgetError, InputError, InputTypeError
from dubiety.runtime import budget
from dubiety.runtime.files import refusing

# Gives every row once: in the usual order, or, with a generator, in as random a one as it can.
Source = Callable[[torch.Generator | None], Iterator[Data]]

# A spool's pieces are short, so that a window mixes many of them.
_PIECE_ROWS = 128


def parsed(batch: Any, first: int = 0) -> Data:
    """``(X, y)``, or a mapping with ``labels``, checked. Messages number its rows from `first`."""
    x: Any
    if isinstance(batch, Mapping) and "labels" in batch:
        x, y = {key: part for key, part in batch.items() if key != "labels"}, batch["labels"]
    elif isinstance(batch, tuple | list) and len(batch) >= 2:
        x, y = batch[0] if len(batch) == 2 else tuple(batch[:-1]), batch[-1]
    else:
        raise InputTypeError(
            "data must be (X, y), a mapping with its targets under 'labels', or a Dataset, "
            f"DataLoader or iterable of those; got {type(batch).__name__}."
        )
    inputs, targets = as_inputs(x, first), checked(y, "y", first)
    if count(inputs) != len(targets):
        raise InputError(f"X has {count(inputs)} rows, but y has {len(targets)}.")
    return Data(each(Tensor.detach, inputs), targets.detach(), column_names(x))


@dataclass(frozen=True)
class Iterated:
    """Batches that come in an order of their own."""

    batches: Iterable[Any]
    columns: list[str] = field(default_factory=list)  # those of the first frame ever read

    def __call__(self, generator: torch.Generator | None) -> Iterator[Data]:
        first = 0
        for batch in self.batches:
            yield (data := self._aligned(parsed(batch, first), first))
            first += len(data)

    def _aligned(self, data: Data, first: int) -> Data:
        """`data`, with its columns in the first frame's order."""
        self.columns[:] = self.columns or data.columns or []
        if data.columns in (None, self.columns) or not isinstance(data.x, Tensor):
            return data
        given = data.columns or []
        if odd := sorted(set(given) ^ set(self.columns)):
            raise InputError(f"From row {first}, X's columns differ in: {', '.join(odd)}.")
        return Data(data.x[:, [given.index(name) for name in self.columns]], data.y, self.columns)


@dataclass(frozen=True)
class Indexed:
    """The batches that `load` makes of these `indices`, each of which is a row's or a batch's."""

    load: Callable[[Iterable[Any]], Iterable[Any]]
    indices: Sequence[Any]

    def __call__(self, generator: torch.Generator | None) -> Iterator[Data]:
        order: Iterable[Any] = self.indices
        if generator is not None:
            places = torch.randperm(len(self.indices), generator=generator).numpy()
            order = (self.indices[place] for place in places)
        return Iterated(self.load(order))(None)


@dataclass(frozen=True)
class Listed:
    """Pieces that can be had in any order."""

    pieces: "Sequence[Data] | Spool"

    def __call__(self, generator: torch.Generator | None) -> Iterator[Data]:
        size = len(self.pieces)
        order = torch.randperm(size, generator=generator).tolist() if generator else range(size)
        return (self.pieces[place] for place in order)


class Spool:
    """Pieces in a temporary file, which has no name and goes with this object."""

    def __init__(self, batches: Iterable[Data]) -> None:
        self._offsets = []
        with refusing("write in", "a temporary folder"):
            folder = tempfile.gettempdir()
            room, self._file = shutil.disk_usage(folder).free // 2, tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, _close, self._file)
        for batch in batches:
            if self._file.tell() + batch.nbytes > room:
                raise BudgetError(
                    f"The data would fill over half of the free space in {folder}. Give a Dataset, "
                    "or a shuffled iterable that can be read again, or set TMPDIR."
                )
            with refusing("write in", folder):
                for rows in budget.spans(len(batch), _PIECE_ROWS):
                    self._offsets.append(self._file.tell())
                    piece = batch[rows].to("cpu")
                    pickle.dump((each(_plain, piece.x), _plain(piece.y)), self._file)
                self._file.flush()

    def __len__(self) -> int:
        return len(self._offsets)

    def __getitem__(self, place: int) -> Data:
        self._file.seek(self._offsets[place])
        x, y = pickle.load(self._file)
        return Data(each(_tensor, x), _tensor(y))


def _close(file: Any) -> None:
    with suppress(OSError):  # on a full disk, closing tries the last write again
        file.close()


def _plain(tensor: Tensor) -> Any:
    """A form that pickles some twenty times faster than a tensor does."""
    return [tensor.reshape(-1).view(torch.uint8).numpy(), tensor.dtype, tensor.shape]


def _tensor(plain: Any) -> Tensor:
    return torch.from_numpy(plain[0]).view(plain[1]).view(plain[2])
