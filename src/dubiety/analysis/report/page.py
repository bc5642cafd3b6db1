"""The report's figures and tables, poured into `page.html`."""

import base64
import io
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from importlib import metadata, resources
from typing import Any

import jinja2
import matplotlib.style
import numpy as np
from matplotlib.figure import Figure

from dubiety.analysis import inspection, plots
from dubiety.analysis.baselines import BLIND
from dubiety.analysis.cross_validation import MODEL, Evaluation
from dubiety.analysis.observed import Observed
from dubiety.analysis.report import breakdown
from dubiety.analysis.report.verdict import Verdict, diagnostics_of
from dubiety.analysis.report.wording import figure, percent, stated
from dubiety.estimators import BayesianEstimator

_EFFECTS = 7
# A class is rare below this share of the rows, and has curves from this many.
_RARE, _LEAST_RARE_ROWS = 0.25, 5
_LARGE, _LOW, _SMALL = (4.2, 3.3), (4.2, 2.3), (3.4, 2.7)  # inches
# Text stays text in the SVG, so that the browser finds a font for any script.
_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "dubiety",
    "font.sans-serif": ["Segoe UI", "Helvetica Neue", "Arial", "Liberation Sans", "DejaVu Sans"],
    "font.size": 10.5,
    "axes.labelcolor": "#465061",
    "xtick.color": "#465061",
    "ytick.color": "#465061",
}
_SCORES = {
    "rmse": ("Typical error (RMSE)", "lower is better"),
    "accuracy": ("Right class", "higher is better"),
    "log_likelihood": ("Log-likelihood", "higher is better"),
    "crps": ("Error with its spread (CRPS)", "lower is better"),
    "binned_log_loss": ("Log loss, allowing for censoring", "lower is better"),
    "brier_score": ("Brier score", "lower is better"),
    "coverage": ("Inside the interval", "should match its level"),
    "width": ("Width of the interval", "lower is better, if it holds"),
    "calibration_error": ("Calibration error", "lower is better"),
}
_SHARES = ("accuracy", "coverage", "calibration_error")


@dataclass(frozen=True)
class Report:
    """The `evaluation` of `model`, and what the model makes of the `rows` from `source`."""

    evaluation: Evaluation
    model: BayesianEstimator
    rows: Observed
    target: str
    source: str
    notes: list[str]
    level: float = 0.9

    @cached_property
    def scores(self) -> dict[str, dict[str, float]]:
        return self.evaluation.scores(self.level)

    @cached_property
    def verdict(self) -> Verdict:
        return Verdict.of(self.evaluation, self.model, self.level)

    def html(self) -> str:
        X, weight = self.rows.X, self.rows.weights * self.rows.exposures
        relevance = inspection.relevance(self.model, X)
        drawings = self._drawings() | {"relevance": partial(plots.relevance, relevance)}
        effect = partial(plots.effect, self.model, X, level=self.level, sample_weight=weight)
        effects = {
            name: _picture(partial(effect, name), _SMALL if i else _LARGE)
            for i, name in enumerate(list(relevance)[:_EFFECTS])
        }
        environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
        template = resources.files(__package__).joinpath("page.html").read_text("utf-8")
        return environment.from_string(template).render(
            report=self,
            classes=self.evaluation.predictions[MODEL].is_classification,
            level=stated(self.level),
            totals=breakdown.totals(self.evaluation),
            subgroups=breakdown.subgroups(self.evaluation, list(relevance), self.level),
            tiles=self._tiles(),
            doubt=self._doubt(),
            pictures={name: _picture(draw, _LARGE) for name, draw in drawings.items()},
            effects=effects,
            scores=self._table(),
            incomparable=math.isnan(self.scores[BLIND]["log_likelihood"]),
            health=self._health(),
            remarks=self.model.fitted_.remarks,
            version=metadata.version("dubiety"),
        )

    def _drawings(self) -> dict[str, Callable[..., Any]]:
        scored, rows = self.evaluation.scored[MODEL], self.evaluation.rows
        predictive, censored = scored.predictive, rows.censored
        weighted: dict[str, Any] = {
            "predictive": predictive,
            "y": rows.y,
            "sample_weight": rows.weight,
        }
        found: dict[str, Callable[..., Any]] = {
            "calibration": partial(plots.calibration, **weighted, censored=censored),
            "actual": partial(
                plots.predicted_against_actual,
                predictive,
                rows.y,
                level=self.level,
                censored=censored,
            ),
            "split": partial(plots.uncertainty_split, predictive),
        }
        if predictive.classes:
            _, labels, averages = scored.choices
            shares = np.bincount(labels, averages.shares)
            shares[np.bincount(labels) < _LEAST_RARE_ROWS] = 1
            if shares.min() < _RARE:
                label = predictive.classes[int(shares.argmin())]
                found["roc"] = partial(plots.roc, **weighted, label=label)
                found["precision"] = partial(plots.precision_recall, **weighted, label=label)
        return found

    def _tiles(self) -> list[tuple[str, str, str]]:
        ours, blind = self.scores[MODEL], self.scores[BLIND]
        checked = ("Rows checked", f"{len(self.evaluation.y):,}", "each unseen when predicted")
        if "accuracy" in ours:
            sure = float(self.evaluation.predictions[MODEL].probs.amax(1).mean())
            return [
                (
                    "Right class",
                    percent(ours["accuracy"]),
                    f"{percent(blind['accuracy'])} by guessing",
                ),
                ("Average confidence", percent(sure), "should match how often it is right"),
                ("Calibration error", f"{ours['calibration_error']:.1%}", "0% is perfect"),
                checked,
            ]
        name, error = (
            ("Typical error", "rmse") if "rmse" in ours else ("Log loss", "binned_log_loss")
        )
        return [
            (name, figure(ours[error]), f"{figure(blind[error])} by guessing"),
            ("Intervals that held", percent(ours["coverage"]), f"they claim {stated(self.level)}"),
            ("Interval width", figure(ours["width"]), f"{figure(blind['width'])} by guessing"),
            checked,
        ]

    def _doubt(self) -> str:
        """The share of the uncertainty that more rows could remove."""
        p = self.evaluation.predictions[MODEL]
        if p.is_classification:
            return percent(float(p.mutual_information.sum() / p.entropy.sum().clamp(min=1e-300)))
        return percent(float((p.epistemic_std / p.std).square().mean()))

    def _table(self) -> list[tuple[str, str, list[str]]]:
        return [
            (*labels, [_cell(name, scores[name]) for scores in self.scores.values()])
            for name, labels in _SCORES.items()
            if name in self.scores[MODEL]
        ]

    def _health(self) -> dict[str, Any] | None:
        if (found := diagnostics_of(self.model)) is None:
            return None
        figures = {"Chains": f"{len(found.divergent)}"}
        if found.local:
            figures["Change with another seed"] = f"{found.instability:.2f} of an error bar"
        else:
            figures["Largest R-hat"] = f"{max(found.rhat.values()):.3f}"
            figures["Fewest effective draws"] = f"{min(found.ess.values()):,.0f}"
        figures["Moves that diverged"] = f"{float(found.divergent.mean()):.1%}"
        if found.acceptance is not None:
            figures["Moves accepted"] = percent(float(found.acceptance.mean()))
        picture = _picture(partial(plots.traces, found), _LOW)
        return {"problems": found.problems, "figures": figures, "picture": picture}


def _cell(name: str, value: float) -> str:
    if math.isnan(value):
        return "\N{EN DASH}"
    return f"{value:.1%}" if name in _SHARES else figure(value)


def _picture(draw: Callable[..., Any], size: tuple[float, float]) -> str:
    """A drawing, as the address of an image. An SVG shown as an image can run no script."""
    buffer = io.BytesIO()
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser has its own fonts
        canvas = Figure(figsize=size, layout="constrained")
        draw(ax=canvas.subplots())
        canvas.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()
