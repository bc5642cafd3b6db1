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

    A network that can tell a row's label could work its target back from `own`. So for such a
    label it is given the `blurred` entry: the table's, with noise that makes it as wrong for that
    row as the table is for a new one.
    """

    table: np.ndarray
    own: np.ndarray
    blurred: np.ndarray
    doubt: np.ndarray  # (levels,)
    own_doubt: np.ndarray

    @classmethod
    def of(
        cls, codes: np.ndarray, levels: int, residuals: np.ndarray, weight: np.ndarray
    ) -> "Effects":
        rng = np.random.default_rng([levels, len(codes)])
        cells = codes * _FOLDS + rng.permutation(len(codes)) % _FOLDS

        def sums(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            """For each level; and for each row, those of its level in the other folds."""
            total = np.bincount(codes, values, levels)
            return total, total[codes] - np.bincount(cells, values)[cells]

        counts, others = sums(weight)
        tables, owns, blurs, ratios = [], [], [], []
        for column in residuals.T:
            total, rest = sums(weight * column)
            unexplained = weight @ column**2 - (total**2 / (counts + _RATIOS)).sum(1)
            surprise = len(codes) * np.log(unexplained.clip(1e-12))
            best = (surprise + np.log1p(counts / _RATIOS).sum(1)).argmin()
            k, noise = _RATIOS[best, 0], max(0, unexplained[best]) / len(codes)
            blur = np.sqrt(2 * noise / (counts + k))[codes] * rng.standard_normal(len(codes))
            tables.append(total / (counts + k))
            owns.append(rest / (others + k))
            blurs.append(tables[-1][codes] + blur)
            ratios.append(k)
        doubts = (np.sqrt(min(ratios) / (n + min(ratios))) for n in (counts, others))
        return cls(*(np.stack(part, 1) for part in (tables, owns, blurs)), *doubts)

    def gain(self, residuals: np.ndarray) -> float:
        """The nats that they add to the cross-validated score of `residuals` of unit variance."""
        return float((self.own * (residuals - self.own / 2)).sum())
