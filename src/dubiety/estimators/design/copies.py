"""Rows that are copies of others, as after a join or oversampling. They are no new evidence."""

import numpy as np
import pandas as pd

from dubiety.tables.parse import Values

_MOST_DISTINCT = 0.75  # as a share of the rows: fewer copies than that do no harm
_FEWEST_ROWS, _MOST_COPIES = 30, 10


def originals(values: Values, others: list[np.ndarray]) -> np.ndarray | None:
    """Each row's first equal, in its inputs and the `others`, if many rows are plainly copies.

    Rows can also be equal by chance, where columns have few values. Equal inputs then have unequal
    targets too, or some rows are far commoner than others.
    """
    rows = len(others[0])
    own = _hashes([column for part in others for column in part.reshape(rows, -1).T], rows)
    if len(pd.unique(own)) > _MOST_DISTINCT * rows:
        return None
    inputs = _hashes(list(values.values()), rows)
    codes = pd.factorize(inputs * np.uint64(1_000_003) + own)[0]
    counts = np.bincount(codes)
    plain = (
        _FEWEST_ROWS <= len(counts) <= min(_MOST_DISTINCT * rows, 1.02 * len(pd.unique(inputs)))
        and np.median(counts) <= _MOST_COPIES
        and len(counts) * (counts**2.0).sum() <= 2 * rows**2
    )
    return np.unique(codes, return_index=True)[1][codes] if plain else None


def _hashes(columns: list[np.ndarray], rows: int) -> np.ndarray:
    state = np.zeros(rows, np.uint64)
    for column in columns:
        state = pd.util.hash_array(state + np.uint64(1)) ^ pd.util.hash_array(column.astype(float))
    return state
