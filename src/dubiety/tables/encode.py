"""Columns as they come, to a matrix of numbers."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from dubiety import budget
from dubiety.errors import InputError
from dubiety.storage import storable

MAX_COLUMNS = 20_000
# A category rarer than the commonest `MAX_LEVELS` counts as unknown.
MAX_LEVELS = 256
_BLANKS = ["", "na", "n/a", "nan", "null", "none", "?", "-", "#n/a"]
# Standard deviations beyond which a value grows only logarithmically.
_REACH = 8.0


@storable
@dataclass(frozen=True)
class Number:
    """A numeric or date column, standardised. With `gaps`, a second input marks missing values."""

    name: str
    centre: float
    spread: float
    gaps: bool

    @classmethod
    def of(cls, name: str, values: np.ndarray) -> "Number":
        known = values[~np.isnan(values)]
        calm = known.clip(*np.quantile(known, [0.01, 0.99]))
        calm = calm if np.ptp(calm) else known
        size = np.abs(calm).max() or 1.0  # divided out, so that squares cannot overflow
        centre, spread = (calm / size).mean() * size, (calm / size).std() * size
        return cls(name, float(centre), float(spread or size), len(known) < len(values))

    @property
    def width(self) -> int:
        return 1 + self.gaps

    def encode(self, column: pd.Series, out: np.ndarray) -> np.ndarray:
        """Fill `out`, and return which rows hold something that the fit never saw."""
        values = numbers(column)
        missing = np.isnan(values)
        with np.errstate(over="ignore"):
            z = np.nan_to_num((values - self.centre) / self.spread)
        far = np.abs(z) > _REACH
        z[far] = np.sign(z[far]) * _REACH * (1 + np.log(np.abs(z[far]) / _REACH))
        out[:, 0] = z
        out[:, 1:] = missing[:, None]
        return missing & (not self.gaps)

    def __str__(self) -> str:
        return "number" + (", with missing values" if self.gaps else "")


@storable
@dataclass(frozen=True)
class Category:
    """A column of labels, with an input for each. A missing value is the label ``""``."""

    name: str
    levels: list[str]

    @property
    def width(self) -> int:
        return len(self.levels)

    def encode(self, column: pd.Series, out: np.ndarray) -> np.ndarray:
        """Fill `out`, and return which rows hold something that the fit never saw."""
        codes = pd.Index(self.levels).get_indexer(labels(column))
        known = np.flatnonzero(codes >= 0)
        out[known, codes[known]] = 1
        return codes < 0

    def __str__(self) -> str:
        return f"category, {len(self.levels)} levels"


@storable
@dataclass(frozen=True)
class Encoder:
    """How each column is read. Columns are matched by name.

    The last input is set for rows with an unknown label or an unexpected gap. Its weights meet
    little or no data, so they stay as unsure as the prior and widen those rows' intervals.
    """

    columns: list[Number | Category]
    left_out: dict[str, str]  # name to reason

    @classmethod
    def of(cls, frame: pd.DataFrame) -> "Encoder":
        if frame.shape[1] > MAX_COLUMNS:
            raise InputError(f"There are {frame.shape[1]:,} columns; the limit is {MAX_COLUMNS:,}.")
        readings = {str(name): _reading(str(name), column) for name, column in frame.items()}
        columns = [reading for reading in readings.values() if not isinstance(reading, str)]
        return cls(columns, {name: why for name, why in readings.items() if isinstance(why, str)})

    @property
    def width(self) -> int:
        return sum(column.width for column in self.columns) + 1

    def encode(self, frame: pd.DataFrame) -> np.ndarray:
        if absent := [repr(c.name) for c in self.columns if c.name not in frame.columns]:
            raise InputError(f"The table lacks columns that the model needs: {', '.join(absent)}.")
        budget.require(
            4 * len(frame) * self.width, "The encoded table", "Use fewer rows at a time."
        )
        matrix, start = np.zeros((len(frame), self.width), np.float32), 0
        for column in self.columns:
            out = matrix[:, start : start + column.width]
            matrix[:, -1] += column.encode(frame[column.name], out)
            start += column.width
        matrix[:, -1] = np.sqrt(matrix[:, -1])
        return matrix

    def describe(self) -> dict[str, str]:
        """How each column was read, or why it was left out."""
        left_out = {name: f"left out: {why}" for name, why in self.left_out.items()}
        return {column.name: str(column) for column in self.columns} | left_out


def labels(column: pd.Series) -> pd.Series:
    """Cells as trimmed text, with ``""`` for a missing one."""
    return column.astype("string").fillna("").str.strip()


def is_blank(column: pd.Series) -> np.ndarray:
    """Which cells are empty, or spell a missing number."""
    return np.asarray(labels(column).str.lower().isin(_BLANKS))


def numbers(column: pd.Series) -> np.ndarray:
    """Cells as floats, with NaN for a missing one. Dates become days."""
    if pd.api.types.is_datetime64_any_dtype(column):
        column = (pd.to_datetime(column, utc=True) - pd.Timestamp(0, tz="UTC")) / pd.Timedelta(
            days=1
        )
    elif pd.api.types.is_timedelta64_dtype(column):
        column = column / pd.Timedelta(days=1)
    values = pd.to_numeric(column, errors="coerce").to_numpy(float, na_value=np.nan)
    wrong = np.isinf(values)
    if not pd.api.types.is_numeric_dtype(column):
        wrong |= np.isnan(values) & ~is_blank(column)
    if wrong.any():
        row = int(wrong.argmax())
        raise InputError(
            f"Column {column.name!r} should hold finite numbers, but its row {row + 1} has "
            f"'{column.iloc[row]}'."
        )
    return values


def holds_numbers(column: pd.Series) -> bool:
    """Whether a column is meant as numbers, even if a few cells are mistyped."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        return False
    if column.dtype.kind in "biufmM":
        return True
    filled = labels(column)[~is_blank(column)]
    return not len(filled) or filled.str.fullmatch(r"[-+]?[\d.,]*\d\.?([eE][-+]?\d+)?").mean() > 0.8


def _reading(name: str, column: pd.Series) -> Number | Category | str:
    """How to read a column, or the reason not to."""
    if holds_numbers(column):
        values = numbers(column)
        if np.isnan(values).all():
            return "it is empty"
        return "it is constant" if (values == values[0]).all() else Number.of(name, values)
    counts = labels(column).value_counts().sort_index().sort_values(ascending=False, kind="stable")
    if len(counts) == 1:
        return "it is constant"
    if len(counts) > max(20, len(column) / 2):
        return "nearly every row differs, as in an id or free text"
    return Category(name, sorted(counts.index[:MAX_LEVELS]))
