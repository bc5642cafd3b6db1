"""Where the table lies in a sheet: below titles, under its header, above totals and footnotes."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import numpy as np

from dubiety.errors import InputError
from dubiety.tables import cells

# The number of a line in the file, and its cells.
Line = tuple[int, Sequence[Any]]
_RIVALS = 10
_TOTAL = re.compile(r"(grand )?totals?:?|sum:?|(?P<mean>average|mean):?", re.IGNORECASE)
_NOTE = re.compile(
    r"(sources?|notes?|footnotes?|quelle|fuente|fonte)\b ?(:|\d)|copyright |©|[*†]+ ?\w+ "
    r"|[-_=*`~]{3,}$|[(\[]\w[)\]] \w|\(\d+ rows?( affected)?\)$",
    re.IGNORECASE,
)
_UNIT = re.compile(
    r".*[%°/(\[$€£¥^µμ].*|[^\W\d_]{1,2}[23]?|(?!TB[ACD])[A-Z]{3}|[kMGh](Wh|Pa|Hz)|mmHg|Wh"
    r"|(?i:pp[mb]|mph|rpm|psi|lbs|m?bar|deg(rees)? ?[cf]?|sec|min|hrs|k?cal|m?mol|count|percent"
    r"|(second|minute|hour|day|week|month|year|meter|metre|gram|ton|tonne|dollar|euro|unit)s?"
    r"|(thousand|million)s?|[ymd]+[-.][ymd]+[-.][ymd]+|hh:mm(:ss)?)"
)


@dataclass(frozen=True)
class Header:
    """The place of the header among the lines, if there is one, and of the first row of data."""

    place: int | None
    start: int
    valued: set[int]  # the columns that mostly hold numbers, dates or times

    @classmethod
    def of(cls, lines: list[Line], header_line: int | None, expected: Collection[str]) -> "Header":
        """The layout of a sheet that begins with these non-empty `lines`.

        `header_line` is the header's line number, or 0 for no header. A line that holds most of
        the `expected` names is the header, whatever it looks like.
        """
        rows = [[cells.text(cell) for cell in row] for _, row in lines]
        wide = _wide_rows(rows)
        valued = _valued_columns([rows[i] for i in wide])
        if header_line is None:
            place = _naming(rows, expected)
            if place is None:
                place = _find_header(rows, lines, valued, wide)
        elif header_line:
            place = next((i for i, line in enumerate(lines) if line[0] == header_line), None)
            if place is None:
                raise InputError(f"--header {header_line} is not a filled line near the top.")
        else:
            place = None
        if place is None:
            return cls(None, wide[0], valued)
        units = place + 2 < len(rows) and _holds_units(rows, place + 1, valued)
        return cls(place, place + 1 + units, valued)

    def is_note(self, row: Sequence[Any], width: int, apart: bool = False) -> bool:
        """Whether a line among or after the rows is prose. `apart` is after an empty line."""
        filled = {place: text for place, text in enumerate(map(cells.text, row)) if text}
        place, first = next(iter(filled.items()), (0, ""))
        short = len(row) < width
        if short and (first.startswith("#") or (":" in first and _NOTE.match(first))):
            return True
        if not filled or any(cells.is_value(filled.get(i, "")) for i in self.valued):
            return False
        if _is_sentence(row) and (apart or len(row) != width):
            return True
        if _NOTE.match(first) and (short or self.valued or len(filled) < width):
            return True
        if len(filled) > 1 or width == 1 or first.casefold() in cells.GAPS:
            return False
        if place in self.valued:
            return short or apart or (place == 0 and len(first.split()) > 2)
        return (short or apart) and len(first.split()) > 2

    def end(self, lines: list[Line], width: int, every_row: bool) -> int:
        """How many of a table's last `lines` come before its totals and footnotes."""
        end = len(lines)
        for place in range(len(lines) - 1, -1, -1):
            number, row = lines[place]
            before = lines[place - 1] if place else (number - 1, row)
            apart = is_empty(before[1]) or number - before[0] > 1 + str(before[1]).count("\\n")
            if self.is_note(row, width, apart) or (
                all(
                    is_empty(other) or not self._has_values(other)
                    for _, other in lines[place + 1 : end]
                )
                and self._is_total(lines, place, every_row)
            ):
                end = place
            elif self._has_values(row) or end - place > 50:
                break
        while end and is_empty(lines[end - 1][1]):
            end -= 1
        return end

    def _has_values(self, row: Sequence[Any]) -> bool:
        """Whether a line is surely an observation, where notes may not be."""
        if not self.valued:
            return sum(bool(cells.text(cell)) for cell in row) > 1
        return any(cells.is_value(cells.text(row[i])) for i in self.valued if i < len(row))

    def _is_total(self, lines: list[Line], place: int, every_row: bool) -> bool:
        """Whether a row sums up the others.

        A label among values is enough. So is Total, but with `every_row` it must add up. Average
        must be about right, and with `every_row` it is an observation, as a middle grade may be.
        """
        row, above = lines[place][1], [other for _, other in lines[:place]]
        at, label = next(((i, t) for i, t in enumerate(map(cells.text, row)) if t), (0, ""))
        if not (match := _TOTAL.fullmatch(label)):
            return False
        if at in self.valued:
            return True
        if any(label == cells.text(other[at]) for other in above if at < len(other)):
            return False
        if bool(match["mean"]) == every_row:
            return not every_row
        near = [_sums_up(row, above, i, bool(match["mean"])) for i in self.valued if i < len(row)]
        return near.count(True) > near.count(False)


def is_empty(row: Sequence[Any]) -> bool:
    return not any(str(cell).strip() for cell in row)


def without_comments(lines: list[Line], aligned: bool) -> list[Line]:
    """The lines after those that begin with #, of which the last may be a header."""
    count = sum(1 for _ in takewhile(lambda line: str(line[1][0]).startswith("#"), lines))
    if not 0 < count < len(lines):
        return lines
    (number, last), below = lines[count - 1], lines[count][1]
    if aligned and last[0] == "#" and len(last) == len(below) + 1:
        last = last[1:]
    elif count > 1 and cells.is_value(cells.text(last[-1])):
        return lines  # rows that begin with a colour or a ticket's number
    return [(number, last), *lines[count:]] if len(last) == len(below) else lines[count:]


def column_names(header: Sequence[Any]) -> list[str]:
    """A distinct name for each cell of the header."""
    names: dict[str, None] = {}
    for place, cell in enumerate(header, 1):
        name = cells.text(cell) or f"unnamed{place}"
        while name in names:
            name += f" ({place})"
        names[name] = None
    return list(names)


def _sums_up(row: Sequence[Any], above: list[Sequence[Any]], place: int, mean: bool) -> bool | None:
    """Whether a cell is about the sum or the `mean` of those above it, if they are numbers."""
    found = (cells.number(cells.text(r[place])).values for r in [*above, row] if place < len(r))
    values = np.array([next(iter(readings.values()), np.nan) for readings in found])
    own, known = values[-1], values[:-1][~np.isnan(values[:-1])]
    if np.isnan(own) or len(known) < 3 or not known.any():
        return None
    if not mean:
        return bool(np.isclose(own, known.sum(), 1e-3, 0))
    rest = known[:-1]  # the row above may be a total
    return bool(min(abs(own - known.mean()), abs(own - rest.mean())) <= rest.std() / 10)


def _is_sentence(row: Sequence[Any]) -> bool:
    """Whether a line was cut at the commas of its prose, which a space follows."""
    parts = [str(cell) for cell in row if cell != ""]
    spaced = len(parts) > 1 and all(part.startswith(" ") for part in parts[1:])
    return spaced and len(" ".join(parts).split()) > 2 * len(parts)


def _naming(rows: list[list[str]], expected: Collection[str]) -> int | None:
    """The first row with the most `expected` names, if that is most of them."""
    if not expected:
        return None
    keys = set(map(cells.name_key, expected))
    found = [len(keys.intersection(map(cells.name_key, row))) for row in rows]
    best = found.index(max(found))
    # A lone name could be a title, or a number's own value.
    return best if found[best] > max(1, len(keys) / 2) else None


def _valued_columns(rows: list[list[str]]) -> set[int]:
    balance: Counter[int] = Counter()
    for row in rows[min(len(rows) // 2, max(1, len(rows) - 5)) :][-100:]:
        for place, cell in enumerate(row):
            if cell.casefold() not in cells.GAPS:
                balance[place] += 1 if cells.is_value(cell) else -1
    return {place for place, lead in balance.items() if lead > 0}


def _wide_rows(rows: list[list[str]]) -> list[int]:
    """The rows that are too full to be a title or a comment."""
    filled = [sum(map(bool, row)) for row in rows]
    # The median, in which full rows count for far more than the lines of a long preamble.
    ranked = sorted(filled)
    weights = np.cumsum(np.square(ranked))
    usual = ranked[np.searchsorted(weights, weights[-1] / 2)]
    return [i for i, n in enumerate(filled) if n >= max(0.6 * usual, min(2, usual))]


def _lead_of_words(row: list[str], valued: set[int]) -> tuple[int, int]:
    """How many words, and how many values, a row has in the columns of values."""
    filled = [c for i, c in enumerate(row) if i in valued and c.casefold() not in cells.GAPS]
    values = sum(map(cells.is_value, filled))
    return len(filled) - values, values


def _is_axis(row: list[str], valued: set[int]) -> bool:
    """Whether a row's values run in order as years, dates or wavelengths do."""
    found = [c for i, c in enumerate(row) if i in valued and cells.is_value(c)]
    if found and all(re.fullmatch(r"(1[89]|2[01])\d\d", cell) for cell in found):
        steps = np.diff(list(map(int, found)))
        return bool((steps > 0).all() or (steps < 0).all())
    if len(found) > 1 and all(map(cells.days, found)):
        return len(set(found)) == len(found)
    numbers = [cells.number(cell).values.get(".", np.nan) for cell in found]
    steps = np.diff(numbers)
    return len(found) > 4 and steps[0] != 0 and bool(np.allclose(steps, steps[0], 1e-3, 0))


def _names_an_axis(rows: list[list[str]], place: int, valued: set[int], first: bool) -> bool:
    """Whether a row is such an axis, and the rows below it are something else."""
    below = rows[place + 1 : place + 101]
    if not below or not _is_axis(rows[place], valued) or _recurring(rows, place, valued):
        return False
    if 4 * sum(_is_axis(row, valued) for row in below[:20]) > len(below[:20]):
        return False
    own = [(i, c) for i, c in enumerate(rows[place]) if i in valued and cells.is_value(c)]
    if len(own) > 2 or (len(own) == 2 and not own[0][1].isdecimal()):
        return True
    for i, cell in own:  # one or two years could be amounts, if they are like those below them
        found = (cells.number(row[i]).values.values() for row in below if i < len(row))
        others = [value for values in found for value in values]
        if others and min(others) / 2 <= int(cell) <= 2 * max(others):
            return len(own) == 2 and abs(int(own[0][1]) - int(own[1][1])) in (1, 5, 10)
    return first or len(own) == 2


def _find_header(
    rows: list[list[str]], lines: list[Line], valued: set[int], wide: list[int]
) -> int | None:
    first = wide[0]
    named = [cell for cell in rows[first] if cell]
    if named == [str(i) for i in range(len(named))]:
        return first  # the names that pandas gives an array's columns
    if not valued:
        return None if _recurring(rows, first) > len(rows[first]) / 2 else first
    # The header is near the first row that is as full as most, and has only values where they do.
    usual = np.median([sum(map(bool, rows[i])) for i in wide[len(wide) // 2 :]])
    full = (i for i in wide if sum(map(bool, rows[i])) >= usual)
    data = next((i for i in full if not _lead_of_words(rows[i], valued)[0]), first)
    near = [i for i in wide if i <= data + 1 or i < first + _RIVALS]
    leads = {i: _lead_of_words(rows[i], valued) for i in near}
    axes = [i for i in near if i <= data and _names_an_axis(rows, i, valued, i == first)]
    candidates = [
        i
        for i, (words, values) in leads.items()
        if i in axes or (words and i == first) or (words > values and not _recurring(rows, i))
    ]
    if not candidates:
        return None
    candidates = [i for i in candidates if not _is_sentence(lines[i][1])] or candidates
    numbers = [number for number, _ in lines]
    names = {
        i: len({c for c in rows[i] if c and (i in axes or not cells.is_value(c))})
        for i in candidates
    }
    best = max(candidates, key=lambda i: len(set(rows[i]) - {""}) if i == first else names[i])
    for rival in (i for i in candidates if i > best and names[i] == names[best]):
        if numbers[rival] - numbers[best] > rival - best:
            best = rival  # an empty line parts the notes from the table
        elif all(leads[i][0] for i in near if best < i < rival) and len(valued) > 1:
            raise InputError(
                f"Line {numbers[best]} and line {numbers[rival]} could each be the header. Settle "
                f"it with --header {numbers[best]} or --header {numbers[rival]}."
            )
    return best


def _holds_units(rows: list[list[str]], place: int, valued: set[int]) -> bool:
    """Whether a row describes the columns, and is not an observation with words for its gaps."""
    filled = {i: cell for i, cell in enumerate(rows[place]) if cell}
    if len(valued) < len(rows[place]) and filled.items() <= {(i, "-") for i in valued}:
        return True  # no unit; an observation without values would have its labels
    words = [c for i, c in enumerate(rows[place]) if i in valued and c.casefold() not in cells.GAPS]
    if not words or any(map(cells.is_value, words)) or _recurring(rows, place):
        return False
    described = len(set(words)) == len(valued) > 1
    return described or 2 * sum(bool(_UNIT.fullmatch(word)) for word in words) >= len(words)


def _recurring(rows: list[list[str]], place: int, but: Collection[int] = ()) -> int:
    """How many of a row's words come again lower in their columns, as labels do."""
    return sum(
        any(row[i : i + 1] == [cell] for row in rows[place + 1 : place + 200])
        for i, cell in enumerate(rows[place])
        if cell.casefold() not in cells.GAPS and i not in but
    )
