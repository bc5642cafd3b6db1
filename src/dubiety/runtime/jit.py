"""Numba loops: where they apply, and how they are kept between processes."""

import hashlib
import pickle
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, cast

import numba
from numba.core import caching, serialize, types
from numba.extending import overload

from dubiety.runtime.files import replacing

# For functions that compiled ones call, and that may round as they like. They must be inlined:
# a call would reach one build in the process that compiled it, and another in later processes.
FUSING: Any = {"fastmath": {"contract"}, "error_model": "numpy", "forceinline": True}
SUMMING: Any = FUSING | {"fastmath": {"contract", "reassoc", "nsz", "arcp"}}  # in any order


def compilable(tensor: Any) -> bool:
    """Whether a Numba loop can work on a torch tensor."""
    return bool(tensor.is_cpu and tensor.itemsize >= 4)


def cached(calls: Sequence[ModuleType] = (), **options: Any) -> Callable[[Any], Any]:
    """``numba.njit``, without the interpreter's lock, and cached if that can be written.

    The cache goes stale with the function's own file, `vectormath`, and the modules it `calls`.
    """

    def decorate(function: Any) -> Any:
        files = [function.__code__.co_filename, *(module.__file__ for module in calls)]
        dispatcher: Any = numba.njit(nogil=True, **options)(function)
        with suppress(RuntimeError):  # both the installation and the home folder are read-only
            dispatcher._cache = _Cache(function, _edition(*files))
        return dispatcher

    return decorate


def instead_of(function: Any, **options: Any) -> Callable[[Any], Any]:
    """Compiled code that calls `function` runs the decorated one."""

    def decorate(compiled: Any) -> Any:
        overload(function, jit_options=cast(Any, options), strict=False)(lambda *_: compiled)
        return compiled

    return decorate


def pointer(function: Any, *arguments: Any) -> Any:
    """`function` for such `arguments`, as a value that a compiled loop can take and call.

    The loop then need not be compiled with all of that function's code.
    """
    signature = tuple(map(numba.typeof, arguments))
    function.compile(signature)
    return _pointer(function, signature)


@cache
def _pointer(function: Any, signature: tuple[Any, ...]) -> Any:
    found: Any = types.CompileResultWAP(function.overloads[signature])
    found._numba_type_ = numba.typeof(found)  # which is slow to work out at each call
    return found


def _edition(*files: Any) -> int:
    """A number that changes with `vectormath` and `files`."""
    paths = (Path(__file__).with_name("vectormath.py"), *map(Path, files))
    return int(hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()[:8], 16)


class _Cache(caching.FunctionCache):
    """Numba's, except that a damaged entry is compiled again and a failed write is ignored."""

    def __init__(self, function: Any, edition: int) -> None:
        super().__init__(function)
        stem = Path(self.cache_path) / self._impl.filename_base
        self._cache_file: Any = _Entries(stem, edition)

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(OSError):
            super().save_overload(sig, data)


class _Entries:
    """A file for each signature and processor. It begins with a checksum, as it is machine code."""

    def __init__(self, stem: Path, edition: int) -> None:
        self._stem, self._edition = stem, edition

    def load(self, key: Any) -> Any:
        with suppress(OSError):
            content = self._path(key).read_bytes()
            if content[:32] == self._checksum(key, content[32:]):
                return pickle.loads(content[32:])
        return None

    def save(self, key: Any, data: Any) -> None:
        content = serialize.dumps(data)
        with replacing(self._path(key)) as draft:
            draft.write_bytes(self._checksum(key, content) + content)

    def _path(self, key: Any) -> Path:
        return Path(f"{self._stem}.{hashlib.sha256(repr(key[:2]).encode()).hexdigest()[:16]}.nbc")

    def _checksum(self, key: Any, content: bytes) -> bytes:
        source = repr((key, self._edition, numba.__version__))
        return hashlib.sha256(source.encode() + content).digest()
