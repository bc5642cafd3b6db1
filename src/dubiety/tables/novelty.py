"""What is remembered of the training rows, to tell later rows from them."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy import linalg

from dubiety.runtime import budget
from dubiety.tables.columns import Category, Number

_MOST_INPUTS, _MOST_ROWS, _SKETCH = 300, 20_000, 256
_WIDE = 20  # columns


@dataclass(frozen=True)
class Tolerance:
    """How far an ordinary row may stray, column by column.

    Among many columns, nearly every new row sets some record. So a wide table's tolerance is what
    its training rows need, when each is compared with the others.
    """

    margin: float = 0.1  # outside a column's range, as a share of that range
    unseen: int = 0  # labels, gaps and changed constants

    @classmethod
    def of(cls, columns: list[Number | Category], values: dict[str, np.ndarray]) -> "Tolerance":
        if len(columns) <= _WIDE:
            return cls()
        rows = len(values[columns[0].name])
        margins, unseen = np.zeros(rows), np.zeros(rows, int)
        for column in columns:
            if isinstance(column, Category):
                unseen += column.alone(values[column.name])
        numbers = [values[column.name] for column in columns if isinstance(column, Number)]
        for span in budget.spans(len(numbers), budget.BLOCK_BYTES // (8 * rows)):
            halves = np.array(numbers[span]) / 2
            missing = np.isnan(halves)
            unseen += missing[missing.sum(1) == 1].sum(0)
            for signed in (halves, -halves):
                top, excess, span_of_others = _records(signed, missing)
                varied, constant = span_of_others > 0, span_of_others == 0
                np.maximum.at(margins, top[varied], excess[varied] / span_of_others[varied])
                np.add.at(unseen, top[constant & (excess > 0)], 1)
        margin = max(cls.margin, float(np.quantile(margins, 0.98, method="lower")))
        # Where few rows hold something of their own, one such thing is worth a mention.
        common = (unseen > 0).mean() > 0.1
        return cls(margin, int(np.quantile(unseen, 0.98, method="lower")) if common else 0)


@dataclass(frozen=True, eq=False)
class Cloud:
    """An ellipsoid round the training rows' numbers, wide enough for all but 1 in 500.

    A row outside it has a combination of values that the fit did not meet, such as a tall and
    very light person, even if each value is ordinary.
    """

    inputs: list[int]
    centre: torch.Tensor
    whitener: torch.Tensor
    radius: float

    @classmethod
    def of(cls, matrix: np.ndarray, inputs: list[int]) -> "Cloud | None":
        rows = matrix[:: len(matrix) // _MOST_ROWS + 1]
        if not 2 <= len(inputs) <= min(_MOST_INPUTS, len(rows) / 5):
            return None
        points = rows[:, inputs].astype(float)
        centre = points.mean(0)
        covariance = np.cov(points.T) + 1e-3 * np.eye(len(inputs))
        whitener = linalg.inv(linalg.cholesky(covariance))
        distances = np.linalg.norm((points - centre) @ whitener, axis=1)
        radius = 1.25 * float(np.quantile(distances, 0.998))
        return cls(inputs, torch.from_numpy(centre), torch.from_numpy(whitener), radius)

    def excludes(self, matrix: np.ndarray) -> np.ndarray:
        white = (matrix[:, self.inputs] - self.centre.numpy()) @ self.whitener.numpy()
        return np.asarray(np.linalg.norm(white, axis=1) > self.radius)


@dataclass(frozen=True)
class Fingerprint:
    """Short hashes of a few training rows, so that a score on those rows is not called held out."""

    whole: int
    sketch: list[int]  # the least hashes of rows that occur once (Broder 1997)
    rows_each: float  # that a hash in the sketch stands for

    @classmethod
    def of(cls, matrix: np.ndarray) -> "Fingerprint":
        hashes = _hashes(matrix)
        distinct, counts = np.unique(hashes, return_counts=True)
        once = distinct[counts == 1]
        return cls(int(hashes.sum()), once[:_SKETCH].tolist(), max(1, len(once) / _SKETCH))

    def share(self, matrix: np.ndarray) -> float:
        """About what share of these rows were trained on."""
        hashes = _hashes(matrix)
        if hashes.sum() == self.whole:
            return 1.0
        return min(1.0, np.isin(self.sketch, hashes).sum() * self.rows_each / len(matrix))


def _records(columns: np.ndarray, missing: np.ndarray) -> tuple[np.ndarray, ...]:
    """For each column, the row of its largest value, its lead over the rest, and their range."""
    each, others = np.arange(len(columns)), columns.copy()
    top = np.where(missing, -np.inf, columns).argmax(1)
    others[each, top] = np.nan
    low, high = np.fmin.reduce(others, 1), np.fmax.reduce(others, 1)
    return top, columns[each, top] - high, high - low


def _hashes(matrix: np.ndarray) -> np.ndarray:
    state = np.zeros(len(matrix), np.uint64)
    for column in matrix.T:
        state = (state ^ column.view(np.uint32)) * np.uint64(0x9E3779B97F4A7C15)
        state ^= state >> np.uint64(29)
    return (state >> np.uint64(24)).astype(np.int64)
