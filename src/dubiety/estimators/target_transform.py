"""The scale on which a numeric target is fitted."""

from dataclasses import dataclass

import numpy as np
from scipy import stats

from dubiety.model.distributions.log_scale import LogTarget

# A log-normal target is this skewed when its 90% range spans a factor of about 3.6.
_SKEWNESS = 1.3
# Widths of the central 90% range: a target is wild this far outside it, and is moved to here.
_WILD, _TAMED = 100.0, 10.0


@dataclass(frozen=True)
class TransformedTarget:
    """Targets as the fit should see them, and what was done to them."""

    values: np.ndarray
    logs: LogTarget | None
    remarks: list[str]
    range: list[float]

    @classmethod
    def of(cls, y: np.ndarray) -> "TransformedTarget":
        if not np.isfinite(y).all():
            return cls(y, None, [], [])  # `fit` refuses them, naming the row
        columns, logs, remarks = y.reshape(len(y), -1), None, []
        if all(_is_skewed(column) for column in columns.T):
            shift = np.array([_shift(column) for column in columns.T])
            columns = np.log(columns + shift)
            logs = LogTarget(shift.tolist(), (columns.max(0) + np.log(1000)).tolist())
            remarks.append("never negative, and skewed, so it is fitted on a log scale")
        low, high = np.quantile(columns, [0.05, 0.95], axis=0)
        width = high - low
        wild = (np.maximum(low - columns, columns - high) / _WILD > width) & (width > 0)
        wild &= wild.sum(0) <= max(1, len(y) / 200)
        if wild.any():
            tamed = columns.clip(low - _TAMED * width, high + _TAMED * width)
            columns = np.where(wild, tamed, columns)
            remarks.append(
                f"{wild.sum()} wild value(s), such as {y.flat[wild.argmax()]:g}, pulled in"
            )
        return cls(columns.reshape(y.shape), logs, remarks, [float(y.min()), float(y.max())])


def _is_skewed(y: np.ndarray) -> bool:
    """Whether a logarithm is clearly called for, by the bulk of the values and not by outliers."""
    if len(y) < 20 or y.min() < 0 or len(np.unique(y)) <= 3:
        return False
    low, middle, high = np.quantile(y, [0.05, 0.5, 0.95])
    if high - middle <= 1.5 * (middle - low):
        return False
    skewness = stats.skew(y / y.max())
    after = stats.skew(np.log(y + _shift(y)))
    return bool(skewness > _SKEWNESS and abs(after) < 0.75 * skewness)


def _shift(y: np.ndarray) -> float:
    return 0.0 if y.min() > 0 else float(np.quantile(y[y > 0], 0.1))
