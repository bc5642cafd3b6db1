"""A later frame's columns as raw numbers and places among levels."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from dubiety.errors import InputError
from dubiety.tables import cells, labels
from dubiety.tables.clear import cell_reader, numeric_columns
from dubiety.tables.columns import Category, Constant, Number
from dubiety.tables.conventions import Spelling

Values = dict[str, np.ndarray]
# Up to so many rows are read cell by cell, since pandas takes 20 microseconds to give a column.
_FEW_ROWS = 16
_MOST_NAMED = 20


class Parser:
    """Reads these `columns` from frames, which may also have the `constants` and the `others`.

    Cells that can mean only one thing are read in bulk. Any other column is left to `Spelling`,
    which settles or refuses it.
    """

    def __init__(
        self,
        columns: Sequence[Number | Category],
        constants: Sequence[Constant],
        others: Sequence[str],
    ) -> None:
        self.numbers = [column for column in columns if isinstance(column, Number)]
        self.lookups = {
            c.name: labels.Lookup(c.levels, c.folds) for c in columns if isinstance(c, Category)
        }
        self.needed, self.others = [column.name for column in columns], list(others)
        self.constants = list(constants)
        self.coded = [column for column in self.numbers if column.codes]
        bare = (c for c in self.numbers if c.notation.type == "number" and c.notation.unit != "%")
        self.bare = [column.name for column in bare]
        self.readers = {
            c.name: reader for c in self.numbers if (reader := cell_reader(c.notation)) is not None
        }
        self._matched: tuple[list[str], dict[str, int]] | None = None

    def values(self, frame: pd.DataFrame, spelling: Spelling, constants: bool = False) -> Values:
        """The columns' values and, if asked for, whether the frame's `constants` have changed."""
        places = self._places(frame.columns.tolist())
        if len(frame) <= _FEW_ROWS and not spelling.options.missing:
            found = self._by_cell(frame, places)
        else:
            found = numeric_columns(frame, {name: places[name] for name in self.bare}, spelling)
        if len(found) < len(self.needed):
            for number in self.numbers:
                if number.name not in found:
                    column = frame.iloc[:, places[number.name]]
                    found[number.name] = spelling.read(column, number.notation)
            for name, lookup in self.lookups.items():
                if name not in found:
                    column = frame.iloc[:, places[name]]
                    found[name] = lookup.of_codes(*spelling.distinct(column, frozenset()))
        found = {name: found[name] for name in self.needed}
        for number in self.coded:
            found[number.name] = number.without_codes(found[number.name], spelling)
        for constant in self.constants if constants else ():
            if constant.name in places:
                found[constant.name] = constant.read(frame.iloc[:, places[constant.name]], spelling)
        return found

    def _by_cell(self, frame: pd.DataFrame, places: dict[str, int]) -> Values:
        columns, read = frame.to_numpy(object).T.tolist(), {}
        for name, reader in self.readers.items():
            numbers = list(map(reader, columns[places[name]]))
            if None not in numbers:
                read[name] = numbers
        found = dict(zip(read, np.array(list(read.values()), float), strict=True))
        for name, lookup in self.lookups.items():
            indices = list(map(lookup.of_cell, columns[places[name]]))
            if None not in indices:
                found[name] = np.array(indices, np.int64)
        return found

    def _places(self, given: list[str]) -> dict[str, int]:
        """Where each of our columns is among the `given` ones. The last answer is kept."""
        matched = self._matched
        if matched is None or matched[0] != given:
            place = {name: i for i, name in enumerate(given)}
            others = [c.name for c in self.constants] + [n for n in self.others if n in place]
            names = cells.match([*self.needed, *others], given)
            if absent := [name for name in self.needed if name not in names]:
                raise InputError(f"The table lacks columns that the model needs: {listed(absent)}.")
            self._matched = matched = given, {ours: place[own] for ours, own in names.items()}
        return matched[1]


def listed(names: list[str]) -> str:
    """The first few `names`, quoted."""
    first = ", ".join(map(repr, names[:_MOST_NAMED]))
    return first if len(names) <= _MOST_NAMED else f"{first} and {len(names) - _MOST_NAMED:,} more"
