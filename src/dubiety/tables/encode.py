"""A frame as it comes, to a matrix of numbers."""

from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import numpy as np
import pandas as pd

from dubiety.errors import InputError
from dubiety.runtime import budget
from dubiety.tables import cells
from dubiety.tables.columns import Category, Number, learn
from dubiety.tables.conventions import HINTS, Spelling
from dubiety.tables.novelty import Cloud, Fingerprint
from dubiety.tables.read import MAX_COLUMNS

MAX_INPUTS = 50_000
Values = dict[str, np.ndarray]


@dataclass
class Encoder:
    """How each column is read. Columns are matched by name.

    The last input is set for rows with an unknown label or an unexpected gap. Its weights meet
    no data, so they stay as unsure as the prior and widen those rows' intervals.
    """

    columns: list[Number | Category]
    left_out: dict[str, str]  # name to reason
    spelling: dict[str, Any]
    # For a table from a file: the `target`'s name, and the `names` of all its columns.
    origin: dict[str, Any] = field(default_factory=dict)
    cloud: Cloud | None = None
    fingerprint: Fingerprint | None = None

    @classmethod
    def of(cls, frame: pd.DataFrame) -> "Encoder":
        """How to read the columns of `frame`. `remember` then learns what its rows are like."""
        if frame.shape[1] > MAX_COLUMNS:
            raise InputError(f"There are {frame.shape[1]:,} columns; the limit is {MAX_COLUMNS:,}.")
        spelling = Spelling.of(frame)
        readings = {str(name): learn(str(name), column, spelling) for name, column in frame.items()}
        encoder = cls(
            [reading for reading in readings.values() if not isinstance(reading, str)],
            {name: why for name, why in readings.items() if isinstance(why, str)},
            spelling.learned(),
            frame.attrs.get(HINTS, {}).get("origin", {}),
        )
        if encoder.width > MAX_INPUTS:
            raise InputError(
                f"The columns and their categories make {encoder.width:,} inputs; the limit is "
                f"{MAX_INPUTS:,}. Leave some columns out."
            )
        return encoder

    def remember(self, frame: pd.DataFrame) -> np.ndarray:
        """Encode the training rows, and keep what tells later rows from them."""
        matrix = self.encode(frame)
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
        return sum(column.width for column in self.columns) + 1

    @property
    def spans(self) -> dict[str, slice]:
        """Each column's inputs."""
        stops = accumulate(column.width for column in self.columns)
        return {
            c.name: slice(end - c.width, end) for c, end in zip(self.columns, stops, strict=True)
        }

    def values(self, frame: pd.DataFrame, spelling: Spelling | None = None) -> Values:
        """Each column that the model uses, as numbers or as places among its levels."""
        spelling = spelling or Spelling.of(frame, self.spelling)
        known = {column.name for column in self.columns} | set(self.left_out)
        spare = [name for name in frame.columns if name not in known]
        names = {
            c.name: c.name if c.name in frame.columns else cells.find(c.name, spare)
            for c in self.columns
        }
        if absent := [repr(name) for name, found in names.items() if found is None]:
            raise InputError(f"The table lacks columns that the model needs: {', '.join(absent)}.")
        return {c.name: c.read(frame[names[c.name]], spelling) for c in self.columns}

    def encode(self, frame: pd.DataFrame, values: Values | None = None) -> np.ndarray:
        size = 4 * len(frame) * self.width
        budget.require(size, "The encoded table", "Use fewer rows at a time.")
        values = self.values(frame) if values is None else values
        matrix = np.zeros((len(frame), self.width), np.float32)
        for column, span in zip(self.columns, self.spans.values(), strict=True):
            matrix[:, -1] += column.encode(values[column.name], matrix[:, span])
        matrix[:, -1] = np.sqrt(matrix[:, -1])
        return matrix

    def unusual(self, frame: pd.DataFrame, values: Values | None = None) -> np.ndarray:
        """For each row, how it is unlike the training rows; ``""`` for an ordinary one."""
        values = self.values(frame) if values is None else values
        reasons = np.full(len(frame), "", object)
        for column in self.columns:
            for reason, rows in column.unusual(values[column.name]).items():
                reasons[rows] += np.where(reasons[rows] == "", reason, f"; {reason}").astype(object)
        if self.cloud:
            strange = self.cloud.excludes(self.encode(frame, values)) & (reasons == "")
            reasons[strange] = "an unusual combination of values"
        return reasons

    def describe(self) -> dict[str, str]:
        """How each column was read, or why it was left out."""
        left_out = {name: f"left out: {why}" for name, why in self.left_out.items()}
        return {column.name: str(column) for column in self.columns} | left_out
