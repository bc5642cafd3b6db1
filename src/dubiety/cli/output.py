"""Results go to standard output or a file; remarks go to standard error."""

import json
import math
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

import pandas as pd
import pyarrow as pa

from dubiety.errors import FileError, InputError, MissingFileError
from dubiety.runtime.files import refusing, replacing
from dubiety.tables import write


def check(output: Path | None, *inputs: Path | None) -> None:
    """Refuse, before any work, an output that would fail or would destroy an input."""
    if output is None:
        return
    if not output.parent.is_dir():
        raise MissingFileError(f"Cannot write {output}: there is no folder {output.parent}.")
    if output.is_dir():
        raise FileError(f"Cannot write {output}: it is a folder.")
    if output.exists() and any(p and p.exists() and output.samefile(p) for p in inputs):
        raise InputError(f"The output {output} is also an input. Choose another name.")
    if any(p and p.is_dir() and output.resolve().is_relative_to(p.resolve()) for p in inputs):
        raise InputError(f"The output {output} would become part of the input. Write it elsewhere.")


def rows(tables: Iterable[pa.Table], output: Path | None, as_json: bool) -> None:
    form = "json" if as_json else write.format_of(output) if output else "csv"
    if output is None:
        with _writing(sys.stdout):
            sys.stdout.flush()
            write.write(tables, sys.stdout.buffer, form)
        return
    with replacing(output) as draft, draft.open("wb") as file:
        write.write(tables, file, form)


def show(*texts: str, file: TextIO | None = None) -> None:
    """Print lines that may quote a table, without its control characters."""
    file = file or sys.stdout
    for text in texts:
        plain = "".join(c if c.isprintable() or c == "\n" else " " for c in text)
        with _writing(file):
            print(plain.encode(file.encoding, "replace").decode(file.encoding), file=file)


def remark(*texts: str) -> None:
    show(*texts, file=sys.stderr)


def show_json(result: Any) -> None:
    show(json.dumps(_finite(result), indent=2))


def grid(scores: Mapping[str, Mapping[str, float]]) -> str:
    """Each contestant's scores, as a column."""
    frame = pd.DataFrame(scores).rename(index=lambda name: name.replace("_", " "))
    return str(frame.to_string(float_format=_figure, col_space=14, na_rep=""))


@contextmanager
def _writing(stream: TextIO) -> Iterator[None]:
    """Write to a standard stream, which may lead to a full disk."""
    with refusing("write", "the output"):
        try:
            yield
            stream.flush()
        except OSError as error:
            if not isinstance(error, FileError):  # Python would flush at exit, and fail again
                os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
            raise


def _figure(value: float) -> str:
    if abs(value) >= 1000:
        return f"{value:,.0f}"
    return f"{value:.3f}" if abs(value) >= 0.01 else f"{value:.2g}"


def _finite(value: Any) -> Any:
    """JSON has no infinity."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
