"""Reading delimited text, JSON, workbooks and Parquet, whole or a batch of rows at a time."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from dubiety.errors import InputError
from dubiety.runtime.files import PathLike, refusing
from dubiety.tables import arrow, cells, delimited, header, workbook
from dubiety.tables.header import Header, Line
from dubiety.tables.table import Options, Table

MAX_COLUMNS = 20_000
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
# Each column of each batch has a fixed cost, so a wide table's batches are not cut too short.
_BATCH_CELLS, LEAST_ROWS = 400_000, 256
_TOP_LINES, _TOP_CELLS = 2000, 50_000


def read_table(path: PathLike, **options: Any) -> pd.DataFrame:
    """A file as the estimators take it. `options` are the fields of `Reader`.

    A text file's cells stay text. The frame, and any rows and columns taken from it, carry the
    options to the estimator, which gives each column its meaning.
    """
    return Reader(**options).read(Path(path))


@dataclass(frozen=True)
class Batch:
    """Consecutive rows: `original` as the file has them, and the same cells for a model."""

    original: pa.Table
    names: list[str]  # as a model knows the columns; "" for the index of a frame
    start: int
    options: Options
    typed: list[Sequence[Any]] | None = None  # the columns, if each cell has a type of its own

    def frame(self, wanted: Sequence[str] | None = None) -> Table:
        """All the columns, or those that go by the `wanted` names."""
        kept = set(self.names if wanted is None else cells.match(wanted, self.names).values())
        places = {name: i for i, name in enumerate(self.names) if name and name in kept}
        if self.typed is None:
            frame = arrow.to_frame(
                self.original.select(list(places.values())).rename_columns(list(places))
            )
        else:
            arrays = self.original.columns
            frame = pd.DataFrame(
                {n: arrow.to_series(self.typed[i], arrays[i]) for n, i in places.items()}
            )
        index = pd.RangeIndex(self.start, self.start + len(self.original))
        return Table.of(
            frame.set_axis(index) if places else pd.DataFrame(index=index), self.options
        )


@dataclass
class Reader:
    """How to read a file, where the file does not show it.

    Args:
        missing: Codes that mark a missing value, such as ``-200``.
        keep: Values that only look like such codes, such as ``-99`` or ``"NA"``.
        decimal: The decimal mark, ``"."`` or ``","``.
        dates: The order of day, month and year: ``"dmy"``, ``"mdy"`` or ``"ymd"``.
        percent: What a bare 0.5 is among percentages: a ``"fraction"``, or ``"points"``.
        category: Columns whose numbers are labels.
        number: Columns whose numbers are quantities, whatever their names.
        header: The header's line number, from 1; 0 if there is none.
        separator: One character, ``"tab"`` or ``"space"``.
        encoding: A Python codec's name.
        sheet: A workbook's sheet.
        names: Lists of names for a file without a header; the one of the right length is used.
        expected: Names by which to know the header.
        every_row: Whether to keep empty rows among the others, and a last one that may be a total.
    """

    missing: Sequence[Any] = ()
    keep: Sequence[Any] = ()
    decimal: str | None = None
    dates: str | None = None
    percent: str | None = None
    category: Sequence[str] = ()
    number: Sequence[str] = ()
    header: int | None = None
    separator: str | None = None
    encoding: str | None = None
    sheet: str | None = None
    names: Sequence[Sequence[str]] = ()
    expected: Sequence[str] = ()
    every_row: bool = False
    notes: list[str] = field(default_factory=list, init=False)  # what the last reading assumed

    def __post_init__(self) -> None:
        named = {"tab": "\t", "\\t": "\t", "space": " "}
        self.separator = named.get(self.separator or "", self.separator)
        if self.separator is not None and (len(self.separator) != 1 or self.separator in '"\r\n'):
            raise InputError(f"--separator must be one character, tab or space: {self.separator!r}")

    def read(self, path: Path) -> Table:
        return self.whole(path).frame()

    def whole(self, path: Path) -> Batch:
        first, *others = self.batches(path)
        return replace(first, original=pa.concat_tables(b.original for b in (first, *others)))

    def batches(self, path: Path) -> Iterator[Batch]:
        """The table's rows. There is at least one batch, and only one of a workbook or JSON."""
        meanings = (self.missing, self.keep, self.decimal, self.dates, self.percent)
        options = Options(*meanings, self.category, self.number, from_file=True)
        self.notes, rows = [], 0
        with refusing("read", path):
            if not path.is_dir():
                path.open("rb").close()
                if not path.is_file():
                    raise InputError(
                        f"{path} is a pipe or a device. Save the table to a file first."
                    )
            for batch in self._batches(path, options):
                if len(batch.original):
                    yield replace(batch, start=rows)
                    rows += len(batch.original)
        if not rows:
            raise InputError(f"{path} has no rows.")

    def _batches(self, path: Path, options: Options) -> Iterator[Batch]:
        if path.is_dir() or path.suffix.lower() in arrow.SUFFIXES:
            for table in arrow.parquet_tables(path, _batch_rows):
                _require_narrow(path, table.num_columns)
                names = header.column_names(table.column_names)
                yield Batch(
                    table, ["" if n.startswith("__index_level_") else n for n in names], 0, options
                )
            return
        if path.suffix.lower() in workbook.SUFFIXES:
            for titles, columns in self._columns(path, workbook.lines(path, self.sheet), None):
                yield _batch(titles, columns, options, typed=True)
            return
        text = delimited.Text.of(path, self.encoding)
        if not text.encoding.lower().startswith("utf"):
            self.notes.append(f"Read the text as {text.encoding}; --encoding overrides that.")
        if delimited.suffix_of(path) in JSON_SUFFIXES:
            records = text.records()
            keys = list(dict.fromkeys(chain.from_iterable(records)))
            _require_narrow(path, len(keys))
            values = [[record.get(key) for record in records] for key in keys]
            yield _batch(
                dict(zip(header.column_names(keys), keys, strict=True)), values, options, typed=True
            )
            return
        dialect = delimited.Dialect.of(text, self.separator)
        # Where decimals have commas, spreadsheets part columns with semicolons.
        usual = {"decimal": "."} if dialect.separator == "," else {}
        options = replace(options, usual=usual, points_may_group=dialect.separator == ";")
        for titles, columns in self._columns(path, dialect.lines(), dialect):
            yield _batch(titles, columns, options, typed=False)

    def _columns(
        self, path: Path, lines: Iterator[Line], dialect: delimited.Dialect | None
    ) -> Iterator[tuple[dict[str, str], list[Sequence[Any]]]]:
        """For each batch of a sheet or a text: the columns' names and titles, and their cells."""
        aligned = dialect is not None and dialect.separator == " "
        start = _start(path, lines)
        if not (filled := [line for line in start if not header.is_empty(line[1])]):
            return
        top = header.without_comments(filled, aligned) if self.header is None else filled
        found = Header.of(top, self.header, self.expected)
        titles = self._titles(path, found, top, dialect)
        names = header.column_names(titles)
        used = {
            i
            for _, row in top[found.start :]
            for i, cell in enumerate(row)
            if cell != "" and cells.text(cell)
        }
        names = [n if cells.text(titles[i]) or i in used else "" for i, n in enumerate(names)]
        if above := len(filled) - len(top) + found.start - (found.place is not None):
            self.notes.append(f"Skipped {above} line(s) of titles or units above the data.")
        first = top[found.start][0] if found.place is None else top[found.start - 1][0] + 1
        body = self._with_gaps(chain((line for line in start if line[0] >= first), lines))
        size, counts = _batch_rows(len(names)) if dialect else None, Counter[str]()
        batch = list(islice(body, size))
        while batch:
            following = list(islice(body, size))
            if size is None or len(following) < size:  # footnotes may begin in either
                batch, following = self._above_notes([*batch, *following], found, len(names)), []
            if rows := _rectangular(path, batch, names, found, counts, aligned):
                columns = zip(names, zip(*rows, strict=True), strict=True)
                yield (
                    {n: t for n, t in zip(names, titles, strict=True) if n},
                    [c for n, c in columns if n],
                )
            batch = following
        self.notes += [note.format(count) for note, count in counts.items()]

    def _with_gaps(self, lines: Iterator[Line]) -> Iterator[Line]:
        """The lines, with empty ones only if `every_row` is wanted and a filled one follows."""
        held: list[int] = []
        for line in lines:
            if not header.is_empty(line[1]):
                if held:
                    yield from ((number, []) for number in held)
                    held = []
                yield line
            elif self.every_row:
                held.append(line[0])

    def _above_notes(self, lines: list[Line], found: Header, width: int) -> list[Line]:
        end = found.end(lines, width, self.every_row)
        if below := [number for number, row in lines[end:] if row]:
            where = f"line {below[0]}" if len(below) == 1 else f"lines {below[0]} to {below[-1]}"
            self.notes.append(f"Skipped {where}, a total or footnote below the data.")
        return lines[:end]

    def _titles(
        self, path: Path, found: Header, top: list[Line], dialect: delimited.Dialect | None
    ) -> list[str]:
        """Each column's heading, as it is written."""
        rows = [row for _, row in top[found.start :]]
        if found.place is not None:
            titles = [c if isinstance(c, str) else cells.text(c) for c in top[found.place][1]]
            # R writes no heading over its rows' names. Nor has a decimal comma one over its digits.
            if (
                dialect
                and (dialect.quoted or dialect.separator != ",")
                and _have_names(rows, len(titles))
            ):
                self.notes.append(
                    "The header is one cell short, so the first column names the rows."
                )
                return ["", *titles]
            return titles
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


def _batch(titles: dict[str, str], columns: list[Any], options: Options, typed: bool) -> Batch:
    """A repeated title gives way to the column's distinct name."""
    counts = Counter(titles.values())
    shown = [title if counts[title] == 1 else name for name, title in titles.items()]
    arrays = [arrow.to_array(c) if typed else pa.array(c, pa.string()) for c in columns]
    return Batch(
        pa.table(arrays, names=shown), list(titles), 0, options, columns if typed else None
    )


def _batch_rows(columns: int) -> int:
    return max(LEAST_ROWS, _BATCH_CELLS // max(1, columns))


def _start(path: Path, lines: Iterator[Line]) -> list[Line]:
    """Enough lines to find the header in."""
    start, filled, size = [], 0, 0
    for line in lines:
        _require_narrow(path, len(line[1]))
        start.append(line)
        if not header.is_empty(line[1]):
            filled, size = filled + 1, size + sum(cell != "" for cell in line[1])
        if filled >= _TOP_LINES or (filled > 10 and size > _TOP_CELLS):
            break
    return start


def _have_names(rows: list[Sequence[Any]], width: int) -> bool:
    """Whether the rows have one cell more than `width`, of which the first is each row's own."""
    longer = [row for row in rows if len(row) == width + 1]
    usual = len(longer) > 0.8 * len(rows) and any(row[-1].strip() for row in longer)
    return usual and len({row[0] for row in longer}) == len(longer)


def _rectangular(
    path: Path,
    lines: list[Line],
    names: list[str],
    found: Header,
    counts: Counter[str],
    aligned: bool,
) -> list[Sequence[Any]]:
    """The rows with a cell for each name. What had to be skipped or filled is counted."""
    width, rows = len(names), []
    unnamed = [i for i, name in enumerate(names) if not name]
    for number, row in lines:
        if len(row) == width and not unnamed:
            rows.append(row)
            continue
        if len(row) < width and found.is_note(row, width):
            counts["Skipped {:,} line(s) of comment among the data."] += 1
            continue
        if row and any(names[len(row) :]):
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


def _require_narrow(path: Path, columns: int) -> None:
    if columns > MAX_COLUMNS:
        raise InputError(f"{path} has {columns:,} columns; the limit is {MAX_COLUMNS:,}.")
