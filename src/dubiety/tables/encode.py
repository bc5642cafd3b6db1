"""A frame as it comes, to a matrix of numbers."""

import operator
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
import pandas as pd
import torch

from dubiety.errors import InputError
from dubiety.runtime import budget
from dubiety.tables import cells
from dubiety.tables.columns import Category, Constant, Number
from dubiety.tables.conventions import Spelling
from dubiety.tables.inputs import Inputs
from dubiety.tables.learn import learn
from dubiety.tables.novelty import Cloud, Fingerprint, Tolerance
from dubiety.tables.parse import Parser, Values, listed
from dubiety.tables.read import MAX_COLUMNS
from dubiety.tables.table import Options, TableWarning

MAX_INPUTS = 50_000
_MOST_REASONS = 5


@dataclass
class Encoder:
    """How each column is read. Columns are matched by name.

    The last input is set for rows with an unknown label or an unexpected gap. Its weights meet
    no data, so they stay as unsure as the prior and widen those rows' intervals.
    """

    columns: list[Number | Category]
    left_out: dict[str, str]  # name to reason
    spelling: dict[str, Any]
    # From the command: the names of the `target` and of columns with a role, the `notations` of
    # those, and the `names` of all the file's columns.
    origin: dict[str, Any] = field(default_factory=dict)
    cloud: Cloud | None = None
    fingerprint: Fingerprint | None = None
    constants: list[Constant] = field(default_factory=list)
    tolerance: Tolerance = field(default_factory=Tolerance)
    _prepared: "_Prepared | None" = field(default=None, init=False, repr=False, compare=False)

    @classmethod
    def of(cls, frame: pd.DataFrame) -> "Encoder":
        """How to read the columns of `frame`. `remember` then learns what its rows are like."""
        return cls.with_values(frame)[0]

    @classmethod
    def with_values(cls, frame: pd.DataFrame) -> tuple["Encoder", Values]:
        """As `of`, with the columns' values. They hold when a column is replaced by a subclass."""
        if frame.shape[1] > MAX_COLUMNS:
            raise InputError(f"There are {frame.shape[1]:,} columns; the limit is {MAX_COLUMNS:,}.")
        spelling = Spelling.of(frame)
        found, values = learn(frame, spelling, _declared(spelling.options, frame.columns.tolist()))
        encoder = cls([], {}, spelling.learned(), spelling.options.origin)
        for name, reading in found.items():
            if isinstance(reading, Constant):
                encoder.constants.append(reading)
                encoder.left_out[name] = "it is constant" if reading.label else "it is empty"
            elif isinstance(reading, str):
                encoder.left_out[name] = reading
            else:
                encoder.columns.append(reading)
        for remark in () if encoder.origin else encoder.remarks():
            warnings.warn(remark, TableWarning, stacklevel=3)
        return encoder, values

    def remember(self, frame: pd.DataFrame, values: Values | None = None) -> np.ndarray:
        """Encode the training rows, and keep what tells later rows from them."""
        values = self.values(frame) if values is None else values
        matrix = self.encode(frame, values)
        self.tolerance = Tolerance.of(self.columns, values)
        self.cloud = Cloud.of(matrix, list(self.numbers.values()))
        self.fingerprint = Fingerprint.of(matrix)
        return matrix

    @property
    def numbers(self) -> dict[str, int]:
        """For each numeric column, the input that holds its value."""
        spans = self.spans
        return {c.name: spans[c.name].start for c in self.columns if isinstance(c, Number)}

    @property
    def width(self) -> int:
        return self._current().width

    @property
    def inputs(self) -> Inputs:
        """The module that turns the values into the network's inputs."""
        return self._current().inputs

    @property
    def spans(self) -> dict[str, slice]:
        """Each column's inputs."""
        stops = accumulate(column.width for column in self.columns)
        return {
            c.name: slice(end - c.width, end) for c, end in zip(self.columns, stops, strict=True)
        }

    def values(self, frame: pd.DataFrame, spelling: Spelling | None = None) -> Values:
        """Each column that the model uses, as numbers or as places among its levels.

        For each of the `constants` that the frame has, whether it has changed.
        """
        spelling = spelling or Spelling.of(frame, self.spelling)
        return self._current().parser.values(frame, spelling, constants=True)

    def encode(self, frame: pd.DataFrame, values: Values | None = None) -> np.ndarray:
        """The network's inputs, in float32. With `values`, only the frame's length is used."""
        prepared, rows = self._current(), len(frame)
        module, parser = prepared.inputs, prepared.parser
        budget.require(4 * rows * module.width, "The encoded table", "Use fewer rows at a time.")
        if values is None:
            values = parser.values(frame, Spelling.of(frame, self.spelling))
        numbers = [values[column.name] for column in parser.numbers]
        labels = [values[name] for name in parser.lookups]
        raw = _side_by_side(numbers, rows, np.float64), _side_by_side(labels, rows, np.int64)

        def encoded(span: slice) -> np.ndarray:
            parts = [torch.from_numpy(np.ascontiguousarray(part[span])) for part in raw]
            return module.forward(*parts).numpy()

        size = budget.BLOCK_BYTES // (16 * module.width)
        if rows <= size:
            return encoded(slice(None))
        matrix = np.empty((rows, module.width), np.float32)
        for span in budget.spans(rows, size):
            matrix[span] = encoded(span)
        return matrix

    def unusual(self, frame: pd.DataFrame, values: Values | None = None) -> np.ndarray:
        """For each row, how it is unlike the training rows; ``""`` for an ordinary one."""
        values = self.values(frame) if values is None else values
        readings = [c for c in (*self.columns, *self.constants) if c.name in values]
        unseen = dict(c.unseen(values[c.name]) for c in readings)
        too_many = sum(unseen.values(), np.zeros(len(frame), int)) > self.tolerance.unseen
        reasons, counts = np.full(len(frame), "", object), np.zeros(len(frame), int)
        for column, (reason, rows) in zip(readings, unseen.items(), strict=True):
            found = {reason: rows & too_many}
            if isinstance(column, Number):
                outside = column.outside(values[column.name], self.tolerance.margin)
                found[f"{column.name} is outside the training range"] = outside
            for reason, rows in found.items():
                if rows.any():
                    reasons[rows & (counts > 0) & (counts < _MOST_REASONS)] += "; "
                    reasons[rows & (counts < _MOST_REASONS)] += reason
                    counts += rows
        for row in np.flatnonzero(counts > _MOST_REASONS):
            reasons[row] += f"; and {counts[row] - _MOST_REASONS:,} more"
        if self.cloud:
            strange = self.cloud.excludes(self.encode(frame, values)) & (reasons == "")
            reasons[strange] = "an unusual combination of values"
        return reasons

    def describe(self) -> dict[str, str]:
        """How each column was read, or why it was left out."""
        left_out = {name: f"left out: {why}" for name, why in self.left_out.items()}
        return {column.name: str(column) for column in self.columns} | left_out

    def remarks(self) -> list[str]:
        """What the table's owner may not expect: the columns and the values that are not used."""
        reasons: dict[str, list[str]] = {}
        codes: dict[str, list[str]] = {}
        for name, why in self.left_out.items():
            reasons.setdefault(why, []).append(name)
        for column in self.columns:
            for code in column.codes if isinstance(column, Number) else ():
                codes.setdefault(cells.text(code), []).append(column.name)
        return [
            *(f"Left out {listed(names)}: {why}." for why, names in reasons.items()),
            *(
                f"Read {code} as a missing value in {listed(names)}, where it recurs far from the "
                f"rest. To fit it as a value: --keep {code}, or as_table(X, keep=[{code}])."
                for code, names in codes.items()
            ),
        ]

    def _current(self) -> "_Prepared":
        """What is worked out once from the columns, and again if any of them is replaced."""
        prepared = self._prepared
        if prepared is None or not prepared.is_for(self.columns):
            parser = Parser(self.columns, self.constants, list(self.left_out))
            self._prepared = prepared = _Prepared(list(self.columns), parser)
        return prepared


class _Prepared:
    def __init__(self, columns: list[Number | Category], parser: Parser) -> None:
        self.columns, self.parser = columns, parser
        self.width = sum(column.width for column in columns) + 1

    def is_for(self, columns: list[Number | Category]) -> bool:
        return len(columns) == len(self.columns) and all(map(operator.is_, columns, self.columns))

    @cached_property
    def inputs(self) -> Inputs:
        if self.width > MAX_INPUTS:
            raise InputError(
                f"The columns and their categories make {self.width:,} inputs; the limit is "
                f"{MAX_INPUTS:,}. Leave some columns out."
            )
        return Inputs(self.columns)


def _side_by_side(columns: list[np.ndarray], rows: int, dtype: type) -> np.ndarray:
    return np.array(columns, dtype).reshape(len(columns), rows).T


def _declared(options: Options, names: Iterable[str]) -> dict[str, str]:
    """The types that the options give to columns."""
    numbers, labels = (cells.match(given, names) for given in (options.number, options.category))
    if both := set(numbers.values()) & set(labels.values()):
        raise InputError(f"Column {min(both)!r} cannot be both a number and a category.")
    return dict.fromkeys(numbers.values(), "number") | dict.fromkeys(labels.values(), "category")
