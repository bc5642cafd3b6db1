"""Writing a table a batch at a time, exactly, and so that a spreadsheet takes its text for text."""

import json
import math
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO

import pyarrow as pa
from pyarrow import compute, parquet, types

from dubiety.errors import InputError
from dubiety.tables import delimited, workbook

_FORMS = {".tsv": "tsv", ".json": "json", ".parquet": "parquet", ".pq": "parquet"}
_FORMS |= {".jsonl": "jsonl", ".ndjson": "jsonl"}
_FORMULA = r"^\s*[-=+@]|^[\t\r]"
_HARMLESS = r"^ *[-+][$€£¥]?[\d\s\x{a0}\x{202f}.,']*([eE][-+]?\d+)?%?\s*$"


def format_of(path: Path) -> str:
    """``"csv"``, ``"tsv"``, ``"json"``, ``"jsonl"`` or ``"parquet"``, by the file's name."""
    suffix = path.suffix.lower()
    if suffix in (*workbook.SUFFIXES, *delimited.OPENERS):
        raise InputError(f"Cannot write {path}: name a .csv, .tsv, .json, .jsonl or .parquet file.")
    return _FORMS.get(suffix, "csv")


def write(tables: Iterable[pa.Table], file: BinaryIO, form: str) -> None:
    """Write the batches of one table. Nothing is written until the first batch is ready."""
    tables = iter(tables)
    first = next(tables)
    tables = chain([first], tables)
    if form == "parquet":
        with parquet.ParquetWriter(file, first.schema) as writer:
            for table in tables:
                writer.write_table(table)
    elif form == "jsonl":
        for table in tables:
            file.write("\n".join([*_records(table), ""]).encode())
    elif form == "json":
        for i, table in enumerate(tables):
            file.write((("," if i else "[") + ",".join(_records(table))).encode())
        file.write(b"]\n")
    else:
        separator = "\t" if form == "tsv" else ","
        names = _fields(pa.array(first.column_names), separator).to_pylist()
        file.write(f"{separator.join(names)}\n".encode())
        for table in tables:
            fields = [_fields(column, separator) for column in table.columns]
            lines = compute.binary_join_element_wise(*fields, separator)
            file.write("\n".join([*lines.to_pylist(), ""]).encode())


def _fields(column: Any, separator: str) -> Any:
    """Cells as CSV fields. Text that would run as a formula gets a leading apostrophe."""
    text = _text(column).fill_null("")
    if _is_number(column.type) or types.is_decimal(column.type):
        return text
    risky = compute.match_substring_regex(text, _FORMULA)
    if compute.any(risky).as_py():
        risky = compute.and_not(risky, compute.match_substring_regex(text, _HARMLESS))
        text = compute.if_else(risky, compute.binary_join_element_wise("'", text, ""), text)
    # A spreadsheet of another locale splits at semicolons, after which a formula could begin.
    special = compute.match_substring_regex(text, f'[{separator};\t"\r\n]')
    if not compute.any(special).as_py():
        return text
    doubled = compute.replace_substring(text, '"', '""')
    return compute.if_else(special, compute.binary_join_element_wise('"', doubled, '"', ""), text)


def _text(column: Any) -> Any:
    kind = column.type
    if types.is_float32(kind) or types.is_float64(kind):
        # An id with gaps is stored as floats, and should not come out as 1.2345678901e+10.
        whole = compute.equal(compute.floor(column), column)
        whole = compute.and_(whole, compute.less(compute.abs(column), 2.0**53))
        digits = compute.if_else(whole, column, pa.scalar(0, kind)).cast(pa.int64())
        return compute.if_else(whole, digits.cast(pa.string()), column.cast(pa.string()))
    if (
        types.is_integer(kind)
        or types.is_string(kind)
        or types.is_large_string(kind)
        or types.is_date(kind)
    ):
        return column.cast(pa.string())
    values = map(_plain, _values(column))
    return pa.array(
        [
            json.dumps(v, ensure_ascii=False)
            if isinstance(v, list | dict)
            else v
            if v is None
            else str(v)
            for v in values
        ],
        pa.string(),
    )


def _records(table: pa.Table) -> list[str]:
    columns = [list(map(_plain, _values(column))) for column in table.columns]
    names, encode = table.column_names, json.JSONEncoder(separators=(",", ":")).encode
    return [encode(dict(zip(names, row, strict=True))) for row in zip(*columns, strict=True)]


def _values(column: Any) -> list[Any]:
    if types.is_float32(column.type):  # 0.1, and not 0.10000000149
        return list(column.cast(pa.string()).cast(pa.float64()).to_pylist())
    if getattr(column.type, "extension_name", "").startswith("pandas."):
        found = pa.table({"cells": column}).to_pandas()["cells"]
        return list(found.astype(object).where(found.notna(), None))
    return list(column.to_pylist())


def _plain(value: Any) -> Any:
    """A value as JSON can hold it: bytes in hexadecimal, and dates and decimals as text."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else None if math.isnan(value) else str(value)
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, bytes):
        return value.hex()
    return value.isoformat() if hasattr(value, "isoformat") else str(value)


def _is_number(kind: pa.DataType) -> bool:
    return bool(types.is_integer(kind) or types.is_floating(kind))
