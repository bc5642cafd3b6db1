"""What a fitted estimator has learned: which columns matter, and how."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from dubiety.data.weights import as_weights
from dubiety.errors import InputError, require_level
from dubiety.estimators.base import BayesianEstimator
from dubiety.tables import cells
from dubiety.tables.columns import Category, Number

_ROWS, _BACKGROUND, _POINTS, _LEVELS, _DRAWS = 256, 40, 32, 10, 64
_SLICED, _MOST_COLUMNS, _BLOCKS = 2000, 128, 32


def relevance(model: BayesianEstimator, X: Any) -> dict[str, float]:
    """How far predictions move when a column is shuffled among the rows; the largest first.

    It is the mean absolute change, in the target's units or in probability. Columns that say the
    same thing share their relevance. Of more than 128 columns, blocks are shuffled together and
    the less relevant half dropped, until so many are left.
    """
    inputs, spans = _some(model.encode(X), _ROWS), model.encoder_.spans
    plain = model.sample_encoded(inputs, _DRAWS).mean(0)
    order = np.random.default_rng(1).permutation(len(inputs))

    def change(names: list[str]) -> float:
        shuffled = inputs.copy()
        for name in names:
            shuffled[:, spans[name]] = inputs[order, spans[name]]
        return float((model.sample_encoded(shuffled, _DRAWS).mean(0) - plain).abs().amax(1).mean())

    names = list(spans)
    while len(names) > _MOST_COLUMNS:
        blocks = sorted((names[k::_BLOCKS] for k in range(_BLOCKS)), key=change, reverse=True)
        names = [name for block in blocks[: _BLOCKS // 2] for name in block]
    found = {name: change([name]) for name in names}
    return dict(sorted(found.items(), key=lambda item: -item[1]))


@dataclass(frozen=True)
class Effect:
    """The average prediction ``(points, K)`` as one column is set to each of `points`."""

    column: Number | Category
    points: np.ndarray  # numbers, days since 1970, shares of a day, or labels
    mean: np.ndarray
    lower: np.ndarray
    upper: np.ndarray


def effect(
    model: BayesianEstimator, X: Any, column: str, level: float = 0.9, sample_weight: Any = None
) -> Effect:
    """The partial dependence on `column` (Friedman 2001), with the posterior's doubt about it."""
    frame, encoder = model.frame(X), model.encoder_
    require_level(level)
    if (name := cells.find(column, encoder.spans)) is None:
        raise InputError(f"The model does not use a column {column!r}.")
    reading, read = next(c for c in encoder.columns if c.name == name), encoder.values(frame)
    values = read[name]
    if isinstance(reading, Category):
        counts = np.bincount(values[values >= 0], minlength=len(reading.levels))
        grid = np.sort(np.argsort(-counts, kind="stable")[:_LEVELS])
        points = np.array(reading.levels)[grid]
    else:
        points = grid = _grid(reading, values[~np.isnan(values)])
    background = _typical(model, encoder.encode(frame, read), sample_weight)
    inputs, span = np.tile(background, (len(grid), 1)), encoder.spans[name]
    first = np.zeros(len(grid), int)
    varied = {other: own[first] for other, own in read.items()} | {name: grid}
    inputs[:, span] = encoder.encode(frame.iloc[first], varied)[:, span].repeat(len(background), 0)
    curves = model.sample_encoded(inputs, 3 * _DRAWS).unflatten(1, (len(grid), -1)).mean(2)
    lower, upper = curves.quantile(torch.tensor([1 - level, 1 + level]).to(curves) / 2, 0)
    return Effect(reading, points, curves.mean(0).numpy(), lower.numpy(), upper.numpy())


def _grid(reading: Number, known: np.ndarray) -> np.ndarray:
    distinct = np.unique(known)
    if 1 < len(distinct) <= _POINTS:
        return distinct
    ends = np.quantile(known, [0.01, 0.99]) if len(distinct) else np.zeros(2)
    low, high = ends if ends[0] < ends[1] else (reading.low, reading.high)
    if reading.notation.type == "boolean":
        return np.arange(2.0)
    # Whole weeks apart, so that a long curve shows the trend and not a beat of the weekly cycle.
    if reading.notation.type == "date" and high - low > 7 * _POINTS / 2:
        return np.arange(low, high, 7 * np.ceil((high - low) / _POINTS / 7))
    return np.linspace(low, high, _POINTS)


def _typical(model: BayesianEstimator, inputs: np.ndarray, sample_weight: Any) -> np.ndarray:
    """A few rows whose average prediction is close to that of all: one from each slice of it."""
    weight = np.ones(len(inputs))
    if sample_weight is not None:
        weight = as_weights(sample_weight, len(inputs)).numpy()
    edges = np.cumsum(weight / weight.sum())
    chosen = np.searchsorted(edges, (np.arange(_SLICED) + 0.5) / _SLICED)
    distinct, place = np.unique(chosen, return_inverse=True)
    means = model.sample_encoded(inputs[distinct], _DRAWS // 4).mean(0)[:, -1].numpy()[place]
    slices = np.array_split(means.argsort(kind="stable"), _BACKGROUND)
    middles = [rows[np.abs(means[rows] - means[rows].mean()).argmin()] for rows in slices]
    return inputs[chosen[middles]]


def _some(inputs: np.ndarray, count: int) -> np.ndarray:
    return inputs[np.random.default_rng(0).permutation(len(inputs))[:count]]
