"""How one column becomes inputs of the network."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from dubiety.errors import InputError
from dubiety.tables import cells, kinds, labels
from dubiety.tables.conventions import Spelling, is_among, numbers_in
from dubiety.tables.notation import TYPES, Notation

MAX_LEVELS = 1000
# Standard deviations beyond which a value grows only logarithmically.
_REACH = 8.0
# A training value this many standard deviations out is wild. Its column's reach is shorter.
_WILD, _WILD_REACH = 300.0, 3.0
# A column is skewed if its 1st or 99th percentile is this many interquartile ranges out.
_SKEWED = 20.0
_CYCLES = {1.0: "time of day", 7.0: "weekday", 365.2425: "season"}  # by their length in days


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
    reach: float
    bend: list[float] = field(default_factory=list)  # a, b: the value is asinh((x - a) / b)
    wild: bool = False
    periods: list[float] = field(default_factory=list)
    codes: list[float] = field(default_factory=list)  # that stand for a missing value

    @classmethod
    def of(cls, name: str, notation: Notation, values: np.ndarray, codes: list[float]) -> "Number":
        known = values[~(np.isnan(values) | is_among(values, codes))]
        bend = _bend(known) if notation.type in ("number", "duration") else []
        bent = _bent(known, bend)
        calm = bent.clip(*np.quantile(bent, [0.01, 0.99]))
        calm = calm if np.ptp(calm) else bent
        size = np.abs(calm).max() or 1.0  # divided out, so that squares cannot overflow
        centre, spread = (calm / size).mean() * size, (calm / size).std() * size or size
        wild = bool(np.abs(bent - centre).max() / _WILD > spread)
        return cls(
            name,
            notation,
            float(centre),
            float(spread),
            gaps=len(known) < len(values),
            low=float(known.min()),
            high=float(known.max()),
            reach=_WILD_REACH if wild else _REACH,
            bend=bend,
            wild=wild,
            periods=_periods(notation.type, known),
            codes=codes,
        )

    @property
    def kind(self) -> str:
        """The notation's type, in words."""
        return TYPES[self.notation.type]

    @property
    def width(self) -> int:
        return 1 + 2 * len(self.periods) + self.gaps

    def read(self, column: pd.Series, spelling: Spelling) -> np.ndarray:
        values = spelling.read(column, self.notation)
        if not self.codes:
            return values
        kept = is_among(values, numbers_in(spelling.options.keep))
        return np.where(is_among(values, self.codes) & ~kept, np.nan, values)

    def encode(self, values: np.ndarray, out: np.ndarray) -> np.ndarray:
        """Fill `out`, and return which rows hold something that the fit never saw."""
        with np.errstate(over="ignore"):
            z = np.nan_to_num((_bent(values, self.bend) - self.centre) / self.spread)
        reach = self.reach
        far = np.abs(z) > reach
        excess = np.log(np.abs(z[far]) / reach)
        z[far] = np.sign(z[far]) * (reach + (np.log1p(excess) if self.wild else reach * excess))
        out[:, 0] = z
        for i, period in enumerate(self.periods):
            angle = 2 * np.pi * values / period
            out[:, 1 + 2 * i : 3 + 2 * i] = np.nan_to_num([np.sin(angle), np.cos(angle)]).T
        if self.gaps:
            out[:, -1] = np.isnan(values)
        return self.unseen(values)[1]

    def unseen(self, values: np.ndarray) -> tuple[str, np.ndarray]:
        """What a row can hold that no training row did, and which rows do."""
        return f"{self.name} is missing", np.isnan(values) & (not self.gaps)

    def alone(self, values: np.ndarray) -> np.ndarray:
        """Which training rows would hold something unseen, had they been left out."""
        missing = np.isnan(values)
        return missing & (missing.sum() == 1)

    def outside(self, values: np.ndarray, margin: float) -> np.ndarray:
        """Which values lie outside the training range, by more than this share of it."""
        slack = self.high * margin - self.low * margin
        return (values < self.low - slack) | (values > self.high + slack)

    def __str__(self) -> str:
        unit, cycles = self.notation.unit, [_CYCLES.get(p, f"{p:g} days") for p in self.periods]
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

    def read(self, column: pd.Series, spelling: Spelling) -> np.ndarray:
        """Each row's place among the levels; -1 for an unseen label."""
        codes, texts = spelling.distinct(column, frozenset())
        return np.array(labels.places(texts, self.levels, self.folds))[codes]

    def encode(self, values: np.ndarray, out: np.ndarray) -> np.ndarray:
        """Fill `out`, and return which rows hold something that the fit never saw."""
        known = np.flatnonzero(values >= 0)
        out[known, values[known]] = 1
        return values < 0

    def unseen(self, values: np.ndarray) -> tuple[str, np.ndarray]:
        return f"{self.name} has an unseen label", values < 0

    def alone(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(values + 1)[values + 1] == 1

    def __str__(self) -> str:
        numbers = sum(bool(cells.number(level).values) for level in self.levels)
        text = f"category, {len(self.levels)} levels"
        if "" in self.levels:
            text += ", one for missing values"
        if numbers > 1:
            text += f"; {numbers} of them look like numbers, and are read as labels"
        return text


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


def learn(
    column: pd.Series, spelling: Spelling, type_: str | None
) -> Number | Category | Constant | str:
    """How to read a column, or the reason not to. `type_` is what the user says that it is."""
    name, found = str(column.name), type_ or kinds.type_of(column, spelling)
    if found == "category":
        return _category(column, spelling)
    values, notation = spelling.learn(column, found)
    if np.isnan(values).all():
        return Constant(name, "")
    role = "quantity"
    if found == "number" and not type_ and not notation.unit:
        role = kinds.role_of_numbers(column, values, MAX_LEVELS)
    if role == "date":
        return learn(column, spelling, "date")
    if role == "label":
        return _category(column, spelling)
    if (values == values[0]).all():
        return Constant(name, cells.text(column.iloc[:1].tolist()[0]))
    if role == "id":
        return "it is an id, by its name and its many whole numbers"
    codes = kinds.missing_codes(values, spelling) if found == "number" else []
    return Number.of(name, notation, values, codes)


def _category(column: pd.Series, spelling: Spelling) -> Category | Constant | str:
    name = str(column.name)
    codes, texts = spelling.distinct(column, frozenset())
    if isinstance(column.dtype, pd.CategoricalDtype):
        if column.dtype.categories.dtype == np.float32:
            texts = [labels.key(text, ["types"]) for text in texts]
        found = np.array([text or None for text in texts], object)[codes]
    else:  # where gaps are empty cells, NA is Namibia or sodium
        empty = (np.array(texts, object)[codes] == "").any()
        found = spelling.labels(column, cells.BLANKS - {"na"} if empty else cells.BLANKS)
    counts = Counter(found.tolist())
    gaps = [""] if counts.pop(None, 0) else []
    if len(counts) + len(gaps) == 1:
        return Constant(name, next(iter(counts), ""))
    if kinds.is_id_or_prose(counts):
        return "its cells hardly repeat, as in an id or free text"
    if len(counts) > MAX_LEVELS:
        raise InputError(
            f"Column {name!r} has {len(counts):,} categories; the limit is {MAX_LEVELS:,}. Merge "
            "the rare ones, or leave the column out (--ignore)."
        )
    return Category(name, sorted([*counts, *gaps], key=lambda label: (labels.key(label), label)))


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


def _bend(known: np.ndarray) -> list[float]:
    least, low, middle, high, most = np.quantile(known, [0.01, 0.25, 0.5, 0.75, 0.99]).tolist()
    tail = max(most - middle, middle - least)
    if not 0 < _SKEWED * (high - low) < tail or tail < 3 * np.ptp(np.quantile(known, [0.1, 0.9])):
        return []
    if middle - least < high - low and low > least:  # a floor, and a long tail above it
        return [least, (low - least) / 2]
    return [middle, high - low]


def _bent(values: np.ndarray, bend: list[float]) -> np.ndarray:
    return np.arcsinh((values - bend[0]) / bend[1]) if bend else values


def _periods(type_: str, days: np.ndarray) -> list[float]:
    """The cycles that the dates go round at least once, at more than one phase."""
    if type_ != "date":
        return [1.0] if type_ == "time" else []
    return [
        period
        for period in _CYCLES
        if np.ptp(days) >= period and np.abs(np.exp(2j * np.pi * days / period).mean()) < 0.95
    ]
