"""A frame, with the options that say what its cells mean."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import pandas as pd

from dubiety.errors import InputError, InputTypeError

CHOICES = {
    "decimal": (".", ","),
    "dates": ("dmy", "mdy", "ymd"),
    "percent": ("fraction", "points"),
}


class TableWarning(UserWarning):
    """A column was left out, or a table was read in a way that its owner should check."""


@dataclass(frozen=True)
class Options:
    """What a table's cells mean, where they do not show it. See `as_table`."""

    missing: Sequence[Any] = ()
    keep: Sequence[Any] = ()
    decimal: str | None = None
    dates: str | None = None
    percent: str | None = None
    category: Sequence[str] = ()
    number: Sequence[str] = ()
    # What a file implies. Its rows are indexed by their place in it.
    from_file: bool = False
    usual: dict[str, str] = field(default_factory=dict)  # a choice for when no cell shows one
    points_may_group: bool = False  # whether 1.234 could be over a thousand
    # From the command, which checks its target and announces what is left out: see `Encoder`.
    origin: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for option, choices in CHOICES.items():
            if (given := getattr(self, option)) not in (None, *choices):
                raise InputError(f"--{option} must be {' or '.join(choices)}, not {given!r}.")
        for option in ("missing", "keep", "category", "number"):
            given = getattr(self, option)
            items = [given] if isinstance(given, str | int | float) else given
            object.__setattr__(self, option, list(dict.fromkeys(map(str, items))))


class Table(pd.DataFrame):
    """A frame whose `reading` options stay with any rows and columns that are taken from it."""

    _metadata: ClassVar[list[str]] = ["reading"]
    reading = Options()

    @property
    def _constructor(self) -> type["Table"]:
        return Table

    @classmethod
    def of(cls, frame: pd.DataFrame, reading: Options) -> "Table":
        table = cls(frame)
        table.reading = reading
        return table

    def __finalize__(self, other: Any, method: str | None = None, **more: Any) -> Self:
        # After concat or merge, `other` lists the frames, under a name that pandas 3 changed.
        if not isinstance(other, pd.DataFrame | pd.Series):
            parts = getattr(other, "input_objs", None) or getattr(other, "objs", ())
            self.reading = next((p.reading for p in parts if isinstance(p, Table)), self.reading)
        return super().__finalize__(other, method, **more)


def options_of(frame: Any) -> Options:
    return frame.reading if isinstance(frame, Table) else Table.reading


def as_table(frame: pd.DataFrame, **options: Any) -> pd.DataFrame:
    """A pandas `frame` with options that tell an estimator what its cells mean.

    Args:
        frame: The table. It is not changed.
        **options: Any of these.

            - missing: Codes that mark a missing value, such as ``-200``.
            - keep: Values that only look like such codes, such as ``-99`` or ``"NA"``.
            - decimal: The decimal mark, ``"."`` or ``","``.
            - dates: The order of day, month and year: ``"dmy"``, ``"mdy"`` or ``"ymd"``.
            - percent: What a bare 0.5 is among percentages: a ``"fraction"``, or ``"points"``.
            - category: Columns whose numbers are labels.
            - number: Columns whose numbers are quantities, whatever their names.
    """
    if not isinstance(frame, pd.DataFrame):
        raise InputTypeError(f"as_table takes a pandas frame, not a {type(frame).__name__}.")
    if unknown := options.keys() - {"missing", "keep", "category", "number", *CHOICES}:
        raise InputError(f"There is no reading option {min(unknown)!r}.")
    return Table.of(frame, replace(options_of(frame), **options))
