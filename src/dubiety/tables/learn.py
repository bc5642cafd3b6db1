"""Deciding from a training table how each of its columns is read."""

from collections import Counter
from typing import NamedTuple

import numpy as np
import pandas as pd

from dubiety.errors import InputError
from dubiety.runtime import budget
from dubiety.tables import cells, kinds, labels
from dubiety.tables.clear import numeric_columns
from dubiety.tables.columns import CYCLES, Category, Constant, Number
from dubiety.tables.conventions import Spelling, is_among
from dubiety.tables.notation import Notation
from dubiety.tables.parse import Values

MAX_LEVELS = 5_000_000
# Standard deviations beyond which a value grows only logarithmically.
_REACH = 8.0
# A training value this many standard deviations out is wild. Its column's reach is shorter.
_WILD, _WILD_REACH = 300.0, 3.0
# A column is skewed if its 1st or 99th percentile is this many interquartile ranges out.
_SKEWED = 20.0

Reading = Number | Category | Constant | str  # text is the reason to leave a column out


class _Parsed(NamedTuple):
    """A column, with a `Notation` in place of the `Number` whose statistics are yet to be found."""

    reading: Notation | Category | Constant | str
    values: np.ndarray | None = None


def learn(
    frame: pd.DataFrame, spelling: Spelling, types: dict[str, str]
) -> tuple[dict[str, Reading], Values]:
    """How to read each column, and the values of those used. `types` are what the user declared."""
    names = [str(name) for name in frame.columns.tolist()]
    unremarkable = {
        name: place
        for place, name in enumerate(names)
        if types.get(name) == "number" or not (name in types or kinds.has_telling_name(name))
    }
    parsed = _bare(numeric_columns(frame, unremarkable, spelling))
    for place, name in enumerate(names):
        if name not in parsed:
            parsed[name] = _parsed(frame.iloc[:, place], spelling, types.get(name))
    values = {name: p.values for name in names if (p := parsed[name]).values is not None}
    notations = [(name, p.reading) for name, p in parsed.items() if isinstance(p.reading, Notation)]
    numbers: dict[str, Reading] = {}
    for span in budget.spans(len(notations), budget.BLOCK_BYTES // (8 * max(1, len(frame)))):
        for number in _numbers(dict(notations[span]), values, spelling):
            numbers[number.name] = number
            values[number.name] = number.without_codes(values[number.name], spelling)
    found = {name: p.reading for name, p in parsed.items() if not isinstance(p.reading, Notation)}
    readings = numbers | found
    return {name: readings[name] for name in names}, values


def _bare(values: Values) -> dict[str, _Parsed]:
    """These columns of true numbers, but for any with gaps and no two values."""
    parsed = {}
    for name, own in values.items():
        low = float(np.fmin.reduce(own, initial=np.inf))
        high = float(np.fmax.reduce(own, initial=-np.inf))
        if low < high:
            parsed[name] = _Parsed(Notation("number", largest=max(-low, high)), own)
        elif abs(low) < 2**53 and not np.isnan(own).any():  # a longer integer has been rounded
            parsed[name] = _Parsed(Constant(name, cells.text(low)))
    return parsed


def _parsed(column: pd.Series, spelling: Spelling, type_: str | None) -> _Parsed:
    name, found = str(column.name), type_ or kinds.type_of(column, spelling)
    if found == "category":
        return _category(column, spelling)
    values, notation = spelling.learn(column, found)
    if np.isnan(values).all():
        return _Parsed(Constant(name, ""))
    role = "quantity"
    if found == "number" and not type_ and not notation.unit:
        role = kinds.role_of_numbers(column, values)
    if role == "date":
        return _parsed(column, spelling, "date")
    if role == "label":
        return _category(column, spelling)
    if (values == values[0]).all():
        return _Parsed(Constant(name, cells.text(column.iloc[:1].tolist()[0])))
    if role == "id":
        return _Parsed("it is an id, by its name and its many whole numbers")
    return _Parsed(notation, values)


def _category(column: pd.Series, spelling: Spelling) -> _Parsed:
    name = str(column.name)
    codes, texts = spelling.distinct(column, frozenset())
    rows = np.bincount(codes % len(texts), minlength=len(texts))
    if isinstance(column.dtype, pd.CategoricalDtype):
        short = column.dtype.categories.dtype == np.float32
        found = [labels.key(text, ["types"]) for text in texts] if short else texts
    else:  # where gaps are empty cells, NA is Namibia or sodium
        empty = any(count and not text for text, count in zip(texts, rows, strict=True))
        blanks = cells.BLANKS - {"na"} if empty else cells.BLANKS
        found = labels.commonest(spelling.blanked(texts, blanks), rows)
    counts: Counter[str] = Counter()
    for label, count in zip(found, rows.tolist(), strict=True):
        if count:
            counts[label] = counts.get(label, 0) + count
    gaps = [""] if counts.pop("", 0) else []
    if len(counts) + len(gaps) == 1:
        return _Parsed(Constant(name, next(iter(counts), "")))
    if kinds.is_id_or_prose(counts):
        return _Parsed("its cells hardly repeat, as in an id or free text")
    if len(counts) > MAX_LEVELS:
        raise InputError(
            f"Column {name!r} has {len(counts):,} categories; the limit is {MAX_LEVELS:,}. Merge "
            "the rare ones, or leave the column out (--ignore)."
        )
    levels = sorted([*counts, *gaps], key=lambda label: (labels.key(label), label))
    return _Parsed(Category(name, levels), labels.Lookup(levels).of_codes(codes, texts))


def _numbers(notations: dict[str, Notation], values: Values, spelling: Spelling) -> list[Number]:
    """The statistics of several columns at once, each a sorted row with its gaps at the end."""
    types = [notation.type for notation in notations.values()]
    block = np.sort([values[name] for name in notations], 1)
    codes: list[list[float]] = [[] for _ in types]
    for i in np.flatnonzero((block[:, 1:] > block[:, :-1]).sum(1) >= kinds.LEAST_UNCODED).tolist():
        if types[i] == "number" and (found := kinds.missing_codes(block[i], spelling)):
            codes[i], block[i] = (
                found,
                np.sort(np.where(is_among(block[i], found), np.nan, block[i])),
            )
    known = ~np.isnan(block)
    counts = known.sum(1)
    periods = [_periods(type_, block[i, : counts[i]]) for i, type_ in enumerate(types)]
    low, *quantiles, high = _quantiles(block, counts, [0, 0.01, 0.1, 0.25, 0.5, 0.75, 0.9, 0.99, 1])
    bends = [
        _bend(*own) if type_ in ("number", "duration") else []
        for type_, own in zip(types, np.transpose(quantiles).tolist(), strict=True)
    ]
    for i, bend in enumerate(bends):
        if bend:
            block[i] = np.arcsinh((block[i] - bend[0]) / bend[1])
    centre, spread, wild = _moments(block, known, counts)
    return [
        Number(
            name,
            notation,
            float(centre[i]),
            float(spread[i]),
            gaps=bool(counts[i] < block.shape[1]),
            low=float(low[i]),
            high=float(high[i]),
            reach=_WILD_REACH if wild[i] else _REACH,
            bend=bends[i],
            wild=bool(wild[i]),
            periods=periods[i],
            codes=codes[i],
        )
        for i, (name, notation) in enumerate(notations.items())
    ]


def _moments(block: np.ndarray, known: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, ...]:
    """Each sorted row's mean and spread, with 1% clipped at each end, and whether it is wild."""
    least, low, high, most = _quantiles(block, counts, [0, 0.01, 0.99, 1])
    low, high = np.where(low < high, [low, high], [least, most])
    size = np.maximum(-low, high)  # divided out, so that squares cannot overflow
    size[size == 0] = 1
    calm = block.clip(low[:, None], high[:, None]) / size[:, None]
    mean = np.where(known, calm, 0).sum(1) / counts
    deviation = np.sqrt(np.square(np.where(known, calm - mean[:, None], 0)).sum(1) / counts)
    centre, spread = mean * size, np.where(deviation * size > 0, deviation * size, size)
    return centre, spread, np.maximum(most - centre, centre - least) / _WILD > spread


def _quantiles(block: np.ndarray, counts: np.ndarray, shares: list[float]) -> np.ndarray:
    """As `numpy.quantile`, ``(shares, rows)``, of the first `counts` values of sorted rows."""
    place, rows = np.outer(shares, counts - 1), np.arange(len(block))
    below, above = block[rows, np.floor(place).astype(int)], block[rows, np.ceil(place).astype(int)]
    return np.asarray(below + (above - below) * (place % 1))


def _bend(*percentiles: float) -> list[float]:
    least, tenth, low, middle, high, ninetieth, most = percentiles
    tail = max(most - middle, middle - least)
    if not 0 < _SKEWED * (high - low) < tail or tail < 3 * (ninetieth - tenth):
        return []
    if middle - least < high - low and low > least:  # a floor, and a long tail above it
        return [least, (low - least) / 2]
    return [middle, high - low]


def _periods(type_: str, days: np.ndarray) -> list[float]:
    """The cycles that the dates go round at least once, at more than one phase."""
    if type_ != "date":
        return [1.0] if type_ == "time" else []
    return [
        period
        for period in CYCLES
        if np.ptp(days) >= period and np.abs(np.exp(2j * np.pi * days / period).mean()) < 0.95
    ]
