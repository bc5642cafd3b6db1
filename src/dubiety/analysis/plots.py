"""Pictures of predictions. Each draws on `ax`, or on new axes, and returns them.

The functions that take a `Predictive` work for any posterior. `relevance` and `effect` take a
fitted estimator. With several targets, `output` chooses one.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from matplotlib import dates, ticker
from matplotlib.axes import Axes
from scipy import stats
from torch import Tensor

from dubiety import data
from dubiety.analysis import inspection, metrics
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


def calibration(predictive: Predictive, y: Any, ax: Axes | None = None) -> Axes:
    """Stated probability against observed frequency, with the range that chance allows."""
    ax = _axes(ax)
    ax.plot([0, 1], [0, 1], color=GREY, linewidth=1, linestyle="--")
    if predictive.is_classification:
        probs, labels = metrics.choices(predictive, y)
        happened = _array(torch.nn.functional.one_hot(labels, probs.shape[1])).ravel()
        stated = _array(probs).ravel()
        # Eighths of the range, merged where they hold too few rows to give a frequency.
        ranks = np.searchsorted(np.sort(stated), np.arange(1, 8) / 8)
        edges = [0]
        for rank in ranks[ranks <= len(stated) - _LEAST_IN_BIN]:
            edges += [rank] * int(rank - edges[-1] >= _LEAST_IN_BIN)
        place = np.searchsorted(np.sort(stated)[edges], stated, "right") - 1
        counts = np.bincount(place)
        levels, observed = (
            np.bincount(place, v)[counts > 0] / counts[counts > 0] for v in (stated, happened)
        )
        counts, names = counts[counts > 0], ("Stated probability", "How often it happened")
    else:
        levels = np.linspace(0, 1, 21)
        below = _array(metrics.shares_below(predictive, y, torch.linspace(0, 1, 41).double()))
        observed = below[20:] - below[20::-1]
        counts, names = (
            np.array(len(predictive)),
            ("Stated level of the interval", "How often it held"),
        )
    chance = [stats.binom.ppf(q, counts, levels) / counts for q in (0.025, 0.975)]
    ax.fill_between(levels, *chance, color=GREY, alpha=0.2, linewidth=0, label="Within chance")
    ax.plot(levels, observed, color=BLUE, marker="o", markersize=3.5, label="This model")
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_formatter(ticker.PercentFormatter(1, decimals=0))
    return _finish(ax, *names, legend=True)


def predicted_against_actual(
    predictive: Predictive, y: Any, ax: Axes | None = None, *, level: float = 0.9, output: int = 0
) -> Axes:
    """Each row's prediction and interval against the truth; for classes, a table of counts."""
    ax = _axes(ax)
    if predictive.is_classification:
        return _confusion(predictive, y, ax)
    rows = np.random.default_rng(0).permutation(len(predictive))[:_MOST_POINTS]
    actual, mean, lower, upper = (
        _output(values, output)[rows]
        for values in (predictive.targets(y), predictive.mean, *predictive.interval(level))
    )
    inside = (lower <= actual) & (actual <= upper)
    ends = [min(actual.min(), mean.min()), max(actual.max(), mean.max())]
    ax.plot(ends, ends, color=GREY, linewidth=1, linestyle="--")
    for chosen, colour, name in ((inside, BLUE, "Inside"), (~inside, ORANGE, "Outside")):
        ax.vlines(actual[chosen], lower[chosen], upper[chosen], colour, linewidth=1, alpha=0.25)
        label = f"{name} its {100 * level:g}% interval" if name == "Inside" else name
        ax.plot(actual[chosen], mean[chosen], "o", color=colour, markersize=2.5, label=label)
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
) -> Axes:
    """The average prediction at `X` as `column` varies, with a band for the model's doubt."""
    ax, found = _axes(ax), inspection.effect(model, X, column, level)
    kind = "category" if isinstance(found.column, Category) else found.column.kind
    if isinstance(model, BayesianClassifier):
        moving = np.sort(np.argsort(-np.ptp(found.mean, axis=0))[: len(_SERIES)])
        shown = [1] if len(model.classes_) == 2 else moving.tolist()
        series, name = {k: _short(model.classes_[k], 18) for k in shown}, "Average probability"
    else:
        series, name = {output: ""}, "Average prediction"
    labelled = kind in ("category", "yes or no") or (kind == "number" and len(found.points) == 2)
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
    ticks = ["no", "yes"] if kind == "yes or no" else texts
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
        locator = dates.AutoDateLocator(minticks=3, maxticks=6)
        ax.xaxis.set(major_locator=locator, major_formatter=dates.ConciseDateFormatter(locator))
        return np.asarray(points + dates.date2num(np.datetime64(0, "D")))
    if kind == "time of day":
        ax.set_xticks([0, 6, 12, 18, 24], ["0:00", "6:00", "12:00", "18:00", "24:00"])
        return 24 * points
    _readable(ax.xaxis)
    return points


def _confusion(predictive: Predictive, y: Any, ax: Axes) -> Axes:
    probs, labels = metrics.choices(predictive, y)
    guessed, actual = _array(probs.argmax(1)), _array(labels)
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
