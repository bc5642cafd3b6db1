"""Whole columns as values. What one cell leaves open, the other cells or an option settle."""

from collections.abc import Callable
from dataclasses import dataclass, field, fields
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from dubiety.errors import InputError
from dubiety.tables import cells

# The key in a frame's `attrs` under which `read_table` says how the file spells things.
HINTS = "dubiety"
ORDERS = ("dmy", "mdy", "ymd")
_PLAIN = r"(-?[0-9]+(\.[0-9]+)?([eE][-+]?[0-9][0-9]?)?)?"
_SAMPLE = 2000
# Day 0 of a spreadsheet's serial dates, and the serial numbers taken for dates: 1927 to 2173.
_SERIAL_ZERO, _SERIALS = -25569, (10_000, 100_000)


@dataclass
class Spelling:
    """How one table writes its values.

    `decimal` and `dates` are options, and bind. Without them a column's own cells decide, then
    the table's other columns, then `usual`. `seen` records the outcome for each option, and
    `chosen` for each column, whose later batches of rows are held to it.
    """

    missing: list[str] = field(default_factory=list)
    decimal: str | None = None
    dates: str | None = None
    usual: dict[str, str] = field(default_factory=dict)
    seen: dict[str, str] = field(default_factory=dict)
    chosen: dict[Any, str] = field(default_factory=dict)
    points_may_group: bool = False  # whether 1.234 could be over a thousand
    frame: pd.DataFrame | None = None

    @classmethod
    def of(cls, frame: pd.DataFrame, learned: dict[str, Any] | None = None) -> "Spelling":
        """The spelling of `frame`, which falls back on what was `learned` from a training table."""
        hints, learned = frame.attrs.get(HINTS, {}), learned or {}
        given = {f.name: hints[f.name] for f in fields(cls) if f.name in hints}
        given["missing"] = [*learned.get("missing", []), *hints.get("missing", [])]
        given["usual"] = learned.get("usual", {}) | hints.get("usual", {})
        return cls(**given, frame=frame)

    def learned(self) -> dict[str, Any]:
        """What later tables should inherit."""
        return {"missing": self.missing, "usual": self.seen}

    def distinct(self, column: pd.Series, blanks: frozenset[str]) -> tuple[np.ndarray, list[str]]:
        """Each row's place among the distinct texts. A missing cell's text is ``""``."""
        try:
            codes, found = pd.factorize(column, use_na_sentinel=True)
        except TypeError:  # lists and other cells that cannot be hashed
            codes, found = pd.factorize(column.map(str, na_action="ignore"))
        gaps = blanks | {cells.text(code).casefold() for code in self.missing}
        texts = ["" if t.casefold() in gaps else t for t in map(cells.text, found.tolist())]
        return codes, [*texts, ""]  # a missing cell's code is -1

    def labels(self, column: pd.Series) -> np.ndarray:
        """Cells as class labels, each in its commonest spelling; `None` for a missing one."""
        codes, texts = self.distinct(column, cells.BLANKS)
        order = np.bincount(codes % len(texts), minlength=len(texts)).argsort(kind="stable")
        spelled = {cells.key(texts[i]): texts[i] or None for i in order}
        return np.array([spelled[cells.key(t)] for t in texts], object)[codes]

    def numbers(self, column: pd.Series, unit: str | None = None) -> tuple[np.ndarray, str]:
        """Cells as floats, with NaN for a missing one, and the `unit` that they share."""
        if column.dtype.kind == "m":
            column = column / pd.Timedelta(days=1)
        if column.dtype.kind in "biuf":
            values = column.to_numpy(float, na_value=np.nan, copy=True)
            _refuse(column, np.isinf(values), "finite numbers")
        elif (plain := self._plain(column)) is not None:
            values = plain
        else:  # a true number among text is not subject to spelling
            true = np.array([isinstance(cell, Real | Decimal) for cell in column.to_numpy(object)])
            values, unit = self._written(column.mask(true), unit)
            values[true] = column[true].astype(float)
            _refuse(column, np.isinf(values), "finite numbers")
        for code in self.missing:
            if readings := cells.number(cells.text(code))[0]:
                values[values == next(iter(readings.values()))] = np.nan
        return values, unit or ""

    def truths(self, column: pd.Series) -> np.ndarray:
        """Yes and no, as 1 and 0."""
        codes, texts = self.distinct(column, cells.GAPS)
        meanings = cells.TRUTHS | {"1": 1.0, "0": 0.0, "": np.nan}
        values = np.array([meanings.get(t.casefold(), np.inf) for t in texts])[codes]
        _refuse(column, np.isinf(values), "yes or no")
        return values

    def days(self, column: pd.Series) -> np.ndarray:
        """Dates as days since 1970, in UTC if they have a time zone."""
        if column.dtype.kind == "M":
            elapsed = pd.to_datetime(column, utc=True) - pd.Timestamp(0, tz="UTC").as_unit("s")
            return np.asarray((elapsed / pd.Timedelta(days=1)).to_numpy(float, na_value=np.nan))
        codes, texts = self.distinct(column, cells.GAPS)
        readings = [_day_or_serial(t) for t in texts]
        return self._choose(column, codes, texts, readings, "dates")

    def times(self, column: pd.Series) -> np.ndarray:
        """Times of day, as shares of the day."""
        codes, texts = self.distinct(column, cells.GAPS)
        found = [cells.time_of_day(t) if t else np.nan for t in texts]
        _refuse(column, np.array([value is None for value in found])[codes], "times of day")
        return np.array(found, float)[codes]

    def _plain(self, column: pd.Series) -> np.ndarray | None:
        """The values of a column like 12.5, without a step in Python for each cell."""
        mark = self.decimal or self.chosen.get(column.name)
        if mark == "," or not isinstance(column.dtype, pd.StringDtype):
            return None
        column = column.astype("string[pyarrow]").fillna("")
        if not column.str.fullmatch(_PLAIN).all():
            return None
        if mark is None and column.str.contains(".", regex=False).any():
            if column.str.fullmatch(r"(-?[0-9]+|-?[1-9][0-9]{0,2}\.[0-9]{3})?").all():
                return None
            self.seen.setdefault("decimal", self.chosen.setdefault(column.name, "."))
        values = column.mask(column == "").astype("float64[pyarrow]")
        return np.array(values.to_numpy(float, na_value=np.nan))

    def _written(self, column: pd.Series, unit: str | None) -> tuple[np.ndarray, str]:
        codes, texts = self.distinct(column, cells.GAPS)
        readings, units = zip(*map(cells.number, texts), strict=True)
        values = self._choose(column, codes, texts, list(readings), "decimal")
        first = next(filter(None, units), "")
        # A model that saw bare amounts can take them with a currency sign, but not as 12% or 3 g.
        unit = first if unit is None or (not unit and first in cells.CURRENCIES) else unit
        wrong = np.array([other not in ("", unit) for other in units])[codes]
        _refuse(column, wrong, f"numbers in {unit}" if unit else "numbers without a unit")
        return values, unit

    def _choose(
        self,
        column: pd.Series,
        codes: np.ndarray,
        texts: list[str],
        readings: list[dict[str, float]],
        option: str,
    ) -> np.ndarray:
        """The values under the one convention that fits every cell."""
        ways, _, what = _CONVENTIONS[option]
        given = getattr(self, option) or self.chosen.get(column.name)
        table = {
            way: np.array(
                [r.get(way, np.inf) if t else np.nan for t, r in zip(texts, readings, strict=True)]
            )
            for way in ([given] if given else ways)
        }
        likeliest = min(table.values(), key=lambda values: np.isinf(values).sum())
        _refuse(
            column,
            np.isinf(likeliest)[codes],
            what + f" (as with --{option} {given})" * bool(given),
        )
        table = {way: values for way, values in table.items() if not np.isinf(values).any()}
        if "ymd" in table and len(table) > 1 and self.usual.get(option) != "ymd":
            del table["ymd"]  # 04/03/10 has its year last unless the table shows otherwise
        way = next(iter(table))
        differs = np.nan_to_num(np.ptp(list(table.values()), axis=0)) > 0
        if differs.any():
            way = self._settle(option, list(table), column, differs[codes])
        if differs.any() or len(table) == 1:
            self.seen.setdefault(option, self.chosen.setdefault(column.name, way))
        return np.asarray(table[way][codes])

    def _settle(self, option: str, ways: list[str], column: pd.Series, open_: np.ndarray) -> str:
        if self.seen.get(option) in ways:
            return self.seen[option]
        read = _CONVENTIONS[option][1]
        shown = set()
        for _, other in () if self.frame is None else self.frame.iloc[:_SAMPLE].items():
            if other.dtype.kind == "O":
                found = [read(t) for t in self.distinct(other, cells.GAPS)[1] if t]
                fitting = [way for way in ways if all(way in reading for reading in found)]
                # Only text says how text is spelled: a workbook's true numbers do not.
                if len(fitting) == 1 and all(isinstance(cell, str) for cell in other.dropna()):
                    shown.add(fitting[0])
        if len(shown) == 1:
            return shown.pop()
        if self.usual.get(option) in ways:
            return self.usual[option]
        row = int(open_.argmax())
        if option == "decimal" and not self.points_may_group and "," not in str(column.iloc[row]):
            return "."
        choices = " or ".join(f"--{option} {way}" for way in ways)
        raise InputError(
            f"Column {column.name!r} can be read in two ways: nothing in the table says what "
            f"'{column.iloc[row]}' in row {_row(column, row)} means. "
            + (
                f"Settle it with {choices}."
                if HINTS in column.attrs
                else "Convert it to numbers or dates first."
            )
        )


def sample(column: pd.Series) -> pd.Series:
    """Enough of a column's filled cells, from all along it, to tell its kind."""
    filled = column[column.notna() & (column != "")] if len(column) > _SAMPLE else column
    return filled.iloc[:: len(filled) // _SAMPLE + 1]


def _day_or_serial(text: str) -> dict[str, float]:
    serial = cells.number(text)[0].get(".", 0) if text.replace(".", "", 1).isdecimal() else 0
    if _SERIALS[0] <= serial < _SERIALS[1]:
        return dict.fromkeys(ORDERS, serial + _SERIAL_ZERO)
    return cells.days(text)


def _row(column: pd.Series, place: int) -> int:
    """The row's number from 1, within the whole file if the column is from one."""
    return int(column.index[place] if HINTS in column.attrs else place) + 1


def _refuse(column: pd.Series, wrong: np.ndarray, what: str) -> None:
    if wrong.any():
        place = int(wrong.argmax())
        raise InputError(
            f"Column {column.name!r} should hold {what}, but its row {_row(column, place)} has "
            f"'{str(column.iloc[place])[:60]}'. Correct that cell, or name it with --missing if "
            "it marks a gap. To fit the column as labels, use --category or a categorical dtype."
        )


_CONVENTIONS: dict[str, tuple[tuple[str, ...], Callable[[str], dict[str, float]], str]] = {
    "decimal": ((".", ","), lambda text: cells.number(text)[0], "finite numbers"),
    "dates": (ORDERS, cells.days, "dates"),
}
