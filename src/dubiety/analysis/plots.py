"""Pictures of predictions. Each draws on `ax`, or on new axes, and returns them.

The functions that take a `Predictive` work for any posterior. `relevance` and `effect` take a
fitted estimator. With several targets, `output` chooses one.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import sklearn.metrics
from matplotlib import dates, ticker
from matplotlib.axes import Axes
from scipy import stats
from torch import Tensor

from dubiety import data
from dubiety.analysis import inspection
from dubiety.analysis.scoring import Scored
from dubiety.errors import InputError
from dubiety.estimators import BayesianClassifier, BayesianEstimator
from dubiety.model.predictive import Predictive
from dubiety.sampling.diagnostics import Diagnostics
from dubiety.tables import cells
from dubiety.tables.columns import Category

# Told apart with any kind of colour vision (after Okabe and Ito).
BLUE, ORANGE, GREY = "#0072b2", "#d55e00", "#8a94a0"
_PALE, _LIGHT = "#d9eaf4", "#8cc0dc"
_SERIES = [BLUE, ORANGE, "#009e73", "#cc79a7", "#e69f00"]
_MOST_POINTS, _MOST_CLASSES, _LEAST_IN_BIN = 250, 12, 12


def band(
    predictive: Predictive, x: Any, ax: Axes | None = None, *, level: float = 0.9, output: int = 0
) -> Axes:
    """The prediction along `x`, which has one number for each row, within two bands.

    The outer is the interval for a new observation. The inner is that of a normal with the
    `epistemic_std`, at the same `level`, and is cut where it would pass the outer.
    """
    places = _array(data.checked(x, "x").double())
    if not len(places) == places.size == len(predictive):
        raise InputError(
            f"x needs one number for each of {len(predictive):,} rows, not shape {places.shape}."
        )
    places, order = np.sort(places, None), places.argsort(None)
    mean, doubt, lower, upper = (
        _output(values, output)[order]
        for values in (predictive.mean, predictive.epistemic_std, *predictive.interval(level))
    )
    reach = stats.norm.ppf((1 + level) / 2) * doubt
    inner = np.clip([mean - reach, mean + reach], lower, upper)
    ax, name = _axes(ax), f"{100 * level:g}% interval, with noise"
    ax.fill_between(places, lower, upper, color=_PALE, linewidth=0, label=name)
    ax.fill_between(places, *inner, color=_LIGHT, linewidth=0, label="The model's own doubt")
    ax.plot(places, mean, color=BLUE, linewidth=1.5)
    _readable(ax.xaxis, ax.yaxis)
    return _finish(ax, "", "", legend=True)


def calibration(
    predictive: Predictive,
    y: Any,
    ax: Axes | None = None,
    *,
    sample_weight: Any = None,
    censored: Any = None,
) -> Axes:
    """Stated probability against observed frequency, with the range that chance allows."""
    ax, scored = _axes(ax), Scored.of(predictive, y, sample_weight, censored)
    ax.plot([0, 1], [0, 1], color=GREY, linewidth=1, linestyle="--")
    if predictive.is_classification:
        levels, observed, counts = _reliability(scored)
        names = "Stated probability", "How often it happened"
    else:
        levels = np.linspace(0, 1, 21)
        observed = np.array([scored.averages.mean(scored.held(level)) for level in levels])
        counts = np.array(round(scored.averages.effective_rows))
        names = "Stated level of the interval", "How often it held"
    chance = [stats.binom.ppf(q, counts, levels) / counts for q in (0.025, 0.975)]
    ax.fill_between(levels, *chance, color=GREY, alpha=0.2, linewidth=0, label="Within chance")
    ax.plot(levels, observed, color=BLUE, marker="o", markersize=3.5, label="This model")
    _percentages(ax)
    return _finish(ax, *names, legend=True)


def roc(
    predictive: Predictive,
    y: Any,
    ax: Axes | None = None,
    *,
    label: Any = None,
    sample_weight: Any = None,
) -> Axes:
    """The ROC curve for finding the class `label`, by default the rarest, with its area."""
    ax, (name, truth, probs, weight) = _axes(ax), _one_class(predictive, y, label, sample_weight)
    alarms, found, _ = sklearn.metrics.roc_curve(truth, probs, sample_weight=weight)
    ax.plot([0, 1], [0, 1], color=GREY, linewidth=1, linestyle="--", label="Guessing")
    ax.plot(alarms, found, color=BLUE, label=f"Area {sklearn.metrics.auc(alarms, found):.3f}")
    _percentages(ax)
    return _finish(ax, "Other rows flagged", f"Rows of {name} found", legend=True)


def precision_recall(
    predictive: Predictive,
    y: Any,
    ax: Axes | None = None,
    *,
    label: Any = None,
    sample_weight: Any = None,
) -> Axes:
    """Precision against recall for the class `label`, by default the rarest."""
    ax, (name, truth, probs, weight) = _axes(ax), _one_class(predictive, y, label, sample_weight)
    right, found, _ = sklearn.metrics.precision_recall_curve(truth, probs, sample_weight=weight)
    average = sklearn.metrics.average_precision_score(truth, probs, sample_weight=weight)
    ax.axhline(weight @ truth, color=GREY, linewidth=1, linestyle="--", label="Guessing")
    ax.step(found, right, where="post", color=BLUE, label=f"Average precision {average:.3f}")
    ax.set_ylim(-0.03, 1.03)
    _percentages(ax)
    return _finish(ax, f"Rows of {name} found", "Flagged rows that are right", legend=True)


def predicted_against_actual(
    predictive: Predictive,
    y: Any,
    ax: Axes | None = None,
    *,
    level: float = 0.9,
    output: int = 0,
    censored: Any = None,
) -> Axes:
    """Each row's prediction and interval against the truth; for classes, a table of counts.

    A `censored` row's truth is at least as drawn, so it has a mark of its own.
    """
    ax = _axes(ax)
    if predictive.is_classification:
        return _confusion(predictive, y, ax)
    rows = np.random.default_rng(0).permutation(len(predictive))[:_MOST_POINTS]
    actual, mean, lower, upper = (
        _output(values, output)[rows]
        for values in (predictive.targets(y), predictive.mean, *predictive.interval(level))
    )
    inside, marked = (
        (lower <= actual) & (actual <= upper),
        Scored.of(predictive, y, None, censored).censored[rows],
    )
    ends = [min(actual.min(), mean.min()), max(actual.max(), mean.max())]
    ax.plot(ends, ends, color=GREY, linewidth=1, linestyle="--")
    kinds = [
        (inside & ~marked, BLUE, "o", f"Inside its {100 * level:g}% interval"),
        (~inside & ~marked, ORANGE, "o", "Outside"),
    ]
    if marked.any():
        kinds.append((marked, GREY, ">", "Censored: at least this"))
    for chosen, colour, marker, label in kinds:
        ax.vlines(actual[chosen], lower[chosen], upper[chosen], colour, linewidth=1, alpha=0.25)
        ax.plot(actual[chosen], mean[chosen], marker, color=colour, markersize=2.5, label=label)
    margin = np.ptp(ends) / 2 or 1  # one vast interval should not flatten the rest
    ax.set_ylim(max(ax.get_ylim()[0], ends[0] - margin), min(ax.get_ylim()[1], ends[1] + margin))
    _readable(ax.xaxis, ax.yaxis)
    return _finish(ax, "Actual", "Predicted", legend=True)


def uncertainty_split(predictive: Predictive, ax: Axes | None = None, *, output: int = 0) -> Axes:
    """Each row's uncertainty, from the surest row up, divided into noise and the model's doubt."""
    ax = _axes(ax)
    if predictive.is_classification:
        total = _output(predictive.entropy, output)
        doubt, name = _output(predictive.mutual_information, output), "Entropy (nats)"
    else:
        total, name = _output(predictive.std, output), "Standard deviation"
        doubt = _output(predictive.epistemic_std, output) ** 2 / total  # its share of the variance
    groups = np.array_split(total.argsort(), min(40, len(total)))
    parts = [[part[group].mean() for group in groups] for part in (total - doubt, doubt)]
    labels = ["Noise in the data", "The model's own doubt"]
    ax.stackplot(np.linspace(0, 1, len(groups)), parts, colors=["#b9c4cf", BLUE], labels=labels)
    ax.xaxis.set_major_formatter(ticker.PercentFormatter(1, decimals=0))
    ax.margins(x=0, y=0.1)
    _readable(ax.yaxis)
    return _finish(ax, "Rows, from surest to least sure", name, legend=True)


def relevance(
    model: BayesianEstimator | Mapping[str, float],
    X: Any = None,
    ax: Axes | None = None,
    *,
    top: int = 12,
) -> Axes:
    """How far predictions at `X` move when each column is shuffled, or such figures by name."""
    ax = _axes(ax)
    found = model if isinstance(model, Mapping) else inspection.relevance(model, X)
    names = list(found)[:top]
    ax.barh(range(len(names)), [found[name] for name in names], 0.65, color=BLUE)
    ax.set_yticks(range(len(names)), [_short(name) for name in names], parse_math=False)
    ax.set_ylim(max(len(names), 4) - 0.4, -0.6)
    _readable(ax.xaxis)
    _finish(ax, "Change in the prediction when shuffled", "")
    ax.grid(False, axis="y")
    return ax


def effect(
    model: BayesianEstimator,
    X: Any,
    column: str,
    ax: Axes | None = None,
    *,
    level: float = 0.9,
    output: int = 0,
    sample_weight: Any = None,
) -> Axes:
    """The average prediction at `X` as `column` varies, with a band for the model's doubt.

    For a model with exposure, it is for one unit of that.
    """
    ax, found = _axes(ax), inspection.effect(model, X, column, level, sample_weight)
    kind = "category" if isinstance(found.column, Category) else found.column.notation.type
    if isinstance(model, BayesianClassifier):
        moving = np.sort(np.argsort(-np.ptp(found.mean, axis=0))[: len(_SERIES)])
        shown = [1] if len(model.classes_) == 2 else moving.tolist()
        series, name = {k: _short(model.classes_[k], 18) for k in shown}, "Average probability"
    else:
        series, name = {output: ""}, "Average prediction"
    labelled = kind in ("category", "boolean") or (kind == "number" and len(found.points) == 2)
    for i, k in enumerate(series):
        mean, lower, upper = found.mean[:, k], found.lower[:, k], found.upper[:, k]
        if labelled:
            places = np.arange(len(mean)) + 0.12 * (i - (len(series) - 1) / 2)
            ax.hlines(places, lower, upper, _SERIES[i], linewidth=4, alpha=0.3)
            ax.plot(mean, places, "o", color=_SERIES[i], markersize=5)
        else:
            x = _positions(found.points, kind, ax)
            ax.fill_between(x, lower, upper, color=_SERIES[i], alpha=0.2, linewidth=0)
            ax.plot(x, mean, color=_SERIES[i], linewidth=2)
    if isinstance(model, BayesianClassifier):
        _legend(ax, list(ax.lines)[-len(series) :], list(series.values()))
    _readable(ax.xaxis if labelled else ax.yaxis)
    if not labelled:
        return _finish(ax, _short(found.column.name, 44), name)
    texts = [cells.text(point) or "(missing)" for point in found.points.tolist()]
    ticks = ["no", "yes"] if kind == "boolean" else texts
    ax.set_yticks(range(len(ticks)), [_short(tick, 18) for tick in ticks], parse_math=False)
    ax.set_ylim(len(ticks) - 0.4, -0.6)
    return _finish(ax, name, _short(found.column.name, 32))


def traces(diagnostics: Diagnostics, ax: Axes | None = None) -> Axes:
    """The log joint of each chain, draw by draw, from a sampler's ``posterior.diagnostics``."""
    ax = _axes(ax)
    for i, chain in enumerate(_array(diagnostics.log_joint).T):
        ax.plot(chain, color=_SERIES[i % len(_SERIES)], linewidth=1.2, alpha=0.8)
    _readable(ax.xaxis, ax.yaxis)
    return _finish(ax, "Draw", "Log joint density")


def _positions(points: np.ndarray, kind: str, ax: Axes) -> np.ndarray:
    if kind == "date":
        locator = dates.AutoDateLocator(minticks=2, maxticks=6)
        ax.xaxis.set(major_locator=locator, major_formatter=dates.ConciseDateFormatter(locator))
        return np.asarray(points + dates.date2num(np.datetime64(0, "D")))
    if kind == "time":
        ax.set_xticks([0, 6, 12, 18, 24], ["0:00", "6:00", "12:00", "18:00", "24:00"])
        return 24 * points
    _readable(ax.xaxis)
    return points


def _reliability(scored: Scored) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For bins of every class's probability: their means, the frequencies, and the rows' worth."""
    probs, labels, averages = scored.choices
    happened, stated = (labels[:, None] == np.arange(probs.shape[1])).ravel(), probs.ravel()
    weight, ordered = averages.weight.repeat(probs.shape[1]), np.sort(stated)
    # Eighths of the range, merged where they hold too few rows to give a frequency.
    edges = [0]
    for rank in np.searchsorted(ordered, np.arange(1, 8) / 8):
        if edges[-1] + _LEAST_IN_BIN <= rank <= len(stated) - _LEAST_IN_BIN:
            edges.append(rank)
    place = np.searchsorted(ordered[edges], stated, "right") - 1
    sums = np.array([np.bincount(place, weight * v) for v in (1, stated, happened, weight)])
    total, levels, observed, squares = sums[:, sums[0] > 0]
    return (levels / total).clip(max=1), observed / total, np.round(total**2 / squares)


def _one_class(
    predictive: Predictive, y: Any, label: Any, sample_weight: Any
) -> tuple[str, np.ndarray, np.ndarray, np.ndarray]:
    """A class's name, and for each row whether it is of it, its probability, and its weight."""
    probs, labels, averages = Scored.of(predictive, y, sample_weight).choices
    classes = list(predictive.classes or range(probs.shape[1]))
    shares = np.bincount(labels, averages.shares, len(classes))
    if label is not None and label not in classes:
        raise InputError(f"There is no class {label!r}.")
    k = np.where(shares > 0, shares, 2).argmin() if label is None else classes.index(label)
    if not shares[k] or np.count_nonzero(shares) < 2:
        raise InputError(f"The curve needs rows of the class {classes[k]!r}, and of another.")
    return _short(classes[k], 18), labels == k, probs[:, k], averages.shares


def _percentages(ax: Axes) -> None:
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_formatter(ticker.PercentFormatter(1, decimals=0))


def _confusion(predictive: Predictive, y: Any, ax: Axes) -> Axes:
    probs, actual, _ = Scored(predictive, y).choices
    guessed = probs.argmax(1)
    kept = np.sort(np.argsort(-np.bincount(actual, minlength=probs.shape[1]))[:_MOST_CLASSES])
    counts = np.array([[((actual == a) & (guessed == g)).sum() for a in kept] for g in kept])
    shares = counts / counts.sum(0).clip(min=1)
    ax.pcolormesh(range(len(kept)), range(len(kept)), shares, cmap="Blues", vmin=0, vmax=1.1)
    for (row, place), count in np.ndenumerate(counts):
        colour = "white" if shares[row, place] > 0.6 else "#1c2430"
        ax.text(place, row, f"{count:,}", ha="center", va="center", color=colour, size="small")
    names = [_short(predictive.classes[k] if predictive.classes else k, 14) for k in kept]
    ax.set_xticks(range(len(kept)), names, parse_math=False, rotation=25, ha="right")
    ax.set_yticks(range(len(kept)), names, parse_math=False)
    ax.invert_yaxis()
    _finish(ax, "Actual", "Predicted").grid(False)
    return ax


def _axes(ax: Axes | None) -> Axes:
    if ax is None:
        from matplotlib import pyplot  # chooses a backend, which a caller with axes may not want

        ax = pyplot.subplots(layout="constrained")[1]
    return ax


def _finish(ax: Axes, across: str, up: str, legend: bool = False) -> Axes:
    ax.set_xlabel(across, parse_math=False)
    ax.set_ylabel(up, parse_math=False)
    ax.spines[["top", "right"]].set_visible(False)
    ax.spines[["left", "bottom"]].set_color("#c5ccd4")
    ax.tick_params(length=0, pad=5, labelsize="small")
    ax.grid(color="#eceff3")
    ax.set_axisbelow(True)
    if legend:
        _legend(ax, *ax.get_legend_handles_labels())
    return ax


def _legend(ax: Axes, handles: list[Any], labels: list[str]) -> None:
    """Above the axes, where it hides nothing."""
    spacing = {"handlelength": 1, "handletextpad": 0.4, "columnspacing": 1, "borderaxespad": 0}
    place = {"loc": "lower right", "bbox_to_anchor": (1, 1), "ncols": 2}
    options: dict[str, Any] = spacing | place
    legend = ax.legend(handles, labels, frameon=False, fontsize="small", **options)
    for text in legend.get_texts():
        text.set_parse_math(False)


def _readable(*axes: Any) -> None:
    """Ticks as people write numbers: 250k, not an offset and a power of ten."""

    def write(axis: Any, value: float, _: int) -> str:
        reach = np.abs(axis.get_view_interval()).max()
        size, suffix = (1e6, "M") if reach >= 1e6 else (1e3, "k") if reach >= 1e4 else (1, "")
        return f"{value / size:.8g}{suffix}" if value and reach < 1e12 else f"{value:.4g}"

    for axis in axes:
        locator = ticker.MaxNLocator(5, steps=[1, 2, 5, 10])
        axis.set(major_locator=locator, major_formatter=partial(write, axis))


def _short(name: object, most: int = 22) -> str:
    text = "".join(letter if letter.isprintable() else " " for letter in str(name))
    return text if len(text) <= most else text[: most - 1].rstrip() + "\N{HORIZONTAL ELLIPSIS}"


def _array(values: Tensor) -> np.ndarray:
    return values.numpy(force=True)


def _output(values: Tensor, output: int) -> np.ndarray:
    columns = _array(values).reshape(len(values), -1)
    if not 0 <= output < columns.shape[1]:
        raise InputError(f"output must be from 0 to {columns.shape[1] - 1}, not {output}.")
    return columns[:, output]
