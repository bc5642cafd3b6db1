"""Piecewise-linear inputs, with which a network can bend wherever a number has many values."""

from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np

from dubiety.errors import InputError
from dubiety.tables.columns import Number

# Sorted knots, and the height at each. It is straight between them, and level beyond.
Curve = tuple[list[float], list[float]]


@dataclass(frozen=True)
class Ramped(Number):
    """A `Number`, followed by an input that rises from 0 to 1 over each interval between `knots`.

    An input for each of its `curves` comes last. A missing value counts as the centre
    (Gorishniy et al. 2022, "piecewise linear encoding").
    """

    knots: list[float] = field(default_factory=list)  # in standardised units
    curves: list[Curve] = field(default_factory=list)

    def __post_init__(self) -> None:
        if not (np.diff(self.knots).astype(np.float32) > 0).all():
            raise InputError(f"The knots of column {self.name!r} must be distinct and sorted.")

    @property
    def width(self) -> int:
        return super().width + len(self.knots[1:]) + len(self.curves)

    @property
    def span(self) -> slice:
        """The ramps' place among the column's inputs."""
        return slice(super().width, self.width - len(self.curves))

    def __str__(self) -> str:
        knots = {*self.knots, *(knot for curve, _ in self.curves for knot in curve)}
        return f"{super().__str__()}, with {len(knots)} knots"


@dataclass(frozen=True)
class Knotted(Number):
    """A `Number`, followed by an input for each knot of each of its `grids`.

    A value shares a weight of 1 between the knots on either side of it (linear B-splines), and
    beyond a grid the last knot takes it all. A missing value touches no knot. Only files of format
    version 1 have these.
    """

    grids: list[list[float]] = field(default_factory=list)  # in standardised units

    @property
    def width(self) -> int:
        return super().width + sum(map(len, self.grids))

    @property
    def spans(self) -> list[slice]:
        """Each grid's place among the column's inputs."""
        starts = accumulate(map(len, self.grids), initial=super().width)
        return [slice(at, at + len(grid)) for at, grid in zip(starts, self.grids, strict=False)]

    def __str__(self) -> str:
        return f"{super().__str__()}, with {sum(map(len, self.grids))} knots"
