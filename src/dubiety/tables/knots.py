"""Piecewise-linear inputs, with which a network can bend wherever a number has many values."""

from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np

from dubiety.tables.columns import Number


@dataclass(frozen=True)
class Knotted(Number):
    """A `Number`, followed by an input for each knot of each of its `grids`.

    A value shares a weight of 1 between the knots on either side of it (linear B-splines), and
    beyond a grid the last knot takes it all. A missing value touches no knot.
    """

    grids: list[list[float]] = field(default_factory=list)  # in standardised units

    @classmethod
    def at_quantiles(cls, column: Number, standardised: np.ndarray, counts: list[int]) -> Number:
        """`column` with a grid of at most each of `counts` knots, if it has values enough."""
        shares = [np.linspace(0, 1, count) for count in counts]
        grids = [np.unique(np.quantile(standardised, q, method="nearest")) for q in shares]
        kept = [grid.tolist() for grid in grids if len(grid) > 2]
        return cls(**vars(column), grids=kept) if kept else column

    @property
    def width(self) -> int:
        return super().width + sum(map(len, self.grids))

    @property
    def spans(self) -> list[slice]:
        """Each grid's place among the column's inputs."""
        starts = accumulate(map(len, self.grids), initial=super().width)
        return [slice(at, at + len(grid)) for at, grid in zip(starts, self.grids, strict=False)]

    def encode(self, values: np.ndarray, out: np.ndarray) -> np.ndarray:
        unseen = super().encode(values, out[:, : super().width])
        rows = np.flatnonzero(~np.isnan(values))
        for grid, span in zip(self.grids, self.spans, strict=True):
            place = np.interp(out[rows, 0], grid, np.arange(len(grid)))
            left = np.minimum(place.astype(int), len(grid) - 2)
            out[rows, span.start + left] = 1 - (place - left)
            out[rows, span.start + left + 1] = place - left
        return unseen

    def __str__(self) -> str:
        return f"{super().__str__()}, with {sum(map(len, self.grids))} knots"
