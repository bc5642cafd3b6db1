"""Choosing a table's inputs. A quick network shows where a smooth function falls short."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from dubiety.data import Data
from dubiety.data.weights import with_weights
from dubiety.estimators.design import columns as further
from dubiety.estimators.design import copies, linear, scales
from dubiety.estimators.design.effects import Effects
from dubiety.estimators.design.scales import Scaled
from dubiety.estimators.networks import cross_fitted
from dubiety.estimators.shape.trials import normal_scores
from dubiety.tables.columns import Category, Pooled
from dubiety.tables.encode import Encoder
from dubiety.tables.parse import Values

_MOST_TARGETS, _MOST_CURVES = 64, 8
# Labels that have an input each. Censored targets mislead effects and linear fits, so then the
# network is left to itself for as long as it can be.
_MOST_LEVELS, _MOST_IF_CENSORED = 64, 1000
_FEWEST_ROWS, _MOST_ROWS = 100, 10_000  # on which to look for detail
_LEAST_GAIN, _MOST_DETAILED = 2.0, 8  # nats beyond the luck of the best column; and columns
# Residuals are judged against at least this noise, since the real fit will do far better on a
# clean table than the quick one.
_LEAST_NOISE = 0.3
_RAMPS, _ALL_RAMPS = 16, 256  # for a number that needs them; and for all, if a style asks


@dataclass(frozen=True)
class Style:
    """What to give every number, whether or not it is seen to need it."""

    plain: bool = False  # nothing at all: a model without hidden layers is then linear
    whitened: bool = False
    ramps: bool = False


@dataclass(frozen=True)
class Table:
    """The `values` that `encoder` has read from `frame`, and the targets in `rows`."""

    encoder: Encoder
    values: Values
    frame: pd.DataFrame
    rows: Data

    def __getitem__(self, rows: np.ndarray) -> "Table":
        values = {name: column[rows] for name, column in self.values.items()}
        return Table(self.encoder, values, self.frame.iloc[rows], self.rows[torch.from_numpy(rows)])

    def without_copies(self) -> "Table":
        """This table, with copies of a row turned into its weight."""
        given = (self.rows.y, self.rows.exposure, self.rows.censored)
        first = copies.originals(self.values, [part.numpy() for part in given if part is not None])
        if first is None:
            return self
        weight = np.bincount(first, self.rows.weight)
        table = self[kept := np.unique(first)]
        rows = with_weights(replace(table.rows, weight=None), weight[kept])
        return replace(table, rows=rows)


@dataclass(frozen=True)
class Design:
    """An `encoder`, and the training rows: as it gives them but out of fold, and `scaled`."""

    encoder: Encoder
    encoded: Data
    scaled: Scaled
    rough: Tensor | None  # what `cross_fitted` gave, if it was needed, plus the effects found

    @classmethod
    def of(cls, table: Table, seed: int, style: Style) -> "Design":
        draft, rows = _Draft(table), table.rows
        draft.pool()
        width = draft.encoder.width
        if wide := scales.is_wide(len(rows), width) and (draft.exact or width > _MOST_IF_CENSORED):
            draft.add_effects(draft.targets)
        elif (residuals := draft.rough_residuals(seed, style)) is not None:
            draft.add_detail(draft.add_effects(residuals), style)
        x = draft.encoder.remember(table.frame, table.values)
        for change in draft.changes:
            change(x, draft.encoder.spans)
        scaled = draft.scaled(x, style, wide)
        return cls(draft.encoder, replace(rows, x=torch.from_numpy(x)), scaled, draft.rough)

    @property
    def independence(self) -> float:
        """What share of the targets count, given how alike their errors are."""
        y, errors = self.encoded.y, self.scaled.errors
        if not y.is_floating_point() or y[0].numel() == 1:
            return 1.0
        if errors is None:
            errors = _standard(self.encoded)
            errors -= 0 if self.rough is None else self.rough[:, : errors.shape[1]].numpy()
        return linear.independence(errors - errors.mean(0))

    @property
    def rows(self) -> Data:
        """The training rows as the network takes them."""
        return replace(self.encoded, x=self.scaled.x)


class _Draft:
    """An encoder whose columns are being replaced."""

    def __init__(self, table: Table) -> None:
        self.encoder = replace(table.encoder, columns=list(table.encoder.columns))
        self.frame, self.values, rows = table.frame, table.values, table.rows
        self.targets, self.rows = _standard(rows), rows
        self.weight = np.ones(len(rows)) if rows.weight is None else rows.weight.double().numpy()
        if rows.exposure is not None:
            self.weight = self.weight * (rows.exposure / rows.exposure.mean()).numpy()
        self.exact = rows.censored is None
        self.most_levels = _MOST_LEVELS if self.exact else _MOST_IF_CENSORED
        self.some = np.sort(np.random.default_rng(0).permutation(len(rows))[:_MOST_ROWS])
        self.rough: Tensor | None = None
        self.z: dict[str, np.ndarray] = {}
        # What puts each training row's out-of-fold values into the encoded matrix.
        self.changes: list[Callable[[np.ndarray, dict[str, slice]], None]] = []

    def scaled(self, x: np.ndarray, style: Style, wide: bool = False) -> Scaled:
        # A linear fit to classes is no guide to their logits.
        trend = self.rows.y.is_floating_point() and self.exact and not style.plain
        mixing = scales.Mixing(wide, style.whitened, trend, style.ramps)
        return scales.scaled(self.encoder, x, self.targets, self.weight, mixing)

    def pool(self) -> None:
        for i, column in enumerate(self.encoder.columns):
            if isinstance(column, Category) and len(column.levels) > 2:
                codes = self.values[column.name]
                self.encoder.columns[i] = further.with_own_scale(
                    column, codes, self.weight, self.most_levels
                )

    def rough_residuals(self, seed: int, style: Style) -> np.ndarray | None:
        """Give skewed numbers their ranks; then fit roughly, unless nothing could come of it."""
        encoder = self.encoder
        x = encoder.encode(self.frame, self.values)
        if not style.plain:
            self.z = {name: x[:, place] for name, place in encoder.numbers.items()}
        for i, column in self._numbers():
            if curve := further.rank_curve(np.sort(self.z[column.name][self.some])):
                encoder.columns[i] = replace(further.ramped(column), curves=[curve])
        if not self._many() and (len(x) < _FEWEST_ROWS or not self.z):
            return None
        x = x if x.shape[1] == encoder.width else encoder.encode(self.frame, self.values)
        inputs = self.scaled(x, style)
        rows = Data(inputs.x, torch.from_numpy(self.targets), weight=self.rows.weight)
        self.rough = cross_fitted(rows, seed, inputs.groups).double()
        residuals: np.ndarray = self.targets - self.rough[:, : self.targets.shape[1]].numpy()
        return residuals - residuals.mean(0)

    def add_effects(self, residuals: np.ndarray) -> np.ndarray:
        """Pool the columns of many labels, each given the others. Returns what they leave."""
        many, found = self._many(), dict[int, Effects]()
        for i, column in many * (3 if len(many) > 1 else 1):
            residuals = residuals + (found[i].own if i in found else 0)
            codes = self.values[column.name]
            found[i] = Effects.of(codes, len(column.levels), residuals, self.weight)
            residuals = residuals - found[i].own
        for i, column in many:
            pooled, own, hidden = further.with_effects(column, self.values[column.name], found[i])
            self._replace(i, pooled, own, hidden)
            self._explain(found[i].own)
        return residuals

    def add_detail(self, residuals: np.ndarray, style: Style) -> None:
        residuals = residuals[:, :_MOST_CURVES]
        noise, some = residuals.std(0).clip(_LEAST_NOISE), self.some
        residuals = residuals / noise
        numbers, given = self._numbers(), (residuals[some], self.weight[some])
        gains = np.array([further.unevenness(self.z[c.name][some], *given) for _, c in numbers])
        gains = gains.reshape(-1, 2)
        ranks = (-gains).argsort(0, kind="stable").argsort(0)
        needs = (gains > _LEAST_GAIN + np.log(1 + len(numbers))) & (ranks < _MOST_DETAILED)
        every = style.ramps * min(_RAMPS, _ALL_RAMPS // max(1, len(numbers)))
        for (i, column), (ramps, values), rank in zip(numbers, needs, ranks[:, 1], strict=True):
            z = self.z[column.name]
            if count := _RAMPS * ramps or every:
                self.encoder.columns[i] = column = further.with_ramps(column, z[some], count)
            if values and self.exact:
                column, effects = further.with_values(column, z, residuals, self.weight)
                self._replace(i, column, effects.blurred)
                self._explain(effects.own * noise * (rank == 0))  # the others may repeat the first

    def _explain(self, part: np.ndarray) -> None:
        if self.rough is not None:
            self.rough[:, : part.shape[1]] += torch.from_numpy(part)

    def _replace(self, i: int, column: Any, own: np.ndarray, hidden: Any = slice(0)) -> None:
        """Use `column`, whose last inputs are `own` in training, and its others 0 if `hidden`."""

        def change(x: np.ndarray, spans: dict[str, slice]) -> None:
            inputs = x[:, spans[column.name]]
            inputs[hidden] = 0
            inputs[:, -own.shape[1] :] = own

        self.encoder.columns[i] = column
        self.changes.append(change)

    def _numbers(self) -> list[tuple[int, Any]]:
        return [(i, c) for i, c in enumerate(self.encoder.columns) if c.name in self.z]

    def _many(self) -> list[tuple[int, Pooled]]:
        pooled = ((i, c) for i, c in enumerate(self.encoder.columns) if isinstance(c, Pooled))
        return [(i, c) for i, c in pooled if len(c.levels) > self.most_levels]


def _standard(rows: Data) -> np.ndarray:
    """A few standardised columns that stand for the targets; for classes, the commonest."""
    if rows.y.is_floating_point():
        y = rows.y.view(len(rows), -1)[:, :_MOST_TARGETS]
        y = y if rows.exposure is None else y / rows.exposure[:, None]
        y = torch.stack([_tamed(column) for column in y.T], 1)
    else:
        common = rows.y.bincount().argsort(descending=True, stable=True)
        y = (rows.y[:, None] == common[: 1 if len(common) == 2 else _MOST_TARGETS]).double()
    return ((y - y.mean(0)) / y.std(0, correction=0).clamp(min=1e-12)).numpy()


def _tamed(y: Tensor) -> Tensor:
    """`y` itself, unless it is far from normal."""
    scores, y = normal_scores(y), y / y.abs().max().clamp(min=1e-300)
    return y if torch.corrcoef(torch.stack([y, scores]))[0, 1] > 0.95 else scores
