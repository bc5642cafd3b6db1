"""Reading delimited text, workbooks and Parquet, whole or a batch of rows at a time."""

import codecs
import csv
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import Any

import chardet
import clevercsv
import pandas as pd
import pyarrow as pa
import python_calamine
from pyarrow import parquet

from dubiety.errors import InputError
from dubiety.runtime.files import PathLike, refusing
from dubiety.tables import cells, header
from dubiety.tables.conventions import HINTS, ORDERS
from dubiety.tables.header import Header, Line

MAX_COLUMNS = 20_000
WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_BATCH_CELLS = 400_000
_ENCODING_BYTES, _DIALECT_CHARACTERS = 8 << 20, 30_000
_ENCODINGS = (
    "ascii utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 cp1250 cp1251 cp1252 cp932 gb18030 "
    "cp949"
)


def read_table(path: PathLike, **options: Any) -> pd.DataFrame:
    """A file as the estimators take it. `options` are the fields of `Reader`.

    A text file's cells stay text. The frame's `attrs` carry the options to the estimator, which
    gives each column its meaning, and remembers the missing codes.
    """
    return Reader(**options).read(Path(path))


@dataclass
class Reader:
    """How to read a file, where the file does not show it.

    Args:
        missing: Codes that mark a missing value, such as ``-200``.
        decimal: The decimal mark, ``"."`` or ``","``.
        dates: The order of day, month and year: ``"dmy"``, ``"mdy"`` or ``"ymd"``.
        header: The header's line number, from 1; 0 if there is none.
        separator: One character, ``"tab"`` or ``"space"``.
        encoding: A Python codec's name.
        sheet: A workbook's sheet.
        names: Lists of names for a file without a header; the one of the right length is used.
    """

    missing: Sequence[Any] = ()
    decimal: str | None = None
    dates: str | None = None
    header: int | None = None
    separator: str | None = None
    encoding: str | None = None
    sheet: str | None = None
    names: Sequence[Sequence[str]] = ()
    notes: list[str] = field(default_factory=list, init=False)  # what the last reading assumed
    _aligned: bool = field(default=False, init=False)  # whether runs of blanks part its cells

    def __post_init__(self) -> None:
        if self.decimal not in (None, ".", ","):
            raise InputError(f"--decimal must be . or , and not {self.decimal!r}.")
        if self.dates not in (None, *ORDERS):
            raise InputError(f"--dates must be one of {', '.join(ORDERS)}, not {self.dates!r}.")
        named = {"tab": "\t", "\\t": "\t", "space": " "}
        self.separator = named.get(self.separator or "", self.separator)
        if self.separator is not None and (len(self.separator) != 1 or self.separator in '"\r\n'):
            raise InputError(f"--separator must be one character, tab or space: {self.separator!r}")
        if isinstance(self.missing, str | int | float):
            self.missing = [self.missing]

    def read(self, path: Path) -> pd.DataFrame:
        batches = list(self.batches(path))
        frame = pd.concat(batches)
        frame.attrs = batches[0].attrs
        return frame

    def batches(self, path: Path) -> Iterator[pd.DataFrame]:
        """Consecutive rows, indexed by their place in the table. There is at least one batch."""
        self.notes, self._aligned = [], False
        missing = [str(code) for code in self.missing]
        hints: dict[str, Any] = {"missing": missing, "decimal": self.decimal, "dates": self.dates}
        rows = 0
        with refusing("read", path):
            path.open("rb").close()
            if not path.is_file():
                raise InputError(f"{path} is a pipe or a device. Save the table to a file first.")
            if path.suffix.lower() in (".parquet", ".pq"):
                frames = _parquet(path)
            elif path.suffix.lower() in WORKBOOKS:
                frames = map(_with_numbers, self._frames(path, self._sheet(path), object))
            else:
                frames = self._frames(path, self._text(path, hints), "string[pyarrow]")
            for frame in frames:
                frame.index = pd.RangeIndex(rows, rows := rows + len(frame))
                frame.attrs[HINTS] = dict(hints)
                yield frame
        if not rows:
            raise InputError(f"{path} has no rows.")

    def _text(self, path: Path, hints: dict[str, Any]) -> Iterator[Line]:
        encoding = self.encoding or _encoding(path)
        try:
            codec = codecs.lookup(encoding).name
            if not codec.startswith("utf"):
                self.notes.append(f"Read the text as {encoding}; --encoding overrides that.")
            with path.open(encoding="utf-8-sig" if codec == "utf-8" else codec, newline="") as file:
                separator = self.separator or _separator(path, file.read(_DIALECT_CHARACTERS))
                # Where decimals have commas, spreadsheets part columns with semicolons.
                hints["points_may_group"] = separator == ";"
                hints["usual"] = {"decimal": "."} if separator == "," else {}
                file.seek(0)
                self._aligned = separator == " "
                text = (line.expandtabs(1).strip() for line in file) if self._aligned else file
                reader = csv.reader(text, delimiter=separator, skipinitialspace=True, strict=True)
                for row in reader:
                    if "".join(row).strip():
                        yield reader.line_num, row
        except (UnicodeError, LookupError) as error:
            raise InputError(
                f"{path} is not text in {encoding}. Name its encoding with --encoding."
            ) from error
        except csv.Error as error:
            raise InputError(
                f"Cannot read {path} at line {reader.line_num}: {error}. A quotation mark may be "
                "unmatched, or --separator needed."
            ) from error

    def _sheet(self, path: Path) -> Iterator[Line]:
        try:
            with python_calamine.load_workbook(path) as book:
                visible = python_calamine.SheetVisibleEnum.Visible
                names = [sheet.name for sheet in book.sheets_metadata if sheet.visible == visible]
                if self.sheet is not None:
                    if (name := cells.find(self.sheet, book.sheet_names)) is None:
                        raise InputError(f"{path} has no sheet {self.sheet!r}. It has: {names}.")
                    names = [name]
                sheets = {
                    name: book.get_sheet_by_name(name, load_merged_cells=False) for name in names
                }
        except python_calamine.CalamineError as error:
            raise InputError(f"Cannot read {path} as a workbook: {error}.") from error
        filled = [name for name, sheet in sheets.items() if sheet.height > 1 and sheet.width > 1]
        if len(filled) > 1:
            raise InputError(f"{path} has tables in the sheets {filled}. Choose one with --sheet.")
        sheet = sheets[(filled or names)[0]]
        for number, row in enumerate(sheet.to_python(skip_empty_area=False), 1):
            if any(str(cell).strip() for cell in row):
                yield number, [int(c) if isinstance(c, float) and c % 1 == 0 else c for c in row]

    def _frames(self, path: Path, lines: Iterator[Line], dtype: Any) -> Iterator[pd.DataFrame]:
        top: list[Line] = []
        for line in islice(lines, 200):
            _require_narrow(path, len(line[1]))
            top.append(line)
            if len(top) > 10 and len(top) * len(line[1]) > 50_000:
                break
        if not top:
            return
        found = Header.of(top, self.header)
        names = self._names(path, found, top)
        if above := found.start - (found.header is not None):
            self.notes.append(f"Skipped {above} line(s) of titles or units above the data.")
        lines, size = chain(top[found.start :], lines), _BATCH_CELLS // len(names) + 2
        batch, counts = list(islice(lines, size)), Counter[str]()
        while batch:
            following = list(islice(lines, size))
            if not following and header.is_total(batch[-1][1], batch[:-1]):
                self.notes.append(f"Skipped line {batch.pop()[0]}, which is a total.")
            rows = _rectangular(path, batch, names, counts, self._aligned)
            if rows:
                columns = zip(names, zip(*rows, strict=True), strict=True)
                yield pd.DataFrame({n: pd.Series(c, dtype=dtype) for n, c in columns if n})
            batch = following
        self.notes += [note.format(count) for note, count in counts.items()]

    def _names(self, path: Path, found: Header, top: list[Line]) -> list[str]:
        """A name for each column; ``""`` for one that has neither a name nor any cells."""
        rows = [row for _, row in top[found.start :]]
        if found.header is not None:
            used = {i for row in rows for i, cell in enumerate(row) if cells.text(cell)}
            names = enumerate(header.column_names(found.header))
            return [name if found.header[i] or i in used else "" for i, name in names]
        width = Counter(map(len, rows)).most_common(1)[0][0]
        choices = self.names or [[f"column{i + 1}" for i in range(width)]]
        fitting = next((list(names) for names in choices if len(names) == width), None)
        if fitting is None:
            expected = " or ".join(str(len(names)) for names in choices)
            raise InputError(
                f"{path} has no header, and {width} columns where {expected} are expected. Add a "
                "header, or point to it with --header."
            )
        self.notes.append(
            f"Found no header (--header overrides that), so the columns are {fitting[0]!r} to "
            f"{fitting[-1]!r}."
        )
        return fitting


def _encoding(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(_ENCODING_BYTES)
    found = chardet.detect(start, max_bytes=_ENCODING_BYTES, include_encodings=_ENCODINGS.split())
    if found["encoding"] is None:
        raise InputError(f"{path} is not a text file, a workbook (.xlsx) or Parquet (.parquet).")
    return "utf-8" if found["encoding"] == "ascii" else str(found["encoding"])


def _separator(path: Path, start: str) -> str:
    # Spaces part columns only in a file whose name promises nothing else.
    choices = ",;\t|" + " " * (path.suffix.lower() not in (".csv", ".tsv", ".tab"))
    whole = start.splitlines()[: -1 if len(start) == _DIALECT_CHARACTERS else None] or [start]
    # The sniffer knows only single characters, so a line aligned with blanks gets single spaces.
    aligned = (
        " ".join(s.split()) if " " in choices and re.search(r"\S  +\S", s) else s for s in whole
    )
    sample = "\n".join(line.strip(" ") for line in aligned).replace("\0", "")
    dialect = clevercsv.Sniffer().sniff(sample, delimiters=list(choices))
    if dialect is None:
        raise InputError(f"Cannot tell what separates the columns of {path}. Give --separator.")
    return str(dialect.delimiter or "\x1f")  # a single column


def _rectangular(
    path: Path, lines: list[Line], names: list[str], counts: Counter[str], aligned: bool
) -> list[Sequence[Any]]:
    """The rows with a cell for each name. What had to be skipped or filled is counted."""
    width, rows = len(names), []
    unnamed = [i for i, name in enumerate(names) if not name]
    for number, row in lines:
        if len(row) == width and not unnamed:
            rows.append(row)
            continue
        if len(row) < width and (str(row[0]).startswith("#") or (len(row) == 1 and width > 2)):
            counts["Skipped {:,} line(s) of comment among the data."] += 1
            continue
        if any(names[len(row) :]):
            if aligned:
                raise InputError(
                    f"Line {number} of {path} has {len(row)} of {width} cells, and with spaces "
                    "between cells nothing shows which is missing. Write ? in its place."
                )
            counts["{:,} row(s) end early; their last cells count as missing."] += 1
        row = [*row, *[""] * (width - len(row))]
        if any(cells.text(cell) for cell in [*row[width:], *(row[i] for i in unnamed)]):
            raise InputError(
                f"Line {number} of {path} has a cell outside the table's {width - len(unnamed)} "
                "columns. Quote cells that hold the separator, or give --separator or --header."
            )
        rows.append(row[:width])
    return rows


def _with_numbers(frame: pd.DataFrame) -> pd.DataFrame:
    """A sheet's cells, with a numeric dtype for each column that holds only true numbers."""
    for name, column in frame.items():
        filled = column.mask(column == "")
        if pd.api.types.infer_dtype(filled) in ("integer", "floating", "mixed-integer-float"):
            frame[name] = pd.to_numeric(filled)
    return frame


def _parquet(path: Path) -> Iterator[pd.DataFrame]:
    try:
        with parquet.ParquetFile(path, pre_buffer=False, buffer_size=1 << 20) as file:
            names = file.schema_arrow.names
            _require_narrow(path, len(names))
            kept = [name for name in names if not name.startswith("__index_level_")]
            for batch in file.iter_batches(_BATCH_CELLS // max(1, len(kept)) + 1, columns=kept):
                frame = batch.to_pandas(ignore_metadata=True, types_mapper=_whole_numbers)
                yield frame.set_axis(header.column_names([cells.text(n) for n in frame]), axis=1)
    except pa.ArrowException as error:
        raise InputError(f"Cannot read {path} as Parquet: {error}") from error


def _whole_numbers(kind: pa.DataType) -> pd.ArrowDtype | None:
    """Keeps long ids exact in a column with gaps, which pandas would turn into floats."""
    return pd.ArrowDtype(kind) if pa.types.is_integer(kind) else None


def _require_narrow(path: Path, columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise InputError(f"{path} has {columns:,} columns; the limit is {MAX_COLUMNS:,}.")
