"""Parquet files, and cells that have types of their own, as Arrow tables."""

import datetime
import json
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
from pyarrow import dataset, parquet

from dubiety.errors import InputError
from dubiety.tables import cells

SUFFIXES = (".parquet", ".pq")


def parquet_tables(path: Path, rows_for: Callable[[int], int]) -> Iterator[pa.Table]:
    """A file's or a folder's rows in order, ``rows_for(columns)`` at a time."""
    pd.io.parquet.get_engine("pyarrow")  # which teaches Arrow pandas' periods and intervals
    try:
        if not path.is_dir():
            with parquet.ParquetFile(path, pre_buffer=False, buffer_size=1 << 20) as file:
                for batch in file.iter_batches(rows_for(len(file.schema_arrow))):
                    yield pa.Table.from_batches([batch])
            return
        folder = dataset.dataset(path, format="parquet", partitioning="hive")
        parts = sorted(folder.get_fragments(), key=lambda part: _natural(part.path))
        schemas = [folder.schema, *(part.physical_schema for part in parts)]
        schema = pa.unify_schemas(schemas, promote_options="permissive")
        for part in parts:
            for batch in part.to_batches(
                schema, batch_size=rows_for(len(schema)), batch_readahead=1
            ):
                yield pa.Table.from_batches([batch])
    except pa.ArrowException as error:
        raise InputError(f"Cannot read {path} as Parquet: {error}") from error


def to_frame(table: pa.Table) -> pd.DataFrame:
    try:
        return table.to_pandas(ignore_metadata=True, types_mapper=_dtype)
    except (pa.ArrowException, ValueError) as error:
        raise InputError(f"A column cannot be used: {error}. Leave it out (--ignore).") from error


def to_array(values: Sequence[Any]) -> pa.Array:
    """Cells of one type in that type, and others as text. ``""`` is a gap only among the former."""
    filled = [None if isinstance(cell, str) and not cell else cell for cell in values]
    types = set(map(type, filled)) - {type(None)}
    if types == {datetime.date, datetime.datetime}:
        midnight = datetime.time()
        filled = [
            datetime.datetime.combine(c, midnight) if type(c) is datetime.date else c
            for c in filled
        ]
        types = {datetime.datetime}
    if (len(types) == 1 and not types & {str, cells.Percent, dict}) or types == {int, float}:
        try:
            return pa.array(filled)
        except (pa.ArrowException, OverflowError):  # integers too long, or lists of anything
            pass
    return pa.array(map(_text, values), pa.string())


def to_series(values: Sequence[Any], array: pa.Array) -> pd.Series:
    """The same cells for a model: as numbers if all are, and otherwise each as it is."""
    if pa.types.is_integer(array.type) or pa.types.is_floating(array.type):
        return array.to_pandas(types_mapper=_dtype if array.null_count else None)
    return pd.Series(values, dtype=object)


def _text(cell: Any) -> str | None:
    if isinstance(cell, cells.Percent):
        return f"{cell.points}%"
    if isinstance(cell, list | dict):
        return json.dumps(cell, ensure_ascii=False)
    return None if cell is None else str(cell)


def _dtype(kind: pa.DataType) -> Any:
    """Long ids stay exact in a column with gaps, which pandas would turn into floats."""
    if pa.types.is_integer(kind):
        return pd.api.types.pandas_dtype(str(kind).title().replace("Ui", "UI"))
    is_text = pa.types.is_string(kind) or pa.types.is_large_string(kind)
    return pd.StringDtype("pyarrow") if is_text else None


def _natural(name: str) -> list[Any]:
    """Sorts part-2 before part-10."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", name))]
