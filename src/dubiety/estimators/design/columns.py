"""The further inputs of single columns: pooled labels, ranks, and detail along a number."""

from dataclasses import replace

import numpy as np
import torch

from dubiety.estimators.design.effects import Effects
from dubiety.tables.columns import Category, Number, Pooled
from dubiety.tables.knots import Curve, Ramped

_COMMON, _FEWEST_ROWS = 0.005, 20  # what a level needs for one, in a column with more
_TELLING = 8  # rows, from which a network may learn to tell a label
_UNSEEN = 0.04  # the share of the rows that must look as if their label were new
# A number is skewed if its correlation with its ranks is below this.
_SKEWED = 0.9
_BINS, _MOST_VALUES = 24, 1000


def with_own_scale(column: Category, codes: np.ndarray, weight: np.ndarray, most: int) -> Pooled:
    """`column`, with an input for an unseen label, which shares the prior scale of the others.

    With more levels than `most`, only common ones keep an input.
    """
    common = np.arange(len(column.levels))
    if len(common) > most:
        counts = np.bincount(codes, weight, len(common))
        common = np.sort(np.argsort(-counts, kind="stable")[:most])
        common = common[counts[common] >= max(_FEWEST_ROWS, _COMMON * len(codes))]
    unseen = torch.zeros(len(column.levels) + 1, 1, dtype=torch.float32, device="cpu")
    unseen[-1] = 1
    return Pooled(**vars(column), common=common.tolist(), table=unseen)


def with_effects(
    column: Pooled, codes: np.ndarray, effects: Effects
) -> tuple[Pooled, np.ndarray, np.ndarray]:
    """`column` with each label's effects and doubt; the training rows' own; and those made new.

    The network learns what an unseen label means from rows whose label no other fold has. If those
    are few, some other rows are given to it as if theirs were new.
    """
    table = np.column_stack([effects.table, effects.doubt])
    new = np.append(0 * table[0, :-1], 1)
    plain = np.bincount(codes)[codes, None] >= _TELLING
    own = np.column_stack([np.where(plain, effects.blurred, effects.own), effects.own_doubt])
    order = np.random.default_rng(len(table)).permutation(len(codes))
    hidden = order[: max(0, int(_UNSEEN * len(codes) - (own[:, -1] == 1).sum()))]
    own[hidden] = new
    return replace(column, table=torch.from_numpy(np.vstack([table, new])).float()), own, hidden


def rank_curve(ordered: np.ndarray) -> Curve | None:
    """From a skewed number, whose sorted values these are, to its rank."""
    distinct, first, counts = np.unique(ordered, return_index=True, return_counts=True)
    ranks = (first + counts / 2) / len(ordered)
    if len(distinct) <= 2 or np.corrcoef(ordered, ranks.repeat(counts))[0, 1] >= _SKEWED:
        return None
    knots = np.union1d(_quantiles(ordered, 12), _quantiles(distinct, 8))
    return knots.tolist(), ranks[distinct.searchsorted(knots)].tolist()


def unevenness(z: np.ndarray, residuals: np.ndarray, weight: np.ndarray) -> tuple[float, float]:
    """The nats to be gained from an effect for each stretch of a number, and for each value."""
    distinct, codes = np.unique(z, return_inverse=True)
    if len(distinct) <= 3:
        return 0.0, 0.0
    ranks = (np.bincount(codes).cumsum() - np.bincount(codes) / 2)[codes] / len(z)
    smooth = np.vander(ranks - 0.5, 4)  # which a better fit would find unaided
    residuals = residuals - smooth @ np.linalg.solve(smooth.T @ smooth, smooth.T @ residuals)
    bins = (ranks * _BINS).astype(int)
    stretches = Effects.of(bins, _BINS, residuals, weight).gain(residuals)
    if len(distinct) > min(_MOST_VALUES, len(z) / 4):
        return stretches, 0.0
    return stretches, Effects.of(codes, len(distinct), residuals, weight).gain(residuals)


def ramped(column: Number) -> Ramped:
    return column if isinstance(column, Ramped) else Ramped(**vars(column))


def with_ramps(column: Number, z: np.ndarray, count: int) -> Ramped:
    distinct = np.unique(z)
    knots = distinct if len(distinct) <= count + 1 else _quantiles(np.sort(z), count)
    return replace(ramped(column), knots=knots.tolist() if len(knots) > 2 else [])


def with_values(
    column: Number, z: np.ndarray, residuals: np.ndarray, weight: np.ndarray
) -> tuple[Ramped, Effects]:
    """`column` with curves through the effects of its values, and those effects."""
    distinct, codes = np.unique(z, return_inverse=True)
    effects, column = Effects.of(codes, len(distinct), residuals, weight), ramped(column)
    curves = [(distinct.tolist(), heights) for heights in effects.table.T.tolist()]
    return replace(column, curves=[*column.curves, *curves]), effects


def _quantiles(ordered: np.ndarray, intervals: int) -> np.ndarray:
    return np.unique(ordered[np.linspace(0, len(ordered) - 1, intervals + 1).round().astype(int)])
