"""Signs that a table's rows are not independent: a column of times, or rows that come in groups.

A random split then puts near copies of each scored row among the fitted ones. What is found here
is only a candidate. Whether it matters is measured, by scoring the model on that split too.
"""

import math
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse, stats
from scipy.sparse import csgraph
from sklearn.neighbors import NearestNeighbors

from dubiety.analysis.observed import Observed
from dubiety.analysis.splits import periods
from dubiety.errors import DubietyError
from dubiety.tables.columns import Category, Number
from dubiety.tables.encode import Encoder

_LEAST_GROUPS, _LEAST_TIMES, _LEAST_ID_LEVELS = 8, 5, 15
# In a grouping, this share of the rows has company, and no group has more than it.
_SHARE = 0.25
# Columns mark groups if rows agree in all of them this many times as often as by chance.
_LIFT = 5.0
# The log likelihood ratio for a group effect on the target that chance gives once in 1,000.
_EVIDENCE = 5.0
_MOST_COLUMNS, _MOST_SEEDS = 40, 8
# Near copies are at least this many times closer to each other than to other rows.
_GAP, _NEIGHBOURS, _MOST_SEARCH_WORK = 3.0, 30, 2e10
_CALENDAR = re.compile(r"(?i)year|yr|date|timestamp")
_COUNTER = re.compile(r"(?i)t|time|day|week|month|quarter|period|step")


@dataclass(frozen=True, eq=False)
class Dependence:
    """Values for the `role` of ``"group"`` or ``"time"``, and the `columns` that show them."""

    role: str
    values: np.ndarray
    columns: list[str]
    is_column: bool = True  # whether the one column is the role, so that an option can name it

    def apply(self, rows: Observed) -> Observed:
        """`rows`, with this role alone, and without those that have no value for it."""
        roles: dict[str, Any] = {"group": None, "time": None, self.role: self.values}
        return replace(rows, **roles)[np.flatnonzero(~pd.isna(self.values))]

    @property
    def unseen(self) -> str:
        """The rows that a split by it scores."""
        return "later dates" if self.role == "time" else "new groups"

    @property
    def seen(self) -> str:
        """What is true of the rows that a random split scores."""
        return "within the fitted period" if self.role == "time" else "of groups that were fitted"

    @property
    def sign(self) -> str:
        names = [repr(name) for name in self.columns[:3]]
        listed = ", ".join(names) + (" and others" if len(self.columns) > 3 else "")
        if self.role == "time":
            return f"The rows have an order in time, by {listed}."
        how = f"by {listed}" if self.is_column else f"whose rows are alike in {listed}"
        return f"The rows come in {len(np.unique(self.values)):,} groups, {how}."

    @property
    def option(self) -> str:
        if not self.is_column:
            return "--group, with a column that names the groups"
        name = self.columns[0]
        return f"--{self.role} {name if name.isidentifier() else repr(name)}"


@dataclass(frozen=True)
class _Columns:
    """What a table's columns may say of its rows. Codes are equal where the cells are."""

    times: list[Dependence]
    labels: dict[str, np.ndarray]  # codes of the columns that may name a row's subject
    inputs: dict[str, np.ndarray]  # codes of those that a model would use, but for the times
    numbers: dict[str, np.ndarray]  # the values of the numeric inputs

    @classmethod
    def of(cls, frame: pd.DataFrame) -> "_Columns":
        try:
            with warnings.catch_warnings(action="ignore"):  # the fit has said the same
                encoder, values = Encoder.with_values(frame)
        except DubietyError:  # no model could read it, but its labels may be ids
            names = frame.select_dtypes(exclude=float).columns
            return cls([], {name: _codes(frame[name]) for name in names}, {}, {})
        numeric = [column for column in encoder.columns if isinstance(column, Number)]
        dated = [column.name for column in numeric if _is_time(column, values[column.name])]
        # An input with this many labels more likely names the rows' subjects than their kinds.
        many = max(_LEAST_ID_LEVELS, math.sqrt(len(frame)) / 2)
        ids = [c.name for c in encoder.columns if isinstance(c, Category) and len(c.levels) >= many]
        return cls(
            [Dependence("time", values[name], [name]) for name in dated],
            {name: _codes(frame[name]) for name in (*encoder.left_out, *ids)},
            {c.name: _codes(values[c.name]) for c in encoder.columns if c.name not in dated},
            {c.name: values[c.name] for c in numeric if c.name not in dated},
        )


def notice(
    rows: Observed, has_classes: bool, unused: pd.DataFrame | None = None
) -> list[Dependence]:
    """A time and a grouping that `rows` do not declare, if they seem to have them.

    `unused` has any other columns of the table, which a model is not given, by the same index.
    """
    columns = _Columns.of(rows.X)
    times, labels = list(columns.times), dict(columns.labels)
    if unused is not None:
        unused = unused.loc[rows.X.index]
        for name in unused.columns[:_MOST_COLUMNS]:
            column = _Columns.of(unused[[name]])
            times += column.times
            if not column.times and not any((v % 1 > 0).any() for v in column.numbers.values()):
                labels[name] = _codes(unused[name])
    y = rows.y.reshape(-1)
    effect = _Effect(_codes(y) if has_classes else stats.rankdata(y / rows.exposures), has_classes)
    found = []
    if rows.time is None and times:
        found.append(max(times, key=lambda time: effect(_periods(time.values))))
    if rows.group is None:
        repeats = _repeats(columns.inputs, columns.numbers)
        groupings = [
            *(Dependence("group", codes, [name]) for name, codes in labels.items()),
            *(each for each in repeats if not _is_smooth(each, columns.numbers, effect)),
            *_near_copies(columns.numbers),
        ]
        evidence = {each: effect(each.values) for each in groupings if _is_grouping(each.values)}
        # The first that is about as good as any, since a column can be named in an option.
        enough = max(_EVIDENCE, 0.8 * max(evidence.values(), default=0))
        found += [each for each in evidence if evidence[each] > enough][:1]
    return found


@dataclass(frozen=True)
class _Effect:
    """The log likelihood ratio for a random effect of groups on a `target`: ranks or classes."""

    target: np.ndarray
    has_classes: bool

    def __call__(self, groups: np.ndarray) -> float:
        rows, count = len(groups), int(groups.max()) + 1
        within, total = self._squares(groups), self._squares(0 * groups)
        if not 1 < count < rows or within / (rows - count) >= total / (rows - 1):
            return 0.0
        unexplained = max(within / (rows - count) / (total / (rows - 1)), 1e-6)
        explained = (total - within) / (count - 1) / (total / (rows - 1))
        return -((rows - count) * math.log(unexplained) + (count - 1) * math.log(explained)) / 2

    def _squares(self, groups: np.ndarray) -> float:
        """About each group's own mean."""
        sizes = np.bincount(groups).clip(min=1)
        if not self.has_classes:
            means = np.bincount(groups, self.target) / sizes
            return float(np.square(self.target - means[groups]).sum())
        cells = _joined(groups, self.target)
        return float((1 - np.bincount(cells)[cells] / sizes[groups]).sum())


def _is_time(column: Number, values: np.ndarray) -> bool:
    """Whether it holds dates, or numbers whose name, and for some their order, makes them times."""
    rises = (np.diff(values) >= 0).all()
    named = _CALENDAR.fullmatch(column.name) or (rises and _COUNTER.fullmatch(column.name))
    known = values[~np.isnan(values)]
    enough = len(known) > len(values) / 2 and len(np.unique(known)) >= _LEAST_TIMES
    return enough and (
        column.notation.type == "date" or (column.notation.type == "number" and bool(named))
    )


def _repeats(inputs: dict[str, np.ndarray], numbers: dict[str, np.ndarray]) -> Iterator[Dependence]:
    """Groups of rows that agree in several inputs far more often than chance would have them."""
    agree = {name: _agreement(codes) for name, codes in inputs.items() if _has_company(codes)}
    names = sorted(agree, key=agree.__getitem__)[:_MOST_COLUMNS]
    for seed in names[:_MOST_SEEDS]:
        key, columns = inputs[seed], [seed]
        lift = _LIFT if seed in numbers and _is_sparse(numbers[seed]) else 1.0
        while rest := [name for name in names if name not in columns]:
            joined = {name: _joined(key, inputs[name]) for name in rest}
            kept = {name: _agreement(codes) / _agreement(key) for name, codes in joined.items()}
            # A column that splits groups is worth it only until there is evidence enough.
            useful = [
                name
                for name in rest
                if (kept[name] > 0.95 and agree[name] < 0.9)
                or (lift < _LIFT and kept[name] > 2 * agree[name] and _has_company(joined[name]))
            ]
            if not useful:
                break
            best = max(useful, key=kept.__getitem__)
            key, lift = joined[best], lift * kept[best] / agree[best]
            columns.append(best)
        if lift >= _LIFT:
            yield Dependence("group", key, columns, is_column=False)


def _near_copies(numbers: dict[str, np.ndarray]) -> Iterator[Dependence]:
    """Tight clusters of rows, in the columns whose values hardly repeat, by single linkage."""
    names = [name for name, values in numbers.items() if len(np.unique(values)) > len(values) / 2]
    if len(names) < 2 or len(numbers[names[0]]) ** 2 * len(names) > _MOST_SEARCH_WORK:
        return
    points = np.stack([stats.rankdata(np.nan_to_num(numbers[name])) for name in names], 1)
    search = NearestNeighbors(n_neighbors=min(_NEIGHBOURS, len(points) - 1)).fit(points)
    graph = search.kneighbors_graph(mode="distance")
    graph.data += 1  # a distance of zero would be no edge
    tree = csgraph.minimum_spanning_tree(graph).tocoo()
    lengths = np.sort(tree.data)
    # For a cut at each length: the groups that it leaves, and those that a longer cut would.
    left = len(points) - np.searchsorted(lengths, lengths, "right")
    later = len(points) - np.searchsorted(lengths, _GAP * lengths, "right")
    steadiness = np.where(later >= _LEAST_GROUPS, later / left, 0)
    steadiness[left > (1 - _SHARE) * len(points)] = 0
    if steadiness.max() > 0.7:
        near = tree.data <= lengths[steadiness.argmax()]
        links = sparse.coo_array((tree.data[near], (tree.row[near], tree.col[near])), tree.shape)
        groups = csgraph.connected_components(links, directed=False)[1]
        yield Dependence("group", groups.astype(int), names, is_column=False)


def _is_smooth(found: Dependence, numbers: dict[str, np.ndarray], effect: _Effect) -> bool:
    """Whether the groups say no more of the target than one of their columns does by its size.

    Merging each group with its neighbour along that column then loses nothing.
    """
    first, apart = np.unique(found.values, return_index=True)[1], effect(found.values)
    for name in filter(numbers.__contains__, found.columns):
        merged = numbers[name][first].argsort(kind="stable").argsort() // 2
        if apart - effect(merged[found.values]) < _EVIDENCE:
            return True
    return False


def _is_sparse(values: np.ndarray) -> bool:
    """Whether numbers repeat although their precision would let them differ."""
    distinct, counts = np.unique(values[~np.isnan(values)], return_counts=True)
    if len(distinct) < _LEAST_GROUPS or np.median(counts) < 2:
        return False
    gaps = np.diff(distinct)
    return bool(np.quantile(gaps, 0.25) > 2.5 * gaps.min())


def _is_grouping(groups: np.ndarray) -> bool:
    sizes = np.bincount(groups)
    even = len(sizes) >= _LEAST_GROUPS and sizes.max() <= _SHARE * len(groups)
    return bool(even and _has_company(groups))


def _has_company(groups: np.ndarray) -> bool:
    return bool(np.mean(np.bincount(groups)[groups] > 1) >= _SHARE)


def _agreement(codes: np.ndarray) -> float:
    """The chance that two different rows have the same code."""
    sizes = np.bincount(codes)
    return float(sizes @ (sizes - 1) / (len(codes) * (len(codes) - 1)))


def _periods(time: np.ndarray) -> np.ndarray:
    return periods(np.nan_to_num(time, nan=np.nanmin(time)), 20)


def _joined(codes: np.ndarray, others: np.ndarray) -> np.ndarray:
    return _codes(codes * (others.max() + 1) + others)


def _codes(column: pd.Series | np.ndarray) -> np.ndarray:
    try:
        return np.asarray(pd.factorize(column, use_na_sentinel=False)[0])
    except TypeError:  # cells such as lists, which the model does not read either
        return np.arange(len(column))
