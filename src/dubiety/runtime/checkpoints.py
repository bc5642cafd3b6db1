"""Taking up a fit where it stopped.

A resumed fit runs again from the top, and is deterministic. Each long loop goes through
`resuming`, which skips the steps that an earlier run took and puts back what they changed. Loops
are told apart by the order in which they begin.
"""

import dataclasses
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import chain, islice, repeat
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from dubiety.errors import InputError
from dubiety.runtime import storage
from dubiety.runtime.files import PathLike
from dubiety.runtime.ranks import ALONE, Ranks

_Item = TypeVar("_Item")
# Processes that work in step agree this often on whether to save.
_AGREE_EVERY = 16


class Checkpoint:
    """The file at `path`, for the fit that `identity` describes. It is written every `seconds`."""

    def __init__(
        self, path: PathLike, seconds: float, identity: dict[str, str], ranks: Ranks
    ) -> None:
        self.path = Path(f"{path}.{ranks.rank}" if ranks.size > 1 else path)
        self.ranks, self._seconds, self._written = ranks, seconds, time.monotonic()
        self._tree: dict[str, Any] = {"checkpoint": identity, "loops": {}, "start": None}
        self._prefix, self._begun = "", 0
        if self.path.exists():
            self._tree = self._read(identity)

    def start(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """The network's `tensors` as they were when the fit first began."""
        self._tree["start"] = self._tree["start"] or tensors
        return dict(self._tree["start"])

    def require_function(self, outputs: Tensor, agree: Callable[[Tensor, Tensor], bool]) -> None:
        """Refuse a network whose `outputs` for a probe are not those of the first run."""
        if not agree(self._tree.setdefault("outputs", outputs), outputs):
            raise InputError(
                f"{self.path} is the checkpoint of another fit, whose network computes another "
                "function. Delete it, or choose another path."
            )

    @contextmanager
    def active(self) -> Iterator[None]:
        """A block whose loops are saved here."""
        self._write()  # a bad path should not wait to show
        token = _ACTIVE.set(self)
        try:
            yield
        finally:
            _ACTIVE.reset(token)

    def loop(
        self, items: Iterable[_Item], state: tuple[Any, ...], skipped: Callable[[int], None]
    ) -> Iterator[_Item]:
        key, outer = f"{self._prefix}{self._begun}", (self._prefix, self._begun + 1)
        done, finished, saved = self._tree["loops"].get(key, (0, False, None))
        if len(set(self.ranks.gather((done, finished)))) > 1:  # stopped between their writes
            done, finished, saved = 0, False, None
        if saved is not None:
            _put_back(state, saved)
            skipped(done)
        if not finished:
            for item in islice(items, done, None):
                self._prefix, self._begun = f"{key}.{done}.", 0
                yield item
                done += 1
                # An inner loop may be saved at any step, and needs its outer one up to date.
                if (due := self._is_due(done)) or self._begun:
                    self._record(key, (done, False, _copied(state)), due)
            self._record(key, (done, True, _copied(state)), not outer[0])
        self._prefix, self._begun = outer

    def _is_due(self, done: int) -> bool:
        due = time.monotonic() - self._written >= self._seconds
        if self.ranks.size == 1:
            return due
        return done % _AGREE_EVERY == 0 and self.ranks.first(due)

    def _record(self, key: str, record: tuple[Any, ...], write: bool) -> None:
        loops = {k: v for k, v in self._tree["loops"].items() if not k.startswith(f"{key}.")}
        self._tree["loops"] = loops | {key: record}
        if write or self.ranks.size > 1:
            self._write()

    def _write(self) -> None:
        storage.write(self.path, self._tree)
        self._written = time.monotonic()

    def _read(self, identity: dict[str, str]) -> dict[str, Any]:
        tree = storage.read(self.path)
        if not isinstance(tree, dict) or "checkpoint" not in tree:
            raise InputError(f"{self.path} exists, and is not a checkpoint. Choose another path.")
        if changed := [
            name for name, text in identity.items() if tree["checkpoint"].get(name) != text
        ]:
            raise InputError(
                f"{self.path} is the checkpoint of another fit, which differs in: "
                f"{', '.join(changed)}. Delete it, or choose another path."
            )
        return tree


_ACTIVE: ContextVar[Checkpoint | None] = ContextVar("checkpoint", default=None)


def resuming(
    items: Iterable[_Item], *state: Any, skipped: Callable[[int], None] = lambda _: None
) -> Iterable[_Item]:
    """`items`, less those that an earlier run dealt with. The loop must not `break`.

    `state` is all that the loop changes: tensors and arrays, which are restored in place;
    generators; and namespaces, dataclasses and objects that name their `resumable` attributes.
    """
    checkpoint = _ACTIVE.get()
    return items if checkpoint is None else checkpoint.loop(items, state, skipped)


@contextmanager
def unsynchronised() -> Iterator[None]:
    """A block within which the processes do not keep in step."""
    checkpoint: Any = _ACTIVE.get() or SimpleNamespace(ranks=ALONE)
    ranks, checkpoint.ranks = checkpoint.ranks, ALONE
    try:
        yield
    finally:
        checkpoint.ranks = ranks


def _attributes(value: Any) -> Iterable[str]:
    if isinstance(value, SimpleNamespace):
        return vars(value)
    if dataclasses.is_dataclass(value):
        return [field.name for field in dataclasses.fields(value)]
    return getattr(value, "resumable", ())


def _copied(value: Any) -> Any:
    """What can change in `value`, as a tree that `storage` takes."""
    match value:
        case None | bool() | int() | float() | str():
            return value
        case Tensor():
            return value.detach().clone(), str(value.device)
        case np.ndarray():
            return torch.from_numpy(value.copy())
        case torch.Generator():
            return value.get_state()
        case np.random.SFC64():
            return value.state
        case list() | tuple():
            return [type(value) is list, *map(_copied, value)]
        case dict():
            return {key: _copied(item) for key, item in value.items()}
    return {name: _copied(getattr(value, name)) for name in _attributes(value)}


def _put_back(state: tuple[Any, ...], saved: list[Any]) -> None:
    for old, new in zip(state, saved[1:], strict=True):
        if isinstance(old, Tensor):
            old.copy_(new[0])
        else:
            _restored(old, new)


def _restored(old: Any, saved: Any) -> Any:
    """`old` as it was `saved`: the same object if that can be changed, and otherwise a new one."""
    if isinstance(old, np.ndarray):
        old[...] = saved.numpy()
    elif isinstance(old, torch.Generator):
        old.set_state(saved)
    elif isinstance(old, np.random.SFC64):
        old.state = saved
    elif isinstance(saved, tuple):
        return saved[0].to(saved[1], copy=True)
    elif isinstance(saved, list):
        is_list, *items = saved
        items = [
            _restored(*pair) for pair in zip(chain(old or (), repeat(None)), items, strict=False)
        ]
        return items if is_list else getattr(old, "_make", tuple)(items)
    elif not isinstance(saved, dict):
        return saved
    elif isinstance(old, dict):
        return {key: _restored(old.get(key), item) for key, item in saved.items()}
    else:
        values = {name: _restored(getattr(old, name), item) for name, item in saved.items()}
        if dataclasses.is_dataclass(old) and old.__dataclass_params__.frozen:  # type: ignore[union-attr]
            return dataclasses.replace(old, **values)  # type: ignore[type-var]
        for name, value in values.items():
            setattr(old, name, value)
    return old
