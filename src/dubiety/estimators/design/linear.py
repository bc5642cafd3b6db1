"""What linear models find among collinear or very many columns, as further inputs.

Columns ``(N, K)`` and targets ``(N, T)`` come centred and scaled.
"""

import warnings
from dataclasses import dataclass

import numpy as np

from dubiety.inference import holdout

_MOST_COMPONENTS, _MOST_CHOSEN = 32, 64
# Fewer folds for the ridge: the more there are, the more its fit gives away of a row's own target.
_RIDGE_FOLDS, _FOLDS = 5, 10
_PENALTIES = np.logspace(-6, 2, 33)[:, None]
# Columns are collinear where it matters, if the fitted weights are so many times as large in square
# as independent columns would need.
_COLLINEAR = 5.0


@dataclass(frozen=True)
class Ridge:
    """Ridge regression along principal components, with the penalty of the greatest evidence."""

    variances: np.ndarray  # falling
    axes: np.ndarray  # (K, components): each gives a score of unit variance
    slopes: np.ndarray  # (components, T), by least squares
    penalty: float
    explained: float  # the share of the variance, with each row left out

    @classmethod
    def of(cls, x: np.ndarray, y: np.ndarray) -> "Ridge":
        x, tall = x.astype(float) / np.sqrt(len(x)), len(x) >= x.shape[1]
        variances, vectors = np.linalg.eigh(x.T @ x if tall else x @ x.T)
        real = np.flatnonzero(variances > 1e-9 * variances[-1])[::-1]
        variances, vectors = variances[real], vectors[:, real]
        axes = vectors / np.sqrt(variances) if tall else x.T @ vectors / variances
        scores = x @ axes
        slopes = scores.T @ y / np.sqrt(len(x))
        kept = variances / (variances + _PENALTIES)
        unexplained = (y**2).mean(0).sum() - kept @ (slopes**2).sum(1)
        best = ((len(x) - 1) * np.log(unexplained.clip(1e-12)) - np.log(1 - kept).sum(1)).argmin()
        errors = y - scores @ (kept[best, :, None] * slopes) * np.sqrt(len(x))
        errors /= (1 - 1 / len(x) - scores**2 @ kept[best]).clip(1e-9)[:, None]
        return cls(variances, axes, slopes, _PENALTIES[best, 0], _explained(errors, y))

    @property
    def kept(self) -> np.ndarray:
        """The share of each slope that the penalty leaves."""
        return self.variances / (self.variances + self.penalty)

    @property
    def is_collinear(self) -> bool:
        return bool((self._parts / self.variances).sum() > _COLLINEAR * self._parts.sum())

    def weights(self) -> np.ndarray:
        return np.asarray(self.axes @ (self.kept[:, None] * self.slopes))

    def out_of_fold(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """The fit to each of its own rows, by the other folds."""
        scores, own = x @ self.axes, np.empty_like(y)
        gram, cross = scores.T @ scores, scores.T @ y
        gram += np.diag(len(x) * self.penalty / self.variances)
        for fold in holdout.folds(len(y), min(len(y), _RIDGE_FOLDS), 0):
            held = scores[fold]
            own[fold] = held @ np.linalg.solve(gram - held.T @ held, cross - held.T @ y[fold])
        return own

    def useful(self) -> np.ndarray:
        """The components that the rows determine, or those of them that add most to the fit."""
        determined = np.flatnonzero(self.kept > min(0.5, self.kept[0] / 2))
        return np.sort(determined[np.argsort(-self._parts[determined])[:_MOST_COMPONENTS]])

    @property
    def _parts(self) -> np.ndarray:
        return self.kept**2 * (self.slopes**2).sum(1)


def forward_selection(x: np.ndarray, y: np.ndarray) -> tuple[list[int], np.ndarray]:
    """The columns that, or whose squares, matter more than the best of so many would by chance.

    The criterion is the extended BIC of Chen and Chen (2008). Also returns what they leave of `y`.
    """
    rows, columns = x.shape
    terms = np.concatenate([x, x**2 - (x**2).mean(0)], 1)
    sizes, basis = (terms**2).sum(0), np.zeros((0, rows), x.dtype)
    least, left, chosen = 1e-4 * sizes + 1e-9, y.astype(x.dtype), []
    total, penalty, best = (y**2).sum() + 1e-12, 0.0, (0.0, 0, y)
    for count in range(1, min(_MOST_CHOSEN, rows // 4) + 1):
        gains = ((terms.T @ left) ** 2).sum(1) / np.where(sizes > least, sizes, np.inf)
        gains[columns:] /= 2  # a square is seldom the better explanation
        if count > best[1] + 8 or not gains[term := int(gains.argmax())] > 0:
            break
        new = terms[:, term] - basis.T @ (basis @ terms[:, term])
        basis = np.concatenate([basis, [new := new / np.linalg.norm(new)]])
        left, sizes = left - np.outer(new, new @ left), sizes - (new @ terms) ** 2
        chosen.append(term % columns)
        targets = y.shape[1] * independence(left)
        penalty += np.log(rows) + 2 * (targets - 1) + 2 * np.log(2 * columns / count)
        criterion = (rows - count) * targets * np.log((left**2).sum() / total + 1e-9) + penalty
        if criterion < best[0]:
            best = (criterion, count, left)
    return sorted(set(chosen[: best[1]])), best[2]


def lasso(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """For one target: the weights, each row's fit by the other folds, and what that explains."""
    from sklearn.linear_model import lasso_path  # slow to import, and most tables never need it

    y = y.astype(x.dtype)
    penalties = (np.abs(x.T @ y).max() / len(y) + 1e-9) * np.logspace(0, -1.7, 15)
    folds = holdout.folds(len(y), min(len(y), _FOLDS if len(y) < 500 else 4), 0)
    weights, own = np.zeros((x.shape[1], len(penalties))), np.zeros((len(y), len(penalties)))
    for fold in folds:
        rows = holdout.others(len(y), fold)
        centre = x[rows].mean(0)
        with warnings.catch_warnings(action="ignore"):  # a rough path will do
            path = lasso_path(x[rows] - centre, y[rows], alphas=penalties, tol=1e-2, max_iter=60)[1]
        weights += path / len(folds)
        own[fold] = x[fold] @ path
    best = ((own - y[:, None]) ** 2).sum(0).argmin()
    return weights[:, best], own[:, best], _explained(y - own[:, best], y)


def independence(errors: np.ndarray) -> float:
    """What share of the targets count, given how alike their `errors` are."""
    errors = errors / np.linalg.norm(errors, axis=0).clip(1e-12)
    count, squares = errors.shape[1], float(((errors.T @ errors) ** 2).sum())
    return count / max(count, squares - count * (count - 1) / len(errors))  # less chance's part


def _explained(errors: np.ndarray, y: np.ndarray) -> float:
    return max(0.0, 1 - float((errors**2).sum() / ((y**2).sum() + 1e-12)))
