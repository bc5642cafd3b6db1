"""The effect of each label on a target, pooled by a scale that is learned from all the labels.

The effects are normal with one variance, which maximises the marginal likelihood. A label with a
weight of `n` rows then keeps ``n / (n + k)`` of its mean, where `k` is noise over that variance.
"""

from dataclasses import dataclass

import numpy as np

_FOLDS = 10
_RATIOS = np.logspace(-2, 4, 19)[:, None]  # the values of k that are tried


@dataclass(frozen=True)
class Effects:
    """A `table` ``(levels, T)``, and each training row's `own` entry by the other folds' rows.

    A doubt is an effect's standard deviation, as a share of that for an unseen label.
    """

    table: np.ndarray
    own: np.ndarray
    doubt: np.ndarray  # (levels,)
    own_doubt: np.ndarray

    @classmethod
    def of(
        cls, codes: np.ndarray, levels: int, residuals: np.ndarray, weight: np.ndarray
    ) -> "Effects":
        fold = np.random.default_rng([levels, len(codes)]).permutation(len(codes)) % _FOLDS
        cells = codes * _FOLDS + fold

        def sums(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            """For each level; and for each row, those of its level in the other folds."""
            total = np.bincount(codes, values, levels)
            return total, total[codes] - np.bincount(cells, values)[cells]

        counts, others = sums(weight)
        tables, owns, ratios = [], [], []
        for column in residuals.T:
            total, rest = sums(weight * column)
            unexplained = weight @ column**2 - (total**2 / (counts + _RATIOS)).sum(1)
            surprise = len(codes) * np.log(unexplained.clip(1e-12))
            k = _RATIOS[(surprise + np.log1p(counts / _RATIOS).sum(1)).argmin(), 0]
            tables.append(total / (counts + k))
            owns.append(rest / (others + k))
            ratios.append(k)
        doubts = (np.sqrt(min(ratios) / (n + min(ratios))) for n in (counts, others))
        return cls(np.stack(tables, 1), np.stack(owns, 1), *doubts)

    def gain(self, residuals: np.ndarray) -> float:
        """The nats that they add to the cross-validated score of `residuals` of unit variance."""
        return float((self.own * (residuals - self.own / 2)).sum())
