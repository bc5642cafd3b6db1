"""The report's tables of totals and of subgroups."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from dubiety.analysis import splits
from dubiety.analysis.cross_validation import MODEL, Evaluation
from dubiety.analysis.report import checks
from dubiety.analysis.report.wording import figure, percent
from dubiety.tables.columns import Category, Number

_COLUMNS, _LINES, _LEAST_ROWS = 4, 8, 10
_FIFTHS = ("Lowest fifth", "Second", "Middle", "Fourth", "Highest fifth")


@dataclass(frozen=True)
class Line:
    name: str
    cells: list[str]
    flagged: bool


@dataclass(frozen=True)
class Breakdown:
    headings: list[str]
    lines: list[Line]


def totals(evaluation: Evaluation) -> Breakdown | None:
    """Predicted and actual sums: by class, or by the size of the prediction. None if censored."""
    ours = evaluation.scored[MODEL]
    if ours.is_censored:
        return None
    weight = evaluation.averages.shares * len(evaluation.y)

    def line(name: str, predicted: float, actual: float, flagged: bool) -> Line:
        gap = f"{predicted / actual - 1:+z.0%}" if actual > 0 else ""
        return Line(name, [figure(predicted), figure(actual), gap], flagged)

    lines = []
    if classes := ours.predictive.classes:
        probs, labels, _ = ours.choices
        counts = np.bincount(labels, weight, len(classes))
        for k in np.argsort(-counts, kind="stable")[:_LINES]:
            wrong = checks.is_miscounted(ours, k)
            lines.append(line(str(classes[k]), weight @ probs[:, k], counts[k], wrong))
    else:
        order = ours.predicted.argsort(kind="stable")
        fifths = zip(_FIFTHS, np.array_split(order, len(_FIFTHS)), strict=True)
        for name, rows in [("All rows", order), *(pair for pair in fifths if len(pair[1]))]:
            predicted, actual = (weight[rows] @ v[rows] for v in (ours.predicted, ours.actual))
            lines.append(line(name, predicted, actual, checks.is_biased(evaluation, rows)))
    return Breakdown(["", "Predicted", "Actual", "Gap"], lines)


def subgroups(evaluation: Evaluation, names: list[str], level: float) -> dict[str, Breakdown]:
    """Coverage, or accuracy beside confidence, within the values of the first few columns."""
    model, ours = evaluation.model, evaluation.scored[MODEL]
    columns = {column.name: column for column in model.encoder_.columns}
    values = model.encoder_.values(model.frame(evaluation.rows.X))
    if classes := ours.predictive.is_classification:
        hits, claimed, headings = ours.right, ours.confidence, ["Sure", "Right"]
    else:
        hits, claimed, headings = ours.held(level), np.full(len(ours.y), level), ["Held"]
    means = [] if classes or ours.is_censored else [ours.predicted, ours.actual]
    headings += ["Predicted", "Actual"] if means else []
    found = {}
    for name in (name for name in names if name in columns):
        lines = []
        for label, rows in _parts(columns[name], values[name]):
            if rows.sum() < _LEAST_ROWS:
                continue
            part = evaluation.averages[rows]
            claim = min(1.0, part.mean(claimed[rows]))
            shares = [claim, part.mean(hits[rows])] if classes else [part.mean(hits[rows])]
            cells = [f"{rows.sum():,}", *map(percent, shares)]
            cells += [figure(part.mean(each[rows])) for each in means]
            short = checks.falls_short(part, hits[rows], claim, checks.tolerance(claim))
            lines.append(Line(label, cells, short))
        if len(lines) > 1:
            found[name] = Breakdown(["", "Rows", *headings], lines)
        if len(found) == _COLUMNS:
            break
    return found


def _parts(column: Number | Category, values: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """Names and masks: the commonest labels, each of a few values, or else the quarters."""
    if isinstance(column, Category):
        counts = np.bincount(values[values >= 0], minlength=1)
        common = np.argsort(-counts, kind="stable")[: _LINES - 1]
        yield from ((column.levels[k] or "(missing)", values == k) for k in common)
        yield "(others)", ~np.isin(values, common)
        return
    known = ~np.isnan(values)
    distinct = np.unique(values[known])
    place = np.full(len(values), -1)
    few = len(distinct) < _LINES
    place[known] = (
        np.searchsorted(distinct, values[known]) if few else splits.periods(values[known], 4)
    )
    for k in np.unique(place[known]):
        ends = (_written(end(values[place == k]), column.notation.type) for end in (np.min, np.max))
        yield " to ".join(dict.fromkeys(ends)), place == k
    yield "(missing)", ~known


def _written(value: float, kind: str) -> str:
    if kind == "date":
        return str(np.datetime64(int(np.floor(value)), "D"))
    if kind == "time":
        return "{}:{:02}".format(*divmod(round(1440 * value), 60))
    if kind == "boolean":
        return "yes" if value else "no"
    return f"{value:.0f}" if value % 1 == 0 and abs(value) < 1e4 else figure(value)
