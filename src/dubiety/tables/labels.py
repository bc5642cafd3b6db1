"""When two spellings are one label."""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property

import numpy as np

from dubiety.tables import cells

_DECIMAL = re.compile(r"-?\d{1,15}[.,]\d+")


def _case(label: str) -> str:
    """Short codes such as Aa and AA keep their case."""
    folded = label.casefold()
    return folded if len(label) > 2 or folded in cells.TRUTHS else label


def _blanks(label: str) -> str:
    return "" if label.casefold() in cells.BLANKS else label


def _stop(label: str) -> str:
    return re.sub(r"(?<=[^\W\d_]{3})\.$", "", label) if "." in label else label


def _zeros(label: str) -> str:
    """Other programs turn 020 into 20 or 20.0."""
    whole = label.removesuffix(".0")
    return (whole.lstrip("0") or "0") if whole.isdecimal() else label


def _types(label: str) -> str:
    """A value that has been through another type: 0.1 as float32, a date as its midnight."""
    if not _DECIMAL.fullmatch(label):
        return label.removesuffix(" 00:00:00")
    value = float(label.replace(",", "."))
    return str(int(value)) if value.is_integer() else str(np.float32(value))


# Models store these names, so a rule never changes. A new one gets a new name.
FOLDS: dict[str, Callable[[str], str]] = {
    "blanks": _blanks,
    "stop": _stop,
    "case": _case,
    "zeros": _zeros,
    "types": _types,
}


def key(label: str, folds: Iterable[str] = FOLDS) -> str:
    """What the spellings that may stand for one label share."""
    for fold in folds:
        label = FOLDS[fold](label)
    return label


def identity(label: str) -> str:
    """What the spellings of one label share within a table, where 1 and 01 are two."""
    if "." in label:
        label = re.sub(r"^(-?\d+)\.0$", r"\1", _stop(label))
    return _case(label)


def commonest(texts: list[str], counts: np.ndarray) -> list[str]:
    """Each of these `texts`, which so many rows have, in the commonest spelling of its label."""
    keys = list(map(identity, texts))
    spelled = {keys[i]: texts[i] for i in counts.argsort(kind="stable").tolist()}
    return [spelled[key] for key in keys]


class Lookup:
    """Finds texts among `levels`, at a cost that does not grow with their number."""

    def __init__(self, levels: Sequence[str], folds: Iterable[str] = FOLDS) -> None:
        self.levels, self.folds = levels, list(folds)

    @cached_property
    def _same(self) -> dict[str, int]:
        return {level: place for place, level in enumerate(self.levels)}

    @cached_property
    def _alike(self) -> dict[str, int]:
        alike: dict[str, int] = {}
        for place, level in enumerate(self.levels):
            folded = key(level, self.folds)
            alike[folded] = self._same.get(folded, -1) if folded in alike else place
        return alike

    def place(self, text: str) -> int:
        """The level that `text` is, or else the only one that it may be, or else -1."""
        place = self._same.get(text)
        return self._alike.get(key(text, self.folds), -1) if place is None else place

    def of_cell(self, cell: object) -> int | None:
        """As `place`, for a cell of one of Python's own types; `None` for any other."""
        if type(cell) is str and cell in self._same:
            return self._same[cell]
        if cell is None or type(cell) in (str, int, float, bool):
            return self.place("" if cell is None or cell != cell else cells.text(cell))
        return None

    def of_codes(self, codes: np.ndarray, texts: list[str]) -> np.ndarray:
        """Each row's `place`, from `Spelling.distinct`. The last text is that of a gap."""
        gap = self.place(texts[-1]) if (codes < 0).any() else -1
        return np.array([*map(self.place, texts[:-1]), gap])[codes]


def places(texts: Iterable[str], levels: Sequence[str]) -> list[int]:
    """`Lookup.place` for each text."""
    return list(map(Lookup(levels).place, texts))
