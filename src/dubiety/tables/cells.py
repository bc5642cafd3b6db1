"""What one cell's text can mean. A text with two meanings gives both."""

import math
import re
import unicodedata
from collections.abc import Iterable
from datetime import date
from decimal import Decimal
from typing import NamedTuple

from dubiety.errors import InputError

# Spellings of a missing value. A dash or "none" is one only among numbers and dates.
BLANKS = frozenset(
    {"", "na", "n/a", "n.a.", "nan", "nat", "<na>", "null", "?", "#n/a"}
    | {"#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!", "#spill!", "#calc!"}
)
GAPS = BLANKS | {"none", "-", "--", ".", "\N{EN DASH}", "\N{EM DASH}", "missing"}
TRUTHS = {"true": 1.0, "yes": 1.0, "y": 1.0, "false": 0.0, "no": 0.0, "n": 0.0}
_BITS = {"1": 1.0, "0": 0.0, "1.0": 1.0, "0.0": 0.0}
MAGNITUDES = (
    dict.fromkeys(["k", "thousand"], 1e3)
    | dict.fromkeys(["m", "mm", "mn", "mio", "million"], 1e6)
    | dict.fromkeys(["b", "bn", "billion"], 1e9)
    | dict.fromkeys(["t", "tn", "trillion"], 1e12)
)
# The last year that two digits stand for, unless a column's own dates say otherwise.
LAST_YEAR = 2039

CURRENCY = re.compile(r"(?:US|[ACR])?[$€£¥₹]|USD|EUR|GBP|CHF|JPY|CAD|AUD|INR")
_NUMBER = re.compile(
    rf"(?P<sign>[-+]?)(?P<money>{CURRENCY.pattern})? ?(?P<late_sign>-?)"
    r"(?P<digits>[.,]?\d(?:[\d.,' ]*\d)?\.?)(?P<power>[eE][-+]?\d+)?(?P<last_sign>-?)"
    r"(?P<suffix> ?(?:%|thousand|(?:m|b|tr)illion|(?:[^\W\d_]|[°/]){1,5}[23]?))?"
    r"(?: ?(?P<late_money>[$€£¥₹]))?(?:(?: ?/ ?| per )(?P<rate>[^\W\d_]{1,8}))?"
)
_DIGITS = {
    ".": re.compile(r"(\d*|[1-9]\d{0,2}([,' ]\d{3})+|[1-9]\d?(,\d\d)+,\d{3})(\.\d*)?"),
    ",": re.compile(r"(\d*|[1-9]\d{0,2}([.' ]\d{3})+)(,\d+)?"),
}
_CLOCK = r"(\d\d?)[:.](\d\d)(?:[:.](\d\d(?:\.\d+)?))? ?(?:([ap])\.?m\.?)?"
_DATE = re.compile(
    r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
    r"(\d{1,4}|[a-z]{3,9})(?:st|nd|rd|th)?([-/. ]) ?(\d\d?|[a-z]{3,9})(?:st|nd|rd|th)?,?\2 ?"
    rf"(\d{{1,4}})(?:(?:t|,? ){_CLOCK} ?(z|utc|gmt|[-+]\d\d(?::?\d\d)?)?)?"
)
_MONTH_NAMES = (
    "january february march april may june july august september october november december"
)
_MONTHS = {
    name[:length]: month
    for month, name in enumerate(_MONTH_NAMES.split(), 1)
    for length in (3, 4, 9)
}
_EPOCH = date(1970, 1, 1).toordinal()
_PERIOD = re.compile(r"(\d{4})[- ]?([qhmw])(\d\d?)")
_DAYS_IN = {
    name: seconds / 86400
    for names, seconds in {
        "ms": 1e-3,
        "s sec secs second seconds": 1,
        "m min mins minute minutes": 60,
        "h hr hrs hour hours": 3600,
        "d day days": 86400,
        "w wk wks week weeks": 7 * 86400,
        "mo mos month months": 365.2425 * 7200,
        "y yr yrs year years": 365.2425 * 86400,
    }.items()
    for name in names.split()
}
_SPAN = re.compile(r"(\d+(?:\.\d+)?) ?([a-z]+),? ?")
_DURATION = re.compile(
    rf"(?P<sign>-?)(?P<spans>(?:{_SPAN.pattern})*)"
    r"(?P<clock>\+?\d+:[0-5]\d(?::[0-5]\d)?(?:\.\d+)?)?"
)


class Percent(float):
    """A workbook's fraction that is shown as a percentage."""

    @property
    def points(self) -> str:
        return f"{Decimal(float.__repr__(self)).scaleb(2):f}"


class Amount(NamedTuple):
    """A number as it is written. The `suffix` keeps its space: 5K is 5,000, and 5 K is cold."""

    values: dict[str, float]  # under each decimal mark that fits
    currency: str = ""
    suffix: str = ""


def text(cell: object) -> str:
    """A cell without the differences that nobody means: spacing, Unicode forms, 3.0 for 3."""
    if isinstance(cell, float):
        return str(int(cell)) if cell.is_integer() else str(cell)
    return " ".join(unicodedata.normalize("NFKC", str(cell).replace("\0", "")).split())


def number(cell: str) -> Amount:
    """The amount that a cell holds; it has no `values` if it is not a number.

    >>> number("1,234").values, tuple(number("($1 234,5K/year)"))
    ({'.': 1234.0, ',': 1.234}, ({',': -1234.5}, '$', 'K/year'))
    """
    cell = cell.replace("\N{MINUS SIGN}", "-").replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    match = _NUMBER.fullmatch(f"-{cell[1:-1]}" if cell[:1] + cell[-1:] == "()" else cell)
    if not match:
        return Amount({})
    sign = "-" if "-" in match["sign"] + match["late_sign"] + match["last_sign"] else ""
    values = {
        mark: float(
            sign + re.sub(rf"[^\d{mark}]", "", match["digits"]).replace(",", ".")
            + (match["power"] or "")
        )
        for mark, pattern in _DIGITS.items()
        if pattern.fullmatch(match["digits"])
    }  # fmt: skip
    finite = {mark: value for mark, value in values.items() if math.isfinite(value)}
    suffix = (match["suffix"] or "") + (f"/{match['rate']}" if match["rate"] else "")
    return Amount(finite, match["money"] or match["late_money"] or "", suffix)


def truth(cell: str) -> float | None:
    """1 for a yes and 0 for a no, in words or digits."""
    return TRUTHS.get(cell.casefold(), _BITS.get(cell))


def days(cell: str, last_year: int = LAST_YEAR) -> dict[str, float]:
    """Days since 1970 under each order of day, month and year that fits. A period is its start.

    >>> days("02/01/1970"), days("Jan 2, 1970 6:00 PM")["dmy"], days("Q2 1970")["dmy"]
    ({'dmy': 1.0, 'mdy': 31.0}, 1.75, 90.0)
    """
    match = _DATE.fullmatch(_first_day(cell.lower()))
    if not match:
        return {}
    a, _, b, c, *clock, zone = match.groups()
    fraction = _fraction(*clock) if clock[0] else 0.0
    if fraction is None:
        return {}
    if zone and zone[0] in "+-":
        minutes = 60 * int(zone[1:3]) + int(zone[3:].lstrip(":") or 0)
        fraction -= int(zone[0] + "1") * minutes / 1440
    fields = {"dmy": (c, b, a), "mdy": (c, a, b), "ymd": (a, b, c)}
    if a.isalpha() or b.isalpha() or len(a) == 4:
        plain = fields["mdy" if a.isalpha() else "ymd" if len(a) == 4 else "dmy"]
        fields = dict.fromkeys(fields, plain)
    found = {order: _day(*parts, last_year) for order, parts in fields.items()}
    return {order: day + fraction for order, day in found.items() if day is not None}


def duration(cell: str, minutes_first: bool = False) -> float | None:
    """A length of time, in days. `minutes_first` says whether 36:15 is minutes and seconds.

    >>> [24 * duration(cell) for cell in ("1 day, 3:00:00", "36:00", "1h 30m", "PT45M")]
    [27.0, 36.0, 1.5, 0.75]
    """
    cell = re.sub(r"^(-?)p(?=t?\d)((?:\d+[wd])?)(?:t|$)", r"\1\2", cell.lower())
    match = _DURATION.fullmatch(cell) if len(cell) < 80 else None
    if not match or not (match["spans"] or match["clock"]):
        return None
    spans = _SPAN.findall(match["spans"])
    if any(unit not in _DAYS_IN for _, unit in spans):
        return None
    named = sum(float(count) * _DAYS_IN[unit] for count, unit in spans)
    fields = [float(part) for part in (match["clock"] or "0").split(":")]
    short = len(fields) == 2 and (minutes_first or "." in match["clock"])
    units = ("m", "s") if short else ("h", "m", "s")
    clock = sum(part * _DAYS_IN[unit] for part, unit in zip(fields, units, strict=False))
    if not match["sign"]:
        return named + clock
    return clock - named if spans else -clock  # Python writes minus an hour as -1 day, 23:00:00


def time_of_day(cell: str) -> float | None:
    """A time such as 18:30, 6:30 pm or 18.30.00, as a share of the day."""
    match = re.fullmatch(_CLOCK, cell.lower())
    return _fraction(*match.groups()) if match and not re.fullmatch(r"\d+\.\d+", cell) else None


def is_value(cell: str) -> bool:
    """Whether the text is a number, a date, a time or a duration."""
    if number(cell).values or days(cell):
        return True
    return time_of_day(cell) is not None or duration(cell) is not None


def find(name: str, names: Iterable[str]) -> str | None:
    """The one of `names` that `name` means, whatever its case, spaces and underscores."""
    return match([name], names).get(name)


def match(wanted: Iterable[str], names: Iterable[str]) -> dict[str, str]:
    """As `find`, for each of `wanted` that is there. A name that is wanted means only itself."""
    wanted, names = dict.fromkeys(wanted), dict.fromkeys(names)
    found = {name: name for name in wanted if name in names}
    if len(found) == len(wanted):
        return found
    spare: dict[str, list[str]] = {}
    for name in names:
        if name not in wanted:
            spare.setdefault(name_key(name), []).append(name)
    for name in wanted:
        if name not in found and (matches := spare.get(name_key(name))):
            if len(matches) > 1:
                raise InputError(f"The name {name!r} could mean {matches[0]!r} or {matches[1]!r}.")
            found[name] = matches[0]
    return found


def name_key(name: str) -> str:
    return re.sub(r"[\s_]", "", text(name)).casefold()


def _first_day(cell: str) -> str:
    """A month, quarter, half or week as the date of its first day; anything else as it is."""
    cell = re.sub(r"^([qh]\d)[- /]?(\d{4})$", r"\2\1", cell)
    if period := _PERIOD.fullmatch(cell):
        year, letter, count = period[1], period[2], int(period[3])
        if letter != "w":
            return f"{year}-{1 + (count - 1) * {'m': 1, 'q': 3, 'h': 6}[letter]}-1"
        try:
            return date.fromisocalendar(int(year), count, 1).isoformat()
        except ValueError:
            return cell
    cell = re.sub(r"^(\d{4}-\d\d-\d\d)/\d{4}-\d\d-\d\d$", r"\1", cell)
    cell = re.sub(r"^(\d{4})([-/ ])(\d\d|[a-z]{3,9})$", r"\1\2\3\g<2>1", cell)
    cell = (
        re.sub(r"^(\d\d?)[-/](\d{4})$", r"\2-\1-1", cell) if cell[-4:-2] in ("19", "20") else cell
    )
    # A spreadsheet writes January 2020 as Jan-20, and the 20th of January as 20-Jan.
    return re.sub(r"^([a-z]+)(?:[- ](\d{4})|-(\d\d))$", r"1 \1 \2\3", cell)


def _day(year: str, month: str, day: str, last_year: int) -> int | None:
    if len(year) not in (2, 4) or len(day) > 2:
        return None
    try:
        whole = int(year) if len(year) == 4 else last_year - (last_year - int(year)) % 100
        return date(whole, int(_MONTHS.get(month, month)), int(day)).toordinal() - _EPOCH
    except ValueError:
        return None


def _fraction(hour: str, minute: str, second: str | None, half: str | None) -> float | None:
    hours = int(hour) % 12 + 12 * (half == "p") if half else int(hour)
    if hours > 24 or int(minute) > 59 or float(second or 0) >= 61:
        return None
    return (3600 * hours + 60 * int(minute) + float(second or 0)) / 86400
