"""From encoded columns to the network's inputs: their scales, groups and linear combinations.

Inputs are scaled so that one prior variance suits them all, and the first layer starts with
outputs of unit variance.
"""

from dataclasses import dataclass

import numpy as np
import torch

from dubiety.estimators.design import linear
from dubiety.model.standardisation import Affine, Projection, Units
from dubiety.tables.columns import Category, Pooled
from dubiety.tables.encode import Encoder
from dubiety.tables.knots import Ramped

# Prior variances, beside 1 for a number: of all a column's ramps, and of one of its curves.
_RAMPS, _CURVE = 0.1, 0.5
_CORRECTION = 4.0  # that of what corrects a trend, over the variance that the trend leaves
_ROWS_EACH = 50  # with more rows for each weight of a trend, the network finds it unaided
_WIDE, _MOST_WHITENED = 150, 1000  # inputs
_MOST_ROWS, _MOST_INDICES = 4000, 4


@dataclass(frozen=True)
class Scaled:
    """The training rows `x` as the network takes them, and the `units` that do so for others."""

    x: torch.Tensor
    units: Units
    groups: tuple[int, ...]  # for `Hierarchical`
    note: str
    errors: np.ndarray | None  # of a linear fit to a wide table


@dataclass(frozen=True)
class Mixing:
    """Which linear combinations of the inputs to make, and what ramps count for."""

    wide: bool  # a few, in place of nearly all the inputs
    whiten: bool  # principal components, even if the numbers are not collinear
    trend: bool  # a linear fit, if it leaves little
    sharp: bool  # whether ramps count as much as their number


def is_wide(rows: int, inputs: int) -> bool:
    """Whether a network could not find its way among so many inputs."""
    return inputs > max(_WIDE, rows / 2)


def scaled(
    encoder: Encoder, x: np.ndarray, y: np.ndarray, weight: np.ndarray, how: Mixing
) -> Scaled:
    """Rows `x` from `encoder`, for targets `y`."""
    turns = np.random.default_rng(len(x)).random(len(x)) / weight  # a light row seldom has a say
    rows = np.sort(turns.argsort()[: np.clip((turns < 2).sum(), 10, _MOST_ROWS)])
    some = torch.from_numpy(x[rows])
    usual = Affine.standardising(some, centre=True)
    shift, (scale, groups) = (
        usual.shift.numpy(),
        _by_column(encoder, x[rows], usual.scale.numpy(), how),
    )
    standard, y = ((x[rows] - shift) / scale).astype(np.float32), y[rows] - y[rows].mean(0)
    mixed = _few(standard, y, how) if how.wide else _whitened(standard, y, encoder, how)
    inner, projection = torch.from_numpy(x), None
    if mixed:
        mixing, kept = mixed.mixing / scale[:, None], mixed.kept
        projection = Projection(torch.tensor(kept, device="cpu"), torch.from_numpy(mixing).float())
        inner, extra = projection(inner), mixing.shape[1]
        shift, scale = np.append(shift[kept], shift @ mixing), np.append(scale[kept], [1] * extra)
        groups = np.append(groups[kept], len(groups) + np.arange(extra))
    inner = (inner - torch.from_numpy(shift).float()).div_(torch.from_numpy(scale).float())
    if mixed and mixed.own:
        inner[rows, -len(mixed.own) :] = torch.from_numpy(np.stack(mixed.own, 1)).float()
    gain = (inner.shape[1] / max(1, float(inner[rows].square().mean(0).sum()))) ** 0.5
    units = Units(Affine(torch.from_numpy(shift), torch.from_numpy(scale / gain)), None, projection)
    found = (mixed.note, mixed.errors) if mixed else ("", None)
    return Scaled(inner.mul_(gain), units, tuple(groups.tolist()), *found)


def _by_column(
    encoder: Encoder, x: np.ndarray, scale: np.ndarray, how: Mixing
) -> tuple[np.ndarray, np.ndarray]:
    """Each input's scale and group. A column's labels share them, and so do its ramps."""
    groups = np.arange(len(scale))
    for column, span in zip(encoder.columns, encoder.spans.values(), strict=True):
        own, shared = scale[span], slice(0)
        if isinstance(column, Category):
            many = isinstance(column, Pooled) and column.table.shape[1] > 1
            shared = slice(0, len(column.common) if many else column.width)  # type: ignore[attr-defined]
            own[shared] = 1
            if many:  # an effect that is all but nil must not be magnified, nor a constant doubt
                own[shared.stop :] = np.append(own[shared.stop : -1].clip(0.2), 1)
        elif isinstance(column, Ramped):
            shared = column.span
            variance = x[:, span][:, shared].var(0).sum()
            own[shared] = np.sqrt(variance / (1 if how.sharp else _RAMPS)) or 1
            own[shared.stop :] /= np.sqrt(_CURVE)
        groups[span][shared] = span.start + (shared.start or 0)
    return scale, groups


@dataclass(frozen=True)
class _Mixed:
    kept: list[int]
    mixing: np.ndarray
    own: list[np.ndarray]  # the training rows' values of the last combinations, by other folds
    note: str
    errors: np.ndarray | None = None


def _whitened(x: np.ndarray, y: np.ndarray, encoder: Encoder, how: Mixing) -> _Mixed | None:
    """Principal components of the numbers, if the target depends on their small differences."""
    numbers = [place for place in encoder.numbers.values() if x[:, place].any()]
    if not 2 <= len(numbers) <= _MOST_WHITENED:
        return None
    ridge = linear.Ridge.of(x[:, numbers], y)
    whiten = how.whiten or ridge.is_collinear
    useful = ridge.useful() if whiten else ridge.useful()[:0]
    axes = ridge.axes[:, useful] * np.sqrt(len(numbers) / max(1, len(useful)))
    whole = ridge.variances[useful].sum() > 0.99 * ridge.variances.sum()
    dropped = set(numbers) if whole and len(numbers) > 2 * len(useful) else set()
    kept = [place for place in range(x.shape[1]) if place not in dropped]
    trend, own = _trend(
        ridge, x[:, numbers], y, x[:, kept].var(0).sum() + whiten * len(numbers), how
    )
    mixing = np.zeros((x.shape[1], len(useful) + trend.shape[1]))
    mixing[numbers] = np.column_stack([axes, trend])
    parts = [f"{len(useful)} principal components of the numbers"] * whiten
    parts += ["a linear trend"] * bool(trend.size)
    return _Mixed(kept, mixing, own, " and ".join(parts)) if parts else None


def _trend(
    ridge: linear.Ridge, x: np.ndarray, y: np.ndarray, others: float, how: Mixing
) -> tuple[np.ndarray, list[np.ndarray]]:
    """The weights of a linear fit that leaves little, if there is one.

    The `others`, inputs of so much variance in all, are then only to correct it.
    """
    share = _CORRECTION * max(1e-4, 1 - ridge.explained)
    if not how.trend or share >= 1 or len(x) > _ROWS_EACH * ridge.kept.sum():
        return ridge.axes[:, :0], []
    size = np.sqrt(others / share / y.shape[1])
    return size * ridge.weights(), list(size * ridge.out_of_fold(x, y).T)


def _few(x: np.ndarray, y: np.ndarray, how: Mixing) -> _Mixed:
    """The inputs that plainly matter, principal components, and the lasso's fit to the rest."""
    chosen, left = linear.forward_selection(x, y)
    rest = x.copy()
    rest[:, chosen] = 0
    fits = [linear.lasso(rest, column) for column in left.T[:_MOST_INDICES]]
    ridge, unexplained = linear.Ridge.of(x, y), (left**2).sum() / ((y**2).sum() + 1e-12)
    sparse = 1 - unexplained * (1 - np.mean([explained for *_, explained in fits]))
    count = min(len(ridge.kept), 64, max(4, len(x) // 3))
    kept = ridge.kept[:count] / ridge.kept[:count].sum()
    share = max(1, len(chosen)) * 4 * min(1, (ridge.explained + 0.02) / (sparse + 0.02)) ** 3
    trend, own = _trend(ridge, x, y, share + len(chosen) + len(fits), how)
    sizes = [max(own.std(), 0.2 * unexplained**0.5, 1e-6) for _, own, _ in fits]
    weights = [fit[0] / size for fit, size in zip(fits, sizes, strict=True)]
    return _Mixed(
        sorted({*chosen, x.shape[1] - 1}),
        np.column_stack([ridge.axes[:, :count] * np.sqrt(share * kept), trend, *weights]),
        own + [fit[1] / size for fit, size in zip(fits, sizes, strict=True)],
        f"{len(chosen)} of {x.shape[1] - 1:,}, {count} principal components and the lasso's fit",
        left,
    )
