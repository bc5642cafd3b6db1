"""Where the table lies in a sheet: below titles, under its header, above a total."""

import re
import statistics
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dubiety.errors import InputError
from dubiety.tables import cells

# The number of a line in the file, and its cells.
Line = tuple[int, Sequence[Any]]
_TOP = 40
_TOTAL = re.compile(r"(grand )?totals?:?|sum:?|average:?", re.IGNORECASE)


@dataclass(frozen=True)
class Header:
    """The header's cells, if there is a header, and the place of the first row of data."""

    header: list[str] | None
    start: int

    @classmethod
    def of(cls, lines: list[Line], header_line: int | None = None) -> "Header":
        """The layout of a sheet that begins with these non-empty `lines`.

        `header_line` is the header's line number, or 0 for no header.
        """
        rows = [[cells.text(cell) for cell in row] for _, row in lines]
        valued = _valued_columns(rows)
        wide = _wide_rows(rows)
        if header_line is None:
            place = _find_header(rows, [number for number, _ in lines], valued, wide)
        elif header_line:
            place = next((i for i, line in enumerate(lines) if line[0] == header_line), None)
            if place is None:
                raise InputError(f"--header {header_line} is not a filled line near the top.")
        else:
            place = None
        if place is None:
            return cls(None, wide[0])
        units = place + 2 < len(rows) and _holds_units(rows, place + 1, valued)
        return cls(rows[place], place + 1 + units)


def column_names(header: Sequence[str]) -> list[str]:
    """A distinct name for each cell of the header."""
    names: dict[str, None] = {}
    for place, cell in enumerate(header, 1):
        name = cell or f"unnamed{place}"
        while name in names:
            name += f" ({place})"
        names[name] = None
    return list(names)


def is_total(row: Sequence[Any], above: Sequence[Line]) -> bool:
    """Whether a sheet's last row sums up the others, and is not an observation."""
    place, label = next((i, text) for i, text in enumerate(map(cells.text, row)) if text)
    return bool(_TOTAL.fullmatch(label)) and not any(
        place < len(other) and cells.text(other[place]) == label for _, other in above
    )


def _valued_columns(rows: list[list[str]]) -> set[int]:
    """The columns that mostly hold numbers, dates or times."""
    balance: Counter[int] = Counter()
    for row in rows[len(rows) // 2 :]:
        for place, cell in enumerate(row):
            if cell.casefold() not in cells.GAPS:
                balance[place] += 1 if cells.is_value(cell) else -1
    return {place for place, lead in balance.items() if lead > 0}


def _wide_rows(rows: list[list[str]]) -> list[int]:
    """The rows near the top that are too full to be a title or a comment."""
    filled = [sum(map(bool, row)) for row in rows]
    usual = statistics.median_high(filled)
    return [i for i, n in enumerate(filled) if n >= max(0.6 * usual, min(2, usual))][:_TOP]


def _lead_of_words(row: list[str], valued: set[int]) -> tuple[int, int]:
    """How many words, and how many values, a row has in the columns of values."""
    filled = [c for i, c in enumerate(row) if i in valued and c.casefold() not in cells.GAPS]
    values = sum(map(cells.is_value, filled))
    return len(filled) - values, values


def _find_header(
    rows: list[list[str]], numbers: list[int], valued: set[int], wide: list[int]
) -> int | None:
    first = wide[0]
    if [cell for cell in rows[first] if cell] == [
        str(i) for i in range(sum(map(bool, rows[first])))
    ]:
        return first  # the names that pandas gives an array's columns
    if not valued:
        return None if _recurring(rows, first) > len(rows[first]) / 2 else first
    leads = {i: _lead_of_words(rows[i], valued) for i in wide}
    candidates = [
        i
        for i, (words, values) in leads.items()
        if (words and i == first) or (words > values and i < first + 10 and not _recurring(rows, i))
    ]
    if not candidates:
        return None
    names = {i: len({c for c in rows[i] if c and not cells.is_value(c)}) for i in candidates}
    best = max(candidates, key=lambda i: len(set(rows[i]) - {""}) if i == first else names[i])
    for rival in (i for i in candidates if i > best and names[i] == names[best]):
        if numbers[rival] - numbers[best] > rival - best:
            best = rival  # an empty line parts the notes from the table
        elif all(leads[i][0] for i in wide if best < i < rival) and len(valued) > 1:
            raise InputError(
                f"Line {numbers[best]} and line {numbers[rival]} could each be the header. Settle "
                f"it with --header {numbers[best]} or --header {numbers[rival]}."
            )
    return best


def _holds_units(rows: list[list[str]], place: int, valued: set[int]) -> bool:
    words, values = _lead_of_words(rows[place], valued)
    return words > 0 and values == 0 and not _recurring(rows, place)


def _recurring(rows: list[list[str]], place: int) -> int:
    """How many of a row's words come again lower in their columns, as labels do."""
    return sum(
        any(row[i : i + 1] == [cell] for row in rows[place + 1 :])
        for i, cell in enumerate(rows[place])
        if cell.casefold() not in cells.GAPS
    )
