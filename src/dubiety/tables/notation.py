"""How a column of values is written, which a model remembers to read later tables alike."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from dubiety.tables import cells

# The stored types, and what users are told.
TYPES = {
    "number": "number",
    "boolean": "yes or no",
    "date": "date",
    "time": "time of day",
    "duration": "duration, as a number of days",
}
# Without a currency, only these suffixes multiply. The others may be metres or seats.
_CLEAR = ["k", "K", "M", "bn", " bn", " thousand", " million", " billion", " trillion"]
_UNCLEAR = ["m", "b", "B", "T"]


@dataclass(frozen=True)
class Notation:
    """What one column's training cells showed."""

    type: str
    unit: str = ""
    convention: str = ""  # the decimal mark, the order in dates, or "m:s" for durations
    largest: float = 0.0  # of the numbers, in size; 0 if that says nothing of later ones
    last_year: int = cells.LAST_YEAR  # that two digits stand for
    # The suffixes that multiply a number. With `None`, none does, and a currency hides them all.
    magnitudes: list[str] | None = field(default_factory=lambda: list(_CLEAR))

    def scaled(self, amount: cells.Amount) -> tuple[float, str]:
        """The factor and the unit that an amount's currency and suffix stand for."""
        if self.magnitudes is None:
            return 1.0, amount.currency or amount.suffix.strip()
        head, slash, rate = amount.suffix.partition("/")
        factor = cells.MAGNITUDES.get(head.strip().lower())
        if factor and (amount.currency or head in self.magnitudes):
            return factor, amount.currency + slash + rate
        return 1.0, amount.currency + amount.suffix.strip()


def magnitudes_of(amounts: Iterable[cells.Amount]) -> list[str]:
    """The suffixes that multiply in this column: beside 950k, 1.2m is not in metres."""
    clear = any(amount.suffix.partition("/")[0] in _CLEAR for amount in amounts)
    return [*_CLEAR, *_UNCLEAR] if clear else list(_CLEAR)


def years(days: np.ndarray) -> np.ndarray:
    """The distinct years of these days since 1970, in order."""
    dates = np.floor(days[~np.isnan(days)]).astype(np.int64).astype("datetime64[D]")
    return np.unique(dates.astype("datetime64[Y]").astype(int)) + 1970


def last_year_of(short: np.ndarray) -> int:
    """The last year for two digits, given the `short` years as they are read by default.

    The default is moved only if it cuts a run of years in two, as births in 1935 to 1990.
    """
    gaps = np.diff(short)
    if not len(gaps) or 3 * (short[0] + 100 - short[-1]) > gaps.max():
        return cells.LAST_YEAR
    last, first = short[gaps.argmax()], short[gaps.argmax() + 1]
    later = (first + last + 100) / 2 <= cells.LAST_YEAR - 4  # whether the run is mostly past
    return int(last + 100 if later else last)
