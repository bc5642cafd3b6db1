"""Writing a table a batch at a time, so that a spreadsheet takes its text for text."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, BinaryIO

import pandas as pd
import pyarrow as pa
from pyarrow import compute, parquet

from dubiety.errors import InputError
from dubiety.tables.read import WORKBOOKS

_FORMULA = r"^\s*[-=+@]|^[\t\r]"
_HARMLESS = r"^ *[-+][$€£¥]?[\d\s\x{a0}\x{202f}.,']*([eE][-+]?\d+)?%?\s*$"


def format_of(path: Path) -> str:
    """``"csv"``, ``"tsv"``, ``"json"`` or ``"parquet"``, by the file's name."""
    suffix = path.suffix.lower()
    if suffix in WORKBOOKS:
        raise InputError(f"Cannot write {path}: name a .csv, .tsv, .json or .parquet file.")
    return suffix[1:] if suffix in (".tsv", ".json", ".parquet") else "csv"


def write(frames: Iterable[pd.DataFrame], file: BinaryIO, form: str) -> None:
    """Write the batches of one table. Nothing is written until the first batch is ready."""
    if form == "parquet":
        _parquet(frames, file)
        return
    for i, frame in enumerate(frames):
        if form == "json":
            records = frame.to_json(orient="records", date_format="iso", double_precision=15)
            file.write(f"{',' if i else '['}{records[1:-1]}".encode())
            continue
        separator = "\t" if form == "tsv" else ","
        if i == 0:
            file.write(_lines([pd.Series([name]) for name in frame.columns], separator))
        file.write(_lines([column for _, column in frame.items()], separator))
    if form == "json":
        file.write(b"]\n")


def _lines(columns: list[pd.Series], separator: str) -> bytes:
    fields = [_fields(column, separator) for column in columns]
    lines = compute.binary_join_element_wise(*fields, separator)
    return "\n".join([*lines.to_pylist(), ""]).encode()


def _fields(column: pd.Series, separator: str) -> Any:
    """Cells as CSV fields. Text that would run as a formula gets a leading apostrophe."""
    text = _text(column).fill_null("")
    if column.dtype.kind in "biuf":
        return text
    risky = compute.and_not(
        compute.match_substring_regex(text, _FORMULA),
        compute.match_substring_regex(text, _HARMLESS),
    )
    if compute.any(risky).as_py():
        text = compute.if_else(risky, compute.binary_join_element_wise("'", text, ""), text)
    # A spreadsheet of another locale splits at semicolons, after which a formula could begin.
    special = compute.match_substring_regex(text, f'[{separator};\t"\r\n]')
    if not compute.any(special).as_py():
        return text
    doubled = compute.replace_substring(text, '"', '""')
    return compute.if_else(special, compute.binary_join_element_wise('"', doubled, '"', ""), text)


def _text(column: pd.Series) -> Any:
    plain = column if column.dtype.kind in "iuf" else column.astype("string[pyarrow]")
    return pa.array(plain, from_pandas=True).cast(pa.string())


def _parquet(frames: Iterable[pd.DataFrame], file: BinaryIO) -> None:
    writer = None
    for frame in frames:
        texts = {name: "string[pyarrow]" for name, c in frame.items() if c.dtype.kind == "O"}
        table = pa.Table.from_pandas(frame.astype(texts), preserve_index=False)
        writer = writer or parquet.ParquetWriter(file, table.schema)
        writer.write_table(table.cast(writer.schema))
    if writer:
        writer.close()
