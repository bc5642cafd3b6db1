"""What kind of thing a column holds."""

import re
from collections import Counter

import numpy as np
import pandas as pd

from dubiety.tables import cells
from dubiety.tables.conventions import Spelling, sample

_ID_NAME = re.compile(
    r"(?i:(^|[\W_])(id|pid|uid|uuid)([\W_]|$)|^unnamed|^(index|idx|order|row|key|no\.?|nr|#)$"
    r"|^(row|sample|serial|record|case|order|customer|patient)[\W_]?(id|no\.?|nr|num|number)$)"
    r"|[a-z]I[dD]$"
)


def kind_of(column: pd.Series, spelling: Spelling) -> str:
    """``"number"``, ``"yes or no"``, ``"date"``, ``"time of day"`` or ``"category"``.

    A column that is meant as numbers or dates counts as such even if a few cells are mistyped,
    so that those cells are refused by name.
    """
    if isinstance(column.dtype, pd.CategoricalDtype):
        return "category"
    if column.dtype.kind in "biufmM":
        return {"b": "yes or no", "M": "date"}.get(column.dtype.kind, "number")
    codes, texts = spelling.distinct(sample(column), cells.GAPS)
    counts = Counter(filter(None, (texts[code] for code in codes)))
    if not counts:
        return "number"
    if all(text.casefold() in cells.TRUTHS for text in counts):
        return "yes or no"
    if _are_numbers(counts):
        return "number"
    dates = sum(n for text, n in counts.items() if cells.days(text))
    times = sum(n for text, n in counts.items() if cells.time_of_day(text) is not None)
    if max(dates, times) > 0.8 * counts.total():
        return "date" if dates >= times else "time of day"
    return "category"


def is_numbered_id(name: str, values: np.ndarray) -> bool:
    """Whether numbers only name their rows. The numbers alone cannot tell an id from a year."""
    if not _ID_NAME.search(name) or (values != values.round()).any():
        return False
    return len(np.unique(values)) > max(5, len(values) / 3)


def is_id_or_prose(counts: Counter[str]) -> bool:
    """Whether labels, with these numbers of rows, repeat too little to learn from."""
    if len(counts) > max(20, counts.total() / 2) or len(counts) == counts.total() > 5:
        return True
    words = np.mean([len(label.split()) for label in counts])
    return bool(words >= 4 and sum(n == 1 for n in counts.values()) >= max(3, len(counts) / 3))


def _are_numbers(counts: Counter[str]) -> bool:
    readings = {text: cells.number(text) for text in counts}
    numbers = [text for text, (values, _) in readings.items() if values]
    words = [text for text, (values, _) in readings.items() if not values]
    units = {readings[text][1] for text in numbers} - {""}
    if len(units) > 1 and len(numbers) <= max(10, 3 * len(units)):
        return False  # 1st, 2nd and 3rd, or seats 12A and 14C
    if words and len(numbers) <= 10 and min(counts[word] for word in words) >= 3:
        return False  # 0, 1, 2 and "3 or more"
    share = sum(counts[text] for text in numbers) / counts.total()
    return (
        share > 0.8 or len(numbers) > max(10, 4 * len(words)) or len(numbers) > 2 == len(words) + 1
    )
