"""Whether to trust a model, in plain words."""

import math
from dataclasses import dataclass

from dubiety.analysis import metrics
from dubiety.analysis.cross_validation import BLIND, LINEAR, MODEL, Evaluation
from dubiety.estimators import BayesianEstimator
from dubiety.sampling.diagnostics import Diagnostics

Scores = dict[str, dict[str, float]]
GOOD, NOTE, CAUTION, BAD = "good", "note", "caution", "bad"
# A gap counts if it is beyond chance, and also large enough to matter.
_STANDARD_ERRORS, _MATTERS = 2.0, 0.03
_FEW_ROWS = 50


@dataclass(frozen=True)
class Finding:
    grade: str
    text: str


@dataclass(frozen=True)
class Verdict:
    """The worst `grade` among the `findings`, and a sentence for it."""

    grade: str
    headline: str
    findings: list[Finding]

    @classmethod
    def of(
        cls, evaluation: Evaluation, model: BayesianEstimator, scores: Scores, level: float
    ) -> "Verdict":
        classes = evaluation.predictions[MODEL].is_classification
        skill = _skill(evaluation, scores)
        honesty = (
            _confidence(evaluation, scores) if classes else _coverage(evaluation, scores, level)
        )
        findings = [skill, honesty, *_caveats(evaluation, model, scores)]
        claims = "probabilities" if classes else "error bars"
        if skill.grade == BAD:
            grade, headline = BAD, "Do not rely on this model: it shows no gain over guessing."
        elif honesty.grade == CAUTION:
            grade, headline = CAUTION, f"Use with care: the model's {claims} are too confident."
        elif any(finding.grade == CAUTION for finding in findings):
            grade, headline = CAUTION, "Use with care: the model is useful, with a reservation."
        else:
            grade, headline = GOOD, f"The model is useful, and its {claims} held up on unseen rows."
        return cls(grade, headline, findings)


def figure(value: float) -> str:
    """About three significant digits, as a person would write them."""
    if not math.isfinite(value) or not 1e-4 <= abs(value) < 1e12:
        return f"{value:.3g}"
    digits = 2 - math.floor(math.log10(abs(value)))
    return f"{round(value, digits):,.{max(0, digits)}f}"


def percent(share: float) -> str:
    """A whole percentage, with a decimal where rounding would claim all or nothing."""
    return f"{share:.1%}" if 0.99 < share < 1 or 0 < share < 0.01 else f"{share:.0%}"


def diagnostics_of(model: BayesianEstimator) -> Diagnostics | None:
    """A sampler's diagnostics; `None` for any other method."""
    found = model.posterior_.results.get("diagnostics")
    return found if isinstance(found, Diagnostics) else None


def _skill(evaluation: Evaluation, scores: Scores) -> Finding:
    ours, blind = scores[MODEL], scores[BLIND]
    lead, error = evaluation.lead(BLIND)
    if "accuracy" in ours:
        gain = True  # a rare class can be told apart without ever being the likeliest
        text = (
            f"It names the right class in {percent(ours['accuracy'])} of unseen rows; always "
            f"naming the commonest class gets {percent(blind['accuracy'])}."
        )
    else:
        gain = ours["crps"] < 0.97 * blind["crps"]
        text = (
            f"Its typical error on unseen rows is {figure(ours['rmse'])}; always guessing the "
            f"average is off by {figure(blind['rmse'])}."
        )
    if gain and (lead > _STANDARD_ERRORS * error or lead == math.inf):
        return Finding(GOOD, text)
    return Finding(BAD, f"{text} It may need more rows, or more telling columns.")


def _coverage(evaluation: Evaluation, scores: Scores, level: float) -> Finding:
    held = scores[MODEL]["coverage"]
    text = f"Its {100 * level:g}% intervals held the true value for {percent(held)} of them"
    slack = _slack(level * (1 - level), len(evaluation.y), min(_MATTERS, (1 - level) / 3))
    if held < level - slack:
        remedy = "Calibrating on held-out rows (predict --calibrate) widens them to fit."
        return Finding(CAUTION, f"{text}, which is too few. {remedy}")
    if held > level + slack:
        return Finding(NOTE, f"{text}, so they are wider than they need be.")
    return Finding(GOOD, f"{text}, in line with what they claim.")


def _confidence(evaluation: Evaluation, scores: Scores) -> Finding:
    stated = metrics.choices(evaluation.predictions[MODEL], evaluation.y)[0].amax(1)
    sure, right = float(stated.mean()), scores[MODEL]["accuracy"]
    text = f"On average it was {percent(sure)} sure of its answer"
    slack = _slack(float((stated * (1 - stated)).mean()), len(stated), _MATTERS)
    if sure > right + slack:
        remedy = "Calibrating on held-out rows (predict --calibrate) gives sets that do hold."
        return Finding(CAUTION, f"{text}, which is more than it earned. {remedy}")
    if sure < right - slack:
        return Finding(NOTE, f"{text}, so it is more modest than it need be.")
    return Finding(GOOD, f"{text}, in line with how often it was right.")


def _slack(variance: float, rows: int, least: float) -> float:
    return max(least, _STANDARD_ERRORS * math.sqrt(variance / rows))


def _caveats(evaluation: Evaluation, model: BayesianEstimator, scores: Scores) -> list[Finding]:
    found = []
    if LINEAR in scores:
        lead, error = evaluation.lead(LINEAR)
        clear = max(_STANDARD_ERRORS * error, _MATTERS)
        if lead > clear:
            found.append(Finding(GOOD, "It does clearly better than a linear model."))
        else:
            how = "better" if lead < -clear else "about as well"
            found.append(Finding(NOTE, f"A plain linear model does {how} on this table."))
    if (diagnostics := diagnostics_of(model)) and diagnostics.problems:
        found.append(Finding(CAUTION, " ".join(["The fit did not settle.", *diagnostics.problems])))
    if len(evaluation.y) < _FEW_ROWS:
        found.append(
            Finding(CAUTION, f"With {len(evaluation.y)} rows to check on, all this is rough.")
        )
    if scores[MODEL].get("rmse", math.inf) < 0.02 * scores[BLIND].get("rmse", 0):
        found.append(
            Finding(NOTE, "It is nearly perfect. Check that no column gives the answer away.")
        )
    if any(getattr(column, "kind", "") == "date" for column in model.encoder_.columns):
        text = "The table has dates. Forecasts of later dates may be worse than these scores."
        found.append(Finding(NOTE, text))
    return found
