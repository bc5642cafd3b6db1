"""What one cell's text can mean. A text with two meanings gives both."""

import math
import re
import unicodedata
from collections.abc import Iterable
from datetime import date

from dubiety.errors import InputError

# Spellings of a missing value. A dash or "none" is one only among numbers and dates.
BLANKS = frozenset(
    {"", "na", "n/a", "n.a.", "nan", "nat", "<na>", "null", "?", "#n/a"}
    | {"#div/0!", "#value!", "#ref!", "#num!", "#name?", "#null!"}
)
GAPS = BLANKS | {"none", "-", "--", ".", "\N{EN DASH}", "\N{EM DASH}", "missing"}
TRUTHS = {"true": 1.0, "yes": 1.0, "y": 1.0, "false": 0.0, "no": 0.0, "n": 0.0}
CURRENCIES = "$€£¥₹"

_NUMBER = re.compile(
    rf"(?P<sign>[-+]?)(?P<money>[{CURRENCIES}]?) ?(?P<late_sign>-?)"
    r"(?P<digits>[.,]?\d(?:[\d.,' ]*\d)?\.?)(?P<power>[eE][-+]?\d+)?(?P<last_sign>-?)"
    rf" ?(?P<unit>[%{CURRENCIES}]|(?:[^\W\d_]|[°/]){{1,5}}[23]?)?"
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


def text(cell: object) -> str:
    """A cell without the differences that nobody means: spacing, Unicode forms, 3.0 for 3."""
    if isinstance(cell, float):
        return str(int(cell)) if cell.is_integer() else str(cell)
    return " ".join(unicodedata.normalize("NFKC", str(cell).replace("\0", "")).split())


def key(label: str) -> str:
    """What two spellings of one label share. Short codes such as Aa and AA keep their case."""
    folded = label.casefold()
    if folded in BLANKS:
        return ""
    if (whole := label.removesuffix(".0")).isdecimal():
        return whole.lstrip("0") or "0"  # other programs turn 020 into 20 or 20.0
    return folded if len(label) > 2 or folded in TRUTHS else label


def number(cell: str) -> tuple[dict[str, float], str]:
    """The value under each decimal mark that fits, and the unit written beside it.

    >>> number("1,234"), number("(1 234,5 kg)")
    (({'.': 1234.0, ',': 1.234}, ''), ({',': -1234.5}, 'kg'))
    """
    cell = cell.replace("\N{MINUS SIGN}", "-").replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")
    match = _NUMBER.fullmatch(re.sub(r"^\((.*)\)$", r"-\1", cell))
    if not match:
        return {}, ""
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
    return finite, match["money"] or match["unit"] or ""


def days(cell: str) -> dict[str, float]:
    """Days since 1970 under each order of day, month and year that fits.

    >>> days("02/01/1970"), days("Jan 2, 1970 6:00 PM")["dmy"]
    ({'dmy': 1.0, 'mdy': 31.0}, 1.75)
    """
    cell = re.sub(r"^(\d{4})([-/])(\d\d)$", r"\1\2\3\g<2>1", cell.lower())
    match = _DATE.fullmatch(re.sub(r"^([a-z]+)[- ](\d{4})$", r"1 \1 \2", cell))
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
    found = {order: _day(*parts) for order, parts in fields.items()}
    return {order: day + fraction for order, day in found.items() if day is not None}


def time_of_day(cell: str) -> float | None:
    """A time such as 18:30, 6:30 pm or 18.30.00, as a share of the day."""
    match = re.fullmatch(_CLOCK, cell.lower())
    return _fraction(*match.groups()) if match and not re.fullmatch(r"\d+\.\d+", cell) else None


def is_value(cell: str) -> bool:
    """Whether the text is a number, a date or a time."""
    return bool(number(cell)[0] or days(cell)) or time_of_day(cell) is not None


def find(name: str, names: Iterable[str]) -> str | None:
    """The one of `names` that `name` means, whatever its case, spaces and underscores."""
    names = list(names)
    if name in names:
        return name
    matches = [other for other in names if _name_key(other) == _name_key(name)]
    if len(matches) > 1:
        raise InputError(f"The name {name!r} could mean {matches[0]!r} or {matches[1]!r}.")
    return matches[0] if matches else None


def _name_key(name: str) -> str:
    return re.sub(r"[\s_]", "", text(name)).casefold()


def _day(year: str, month: str, day: str) -> int | None:
    if len(year) not in (2, 4) or len(day) > 2:
        return None
    try:
        century = 0 if len(year) == 4 else 2000 if int(year) < 69 else 1900
        return (
            date(century + int(year), int(_MONTHS.get(month, month)), int(day)).toordinal() - _EPOCH
        )
    except ValueError:
        return None


def _fraction(hour: str, minute: str, second: str | None, half: str | None) -> float | None:
    hours = int(hour) % 12 + 12 * (half == "p") if half else int(hour)
    if hours > 24 or int(minute) > 59 or float(second or 0) >= 61:
        return None
    return (3600 * hours + 60 * int(minute) + float(second or 0)) / 86400
