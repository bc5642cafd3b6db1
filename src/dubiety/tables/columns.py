"""How one column becomes inputs of the network."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from dubiety.errors import InputError
from dubiety.tables import cells, kinds
from dubiety.tables.conventions import Spelling

MAX_LEVELS = 1000
# Standard deviations beyond which a value grows only logarithmically.
_REACH = 8.0
# A training value this many standard deviations out is wild. Its column's reach is shorter.
_WILD, _WILD_REACH = 300.0, 3.0
# A column is skewed if its 1st or 99th percentile is this many interquartile ranges out.
_SKEWED = 20.0
_CYCLES = {"time of day": 1.0, "weekday": 7.0, "season": 365.2425}


@dataclass(frozen=True)
class Number:
    """A column of numbers, truths, dates or times, standardised.

    Its inputs are the value, then a sine and cosine for each cycle of the calendar, then a mark
    for a missing value if the fit saw `gaps`.
    """

    name: str
    kind: str
    centre: float
    spread: float
    gaps: bool
    low: float
    high: float
    unit: str = ""
    bend: list[float] = field(default_factory=list)  # a, b: the value is asinh((x - a) / b)
    wild: bool = False
    cycles: list[str] = field(default_factory=list)
    code: float | None = None  # a repeated extreme, which may stand for a missing value

    @classmethod
    def of(cls, name: str, kind: str, values: np.ndarray, unit: str) -> "Number":
        known = values[~np.isnan(values)]
        bend = _bend(known) if kind == "number" else []
        bent = _bent(known, bend)
        calm = bent.clip(*np.quantile(bent, [0.01, 0.99]))
        calm = calm if np.ptp(calm) else bent
        size = np.abs(calm).max() or 1.0  # divided out, so that squares cannot overflow
        centre, spread = (calm / size).mean() * size, (calm / size).std() * size or size
        return cls(
            name,
            kind,
            float(centre),
            float(spread),
            gaps=len(known) < len(values),
            low=float(known.min()),
            high=float(known.max()),
            unit=unit,
            bend=bend,
            wild=bool(np.abs(bent - centre).max() / _WILD > spread),
            cycles=_cycles(kind, known),
            code=suspected_code(known) if kind == "number" else None,
        )

    @property
    def width(self) -> int:
        return 1 + 2 * len(self.cycles) + self.gaps

    def read(self, column: pd.Series, spelling: Spelling) -> np.ndarray:
        return _values(column, self.kind, spelling, self.unit)[0]

    def encode(self, values: np.ndarray, out: np.ndarray) -> np.ndarray:
        """Fill `out`, and return which rows hold something that the fit never saw."""
        missing = np.isnan(values)
        with np.errstate(over="ignore"):
            z = np.nan_to_num((_bent(values, self.bend) - self.centre) / self.spread)
        reach = _WILD_REACH if self.wild else _REACH
        far = np.abs(z) > reach
        excess = np.log(np.abs(z[far]) / reach)
        z[far] = np.sign(z[far]) * (reach + (np.log1p(excess) if self.wild else reach * excess))
        out[:, 0] = z
        for i, cycle in enumerate(self.cycles):
            angle = 2 * np.pi * values / _CYCLES[cycle]
            out[:, 1 + 2 * i : 3 + 2 * i] = np.nan_to_num([np.sin(angle), np.cos(angle)]).T
        if self.gaps:
            out[:, -1] = missing
        return missing & (not self.gaps)

    def unusual(self, values: np.ndarray) -> dict[str, np.ndarray]:
        margin = self.high / 10 - self.low / 10
        outside = (values < self.low - margin) | (values > self.high + margin)
        return {
            f"{self.name} is outside the training range": outside,
            f"{self.name} is missing": np.isnan(values) & (not self.gaps),
        }

    def __str__(self) -> str:
        remarks = {
            self.kind + f" in {self.unit}" * bool(self.unit): True,
            "with " + " and ".join(self.cycles): self.cycles and self.kind == "date",
            "skewed, so on a log-like scale": self.bend,
            "with wild values, which are pulled in": self.wild,
            "with missing values": self.gaps,
            code_remark(self.code): self.code is not None,
        }
        return ", ".join(remark for remark, applies in remarks.items() if applies)


@dataclass(frozen=True)
class Category:
    """A column of labels, with an input for each. A missing value is the label ``""``."""

    name: str
    levels: list[str]

    @property
    def width(self) -> int:
        return len(self.levels)

    def read(self, column: pd.Series, spelling: Spelling) -> np.ndarray:
        """Each row's place among the levels; -1 for an unseen label."""
        places = {cells.key(level): place for place, level in enumerate(self.levels)}
        codes, texts = spelling.distinct(column, cells.BLANKS)
        return np.array([places.get(cells.key(text), -1) for text in texts])[codes]

    def encode(self, values: np.ndarray, out: np.ndarray) -> np.ndarray:
        """Fill `out`, and return which rows hold something that the fit never saw."""
        known = np.flatnonzero(values >= 0)
        out[known, values[known]] = 1
        return values < 0

    def unusual(self, values: np.ndarray) -> dict[str, np.ndarray]:
        return {f"{self.name} has an unseen label": values < 0}

    def __str__(self) -> str:
        numbers = sum(bool(cells.number(level)[0]) for level in self.levels)
        return (
            f"category, {len(self.levels)} levels"
            + ", one for missing values" * ("" in self.levels)
            + f"; {numbers} of them look like numbers, and are read as labels" * (numbers > 1)
        )


def learn(name: str, column: pd.Series, spelling: Spelling) -> Number | Category | str:
    """How to read a column, or the reason not to."""
    kind = kinds.kind_of(column, spelling)
    if kind == "category":
        return _category(name, column, spelling)
    values, unit = _values(column, kind, spelling, None)
    if np.isnan(values).all():
        return "it is empty"
    if (values == values[0]).all():
        return "it is constant"
    if kind == "number" and kinds.is_numbered_id(name, values):
        return "it is an id, by its name and its many whole numbers"
    return Number.of(name, kind, values, unit)


def suspected_code(known: np.ndarray) -> float | None:
    """A round extreme such as -200 or 9999 that recurs, well apart from all other values."""
    low, high = known.min(), known.max()
    for code, looks_it in (
        (low, low <= -9 and low % 1 == 0),
        (high, high in (99, 999, 9999, 99999)),
    ):
        rest = known[known != code]
        if not looks_it or len(known) - len(rest) < 3 or len(np.unique(rest)) < 5:
            continue
        if np.abs(rest - code).min() > min(np.ptp(rest), abs(code) / 2):
            return float(code)
    return None


def code_remark(code: float | None) -> str:
    return f"where {code or 0:g} is taken as a value (if it marks a gap: --missing {code or 0:g})"


def _values(
    column: pd.Series, kind: str, spelling: Spelling, unit: str | None
) -> tuple[np.ndarray, str]:
    if kind == "number":
        return spelling.numbers(column, unit)
    read = {"yes or no": spelling.truths, "date": spelling.days, "time of day": spelling.times}
    return read[kind](column), ""


def _category(name: str, column: pd.Series, spelling: Spelling) -> Category | str:
    counts = Counter(spelling.labels(column).tolist())
    gaps = counts.pop(None, 0)
    if len(counts) + bool(gaps) == 1:
        return "it is constant" if counts else "it is empty"
    if kinds.is_id_or_prose(counts):
        return "its cells hardly repeat, as in an id or free text"
    if len(counts) > MAX_LEVELS:
        raise InputError(
            f"Column {name!r} has {len(counts):,} categories; the limit is {MAX_LEVELS:,}. Merge "
            "the rare ones, or leave the column out (--ignore)."
        )
    levels = {cells.key(label): label for label in [*counts, *[""] * bool(gaps)]}
    return Category(name, [levels[key] for key in sorted(levels)])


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


def _cycles(kind: str, days: np.ndarray) -> list[str]:
    """The cycles that the dates go round at least once, at more than one phase."""
    if kind != "date":
        return ["time of day"] * (kind == "time of day")
    return [
        cycle
        for cycle, period in _CYCLES.items()
        if np.ptp(days) >= period and np.abs(np.exp(2j * np.pi * days / period).mean()) < 0.95
    ]
