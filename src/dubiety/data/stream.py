"""Rows that are read again at each pass, one window at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain, count, islice

import torch

from dubiety.data.rows import Change, Data, Rows, joined
from dubiety.data.sources import Iterated, Listed, Source, Spool
from dubiety.errors import InputError
from dubiety.runtime import randomness

# A window closes at so many rows or, once it has the fewest, at so many bytes. The sample is at
# most twice as large.
WINDOW_ROWS, _WINDOW_BYTES, _FEWEST_ROWS = 16_384, 64 << 20, 32
_FEWEST_ALIKE = 8


@dataclass(frozen=True)
class Stream(Rows):
    """The `rows` of `source`, after some `changes`."""

    source: Source
    rows: int
    drawn: Data  # the sample
    seed: int
    changes: tuple[Change, ...] = ()

    def __len__(self) -> int:
        return self.rows

    @property
    def sample(self) -> Data:
        return self.drawn

    def pieces(self) -> Iterator[Data]:
        return (piece for window in self._read(None, self.seed) for piece in window)

    def shuffled(self, size: int, seed: int) -> Iterator[Data]:
        generator, longest = randomness.seeded(seed), 0
        for window in self._read(generator, seed):
            batches = [b for p in window for b in p.shuffled(size, randomness.next_seed(generator))]
            # A row of a short batch counts for more, so the batch is used that much less often.
            # A last window of one row is left out, since BatchNorm needs two.
            longest = max(longest, *map(len, batches))
            full = min(size, longest if len(batches) > 1 else self.rows)
            chances = (torch.rand(len(batches), generator=generator) * full).tolist()
            for place in torch.randperm(len(batches), generator=generator).tolist():
                if len(batches[place]) > max(chances[place], len(batches) == 1):
                    yield batches[place]

    def mapped(self, change: Change) -> "Stream":
        return replace(self, drawn=change(self.drawn), changes=(*self.changes, change))

    def _read(self, generator: torch.Generator | None, seed: int) -> Iterator[list[Data]]:
        seen = 0
        for window in windows(self.source(generator), seed):
            seen += sum(map(len, window))
            for change in self.changes:
                window = [changed for piece in window if len(changed := change(piece))]
            if window:
                yield window
        if seen != self.rows:
            raise InputError(f"data gave {self.rows:,} rows when first read, and {seen:,} later.")


def windows(batches: Iterator[Data], seed: int) -> Iterator[list[Data]]:
    """Runs of `batches`, joined where their shapes allow."""
    for number in count():
        held, rows, size = [], 0, 0
        with randomness.all_global_seeds(int(seed) + number):
            for batch in batches:
                held.append(batch.to(batch.y.device))  # a source may fill one buffer again
                rows, size = rows + len(batch), size + batch.nbytes
                if _is_full(rows, size):
                    break
        if not held:
            return
        yield joined(held)


def survey(source: Source, seed: int, once: bool = False) -> Rows:
    """Read `source` through, to check, count and sample it. One window of rows is just kept.

    An iterable is copied to disk if it can be read only `once`; and, when batches are first
    needed, if its rows come so sorted that a window would not stand for them all.
    """
    stream = windows(source(None), seed)
    head = list(islice(stream, 2))
    if not head:
        raise InputError("data has no rows.")
    if len(head) == 1:
        pieces = head[0]
        rows = sum(map(len, pieces))
        return (
            pieces[0]
            if len(pieces) == 1
            else Stream(Listed(pieces), rows, _sample(pieces, rows), seed)
        )
    census = _Census()
    every = (piece for window in chain(head, stream) for piece in census.add(window))
    if once:
        source = Listed(Spool(every))
    else:
        sum(map(len, every))
        if isinstance(source, Iterated) and census.is_sorted:
            source = _shuffling(source)
    return Stream(source, census.rows, _sample(census.kept, census.rows), seed)


def _sample(pieces: list[Data], rows: int) -> Data:
    """Those of the commonest shape."""
    sample = joined(pieces)[0]
    if len(sample) < min(_FEWEST_ALIKE, rows / 8):
        raise InputError(
            "Hardly any two rows have the same shape. Use larger batches, or pad them to a few "
            "lengths."
        )
    return sample


def _shuffling(source: Source) -> Source:
    copy = cache(lambda: Listed(Spool(p for window in windows(source(None), 0) for p in window)))
    return lambda generator: (source if generator is None else copy())(generator)


def _is_full(rows: int, size: int) -> bool:
    return rows >= WINDOW_ROWS or (rows >= _FEWEST_ROWS and size >= _WINDOW_BYTES)


class _Census:
    """Counts rows, keeps a random share of them, and watches their means drift."""

    def __init__(self) -> None:
        self.rows, self.kept = 0, list[Data]()
        self._share, self._generator = 1.0, randomness.seeded(0)
        self._windows: list[torch.Tensor] = []  # of each: rows, mean and squares, for X and y

    def add(self, window: list[Data]) -> list[Data]:
        self.rows += sum(map(len, window))
        self.kept += self._thinned(window, self._share)
        while _is_full(sum(map(len, self.kept)) // 2, sum(p.nbytes for p in self.kept) // 2):
            self.kept, self._share = joined(self._thinned(self.kept, 0.7)), 0.7 * self._share
        levels = torch.cat([self._levels(piece) for piece in window])
        squares = (levels - levels.mean(0)).square().sum(0)
        self._windows.append(torch.stack([squares * 0 + len(levels), levels.mean(0), squares]))
        return window

    @property
    def is_sorted(self) -> bool:
        """Whether the windows' means differ by more than chance, and by enough to matter."""
        rows, means, squares = torch.stack(self._windows).unbind(1)
        between = (rows * (means - (rows * means).sum(0) / self.rows).square()).sum(0)
        return bool((between > squares.sum(0) * max(0.002, 5 * len(rows) / self.rows)).any())

    def _thinned(self, pieces: list[Data], share: float) -> list[Data]:
        chosen = (p[torch.rand(len(p), generator=self._generator) < share] for p in pieces)
        return [piece for piece in chosen if len(piece)]

    @staticmethod
    def _levels(piece: Data) -> torch.Tensor:
        ends = (piece.tensors[0].reshape(len(piece), -1), piece.y.reshape(len(piece), -1))
        return torch.stack([part[:, :256].double().mean(1).cpu() for part in ends], 1)
