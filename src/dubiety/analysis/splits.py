"""Which rows a model is fitted to and which it is scored on: at random, by group, or by time."""

import math
from dataclasses import dataclass
from fractions import Fraction

import numpy as np
import pandas as pd

from dubiety.analysis.observed import Observed
from dubiety.errors import InputError, require_count
from dubiety.inference import holdout

LEAST_ROWS = 10
# With more rows and groups than this, a single held-out fifth is precise enough.
_CROSS_VALIDATED_ROWS, _CROSS_VALIDATED_GROUPS, _MOST_HELD_OUT = 1000, 100, 5000
# Errors are taken to be independent between so many periods of the scored rows.
_PERIODS = 15


@dataclass(frozen=True, eq=False)
class Fold:
    """Row numbers."""

    train: np.ndarray
    test: np.ndarray


def split(
    rows: Observed, stratify: bool, folds: int | None, seed: int, share: float = 0.2
) -> list[Fold]:
    """Folds that never fit a scored row's group, nor any row as late as a scored one.

    `folds` is 5 up to 1,000 rows or 100 groups, and otherwise 1, which holds out a `share` once.
    """
    if folds is None:
        few_groups = (
            rows.group is not None and len(pd.unique(rows.group)) <= _CROSS_VALIDATED_GROUPS
        )
        folds = 5 if len(rows) <= _CROSS_VALIDATED_ROWS or few_groups else 1
    require_count("folds", folds)
    require_count("seed", seed, 0)
    if rows.time is None:
        found = _at_random(rows, stratify, folds, seed, share)
    elif rows.group is None:
        found = _by_time(rows.time, folds, share)
    else:
        # Each fold has its own groups, so the folds can share one period.
        (later,) = _by_time(rows.time, 1, max(share, 0.5 if folds == 1 else 0.3))
        found = [
            Fold(np.intersect1d(fold.train, later.train), np.intersect1d(fold.test, later.test))
            for fold in _at_random(rows, False, folds, seed, share)
        ]
    found = [fold for fold in found if len(fold.train) > 1 and len(fold.test)]
    if stratify:
        found = [fold for fold in found if (rows.y[fold.train] != rows.y[fold.train[0]]).any()]
    least = max(LEAST_ROWS, folds) if folds > 1 else 2
    if (scored := sum(len(fold.test) for fold in found)) < least or len(rows) < LEAST_ROWS:
        raise InputError(
            f"Scores need at least {max(LEAST_ROWS, folds)} rows, and this split of {len(rows):,} "
            f"leaves {scored}."
        )
    return found


def describe(rows: Observed, folds: list[Fold]) -> str:
    """How the scored rows were held out."""
    tested = np.concatenate([fold.test for fold in folds])
    text = f"{len(tested):,} rows"
    if rows.group is not None:
        text += f" in {len(pd.unique(rows.group[tested])):,} groups"
    if rows.time is not None:
        others = "earlier rows" if rows.group is None else "earlier rows of other groups"
        return f"{text}, the latest of {len(rows):,}, each predicted from {others}"
    whole = "" if rows.group is None else ", a whole group at a time"
    if len(folds) > 1:
        return f"{text}, by {len(folds)}-fold cross-validation{whole}"
    return f"{text}, held out at random from {len(rows):,}{whole}"


def clusters(rows: Observed) -> np.ndarray | None:
    """For scored rows, the sets within which errors may be related: groups, or else periods."""
    if rows.group is not None:
        return np.asarray(pd.factorize(rows.group)[0])
    return None if rows.time is None else periods(rows.time, _PERIODS)


def periods(time: np.ndarray, count: int) -> np.ndarray:
    """Each row's place among at most `count` spans of time that have about as many rows."""
    edges = np.quantile(time, np.arange(1, count) / count, method="lower")
    return np.searchsorted(np.unique(edges), time)


def held_out(rows: int, share: float, seed: int, **kept_together: np.ndarray | None) -> Fold:
    """About a `share` of so many `rows`. The other arguments are those of `holdout.folds`."""
    ratio = Fraction(share).limit_denominator(max(100, math.ceil(1 / share)))
    parts = holdout.folds(rows, ratio.denominator, seed, **kept_together)
    test = np.sort(np.concatenate(parts[: ratio.numerator]))
    return Fold(holdout.others(rows, test), test)


def _at_random(rows: Observed, stratify: bool, folds: int, seed: int, share: float) -> list[Fold]:
    groups = None if rows.group is None else pd.factorize(rows.group)[0]
    if groups is not None and groups.max() < 1:
        raise InputError("All rows are in one group, so no group can be held out.")
    classes = rows.y if stratify else None
    if folds == 1:
        if groups is None:
            share = min(share, _MOST_HELD_OUT / len(rows))
        return [held_out(len(rows), share, seed, classes=classes, groups=groups)]
    tests = holdout.folds(len(rows), min(folds, len(rows)), seed, classes=classes, groups=groups)
    return [Fold(holdout.others(len(rows), test), test) for test in tests]


def _by_time(time: np.ndarray, folds: int, share: float) -> list[Fold]:
    """The last `share`; or the later half in `folds` spans, each with all that came before it."""
    shares = np.linspace(0.5, 1, folds + 1)[:-1] if folds > 1 else np.array([1 - share])
    if len(distinct := np.unique(time)) < 2:
        raise InputError("All rows have the same time, so none is later than another.")
    starts = np.unique(np.quantile(time, shares, method="higher").clip(min=distinct[1]))
    return [
        Fold(np.flatnonzero(time < start), np.flatnonzero((time >= start) & (time < stop)))
        for start, stop in zip(starts, [*starts[1:], np.inf], strict=True)
    ]
