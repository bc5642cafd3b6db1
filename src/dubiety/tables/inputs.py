"""The arithmetic from a table's raw numbers and label indices to a network's inputs."""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise

import torch
from torch import Tensor, nn

from dubiety.tables.columns import Category, Number, Pooled
from dubiety.tables.knots import Knotted, Ramped


class Inputs(nn.Module):
    """The inputs of these `columns`, side by side, and a last one that counts what is unseen.

    It takes `numbers` ``(N, Number columns)`` in float64, with dates in days since 1970 and NaN
    for a gap, and `labels` ``(N, Category columns)``, with -1 for an unseen one. Each kind of
    input is computed for all the columns at once, and one gather puts them in order.
    """

    order: Tensor
    unexpected: Tensor

    def __init__(self, columns: Sequence[Number | Category]) -> None:
        super().__init__()
        *starts, last = accumulate((column.width for column in columns), initial=0)
        placed = list(zip(columns, starts, strict=True))
        numbers = [(c, start) for c, start in placed if isinstance(c, Number)]
        categories = [(c, start) for c, start in placed if isinstance(c, Category)]
        self.width = last + 1
        self.standardise = _Standardise([column for column, _ in numbers])
        self.one_hot = _OneHot(categories, last) if categories else None
        parts: list[_Cycles | _Ramps | _Curves | _Hats | _Pools]
        parts = [_Cycles(numbers), _Ramps(numbers), _Curves(numbers), _Hats(numbers)]
        parts.append(_Pools(categories))
        self.parts = nn.ModuleList(part for part in parts if part.places)

        # The input that each column of `forward`'s concatenation is. None is for no input.
        places = [
            *(start for _, start in numbers),
            *(start + 1 + 2 * len(c.periods) if c.gaps else None for c, start in numbers),
            last,
            None,
            *(place for part in parts for place in part.places),
        ]
        sources = {place: source for source, place in enumerate(places)}
        zero = 2 * len(numbers) + 1
        _hold(self, torch.int64, order=[sources.get(place, zero) for place in range(self.width)])
        _hold(self, torch.float32, unexpected=[[not c.gaps, False] for c, _ in numbers])
        self.unexpected = self.unexpected.reshape(-1, 2)

    def forward(self, numbers: Tensor, labels: Tensor) -> Tensor:
        z, missing = self.standardise(numbers), numbers.isnan().float()
        parts = [part(numbers, z, labels) for part in self.parts]
        inputs = torch.cat([z, missing, missing @ self.unexpected, *parts], 1)
        inputs = inputs.index_select(1, self.order)
        if self.one_hot is not None:
            inputs.scatter_add_(1, *self.one_hot(labels))
        inputs.narrow(1, -1, 1).sqrt_()
        return inputs


class _Standardise(nn.Module):
    """Each number's first input: bent, centred, scaled, pulled in beyond its reach; 0 for a gap."""

    centre: Tensor
    spread: Tensor
    reach: Tensor
    wild: Tensor
    bent: Tensor
    origin: Tensor
    unit: Tensor

    def __init__(self, columns: list[Number]) -> None:
        super().__init__()
        bends = {i: column.bend for i, column in enumerate(columns) if column.bend}
        self.bends = bool(bends)
        _hold(self, torch.int64, bent=list(bends))
        _hold(self, torch.bool, wild=[column.wild for column in columns])
        _hold(
            self,
            torch.float64,
            centre=[column.centre for column in columns],
            spread=[column.spread for column in columns],
            reach=[column.reach for column in columns],
            origin=[origin for origin, _ in bends.values()],
            unit=[unit for _, unit in bends.values()],
        )

    def forward(self, numbers: Tensor) -> Tensor:
        if self.bends:
            bent = ((numbers.index_select(1, self.bent) - self.origin) / self.unit).asinh()
            numbers = numbers.index_copy(1, self.bent, bent)
        z, reach = ((numbers - self.centre) / self.spread).nan_to_num(), self.reach
        far = z.abs() > reach
        if torch.compiler.is_exporting() or far.any():
            excess = (z.abs() / reach).clamp(min=1).log()
            pulled = reach + torch.where(self.wild, excess.log1p(), reach * excess)
            z = torch.where(far, z.sign() * pulled, z)
        return z.float()


class _Cycles(nn.Module):
    """The sines, then the cosines, of the calendar's periods."""

    source: Tensor
    period: Tensor

    def __init__(self, numbers: list[tuple[Number, int]]) -> None:
        super().__init__()
        cycles = [
            (source, period, start + 1 + 2 * i)
            for source, (column, start) in enumerate(numbers)
            for i, period in enumerate(column.periods)
        ]
        self.places = [place + cosine for cosine in (0, 1) for *_, place in cycles]
        _hold(self, torch.int64, source=[source for source, *_ in cycles])
        _hold(self, torch.float64, period=[period for _, period, _ in cycles])

    def forward(self, numbers: Tensor, z: Tensor, labels: Tensor) -> Tensor:
        angle = 2 * math.pi * numbers.index_select(1, self.source) / self.period
        return torch.cat([angle.sin(), angle.cos()], 1).float().nan_to_num()


class _Rise(nn.Module):
    """For each (source, a, b), a line from 0 where that number is a to 1 where it is b, clamped."""

    source: Tensor
    start: Tensor
    run: Tensor

    def __init__(self, lines: list[tuple[int, float, float]], dtype: torch.dtype) -> None:
        super().__init__()
        _hold(self, torch.int64, source=[source for source, _, _ in lines])
        _hold(self, dtype, start=[a for _, a, _ in lines], run=[b - a for _, a, b in lines])

    def forward(self, z: Tensor) -> Tensor:
        return (z.index_select(1, self.source) - self.start).div_(self.run).clamp_(0, 1)


class _Ramps(nn.Module):
    """The further inputs of `Ramped` columns."""

    def __init__(self, numbers: list[tuple[Number, int]]) -> None:
        super().__init__()
        self.places: list[int] = []
        lines = []
        for source, (column, start) in enumerate(numbers):
            if isinstance(column, Ramped):
                self.places += range(start + column.span.start, start + column.span.stop)
                lines += [(source, a, b) for a, b in pairwise(column.knots)]
        self.rise = _Rise(lines, torch.float32)

    def forward(self, numbers: Tensor, z: Tensor, labels: Tensor) -> Tensor:
        return self.rise.forward(z)


class _Curves(nn.Module):
    """The last inputs of `Ramped` columns. Each curve is padded with level pieces."""

    source: Tensor
    knots: Tensor
    heights: Tensor
    slopes: Tensor

    def __init__(self, numbers: list[tuple[Number, int]]) -> None:
        super().__init__()
        self.places: list[int] = []
        sources, curves = [], []
        for source, (column, start) in enumerate(numbers):
            if isinstance(column, Ramped):
                self.places += range(start + column.span.stop, start + column.width)
                sources += [source] * len(column.curves)
                curves += column.curves
        size = 1 + max((len(knots) for knots, _ in curves), default=0)
        knots, heights = ([c[i] + c[i][-1:] * (size - len(c[i])) for c in curves] for i in (0, 1))
        _hold(self, torch.int64, source=sources)
        _hold(self, torch.float32, knots=knots, heights=heights)
        self.register_buffer(
            "slopes", (self.heights.diff() / self.knots.diff()).nan_to_num(0, 0, 0)
        )

    def forward(self, numbers: Tensor, z: Tensor, labels: Tensor) -> Tensor:
        z = z.T.index_select(0, self.source).clamp(self.knots[:, :1], self.knots[:, -1:])
        if torch.compiler.is_exporting():  # ONNX has no search
            piece = (z[..., None] > self.knots[:, None]).sum(2)
        else:
            piece = torch.searchsorted(self.knots, z)
        piece = (piece - 1).clamp(min=0)
        start, height, slope = (t.gather(1, piece) for t in (self.knots, self.heights, self.slopes))
        return (height + slope * (z - start)).T


class _Hats(nn.Module):
    """The further inputs of `Knotted` columns: the lesser of the rises from a knot's neighbours."""

    def __init__(self, numbers: list[tuple[Number, int]]) -> None:
        super().__init__()
        self.places: list[int] = []
        left, right = [], []
        for source, grid, first in _grids(numbers):
            self.places += range(first, first + len(grid))
            beside = [grid[1], *grid, grid[-2]]  # an end has one neighbour
            left += [(source, beside[i], knot) for i, knot in enumerate(grid)]
            right += [(source, beside[i + 2], knot) for i, knot in enumerate(grid)]
        self.left, self.right = _Rise(left, torch.float64), _Rise(right, torch.float64)

    def forward(self, numbers: Tensor, z: Tensor, labels: Tensor) -> Tensor:
        hats = torch.minimum(self.left(z), self.right(z)).float().abs()  # -0 would hash otherwise
        return hats.masked_fill(numbers.isnan().index_select(1, self.left.source), 0)


class _Pools(nn.Module):
    """The rows of the `Pooled` columns' tables, which lie end to end with the unseen row first."""

    source: Tensor
    stride: Tensor
    offset: Tensor
    entries: Tensor

    def __init__(self, categories: list[tuple[Category, int]]) -> None:
        super().__init__()
        self.places: list[int] = []
        offsets: list[int] = []
        sources, strides, tables = [], [], [torch.zeros(0, dtype=torch.float32)]
        for source, (column, start) in enumerate(categories):
            if isinstance(column, Pooled):
                count, before = column.table.shape[1], sum(map(len, tables))
                self.places += range(start + len(column.common), start + column.width)
                sources += [source] * count
                strides += [count] * count
                offsets += range(before + count, before + 2 * count)
                tables.append(column.table.to("cpu", torch.float32).roll(1, 0).flatten())
        _hold(self, torch.int64, source=sources, stride=strides, offset=offsets)
        self.register_buffer("entries", torch.cat(tables))

    def forward(self, numbers: Tensor, z: Tensor, labels: Tensor) -> Tensor:
        return self.entries[labels.index_select(1, self.source) * self.stride + self.offset]


class _OneHot(nn.Module):
    """For each label, the input that it adds to and the amount: 1, or 0 if it has no input."""

    first: Tensor
    place: Tensor
    amount: Tensor

    def __init__(self, categories: list[tuple[Category, int]], last: int) -> None:
        super().__init__()
        # Each column has an entry for an unseen label, and then one for each level.
        *firsts, end = accumulate((len(column.levels) + 1 for column, _ in categories), initial=1)
        place, amount = [last] * (end - 1), [0] * (end - 1)
        for (column, start), first in zip(categories, firsts, strict=True):
            pooled = isinstance(column, Pooled)
            own = column.common if isinstance(column, Pooled) else range(column.width)
            amount[first - 1] = int(not pooled)
            for at, level in enumerate(own, start):
                place[first + level], amount[first + level] = at, 1
        _hold(self, torch.int64, first=firsts, place=place)
        _hold(self, torch.float32, amount=amount)

    def forward(self, labels: Tensor) -> tuple[Tensor, Tensor]:
        entries = labels + self.first
        return self.place.take(entries), self.amount.take(entries)


def _grids(numbers: list[tuple[Number, int]]) -> Iterator[tuple[int, list[float], int]]:
    """Each grid of knots, between its column's place among the numbers and its first input."""
    for source, (column, start) in enumerate(numbers):
        if isinstance(column, Knotted):
            for grid, span in zip(column.grids, column.spans, strict=True):
                yield source, grid, start + span.start


def _hold(module: nn.Module, dtype: torch.dtype, **buffers: Sequence[object]) -> None:
    for name, values in buffers.items():
        module.register_buffer(name, torch.tensor(values, dtype=dtype, device="cpu"))
