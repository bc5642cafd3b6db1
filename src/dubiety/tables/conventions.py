"""Whole columns as values. An option, the model or other cells settle what a cell leaves open."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import compute

from dubiety.errors import InputError
from dubiety.tables import cells, labels
from dubiety.tables.notation import Notation, last_year_of, magnitudes_of, years
from dubiety.tables.table import CHOICES, Options, options_of

_PLAIN = r"^-?[0-9]+(\.[0-9]+)?([eE][-+]?[0-9][0-9]?)?$"
_GROUPED = r"^-?[1-9][0-9]{0,2}\.[0-9]{3}$"
_SAMPLE = 2000
# Day 0 of a spreadsheet's serial dates, and the serial numbers taken for dates: 1927 to 2173.
SERIAL_ZERO, _SERIALS = -25569, (10_000, 100_000)
Readings = list[dict[str, float]]  # for each text, its value under each convention that fits
_CONVENTIONS: dict[str, tuple[Callable[[str], dict[str, float]], str]] = {
    "decimal": (lambda text: cells.number(text).values, "finite numbers"),
    "dates": (cells.days, "dates"),
}


@dataclass
class Spelling:
    """How one table writes its values.

    Options bind. Without them, a cell with two readings is read as the model's `own` table was.
    Without a model, its column's other cells decide, then the other columns, then `options.usual`.
    `seen` records the outcome for each option, and `chosen` for each column, whose later batches
    of rows are held to it.
    """

    options: Options
    frame: pd.DataFrame
    own: dict[str, str] = field(default_factory=dict)
    seen: dict[str, str] = field(default_factory=dict)
    scales: bool = True  # whether the model's own target was read with $950K as 950,000
    chosen: dict[Any, str] = field(default_factory=dict)
    # For the model's convention and a rival: a cell that differs under them, and one that fits
    # only the rival. A table with both is refused.
    open: dict[tuple[str, str], str] = field(default_factory=dict)
    contrary: dict[tuple[str, str], str] = field(default_factory=dict)

    @classmethod
    def of(cls, frame: pd.DataFrame, learned: dict[str, Any] | None = None) -> "Spelling":
        """The spelling of `frame`, for a model that `learned` this from its training table."""
        options = options_of(frame)
        if learned:
            options = replace(
                options,
                missing=[*learned["missing"], *options.missing],
                keep=[*learned["keep"], *options.keep],
                usual=learned["usual"] | options.usual,
            )
        given = {name: way for name in CHOICES if (way := getattr(options, name))}
        own, scales = (learned["own"], learned["scales"]) if learned else ({}, True)
        return cls(options, frame, own, given, scales)

    def learned(self) -> dict[str, Any]:
        """What later tables should inherit."""
        codes = {"missing": self.options.missing, "keep": self.options.keep}
        return codes | {"usual": {}, "own": self.seen, "scales": self.scales}

    def distinct(self, column: pd.Series, blanks: frozenset[str]) -> tuple[np.ndarray, list[str]]:
        """Each row's place among the distinct texts. A missing cell's text is ``""``."""
        try:
            codes, found = pd.factorize(column, use_na_sentinel=True)
        except (TypeError, pa.ArrowException):  # lists and other cells that cannot be hashed
            codes, found = pd.factorize(column.astype(object).map(str, na_action="ignore"))
        texts = self.blanked(map(cells.text, found.tolist()), blanks)
        return codes, [*texts, ""]  # a missing cell's code is -1

    def blanked(self, texts: Iterable[str], blanks: frozenset[str]) -> list[str]:
        """`texts`, with ``""`` for the `blanks` that are not kept and for the missing codes."""
        gaps = blanks - {cells.text(value).casefold() for value in self.options.keep}
        gaps |= {cells.text(code).casefold() for code in self.options.missing}
        return ["" if text.casefold() in gaps else text for text in texts]

    def labels(self, column: pd.Series, blanks: frozenset[str] = cells.BLANKS) -> np.ndarray:
        """Cells as labels, each in its commonest spelling; `None` for a missing one."""
        codes, texts = self.distinct(column, blanks)
        found = labels.commonest(texts, np.bincount(codes % len(texts), minlength=len(texts)))
        return np.array([label or None for label in found], object)[codes]

    def learn(self, column: pd.Series, type_: str) -> tuple[np.ndarray, Notation]:
        """A training column of this type as floats, with NaN for a gap, and how it is written."""
        notation = Notation(type_)
        if type_ == "number":
            values, notation = self._numbers(column, None)
            notation = replace(notation, largest=float(np.nanmax(np.abs(values), initial=0)))
        elif type_ == "date":
            values, notation = self._first_dates(column)
        else:
            if type_ == "duration" and column.dtype.kind != "m":
                colons = {text.count(":") for text in self.distinct(column, cells.GAPS)[1]}
                notation = replace(notation, convention="m:s" if {1, 2} <= colons else "")
            return self.read(column, notation), notation
        return values, replace(notation, convention=self.chosen.get(column.name, ""))

    def read(self, column: pd.Series, notation: Notation) -> np.ndarray:
        """A column as floats, with NaN for a gap, read as the one that had this `notation`."""
        if notation.type == "number":
            return self._numbers(column, notation)[0]
        if notation.type == "date":
            return self._days(column, notation)
        if notation.type == "boolean":
            return self._each(column, cells.truth, "yes or no")
        if notation.type == "time":
            return self._each(column, _time_or_duration, "times of day")
        if column.dtype.kind == "m":
            return self._numbers(column, notation)[0]
        minutes_first = notation.convention == "m:s"
        return self._each(column, lambda text: cells.duration(text, minutes_first), "durations")

    def _each(
        self, column: pd.Series, read: Callable[[str], float | None], what: str
    ) -> np.ndarray:
        codes, texts = self.distinct(column, cells.GAPS)
        found = [read(text) if text else np.nan for text in texts]
        self._require(column, np.array([value is not None for value in found])[codes], what)
        return np.array(found, float)[codes]

    def _numbers(self, column: pd.Series, known: Notation | None) -> tuple[np.ndarray, Notation]:
        notation = known or Notation("number")
        marked = np.zeros(len(column), bool)  # whether a cell shows its unit
        if column.dtype.kind == "m":
            column = column / pd.Timedelta(days=1)
        if column.dtype.kind in "biuf":
            values = np.array(column.to_numpy(float, na_value=np.nan))
        elif (plain := self._plain(column, notation)) is not None:
            values = plain
        else:
            values, marked, notation = self._mixed(column, known)
        self._require(column, ~np.isinf(values), "finite numbers")
        values[is_among(values, numbers_in(self.options.missing))] = np.nan
        if notation.unit == "%":
            largest = notation.largest if known else np.nanmax(np.abs(values[marked]), initial=1)
            values = self._percentages(column, values, marked, largest)
        return values, notation

    def _plain(self, column: pd.Series, notation: Notation) -> np.ndarray | None:
        """The values of a column like 12.5, without a step in Python for each cell."""
        if (texts := plain_numbers(column)) is None:
            return None
        if compute.any(compute.match_substring(texts, ".")).as_py():
            given, own = self.options.decimal, notation.convention or self.own.get("decimal")
            mark = given or own or self.chosen.get(column.name)
            grouped = compute.match_substring_regex(texts, _GROUPED)
            if mark is None:
                shown = compute.and_not(compute.match_substring(texts, "."), grouped)
                if self.seen.get("decimal") != "." and not compute.any(shown).as_py():
                    return None
                self.seen.setdefault("decimal", self.chosen.setdefault(column.name, "."))
            elif mark == ",":
                return None
            elif own and not given and (place := compute.index(grouped, True).as_py()) >= 0:
                self._note(self.open, "decimal", (".", ","), self._cell(column, place))
        return np.array(texts.cast(pa.float64()).to_numpy(zero_copy_only=False))

    def _mixed(
        self, column: pd.Series, known: Notation | None
    ) -> tuple[np.ndarray, np.ndarray, Notation]:
        """Text, and true numbers among it, which are not subject to spelling."""
        objects = column.to_numpy(object)
        true = np.array([isinstance(cell, Real | Decimal) for cell in objects], bool)
        percent = np.array([isinstance(cell, cells.Percent) for cell in objects], bool)
        column = pd.Series(np.where(true, None, objects), column.index, object, column.name)
        codes, texts = self.distinct(column, cells.GAPS)
        amounts = list(map(cells.number, texts))
        notation = known or Notation(
            "number", magnitudes=magnitudes_of(amounts) if self.scales else None
        )
        values = self._choose(
            column, codes, texts, [a.values for a in amounts], "decimal", notation
        )
        factors, units = (
            np.array(part) for part in zip(*map(notation.scaled, amounts), strict=True)
        )
        unit, first = notation.unit, str(next(filter(None, units), ""))
        if known is None:
            unit = first or ("%" if percent.any() and self.scales else "")
            notation = replace(notation, unit=unit)
        elif not unit and cells.CURRENCY.fullmatch(first):
            unit = first  # a model that saw bare amounts can take $5, but not 12% or 3 g
        bare = (units == "") & ((factors == 1) | bool(cells.CURRENCY.match(unit)))
        what = f"numbers in {unit}" if unit else "numbers without a unit"
        self._require(column, (bare | (units == unit))[codes], what)
        values = values * factors[codes]
        values[true] = objects[true].astype(float)
        if unit == "%":
            values[percent] = [float(cell.points) for cell in objects[percent]]
        return values, percent | (units != "")[codes], notation

    def _percentages(
        self, column: pd.Series, values: np.ndarray, marked: np.ndarray, largest: float
    ) -> np.ndarray:
        """Among percentages, a bare 12 is 12%. A bare 0.12 may be that too, or 0.12%."""
        if way := self.options.percent or self.own.get("percent"):
            return np.where(marked | (way == "points"), values, 100 * values)
        unclear = ~marked & (values != 0) & (np.abs(values) <= max(1, largest / 50))
        if largest and unclear.any():
            place = int(unclear.argmax())
            value = values[place]
            raise self._ambiguity(
                f"Among percentages, {self._cell(column, place)} could be {100 * value:g}% or "
                f"{value:g}%.",
                "percent",
                CHOICES["percent"],
            )
        return values

    def _first_dates(self, column: pd.Series) -> tuple[np.ndarray, Notation]:
        values = self._days(column, Notation("date"))
        if column.dtype.kind == "O" and not isinstance(column.dtype, pd.PeriodDtype):
            codes, texts = self.distinct(column, cells.GAPS)
            short = np.array([not re.search(r"\d{4}", text.split(":")[0]) for text in texts])
            if (last := last_year_of(years(values[short[codes]]))) != cells.LAST_YEAR:
                values = self._days(column, Notation("date", last_year=last))
            if len(found := years(values[short[codes]])):
                return values, Notation("date", last_year=int(found[0] + found[-1]) // 2 + 50)
        found = years(values)
        last = int(found[0] + found[-1]) // 2 + 50 if len(found) else cells.LAST_YEAR
        return values, Notation("date", last_year=last)

    def _days(self, column: pd.Series, notation: Notation) -> np.ndarray:
        """Dates as days since 1970, in UTC if they have a time zone."""
        if isinstance(column.dtype, pd.PeriodDtype):
            column = column.dt.start_time
        if column.dtype.kind == "M":
            elapsed = pd.to_datetime(column, utc=True) - pd.Timestamp(0, tz="UTC").as_unit("s")
            return np.asarray((elapsed / pd.Timedelta(days=1)).to_numpy(float, na_value=np.nan))
        codes, texts = self.distinct(column, cells.GAPS)
        readings = [_day_or_serial(text, notation.last_year) for text in texts]
        return self._choose(column, codes, texts, readings, "dates", notation)

    def _choose(
        self,
        column: pd.Series,
        codes: np.ndarray,
        texts: list[str],
        readings: Readings,
        option: str,
        notation: Notation,
    ) -> np.ndarray:
        """The values under the model's convention, or else the one that fits every cell."""
        table = {
            way: np.array(
                [r.get(way, np.inf) if t else np.nan for t, r in zip(texts, readings, strict=True)]
            )[codes]
            for way in CHOICES[option]
        }
        given, what = getattr(self.options, option), _CONVENTIONS[option][1]
        if not given and (own := notation.convention or self.own.get(option)):
            return self._as_own(column, table, option, own, notation.largest)
        if given := given or self.chosen.get(column.name):
            table, what = {given: table[given]}, f"{what} (as with --{option} {given})"
        likeliest = min(table.values(), key=lambda values: np.isinf(values).sum())
        self._require(column, ~np.isinf(likeliest), what)
        table = {way: values for way, values in table.items() if not np.isinf(values).any()}
        if "ymd" in table and len(table) > 1 and self.options.usual.get(option) != "ymd":
            del table["ymd"]  # 04/03/10 has its year last unless the table shows otherwise
        way = next(iter(table))
        differs = np.nan_to_num(np.ptp(list(table.values()), axis=0)) > 0
        if differs.any():
            way = self._settle(option, list(table), column, int(differs.argmax()))
        if differs.any() or len(table) == 1:
            self.seen.setdefault(option, self.chosen.setdefault(column.name, way))
        return table[way]

    def _as_own(
        self, column: pd.Series, table: dict[str, np.ndarray], option: str, own: str, largest: float
    ) -> np.ndarray:
        """No cell's value depends on another's. One with a single reading has that reading."""
        values = table[own]
        for way in (way for way in table if way not in (own, "ymd")):
            fits = np.isfinite(table[way])
            differs = fits & np.isfinite(values) & (values != table[way])
            # 5,125 is not in the thousands, if the model's numbers were all below a hundred.
            unlikely = differs & (np.abs(values) > np.maximum(10 * largest, np.abs(table[way])))
            if largest and unlikely.any():
                cell = self._cell(column, int(unlikely.argmax()))
                raise self._ambiguity(
                    f"Read as the model's table was, {cell} is huge.", option, (way, own)
                )
            contrary = fits & np.isinf(values)
            for notes, rows in ((self.open, differs), (self.contrary, contrary)):
                if rows.any():
                    self._note(notes, option, (own, way), self._cell(column, int(rows.argmax())))
            if contrary.any() and own == "ymd":  # the two others cannot be told apart
                problem = f"Unlike the model's dates, {self.contrary[own, way]} has its year last."
                raise self._ambiguity(problem, option, ("dmy", "mdy"))
            values = np.where(contrary, table[way], values)
        self._require(column, ~np.isinf(values), _CONVENTIONS[option][1])
        return values

    def _note(
        self, notes: dict[tuple[str, str], str], option: str, ways: tuple[str, str], cell: str
    ) -> None:
        notes.setdefault(ways, cell)
        if ways in self.open and ways in self.contrary:
            raise self._ambiguity(
                f"The model's table was read as with --{option} {ways[0]}, which does not fit "
                f"{self.contrary[ways]}. So {self.open[ways]} can be read in two ways.",
                option,
                ways[::-1],
            )

    def _settle(self, option: str, ways: list[str], column: pd.Series, place: int) -> str:
        if self.seen.get(option) in ways:
            return self.seen[option]
        read, shown = _CONVENTIONS[option][0], set()
        for _, other in self.frame.iloc[:_SAMPLE].items():
            if other.dtype.kind == "O":
                found = [read(t) for t in self.distinct(other, cells.GAPS)[1] if t]
                fitting = [way for way in ways if all(way in reading for reading in found)]
                # Only text says how text is spelled: a workbook's true numbers do not.
                if len(fitting) == 1 and all(isinstance(cell, str) for cell in other.dropna()):
                    shown.add(fitting[0])
        if len(shown) == 1:
            return shown.pop()
        if self.options.usual.get(option) in ways:
            return self.options.usual[option]
        groups = self.options.points_may_group or "," in str(column.iloc[place])
        if option == "decimal" and not groups:
            return "."
        cell = self._cell(column, place)
        raise self._ambiguity(
            f"Nothing in the table says which of two things {cell} means.", option, ways
        )

    def _ambiguity(self, problem: str, option: str, ways: Sequence[str]) -> InputError:
        if self.options.from_file:
            choices = " or ".join(f"--{option} {way}" for way in ways)
        else:
            choices = f"dubiety.tables.as_table(X, {option}={' or '.join(map(repr, ways))})"
        return InputError(f"{problem} Settle it with {choices}.")

    def row(self, column: pd.Series, place: int) -> int:
        """The row's number from 1, within the whole file if the column is from one."""
        numbered = self.options.from_file and column.index.dtype.kind == "i"
        return int(column.index[place] if numbered else place) + 1

    def _cell(self, column: pd.Series, place: int) -> str:
        cell = str(column.iloc[place])[:60]
        return f"'{cell}' in row {self.row(column, place)} of column {column.name!r}"

    def _require(self, column: pd.Series, right: np.ndarray, what: str) -> None:
        if not right.all():
            place = int(right.argmin())
            raise InputError(
                f"Column {column.name!r} should hold {what}, but its row {self.row(column, place)} "
                f"has '{str(column.iloc[place])[:60]}'. Correct that cell, or name it with "
                "--missing if it marks a gap. To fit the column as labels, use --category or a "
                "categorical dtype."
            )


def sample(column: pd.Series) -> pd.Series:
    """Enough of a column's filled cells, from all along it, to tell its kind."""
    if len(column) <= _SAMPLE:
        return column
    filled = column.dropna()
    if isinstance(column.dtype, pd.StringDtype):
        filled = filled[filled != ""]
    elif column.dtype == object:
        filled = filled[[not isinstance(cell, str) or cell != "" for cell in filled]]
    return filled.iloc[:: len(filled) // _SAMPLE + 1]


def plain_numbers(column: pd.Series) -> Any:
    """A text column as an Arrow array with nulls for its gaps, if each cell is like 12.5."""
    if not isinstance(column.dtype, pd.StringDtype):
        return None
    texts = compute.utf8_trim_whitespace(pa.array(column.array))
    texts = compute.if_else(compute.equal(texts, ""), pa.scalar(None, texts.type), texts)
    plain = compute.all(compute.match_substring_regex(texts, _PLAIN), min_count=0)
    return texts if plain.as_py() else None


def numbers_in(texts: Sequence[str]) -> list[float]:
    """The values of those options that are numbers."""
    found = (cells.number(cells.text(text)).values for text in texts)
    return [next(iter(values.values())) for values in found if values]


def is_among(values: np.ndarray, codes: list[float]) -> np.ndarray:
    """Which values are one of `codes`, even if they have been through float32."""
    found = np.zeros(np.shape(values), bool)
    if codes:
        with np.errstate(over="ignore"):
            for code in {*codes, *np.array(codes, np.float32).tolist()}:
                found |= values == np.float64(code)
    return found


def _time_or_duration(text: str) -> float | None:
    """A column of durations under a day looks like times, and later rows may be longer."""
    time = cells.time_of_day(text)
    return cells.duration(text) if time is None else time


def _day_or_serial(text: str, last_year: int) -> dict[str, float]:
    serial = float(text) if text.replace(".", "", 1).isdecimal() else 0
    if _SERIALS[0] <= serial < _SERIALS[1]:
        return dict.fromkeys(CHOICES["dates"], serial + SERIAL_ZERO)
    return cells.days(text, last_year)
