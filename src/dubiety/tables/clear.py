"""Quick reading of cells that can mean only one thing. `conventions.Spelling` reads the rest."""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd

from dubiety.tables import cells
from dubiety.tables.conventions import Spelling, is_among, numbers_in
from dubiety.tables.notation import Notation
from dubiety.tables.table import CHOICES

_TICKS_A_DAY = {"s": 86400, "ms": 86400 * 10**3, "us": 86400 * 10**6, "ns": 86400 * 10**9}


def numeric_columns(
    frame: pd.DataFrame, places: dict[str, int], spelling: Spelling
) -> dict[str, np.ndarray]:
    """Of the columns at these `places`, those that hold true, finite numbers or gaps, as floats."""
    dtypes = frame.dtypes.tolist()
    chosen = {
        name: place
        for name, place in places.items()
        if isinstance(dtypes[place], np.dtype) and dtypes[place].kind in "iuf"
    }
    if not chosen:
        return {}
    block = np.array(frame.iloc[:, list(chosen.values())].to_numpy(float).T, order="C")
    infinite = np.isinf(block).any(1).tolist()
    if codes := numbers_in(spelling.options.missing):
        block[is_among(block, codes)] = np.nan
    return {name: block[i] for i, name in enumerate(chosen) if not infinite[i]}


def cell_reader(notation: Notation) -> Callable[[object], float | None] | None:
    """A function from a cell to its value, or to `None` if that is not clear from the cell."""
    if notation.type == "date":
        return partial(_day, notation.last_year)
    if notation.type == "boolean":
        return _truth
    return _number if notation.type == "number" and notation.unit != "%" else None


def _number(cell: object) -> float | None:
    if type(cell) is float:
        return None if math.isinf(cell) else cell
    return cell if type(cell) is int and cell.bit_length() <= 64 else None


def _truth(cell: object) -> float | None:
    if type(cell) is float and math.isnan(cell):
        return cell
    return cells.truth(str(cell)) if type(cell) in (str, bool, int, float) else None


def _day(last_year: int, cell: object) -> float | None:
    if isinstance(cell, pd.Timestamp):
        return float(cell.asm8.view(np.int64)) / _TICKS_A_DAY[cell.unit]
    readings = cells.days(cell, last_year) if type(cell) is str else {}
    agreed = len(readings) == len(CHOICES["dates"]) and len(set(readings.values())) == 1
    return readings["ymd"] if agreed else None
