"""A workbook's sheet as lines of cells.

calamine reads the values. It does not give number formats, and it holds the whole rectangle up to
the last cell, so an xlsx file's own XML is looked at first.
"""

import io
import posixpath
import re
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import python_calamine

from dubiety.errors import InputError
from dubiety.tables import cells
from dubiety.tables.header import Line

SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
# The most empty cells that a sheet's rectangle may hold, beyond 50 for each filled one.
_MOST_EMPTY = 4_000_000
_CELL = rb"<(?:\w+:)?c\b"
_PLACE = rb'[^>]* r="([A-Z]+)(\d+)"'
# The rest of a cell that holds its own text: a formula, other tags, and spaces.
_OWN_BLANK = (
    rb't="(?:inlineStr|str)"[^>]*(?<!/)>'
    rb"(?:<f\b[^>]*(?<!/)>[^<]*</f>|<(?!/?(?:\w+:)?c\b)[^>]*>|\s|\xc2\xa0)*+"
)
Place = tuple[int, int]
_FAULTS = (python_calamine.CalamineError, zipfile.BadZipFile, zlib.error, ElementTree.ParseError)


def lines(path: Path, wanted: str | None) -> Iterator[Line]:
    """The rows of the `wanted` sheet, or of the only one that holds a table."""
    try:
        package = _Package(path) if path.suffix.lower() in (".xlsx", ".xlsm") else None
        with python_calamine.load_workbook(package.without_blanks() if package else path) as book:
            visible = python_calamine.SheetVisibleEnum.Visible
            names = [sheet.name for sheet in book.sheets_metadata if sheet.visible == visible]
            if wanted is not None:
                if (name := cells.find(wanted, book.sheet_names)) is None:
                    raise InputError(f"{path} has no sheet {wanted!r}. It has: {names}.")
                names = [name]
            for name in names if package else ():
                package.require_compact(name)  # type: ignore[union-attr]
            merges = path.suffix.lower() != ".ods"
            sheets = {n: book.get_sheet_by_name(n, load_merged_cells=merges) for n in names}
    except (*_FAULTS, LookupError) as error:
        raise InputError(f"Cannot read {path} as a workbook: {error}.") from error
    filled = [name for name, sheet in sheets.items() if sheet.height > 1 and sheet.width > 1]
    if len(filled) > 1:
        raise InputError(f"{path} has tables in the sheets {filled}. Choose one with --sheet.")
    name = (filled or names)[0]
    rows: list[list[Any]] = sheets[name].to_python(skip_empty_area=False, preserve_errors=True)
    for row, column in package.percentages(name) if package else ():
        if row < len(rows) and column < len(rows[row]) and type(rows[row][column]) is float:
            rows[row][column] = cells.Percent(rows[row][column])
    _fill(rows, sheets[name].merged_cell_ranges or [] if merges else [])
    for number, found in enumerate(rows, 1):
        yield number, list(map(_plain, found))


def _plain(cell: Any) -> Any:
    if type(cell) is float and cell.is_integer() and abs(cell) < 2**63:
        return int(cell)
    return cell.value if isinstance(cell, python_calamine.CellError) else cell


def _fill(rows: list[list[Any]], ranges: list[tuple[Place, Place]]) -> None:
    """Give each merged cell its range's value. A title or a footnote stays one cell."""
    for (top, left), (bottom, right) in ranges:
        if top < len(rows) and left < len(rows[top]):
            value, alone = rows[top][left], sum(cell != "" for cell in rows[top]) == 1
            for row in rows[top : bottom + 1]:
                if not alone:
                    row[left : right + 1] = [value] * len(row[left : right + 1])
                elif any(cell != "" for cell in row):
                    row[left] = value


class _Package:
    """The parts of an xlsx file."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with zipfile.ZipFile(path) as archive:
            self.parts = {
                name: archive.read(name)
                for name in archive.namelist()
                if name.endswith((".xml", ".rels"))
            }
        targets = {
            link.get("Id"): posixpath.join("/xl", link.get("Target", "")).lstrip("/")
            for link in self._elements("xl/_rels/workbook.xml.rels", "Relationship")
        }
        self.sheets = {
            sheet.get("name"): targets[value]
            for sheet in self._elements("xl/workbook.xml", "sheet")
            for key, value in sheet.items()
            if key.endswith("}id") and targets.get(value) in self.parts
        }

    def without_blanks(self) -> io.BytesIO | Path:
        """The workbook, less the cells that hold only spaces, wherever they lie."""
        strings = self._elements("xl/sharedStrings.xml", "si")
        blank = [str(i) for i, item in enumerate(strings) if not "".join(item.itertext()).strip()]
        shared = rb't="s"[^>]*><(?:\w+:)?v>(?:%b)<[^>]*>' % "|".join(blank).encode()
        pattern = re.compile(_CELL + rb"[^>]* (?:%b|%b)</(?:\w+:)?c>" % (shared, _OWN_BLANK))
        removed = 0
        for part in self.sheets.values():
            self.parts[part], count = pattern.subn(b"", self.parts[part])
            removed += count
        if not removed:
            return self.path
        copy = io.BytesIO()
        with zipfile.ZipFile(copy, "w") as archive:
            for name, content in self.parts.items():
                archive.writestr(name, content)
        copy.seek(0)
        return copy

    def require_compact(self, sheet: str) -> None:
        count, bottom, right = 0, (0, b""), (0, b"", b"")
        for cell in re.finditer(_CELL + _PLACE + rb"[^>/]*>(?!</)", self._xml(sheet)):
            letters, row = cell.groups()
            count, bottom = count + 1, max(bottom, (int(row), letters))
            right = max(right, (len(letters), letters, row))
        if bottom[0] * (_column(right[1]) + 1) > _MOST_EMPTY + 50 * count:
            ends = {f"{bottom[1].decode()}{bottom[0]}", (right[1] + right[2]).decode()}
            raise InputError(
                f"Sheet {sheet!r} of {self.path} has {count:,} filled cells, but reaches to "
                f"{' and '.join(sorted(ends))}. Delete what lies far from the table."
            )

    def percentages(self, sheet: str) -> Iterator[Place]:
        """The row and column, from 0, of each cell that is shown as a percentage."""
        formats = {"9", "10"} | {
            found.get("numFmtId")
            for found in self._elements("xl/styles.xml", "numFmts/{*}numFmt")
            if "%" in re.sub(r'"[^"]*"|[\\_*].', "", found.get("formatCode", ""))
        }
        styles = enumerate(self._elements("xl/styles.xml", "cellXfs/{*}xf"))
        if wanted := "|".join(str(i) for i, style in styles if style.get("numFmtId") in formats):
            pattern = _CELL + rb'(?=[^>]* s="(?:%b)")' % wanted.encode() + _PLACE
            for cell in re.finditer(pattern, self._xml(sheet)):
                yield int(cell[2]) - 1, _column(cell[1])

    def _xml(self, sheet: str) -> bytes:
        return self.parts[self.sheets[sheet]] if sheet in self.sheets else b""

    def _elements(self, part: str, path: str) -> list[ElementTree.Element]:
        if part not in self.parts:
            return []
        return ElementTree.fromstring(self.parts[part]).findall(f".//{{*}}{path}")


def _column(letters: bytes) -> int:
    """A is 0."""
    return sum((letter - 64) * 26**power for power, letter in enumerate(letters[::-1])) - 1
