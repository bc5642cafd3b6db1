"""When two spellings are one label."""

import re
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from dubiety.tables import cells


def _case(label: str) -> str:
    """Short codes such as Aa and AA keep their case."""
    folded = label.casefold()
    return folded if len(label) > 2 or folded in cells.TRUTHS else label


def _blanks(label: str) -> str:
    return "" if label.casefold() in cells.BLANKS else label


def _stop(label: str) -> str:
    return re.sub(r"(?<=[^\W\d_]{3})\.$", "", label)


def _zeros(label: str) -> str:
    """Other programs turn 020 into 20 or 20.0."""
    whole = label.removesuffix(".0")
    return (whole.lstrip("0") or "0") if whole.isdecimal() else label


def _types(label: str) -> str:
    """A value that has been through another type: 0.1 as float32, a date as its midnight."""
    if not re.fullmatch(r"-?\d{1,15}[.,]\d+", label):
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
    return _case(re.sub(r"^(-?\d+)\.0$", r"\1", _stop(label)))


def places(texts: Iterable[str], levels: Sequence[str], folds: Iterable[str] = FOLDS) -> list[int]:
    """For each text, the level that it is, or else the only one that it may be, or else -1."""
    same = {level: place for place, level in enumerate(levels)}
    alike: dict[str, int] = {}
    for place, level in enumerate(levels):
        folded = key(level, folds)
        alike[folded] = same.get(folded, -1) if folded in alike else place
    return [same[t] if t in same else alike.get(key(t, folds), -1) for t in texts]
