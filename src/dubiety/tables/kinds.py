"""What kind of thing a column holds."""

import re
from collections import Counter
from itertools import pairwise, product

import numpy as np
import pandas as pd

from dubiety.tables import cells
from dubiety.tables.conventions import (
    SERIAL_ZERO,
    Spelling,
    is_among,
    numbers_in,
    plain_numbers,
    sample,
)
from dubiety.tables.notation import Notation, magnitudes_of

_WORD, _HUMP = re.compile(r"[^\W_]+"), re.compile(r"(?<=[a-z])(?=[A-Z])")
# These are matched against a name in lower case, with single spaces between its words.
_ID_NAME = re.compile(
    r"\b(id|pid|uid|uuid|sku|zip|fips|plz|(zip|post|postal) ?code)\b(?! (size|count|length))"
    r"|^(row|sample|serial|record|case|order|customer|patient|user|account|store|product|item"
    r"|employee|student|subject|invoice|phone) ?(id|no|nr|num|number)$"
)
_COUNTER_NAME = re.compile(r"\bid\b|^unnamed|^(index|idx|order|row|key|no|nr|)$")
_DATE_NAME = re.compile(r"^(date|datum|fecha)\b|(?<!\bto )\b(date|datetime|timestamp)$")
_CODE_NAME = re.compile(r"(?<!\bof )\bcode$")
_ANY_NAME = re.compile(
    "|".join(p.pattern for p in (_ID_NAME, _COUNTER_NAME, _DATE_NAME, _CODE_NAME))
)
_UNIT_IN_NAME = re.compile(r"[(\[].+[)\]]|[\W_](mm|cm|m|in|inch|[uµμn]m|mg|g|kg|ma|pct)$|%", re.I)
# Codes for a missing value are looked for only beside so many other distinct values.
LEAST_UNCODED = 4
# -99.99, 9998, -999.25, 888, -200, 32767
_CODE = re.compile(
    r"-9|-?(9\.?){2,}[78]?|-?99*[78]|-999\.25|-?([78])\2+|-[1-9]\d*00|-?3276[78]|65535"
)


def type_of(column: pd.Series, spelling: Spelling) -> str:
    """``"category"``, or one of `notation.TYPES`.

    A column that is meant as numbers or dates counts as such even if a few cells are mistyped,
    so that those cells are refused by name.
    """
    if isinstance(column.dtype, pd.CategoricalDtype):
        return "category"
    if isinstance(column.dtype, pd.PeriodDtype):
        return "date"
    if column.dtype.kind in "biufmM":
        return {"b": "boolean", "M": "date", "m": "duration"}.get(column.dtype.kind, "number")
    column = sample(column)
    if plain_numbers(column) is not None:
        return "number"
    codes, texts = spelling.distinct(column, cells.GAPS)
    counts = Counter(filter(None, (texts[code] for code in codes)))
    if not counts:
        return "number"
    if all(text.casefold() in cells.TRUTHS for text in counts):
        return "boolean"
    most = 0.8 * counts.total()
    if sum(n for text, n in counts.items() if cells.days(text)) > most:
        return "date"
    if _are_durations(counts):
        return "duration"
    if _are_numbers(counts):
        return "number"
    times = sum(n for text, n in counts.items() if cells.time_of_day(text) is not None)
    return "time" if times > most else "category"


def has_telling_name(name: str) -> bool:
    """Whether true numbers under this name may be other than quantities."""
    return bool(_ANY_NAME.search(_words(name)))


def role_of_numbers(column: pd.Series, values: np.ndarray) -> str:
    """``"quantity"``, ``"label"``, ``"id"`` or ``"date"``, which numbers alone cannot tell."""
    known = values[~np.isnan(values)]
    name = str(column.name)
    words = _words(name)
    # A spreadsheet's serial numbers, from 1970 to 2069.
    if _DATE_NAME.search(words) and (np.abs(known + SERIAL_ZERO - 18262) <= 18262).all():
        return "date"
    if (known != known.round()).any():
        return "quantity"
    distinct = len(np.unique(known))
    repeated = distinct <= max(5, len(known) / 3)
    if _ID_NAME.search(words) and not _UNIT_IN_NAME.search(name):
        return "label" if repeated else "id"
    own = distinct > max(5, 0.9 * len(known))  # a few rows may have been copied
    if own and (_COUNTER_NAME.search(words) or _are_padded_codes(column, 0)):
        rising = (np.diff(known) > 0).mean() > 0.9 and not _UNIT_IN_NAME.search(name)
        return "id" if rising or np.ptp(known) < 2 * distinct else "quantity"
    if repeated and (_CODE_NAME.search(words) or _are_padded_codes(column, distinct)):
        return "label"
    return "quantity"


def missing_codes(values: np.ndarray, spelling: Spelling) -> list[float]:
    """Extremes such as -99.99 or 9999 that recur, far from all the other values."""
    distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    if (counts[:3].sum() < 5 and counts[-3:].sum() < 5) or not _has_outer_gap(distinct):
        return []
    usable = ~is_among(distinct, numbers_in(spelling.options.keep))
    for low, high in sorted(product(range(4), repeat=2), key=sum, reverse=True)[:-1]:
        stop = len(distinct) - high
        if stop - low < LEAST_UNCODED:
            continue
        rest, ends = distinct[low:stop], (np.arange(low), np.arange(stop, len(distinct)))
        if all(
            not len(end) or (usable[end].all() and _are_codes(distinct[end], counts[end], rest))
            for end in ends
        ):
            return [_shortest(code) for code in distinct[np.concatenate(ends)].tolist()]
    return []


def is_id_or_prose(counts: Counter[str]) -> bool:
    """Whether labels, with these numbers of rows, repeat too little to learn from."""
    if len(counts) > max(20, counts.total() / 2) or len(counts) == counts.total() > 5:
        return True
    words = np.mean([len(label.split()) for label in counts])
    return bool(words >= 4 and sum(n == 1 for n in counts.values()) >= max(3, len(counts) / 3))


def _words(name: str) -> str:
    return " ".join(_WORD.findall(_HUMP.sub(" ", name).lower()))


def _has_outer_gap(distinct: np.ndarray) -> bool:
    """What any codes imply: a gap near an end that exceeds the middle, or a few negative values."""
    low, high = (distinct[:4] / 2).tolist(), (distinct[-4:] / 2).tolist()
    gaps = (b - a for end in (low, high) for a, b in pairwise(end))
    return bool(low[0] < 0 <= low[-1] or max(gaps, default=0) > high[0] - low[-1])


def _are_codes(codes: np.ndarray, counts: np.ndarray, rest: np.ndarray) -> bool:
    """Whether `codes`, all on one side of the sorted `rest`, stand for something else."""
    if counts.max() < 3:
        return False
    # Halves, so that no difference overflows.
    gap = max(rest[0] / 2 - codes[-1] / 2, codes[0] / 2 - rest[-1] / 2)
    spread = rest[-1] / 2 - rest[0] / 2
    impossible = codes[-1] < 0 <= rest[0] and gap / 5 > spread / len(rest)
    if not (impossible or gap / (1 if codes[-1] < 0 else 2) > spread):
        return False
    if all(_CODE.fullmatch(cells.text(_shortest(code))) for code in codes.tolist()):
        return True
    return bool(counts.min() >= 3 and codes.all() and len(rest) >= 20 and gap / 20 > spread)


def _shortest(value: float) -> float:
    """-99.99, if `value` is that as float32."""
    short = float(f"{value:.7g}")
    return short if is_among(np.array(value), [short]) else value


def _are_padded_codes(column: pd.Series, distinct: int) -> bool:
    """Whether leading zeros mean something: in 020, 02134 or 01 beside 1, but not in 01 to 12."""
    if column.dtype.kind != "O":
        return False
    texts = {cell.strip() for cell in column.dropna().unique() if isinstance(cell, str)}
    padded = [text for text in texts if re.fullmatch(r"0\d+", text)]
    if any(text.lstrip("0") in texts for text in padded):
        return True
    widths = set(map(len, padded))
    return bool(widths) and (min(widths) > 4 or (min(widths) > 2 and distinct <= 50))


def _are_durations(counts: Counter[str]) -> bool:
    """Times of day, and numbers in one unit or in thousands and millions, are not."""
    found = [text for text in counts if cells.duration(text) is not None]
    share = sum(counts[text] for text in found) / counts.total()
    if share < 1 and (share <= 0.8 or len(found) <= 20):
        return False
    if all(cells.time_of_day(text) is not None for text in found):
        return {text.count(":") for text in found} == {1, 2}  # 19:30 is short of 1:02:03
    amounts = list(map(cells.number, found))
    if not all(amount.values for amount in amounts):
        return True
    suffixes = {amount.suffix.strip() for amount in amounts}
    # Sizes 1S and 2M, or 2D and 4W, are labels.
    return len(suffixes) > 1 and all(suffix.islower() for suffix in suffixes)


def _are_numbers(counts: Counter[str]) -> bool:
    amounts = {text: cells.number(text) for text in counts}
    numbers = [text for text, amount in amounts.items() if amount.values]
    words = [text for text, amount in amounts.items() if not amount.values]
    notation = Notation("number", magnitudes=magnitudes_of(amounts.values()))
    scales = {notation.scaled(amounts[text]) for text in numbers} - {(1.0, "")}
    units = {unit for _, unit in scales}
    if any(map(cells.CURRENCY.match, units)):
        units.discard("")
    if len(units) > 1 and len(numbers) <= max(10, 3 * len(scales)):
        return False  # 1st, 2nd and 3rd, or seats 12A and 14C
    lettered = [text for text in numbers if notation.scaled(amounts[text])[1].isalpha()]
    if 0 < 2 * len(lettered) < len(numbers) and all(len(amounts[t].suffix) == 1 for t in lettered):
        return False  # flats 11, 12 and 12B
    if words and len(numbers) <= 10 and min(counts[word] for word in words) >= 3:
        return False  # 0, 1, 2 and "3 or more"
    share = sum(counts[text] for text in numbers) / counts.total()
    return (
        share > 0.8 or len(numbers) > max(10, 4 * len(words)) or len(numbers) > 2 == len(words) + 1
    )
