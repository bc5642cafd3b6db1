"""What a model knows of one column. `inputs.Inputs` does the arithmetic that these describe."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from torch import Tensor

from dubiety.errors import InputError
from dubiety.tables import cells, labels
from dubiety.tables.conventions import Spelling, is_among, numbers_in
from dubiety.tables.notation import TYPES, Notation

CYCLES = {1.0: "time of day", 7.0: "weekday", 365.2425: "season"}  # by their length in days


@dataclass(frozen=True)
class Number:
    """A column of numbers, truths, dates, times or durations, standardised.

    Its inputs are the value, then a sine and cosine for each of the calendar's `periods`, then a
    mark for a missing value if the fit saw `gaps`.
    """

    name: str
    notation: Notation
    centre: float
    spread: float
    gaps: bool
    low: float
    high: float
    reach: float  # standard deviations beyond which the value grows only logarithmically
    bend: list[float] = field(default_factory=list)  # a, b: the value is asinh((x - a) / b)
    wild: bool = False
    periods: list[float] = field(default_factory=list)
    codes: list[float] = field(default_factory=list)  # that stand for a missing value

    @property
    def kind(self) -> str:
        """The notation's type, in words."""
        return TYPES[self.notation.type]

    @property
    def width(self) -> int:
        return 1 + 2 * len(self.periods) + self.gaps

    def without_codes(self, values: np.ndarray, spelling: Spelling) -> np.ndarray:
        """`values` with NaN for the codes, but for those that the table's options keep."""
        if not self.codes:
            return values
        kept = is_among(values, numbers_in(spelling.options.keep))
        return np.where(is_among(values, self.codes) & ~kept, np.nan, values)

    def unseen(self, values: np.ndarray) -> tuple[str, np.ndarray]:
        """What a row can hold that no training row did, and which rows do."""
        return f"{self.name} is missing", np.isnan(values) & (not self.gaps)

    def outside(self, values: np.ndarray, margin: float) -> np.ndarray:
        """Which values lie outside the training range, by more than this share of it."""
        slack = self.high * margin - self.low * margin
        return (values < self.low - slack) | (values > self.high + slack)

    def __str__(self) -> str:
        unit, cycles = self.notation.unit, [CYCLES.get(p, f"{p:g} days") for p in self.periods]
        remarks = {
            f"{self.kind} in {unit}" if unit else self.kind: True,
            "with " + " and ".join(cycles): cycles and self.notation.type == "date",
            "skewed, so on a log-like scale": self.bend,
            "with wild values, which are pulled in": self.wild,
            "with missing values": self.gaps,
            f"written as {' or '.join(map(cells.text, self.codes))}": self.codes,
        }
        return ", ".join(remark for remark, applies in remarks.items() if applies)


@dataclass(frozen=True)
class Category:
    """A column of labels, with an input for each. A missing value is the label ``""``."""

    name: str
    levels: list[str]
    # The differences by which a later label may still be a level.
    folds: list[str] = field(default_factory=lambda: list(labels.FOLDS))

    @property
    def width(self) -> int:
        return len(self.levels)

    def unseen(self, values: np.ndarray) -> tuple[str, np.ndarray]:
        return f"{self.name} has an unseen label", values < 0

    def alone(self, values: np.ndarray) -> np.ndarray:
        """Which training rows would hold an unseen label, had they been left out."""
        return np.bincount(values + 1)[values + 1] == 1

    def __str__(self) -> str:
        numbers = sum(bool(cells.number(level).values) for level in self.levels)
        text = f"category, {len(self.levels)} levels"
        if "" in self.levels:
            text += ", one for missing values"
        if numbers > 1:
            text += f"; {numbers} of them look like numbers, and are read as labels"
        return text


@dataclass(frozen=True, eq=False, kw_only=True)
class Pooled(Category):
    """A `Category` of any number of levels, whose width does not grow with them.

    Its inputs are one for each of the `common` levels, then the label's row of `table`. An unseen
    label takes the last row, and does not set the encoder's last input.
    """

    common: list[int]  # places among the levels
    table: Tensor  # (levels + 1, k)

    __eq__, __hash__ = object.__eq__, object.__hash__

    def __post_init__(self) -> None:
        if self.table.ndim != 2 or len(self.table) != len(self.levels) + 1:
            raise InputError(
                f"The table of column {self.name!r} needs a row for each of {len(self.levels):,} "
                f"levels and one more, but has shape {tuple(self.table.shape)}."
            )

    @property
    def width(self) -> int:
        return len(self.common) + self.table.shape[1]

    def __str__(self) -> str:
        return f"{super().__str__()}; pooled, with an input for {len(self.common)} common ones"


@dataclass(frozen=True)
class Constant:
    """A column with one value or none. It is no input, but a row in which it changes is unusual."""

    name: str
    label: str

    def read(self, column: pd.Series, spelling: Spelling) -> np.ndarray:
        """Whether each row's cell is something else, however either is written."""
        codes, texts = spelling.distinct(column, cells.GAPS)
        own = _meanings(self.label)
        return np.array([own.isdisjoint(_meanings(text)) for text in texts])[codes]

    def unseen(self, values: np.ndarray) -> tuple[str, np.ndarray]:
        was = f"always {self.label[:40]}" if self.label else "always empty"
        return f"{self.name} was {was} in training", values


def _meanings(text: str) -> set[object]:
    if text.casefold() in cells.GAPS:
        return {""}
    amount = cells.number(text)
    factor = Notation("number").scaled(amount)[0]
    found: set[object] = {labels.key(text), *cells.days(text).values()}
    found |= {f"{value * factor:.7g}" for value in amount.values.values()}
    if (truth := cells.TRUTHS.get(text.casefold())) is not None:
        found.add(f"{truth:g}")
    return (found | {cells.time_of_day(text), cells.duration(text)}) - {None}
