"""What a fit may ask of its rows, and rows that are in memory."""

import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice, pairwise

import torch
from torch import Tensor

from dubiety.data.inputs import Inputs, describe, each, parts, take
from dubiety.errors import InputError
from dubiety.runtime import budget, randomness
from dubiety.runtime.ranks import ALONE, Ranks

_VALUES = ("y", "weight", "exposure", "censored")

Change = Callable[["Data"], "Data"]


class Rows(ABC):
    """Training rows. Their length and sample cover all processes, and the rest only this one."""

    @abstractmethod
    def __len__(self) -> int: ...

    @property
    @abstractmethod
    def sample(self) -> "Data":
        """Rows from all over, in memory; all of them if they are held."""

    @abstractmethod
    def pieces(self) -> Iterator["Data"]:
        """Every row once, as many at a time as are held."""

    @abstractmethod
    def shuffled(self, size: int, seed: int) -> Iterator["Data"]:
        """One pass, in random batches of at most `size`."""

    @abstractmethod
    def mapped(self, change: Change) -> "Rows":
        """These rows, with a `change` that treats each row alone."""

    @property
    def ranks(self) -> Ranks:
        """The processes that have the other rows."""
        return ALONE

    def pooled(self, estimate: Tensor) -> Tensor:
        """An `estimate` made from this process's rows, averaged with the others'."""
        return estimate

    def spread(self, most: int) -> "Data":
        """At most `most` rows, evenly spaced."""
        return self.sample[:: -(-len(self.sample) // most)]

    def chunks(self, size: int) -> Iterator["Data"]:
        """Every row once, `size` at a time. A lone last row joins in: BatchNorm needs two."""
        for piece in self.pieces():
            if len(piece) <= size + 1:
                yield piece
            else:
                edges = pairwise([*range(0, len(piece) - 1, size), len(piece)])
                yield from (piece[start:stop] for start, stop in edges)

    def batches(self, size: int, generator: torch.Generator) -> "Batches":
        return Batches(self, size, randomness.next_seed(generator))

    def whole(self) -> "Data":
        """All rows of all processes, in memory."""
        held, size = [], 0
        for piece in self.pieces():
            held.append(piece)
            budget.require(size := size + piece.nbytes, "Holding the data", "Use fewer rows.")
        if self.ranks.size > 1:
            gathered = self.ranks.gather([piece.to("cpu") for piece in held])
            held = [piece.to(held[0].y.device) for pieces in gathered for piece in pieces]
        first, *others = joined(held)
        if others:
            raise InputError("The batches differ in shape, and this needs them alike. Pad them.")
        return first

    def fingerprint(self) -> tuple[int, int]:
        """Checksums of the rows, without regard to their order, and with."""
        total = chain = 0
        for chunk in self.chunks(256):
            # `contiguous` would leave an axis of length 1 with any stride.
            flat = [t.cpu().clone(memory_format=torch.contiguous_format) for t in chunk.tensors]
            rows = torch.cat(
                [t.view(-1).view(torch.uint8).view(len(chunk), -1) for t in flat], 1
            ).numpy()
            total, chain = total + sum(map(zlib.crc32, rows)), zlib.crc32(rows.data, chain)
        return total, chain


@dataclass(frozen=True)
class Data(Rows):
    """Inputs and targets in memory, rows first."""

    x: Inputs
    y: Tensor
    columns: list[str] | None = None  # the names of X's columns, if it had any
    # One value for each row, or `None`. A likelihood encodes the last two in `y`.
    weight: Tensor | None = None
    exposure: Tensor | None = None
    censored: Tensor | None = None

    def __len__(self) -> int:
        return self.y.shape[0]

    def __getitem__(self, rows: slice | Tensor) -> "Data":
        return self._with(take(self.x, rows), lambda values: values[rows])

    @property
    def tensors(self) -> list[Tensor]:
        return [*parts(self.x), *self._values.values()]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.tensors)

    @property
    def sample(self) -> "Data":
        return self

    def to(self, device: torch.device | str) -> "Data":
        """A copy on `device`."""
        x = each(lambda part: part.to(device, copy=True), self.x)
        return self._with(x, lambda values: values.to(device, copy=True))

    def beside(self, x: Inputs, device: torch.device) -> "Data":
        """These rows with other inputs, which are on `device`."""
        return self._with(x, lambda values: values.to(device))

    @property
    def _values(self) -> dict[str, Tensor]:
        """What each row has besides its inputs."""
        return {name: values for name in _VALUES if (values := getattr(self, name)) is not None}

    def _with(self, x: Inputs, change: Callable[[Tensor], Tensor]) -> "Data":
        values = {name: change(values) for name, values in self._values.items()}
        return Data(x, columns=self.columns, **values)

    def pieces(self) -> Iterator["Data"]:
        yield self

    def shuffled(self, size: int, seed: int) -> Iterator["Data"]:
        if len(self) <= size:
            return iter([self])
        generator = randomness.seeded(seed, self.y.device)
        order = torch.randperm(len(self), generator=generator, device=generator.device)
        return (self[rows] for rows in order.tensor_split(-(-len(self) // size)))

    def mapped(self, change: Change) -> "Data":
        return change(self)

    def whole(self) -> "Data":
        return self


class Batches:
    """Endless shuffled passes, which can be taken up at any batch."""

    resumable = ("place",)

    def __init__(self, rows: Rows, size: int, seed: int) -> None:
        self._rows, self._size, self._seed = rows, size, seed
        self.place = (0, 0)  # the pass, and the batches taken from it
        self._reached: tuple[int, int] | None = None

    def __iter__(self) -> "Batches":
        return self

    def __next__(self) -> Data:
        while True:
            epoch, taken = self.place
            if self._reached != self.place:
                batches = self._rows.shuffled(self._size, self._seed + epoch)
                self._left = islice(batches, taken, None)
            if (batch := next(self._left, None)) is not None:
                self.place = self._reached = (epoch, taken + 1)
                return batch
            self.place = (epoch + 1, 0)


def joined(pieces: Iterable[Data]) -> list[Data]:
    """`pieces` end to end, apart from those of different shapes. The longest comes first."""
    alike: dict[object, list[Data]] = {}
    for piece in pieces:
        alike.setdefault((describe(piece.x), piece.y.shape[1:]), []).append(piece)
    found = [
        Data(
            each(lambda *xs: torch.cat(xs), *(p.x for p in same)),
            columns=same[0].columns,
            **{name: torch.cat([getattr(p, name) for p in same]) for name in same[0]._values},
        )
        for same in alike.values()
    ]
    return sorted(found, key=len, reverse=True)
