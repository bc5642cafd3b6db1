"""Writing a file so that a failure leaves the old one whole."""

import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from dubiety.errors import FileError, MissingFileError

PathLike = str | os.PathLike[str]


@contextmanager
def refusing(action: str, path: PathLike) -> Iterator[None]:
    """Turn the system's errors into ours."""
    try:
        yield
    except (FileError, BrokenPipeError):
        raise
    except OSError as error:
        kind = MissingFileError if isinstance(error, FileNotFoundError) else FileError
        raise kind(f"Cannot {action} {path}: {error.strerror or error}.") from error


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yield an empty draft, which takes the place of `path` only if the block succeeds."""
    with refusing("write", path):
        if Path(path).exists() and not Path(path).is_file():
            yield Path(path)  # a device or a pipe is written to, never replaced
            return
        target = Path(path).resolve()
        draft = target.with_name(f".{secrets.token_hex(8)}.partial")
        draft.touch(exist_ok=False)
        try:
            if target.exists():
                shutil.copymode(target, draft)
            yield draft
            with draft.open("rb+") as file:
                os.fsync(file.fileno())
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
