"""The checks of an evaluation. A fault must be beyond chance, and large enough to matter."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from dubiety.analysis.averages import CLAIM, FAULT, Averages
from dubiety.analysis.baselines import BLIND, LATEST, LINEAR, TREES
from dubiety.analysis.cross_validation import MODEL, Evaluation
from dubiety.analysis.report.wording import figure, percent, stated
from dubiety.analysis.scoring import Scored

GOOD, NOTE, CAUTION, BAD = GRADES = "good", "note", "caution", "bad"
_LEVELS, _QUANTILES = (0.5, 0.8, 0.9, 0.98), (0.25, 0.5, 0.75)
# Gaps in a share. Rows in a few groups or periods prove little, so a wide gap needs less proof.
_LOPSIDED, _WIDE_GAP, _GROSS_GAP = 0.08, 0.15, 0.3
# Relative gaps in a loss.
_LEAST_GAIN, _ALIKE, _MUCH = 0.01, 0.05, 0.2
_BIAS = 0.1
_RIVALS = {
    LINEAR: "a linear model",
    TREES: "a boosted-tree model",
    LATEST: "repeating the latest values",
}


@dataclass(frozen=True)
class Finding:
    """`fault` completes a sentence about the model, if the `grade` is a caution or worse."""

    grade: str
    text: str
    fault: str = ""


def check(evaluation: Evaluation, level: float) -> list[Finding]:
    """Whether the model has skill, is unbiased, and knows how sure to be."""
    ours, forecasts = evaluation.scored[MODEL], evaluation.rows.time is not None
    if ours.predictive.is_classification:
        return [_skill(evaluation), *_class_totals(ours), _confidence(ours)]
    totals = [] if ours.is_censored else [_total(evaluation)]
    # Error bars should widen for rows unlike the fitted ones.
    coverage = _coverage(ours, level, extrapolates=evaluation.averages.cluster is not None)
    # Forecasts share the error of one extrapolation, which may well put them all to one side.
    balance = _balance(ours, _GROSS_GAP if forecasts else _LOPSIDED)
    return [_skill(evaluation), *totals, coverage, *balance]


def rivalry(evaluation: Evaluation) -> Iterator[Finding]:
    """How the model does beside each baseline but the constant, by the measure least kind to it."""
    # Two log losses near zero can be far apart as a ratio, and both all but perfect.
    blind, negligible = evaluation.scored[BLIND], 0.0
    if blind.predictive.is_classification:
        negligible = _MUCH / 2 * evaluation.averages.mean(blind.loss)
    for name, rival in _RIVALS.items():
        if name not in evaluation.scored:
            continue
        pairs = zip(
            _losses(evaluation.scored[MODEL]), _losses(evaluation.scored[name]), strict=True
        )
        gaps = []
        for (measure, ours, power), (_, theirs, _) in pairs:
            a, b = (evaluation.averages.mean(loss) ** power for loss in (ours, theirs))
            excess = evaluation.averages.estimate(ours - theirs)
            gaps.append(((a - b) / (max(a, b) or 1), measure, a, b, excess))
        gap, measure, a, b, excess = max(gaps, key=lambda found: found[0])
        if gap <= _ALIKE:
            gap, measure, a, b, excess = gaps[0]
        figures = f"its {measure} is {figure(b)}, against this model's {figure(a)}"
        if abs(gap) <= _ALIKE:
            yield Finding(NOTE, f"{rival.capitalize()} does about as well on this table.")
        elif not (excess if gap > 0 else -excess).exceeds_zero(CLAIM):
            way = "better" if gap > 0 else "worse"
            yield Finding(NOTE, f"{rival.capitalize()} scored {way}, maybe by chance: {figures}.")
        elif gap < 0:
            yield Finding(GOOD, f"It does clearly better than {rival}.")
        elif gap < _MUCH or a - b < negligible:
            yield Finding(NOTE, f"{rival.capitalize()} does better: {figures}.")
        elif evaluation.further and name == TREES:
            cause = "That may come from remembering related rows."
            yield Finding(NOTE, f"{rival.capitalize()} does much better: {figures}. {cause}")
        else:
            text = f"{rival.capitalize()} does much better: {figures}."
            yield Finding(CAUTION, text, f"{rival} does much better")


def falls_short(averages: Averages, hits: np.ndarray, expected: float, matters: float) -> bool:
    """Whether the share of `hits` is below `expected`, by more than `matters` and than chance."""
    if (gap := expected - averages.mean(hits)) <= matters:
        return False
    return averages.chance_of_so_few(hits, expected) < (CLAIM if gap > _WIDE_GAP else FAULT)


def is_biased(evaluation: Evaluation, rows: np.ndarray) -> bool:
    """Whether the mean of `rows` is off by a tenth of the target's spread, or of their amount."""
    ours, blind = evaluation.scored[MODEL], evaluation.scored[BLIND]
    # Rows that happen to lack a rare large value understate the error, so the spread that was
    # predicted counts too. It is capped, so that a wild spread cannot excuse a wild mean.
    own, plain = (each.predictive.std.numpy().reshape(-1) for each in (ours, blind))
    spread = min(own, 2 * plain, key=lambda std: math.hypot(*std[rows]))
    averages, actual = ours.averages, ours.actual
    bias = averages[rows].estimate((ours.predicted - actual)[rows], spread[rows])
    size = math.sqrt(averages.mean(np.square(actual - averages.mean(actual))))
    if actual.min() >= 0:
        size = min(size, averages[rows].mean(actual[rows]))
    matters = _BIAS * size
    if evaluation.rows.time is not None:  # forecasts may all be off by the doubt that they state
        matters = max(matters, float(np.median(ours.predictive.epistemic_std.numpy()[rows])))
    return abs(bias.mean) > matters and abs(bias).exceeds_zero(FAULT)


def is_miscounted(ours: Scored, k: int) -> bool:
    """Whether the expected share of class `k` is off by a fifth."""
    probs, labels, averages = ours.choices
    chance, happened = probs[:, k], (labels == k).astype(float)
    bias = averages.estimate(chance - happened, np.sqrt(chance * (1 - chance).clip(min=0)))
    share = averages.mean(happened)
    matters = abs(bias.mean) > max(2 * _BIAS * min(share, 1 - share), 1 / len(labels))
    return matters and abs(bias).exceeds_zero(FAULT / (probs.shape[1] - 1))


def tolerance(share: float) -> float:
    """The least gap that matters: 5 points at 50%, 3 at 90%, and 1.4 at 98%."""
    return 0.1 * math.sqrt(share * (1 - share))


def _losses(scored: Scored) -> list[tuple[str, np.ndarray, float]]:
    """Names, each row's loss, and the power that their mean is shown to."""
    if scored.predictive.is_classification or scored.is_censored:
        return [("log loss", scored.loss, 1)]
    return [("CRPS", scored.loss, 1), ("RMSE", scored.squared_error, 0.5)]


def _skill(evaluation: Evaluation) -> Finding:
    ours, blind, mean = evaluation.scored[MODEL], evaluation.scored[BLIND], evaluation.averages.mean
    lead = evaluation.lead(BLIND)
    gain = lead.mean / (mean(blind.loss) or 1)
    losses = (
        f"{_losses(ours)[0][0]} is {figure(mean(ours.loss))}, against {figure(mean(blind.loss))}"
    )
    if ours.predictive.is_classification:
        text = (
            f"It names the right class in {percent(ours.accuracy)} of unseen rows; always naming "
            f"the commonest class gets {percent(blind.accuracy)}. Its {losses}."
        )
    elif ours.is_censored:
        text = f"On unseen rows, allowing for censoring, its {losses} for a guess without inputs."
    else:
        text = (
            f"Its typical error on unseen rows is {figure(ours.rmse)}; always guessing the "
            f"average is off by {figure(blind.rmse)}. Its {losses}."
        )
        # A few wild predictions make the standard error as large as the gap, so one this large
        # needs no test.
        excess = evaluation.averages.estimate(ours.squared_error - blind.squared_error)
        allowed = _LEAST_GAIN if excess.exceeds_zero(CLAIM) else _ALIKE
        if ours.rmse > (1 + allowed) * blind.rmse:
            return Finding(BAD, text, "its predictions are further off than a constant's")
    if gain > _LEAST_GAIN and lead.exceeds_zero(CLAIM):
        # Any model of a series that wanders beats its old average, by staying near its last value.
        if LATEST in evaluation.scored and not evaluation.lead(LATEST).exceeds_zero(CLAIM):
            latest = figure(mean(evaluation.scored[LATEST].loss))
            text += f" But repeating the latest values scores {latest}."
            return Finding(CAUTION, text, "it shows no gain over repeating the latest values")
        return Finding(GOOD, text) if gain > _ALIKE else Finding(NOTE, f"{text} The gain is small.")
    remedy = "It may need more rows, or more telling columns."
    if gain > _LEAST_GAIN:
        text += " That gap could be chance."
    return Finding(BAD, f"{text} {remedy}", "it shows no gain over guessing")


def _total(evaluation: Evaluation) -> Finding:
    ours, averages = evaluation.scored[MODEL], evaluation.averages
    predicted, actual = averages.mean(ours.predicted), averages.mean(ours.actual)
    text = f"Its predictions average {figure(predicted)}, and the true values {figure(actual)}"
    if is_biased(evaluation, np.arange(len(ours.actual))):
        way = "high" if predicted > actual else "low"
        return Finding(BAD, f"{text}, so totals will be too {way}.", f"it is biased {way}")
    if ours.actual.min() >= 0 and abs(predicted - actual) > _BIAS * actual:
        return Finding(NOTE, f"{text}, a gap that could be chance.")
    return Finding(GOOD, f"{text}: no sign of a bias that matters.")


def _coverage(ours: Scored, level: float, extrapolates: bool) -> Finding:
    averages, levels = ours.averages, dict.fromkeys([level, *_LEVELS])
    hits = {each: ours.held(each) for each in levels}
    held = {each: averages.mean(hits[each]) for each in levels}
    text = f"Its {stated(level)} intervals held the true value for {percent(held[level])} of them"
    if ours.has_masses:
        text += " (a value on an end counts in part)"

    def named(found: list[float]) -> str:
        if level in found:
            return text
        worst = max(found, key=lambda each: abs(held[each] - each) / tolerance(each))
        return f"{text}, but its {stated(worst)} intervals for {percent(held[worst])}"

    if short := [q for q in levels if falls_short(averages, hits[q], q, tolerance(q))]:
        gross = max(each - held[each] for each in short) > _GROSS_GAP
        text = f"{named(short)}, which is too few."
        if not extrapolates and not ours.is_censored:
            text += " Calibrating on held-out rows (predict --calibrate) widens them to fit."
        return Finding(BAD if gross else CAUTION, text, "its error bars are too confident")
    if wide := [q for q in levels if falls_short(averages, 1 - hits[q], 1 - q, tolerance(q))]:
        text = f"{named(wide)}, so they are wider than they need be."
        if not extrapolates and max(held[each] - each for each in wide) > _WIDE_GAP:
            return Finding(CAUTION, text, "its error bars are too wide")
        return Finding(NOTE, text)
    others = f"{stated(min(levels))} to {stated(max(levels))}"
    return Finding(GOOD, f"{text}, and levels from {others} are in line with what they claim.")


def _balance(ours: Scored, least: float) -> Iterator[Finding]:
    """Central intervals can hold while the misses all fall on one side."""
    averages, gaps = ours.averages, {}
    for q in _QUANTILES:
        below = ours.below(q)
        matters = least if q == 0.5 else max(least, _WIDE_GAP)
        if falls_short(averages, below, q, matters) or falls_short(
            averages, 1 - below, 1 - q, matters
        ):
            gaps[q] = averages.mean(below) - q
    if gaps:
        q = max(gaps, key=lambda q: abs(gaps[q]))
        text = f"{percent(q + gaps[q])} of the true values fell below its {stated(q)} quantile."
        grade = BAD if abs(gaps[q]) > _GROSS_GAP else CAUTION
        yield Finding(grade, text, "its predicted distributions are off centre")


def _class_totals(ours: Scored) -> Iterator[Finding]:
    probs, labels, averages = ours.choices
    if wrong := [k for k in range(probs.shape[1]) if is_miscounted(ours, k)]:
        k = min(wrong, key=lambda k: np.count_nonzero(labels == k))
        name = ours.predictive.classes[k] if ours.predictive.classes else k
        predicted, actual = (percent(averages.mean(v)) for v in (probs[:, k], labels == k))
        text = f"It expects {predicted} of rows to be {name!r}, and {actual} were."
        yield Finding(BAD, text, "it is biased")


def _confidence(ours: Scored) -> Finding:
    """Overall, and then in the least and most sure thirds, whose faults could cancel."""
    sure, right, averages = ours.confidence, ours.right, ours.choices[2]
    text = f"On average it was {percent(averages.mean(sure))} sure of its answer"
    thirds = np.array_split(sure.argsort(kind="stable"), 3)
    modest = None
    for rows in (np.arange(len(sure)), *filter(len, thirds)):
        part = averages[rows]
        claimed, earned = part.mean(sure[rows]), part.mean(right[rows])
        told = f"{text}, and right {percent(earned)} of the time"
        if len(rows) < len(sure):
            told = (
                f"Where it was {percent(claimed)} sure, it was right {percent(earned)} of the time"
            )
        matters = max(tolerance(min(claimed, 1)), 0.01)
        if falls_short(part, right[rows], claimed, matters):
            remedy = "Calibrating on held-out rows (predict --calibrate) gives sets that do hold."
            grade = BAD if claimed - earned > _GROSS_GAP else CAUTION
            return Finding(grade, f"{told}. {remedy}", "its probabilities are too confident")
        if not modest and falls_short(part, 1 - right[rows], 1 - claimed, matters):
            modest = Finding(NOTE, f"{told}, so it is more modest than it need be.")
    return modest or Finding(GOOD, f"{text}, in line with how often it was right.")
