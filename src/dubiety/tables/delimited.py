"""Text files, compressed or not, as lines of cells."""

import bz2
import codecs
import csv
import gzip
import io
import json
import lzma
import re
import zipfile
import zlib
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TextIO

import chardet
import clevercsv
import numpy as np
import pyarrow as pa

from dubiety.errors import InputError
from dubiety.tables.header import Line

_ENCODING_BYTES, _EVIDENCE_BYTES = 8 << 20, 200_000
_START_CHARACTERS, _DIALECT_CHARACTERS = 400_000, 30_000
_ENCODINGS = (
    "ascii utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 cp1250 cp1251 cp1252 cp932 gb18030 "
    "cp949"
)


def _only_member(path: Path) -> Any:
    with zipfile.ZipFile(path) as archive:
        names = [n for n in archive.namelist() if not n.endswith("/") and "__MACOSX/" not in n]
        if len(names) != 1:
            raise InputError(f"{path} holds {len(names)} files. Unpack the one with the table.")
        return archive.open(names[0])


OPENERS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda path: io.BufferedReader(pa.input_stream(path, "zstd")),
    ".zip": _only_member,
}


def suffix_of(path: Path) -> str:
    """The suffix that names the format, in lower case: ``.csv`` for ``a.CSV.gz``."""
    return (path.with_suffix("") if path.suffix.lower() in OPENERS else path).suffix.lower()


@dataclass(frozen=True)
class Text:
    """A text file, in a known `encoding`."""

    path: Path
    encoding: str

    @classmethod
    def of(cls, path: Path, encoding: str | None) -> "Text":
        if encoding is None:
            with _bytes(path) as file:
                evidence = _evidence(file.read(_ENCODING_BYTES))
            encoding = chardet.detect(evidence, include_encodings=_ENCODINGS.split())["encoding"]
        if encoding is None:
            raise InputError(
                f"{path} is not a text file, a workbook (.xlsx) or Parquet (.parquet)."
            )
        return cls(path, "utf-8" if encoding == "ascii" else encoding)

    @contextmanager
    def opened(self) -> Iterator[TextIO]:
        try:
            codec = codecs.lookup(self.encoding).name
            with _bytes(self.path) as file:
                yield io.TextIOWrapper(file, "utf-8-sig" if codec == "utf-8" else codec, newline="")
        except (UnicodeError, LookupError) as error:
            raise InputError(
                f"{self.path} is not text in {self.encoding}. Name its encoding with --encoding."
            ) from error

    def records(self) -> list[dict[str, Any]]:
        """The objects of JSON Lines, or of one JSON array."""
        with self.opened() as file:
            content = file.read()
        parts = [content] if content.lstrip().startswith("[") else content.split("\n")
        records = []
        for number, part in enumerate(parts):
            try:
                found = json.loads(part) if part.strip() else []
            except json.JSONDecodeError as error:
                line = number + error.lineno
                raise InputError(f"Line {line} of {self.path} is not JSON: {error.msg}.") from error
            records += found if isinstance(found, list) else [found]
        if not all(isinstance(record, dict) for record in records):
            raise InputError(f"{self.path} must hold a JSON object for each row.")
        return records


@dataclass(frozen=True)
class Dialect:
    """How a text file's lines are cut into cells."""

    text: Text
    separator: str
    padded: bool  # whether spaces after a separator belong to it
    quoted: bool  # whether lines begin with a quotation mark
    width: int  # of most lines, if quotation marks mean nothing

    @classmethod
    def of(cls, text: Text, separator: str | None) -> "Dialect":
        with text.opened() as file:
            lines = _sample(file)
        separator = separator or _separator(text.path, lines)
        sample = "\n".join(lines)
        unquoted = re.sub(r'"[^"]*"', '"', sample)
        spaced = 2 * unquoted.count(f"{separator} ") > unquoted.count(separator)
        widths = Counter(line.count(separator) + 1 for line in lines or [""])
        return cls(
            text,
            separator,
            padded=separator == " " or spaced or f'{separator} "' in unquoted,
            quoted=2 * sum(line.startswith('"') for line in lines) > len(lines),
            width=widths.most_common(1)[0][0],
        )

    def lines(self) -> Iterator[Line]:
        """Each row, but for blank lines."""
        with self.text.opened() as file:
            aligned = self.separator == " "
            source = _Source((line.expandtabs(1).strip() for line in file) if aligned else file)
            reader = csv.reader(
                source, delimiter=self.separator, skipinitialspace=self.padded, strict=True
            )
            number = 1
            while True:
                source.taken = []
                try:
                    row = next(reader, None)
                except csv.Error as error:
                    if not self._are_whole(source.taken[:1]):
                        raise InputError(
                            f"Cannot read {self.text.path} at line {number}: {error}. A quotation "
                            "mark may be unmatched, or --separator needed."
                        ) from error
                    row = source.first_alone()
                if row is None:
                    return
                if (len(source.taken) > 1 or len(row) != self.width) and self._are_whole(
                    source.taken
                ):
                    row = source.first_alone()
                if len(row) > 1 or source.taken[0].strip():
                    yield number, row
                number += len(source.taken)

    def _are_whole(self, lines: list[str]) -> bool:
        """Whether these are whole rows as they stand. Most programs never quote between tabs."""
        if self.separator != "\t" or self.width == 1:
            return False
        return all(line.count("\t") + 1 == self.width for line in lines if line.strip("\r\n"))


class _Source:
    """Lines for the CSV reader, with those `taken` for the latest row."""

    def __init__(self, lines: Iterator[str]) -> None:
        self.lines = lines
        self.taken: list[str] = []
        self.returned: deque[str] = deque()

    def __iter__(self) -> "_Source":
        return self

    def __next__(self) -> str:
        line = self.returned.popleft() if self.returned else next(self.lines)
        self.taken.append(line)
        return line

    def first_alone(self) -> list[str]:
        """The first taken line, cut at each tab. The others will be read again."""
        self.returned.extendleft(reversed(self.taken[1:]))
        del self.taken[1:]
        return self.taken[0].rstrip("\r\n").split("\t")


@contextmanager
def _bytes(path: Path) -> Iterator[Any]:
    opener = OPENERS.get(path.suffix.lower())
    try:
        with opener(path) if opener else path.open("rb") as file:
            yield file
    except (EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise InputError(f"Cannot unpack {path}: {error}.") from error


def _evidence(start: bytes) -> bytes:
    """The cells that are not ASCII, which a table's digits would otherwise drown."""
    if b"\0" in start:  # UTF-16, which cannot be cut at a byte
        return start
    lines = [] if start.isascii() else start.splitlines()
    text = b"\t".join(line for line in lines if not line.isascii())[:_EVIDENCE_BYTES]
    parts = re.split(rb"[;,\t]", text)
    whole = parts[:-1] if len(text) == _EVIDENCE_BYTES and len(parts) > 1 else parts
    return b"".join(part + b"\n" for part in whole if not part.isascii())


def _sample(file: TextIO) -> list[str]:
    """Whole lines from which to tell the dialect, past any preamble."""
    lines = [line.rstrip("\r\n") for line in file.readlines(_START_CHARACTERS)]
    lines = [line for line in lines if line.strip()]
    lines = [line for line in lines if not line.startswith("#")] or lines
    # A table's lines have more separators than prose, so the median separator is in the table.
    weights = np.cumsum([0, *(sum(map(line.count, ",;\t|")) + 0.01 for line in lines)])
    middle = min(int(np.searchsorted(weights, weights[-1] / 2)), len(lines) - 10)
    start, inside = 0, False
    for place, line in enumerate(lines[: max(0, middle)]):
        inside ^= line.count('"') % 2 == 1
        start = start if inside else place + 1
    sample, size = [], 0
    for line in lines[start:]:
        if size > _DIALECT_CHARACTERS:
            break
        sample.append(line)
        size += len(line)
    return sample


def _separator(path: Path, lines: list[str]) -> str:
    suffix = suffix_of(path)
    if suffix in (".tsv", ".tab") and 2 * sum("\t" in line for line in lines) > len(lines):
        return "\t"
    # Spaces part columns only in a file whose name promises nothing else.
    choices = ",;\t|" if suffix in (".csv", ".tsv", ".tab") else ",;\t| "
    # The sniffer knows only single characters, so a line aligned with blanks gets single spaces.
    aligned = (
        " ".join(s.split()) if " " in choices and re.search(r"\S  +\S", s) else s for s in lines
    )
    sample = "\n".join(line.strip(" ") for line in aligned).replace("\0", "")
    dialect = clevercsv.Sniffer().sniff(sample, delimiters=list(choices))
    if dialect is None:
        raise InputError(f"Cannot tell what separates the columns of {path}. Give --separator.")
    return str(dialect.delimiter or "\x1f")  # a single column
