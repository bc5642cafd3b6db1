"""Numba loops: where they apply, and how they are kept between processes."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba


def compilable(tensor: Any) -> bool:
    """Whether a Numba loop can work on a torch tensor."""
    return bool(tensor.is_cpu and tensor.itemsize >= 4)


def cached(**options: Any) -> Callable[[Any], Any]:
    """``numba.njit``, without the interpreter's lock, and cached if that can be written."""

    def decorate(function: Any) -> Any:
        try:
            return numba.njit(cache=True, nogil=True, **options)(function)
        except RuntimeError:  # both the installation and the home folder are read-only
            return numba.njit(nogil=True, **options)(function)

    return decorate


def edition(*files: Any) -> int:
    """A number that changes with `vectormath` and `files`.

    Numba's cache watches a function's own file and its closure, but not the modules that it
    calls. A cached function that holds this number in its closure is never stale.
    """
    paths = (Path(__file__).with_name("vectormath.py"), *map(Path, files))
    return int(hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:8], 16)
