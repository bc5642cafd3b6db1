"""The report's figures and tables, poured into `page.html`."""

import base64
import io
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from importlib import metadata, resources
from typing import Any

import jinja2
import matplotlib.style
import pandas as pd
from matplotlib.figure import Figure

from dubiety.analysis import inspection, plots
from dubiety.analysis.cross_validation import BLIND, MODEL, Evaluation
from dubiety.analysis.report.verdict import Scores, Verdict, diagnostics_of, figure, percent
from dubiety.estimators import BayesianEstimator

_EFFECTS = 7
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
    "brier_score": ("Brier score", "lower is better"),
    "coverage": ("Inside the interval", "should match its level"),
    "width": ("Width of the interval", "lower is better, if it holds"),
    "calibration_error": ("Calibration error", "lower is better"),
}
_SHARES = ("accuracy", "coverage", "calibration_error")


@dataclass(frozen=True)
class Report:
    """The `evaluation` of `model`, and what the model makes of the rows `X` from `source`."""

    evaluation: Evaluation
    model: BayesianEstimator
    X: pd.DataFrame
    target: str
    source: str
    notes: list[str]
    level: float = 0.9

    @cached_property
    def scores(self) -> Scores:
        return self.evaluation.scores(self.level)

    @cached_property
    def verdict(self) -> Verdict:
        return Verdict.of(self.evaluation, self.model, self.scores, self.level)

    def html(self) -> str:
        predictive, y = self.evaluation.predictions[MODEL], self.evaluation.y
        relevance = inspection.relevance(self.model, self.X)
        drawings: dict[str, Callable[..., Any]] = {
            "calibration": partial(plots.calibration, predictive, y),
            "actual": partial(plots.predicted_against_actual, predictive, y, level=self.level),
            "split": partial(plots.uncertainty_split, predictive),
            "relevance": partial(plots.relevance, relevance),
        }
        effects = {
            name: _picture(
                partial(plots.effect, self.model, self.X, name, level=self.level),
                _SMALL if i else _LARGE,
            )
            for i, name in enumerate(list(relevance)[:_EFFECTS])
        }
        environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
        template = resources.files(__package__).joinpath("page.html").read_text("utf-8")
        return environment.from_string(template).render(
            report=self,
            classes=predictive.is_classification,
            level=f"{100 * self.level:g}%",
            tiles=self._tiles(),
            doubt=self._doubt(),
            pictures={name: _picture(draw, _LARGE) for name, draw in drawings.items()},
            effects=effects,
            scores=self._table(),
            health=self._health(),
            remarks=self.model.fitted_.target.get("remarks", []),
            version=metadata.version("dubiety"),
        )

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
        level = f"{100 * self.level:g}%"
        return [
            ("Typical error", figure(ours["rmse"]), f"{figure(blind['rmse'])} by guessing"),
            ("Intervals that held", percent(ours["coverage"]), f"they claim {level}"),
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
            (
                *labels,
                [
                    f"{s[name]:.1%}" if name in _SHARES else figure(s[name])
                    for s in self.scores.values()
                ],
            )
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


def _picture(draw: Callable[..., Any], size: tuple[float, float]) -> str:
    """A drawing, as the address of an image. An SVG shown as an image can run no script."""
    buffer = io.BytesIO()
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the browser has its own fonts
        canvas = Figure(figsize=size, layout="constrained")
        draw(ax=canvas.subplots())
        canvas.savefig(buffer, format="svg", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()
