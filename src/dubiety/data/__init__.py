"""Data at the door: any accepted form becomes checked rows, in memory, streamed or sharded."""

from dubiety.data.inputs import (
    Inputs,
    as_inputs,
    as_tensor,
    cast,
    checked,
    column_names,
    count,
    describe,
    each,
    parts,
    take,
)
from dubiety.data.intake import as_data, as_rows, derived
from dubiety.data.rows import Data, Rows
from dubiety.data.shards import Shards

__all__ = [
    "Data",
    "Inputs",
    "Rows",
    "Shards",
    "as_data",
    "as_inputs",
    "as_rows",
    "as_tensor",
    "cast",
    "checked",
    "column_names",
    "count",
    "derived",
    "describe",
    "each",
    "parts",
    "take",
]
