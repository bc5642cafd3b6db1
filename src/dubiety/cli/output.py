"""Results go to standard output or a file; remarks go to standard error."""

import json
import math
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TextIO

import pandas as pd

from dubiety.errors import FileError, InputError, MissingFileError
from dubiety.runtime.files import replacing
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


def check_level(level: float) -> None:
    if not 0 < level < 1:
        raise InputError(f"--level must lie strictly between 0 and 1, such as 0.9; got {level}.")


def rows(frames: Iterable[pd.DataFrame], output: Path | None, as_json: bool) -> None:
    form = "json" if as_json else write.format_of(output) if output else "csv"
    if output is None:
        sys.stdout.flush()
        write.write(frames, sys.stdout.buffer, form)
        sys.stdout.buffer.flush()
        return
    with replacing(output) as draft, draft.open("wb") as file:
        write.write(frames, file, form)


def show(*texts: str, file: TextIO | None = None) -> None:
    """Print lines that may quote a table, without its control characters."""
    file = file or sys.stdout
    for text in texts:
        plain = "".join(c if c.isprintable() or c == "\n" else " " for c in text)
        print(plain.encode(file.encoding, "replace").decode(file.encoding), file=file, flush=True)


def remark(*texts: str) -> None:
    show(*texts, file=sys.stderr)


def show_json(result: Any) -> None:
    print(json.dumps(_finite(result), indent=2))


def grid(scores: Mapping[str, Mapping[str, float]]) -> str:
    """Each contestant's scores, as a column."""
    frame = pd.DataFrame(scores).rename(index=lambda name: name.replace("_", " "))
    return str(frame.to_string(float_format=_figure, col_space=14, na_rep=""))


def _figure(value: float) -> str:
    return (
        f"{value:,.0f}"
        if abs(value) >= 1000
        else f"{value:.3f}"
        if abs(value) >= 0.01
        else f"{value:.2g}"
    )


def _finite(value: Any) -> Any:
    """JSON has no infinity."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
