"""Whether to trust a model, and for which rows, in plain words."""

from collections.abc import Iterator
from dataclasses import dataclass

from dubiety.analysis.averages import FEW_CLUSTERS
from dubiety.analysis.baselines import BLIND
from dubiety.analysis.cross_validation import MODEL, Evaluation
from dubiety.analysis.dependence import Dependence
from dubiety.analysis.report import checks
from dubiety.analysis.report.checks import BAD, CAUTION, GOOD, GRADES, NOTE, Finding
from dubiety.estimators import BayesianEstimator
from dubiety.sampling.diagnostics import Diagnostics

_FEW_ROWS = 50
_OPENINGS = {BAD: "Do not rely on this model", CAUTION: "Use with care"}


@dataclass(frozen=True)
class Verdict:
    """A `grade`, a sentence for it, and the `findings` behind it."""

    grade: str
    headline: str
    findings: list[Finding]

    @classmethod
    def of(cls, evaluation: Evaluation, model: BayesianEstimator, level: float = 0.9) -> "Verdict":
        own, scope = checks.check(evaluation, level), _scope(evaluation)
        further = {found: _further(found, on, level) for found, on in evaluation.further.items()}
        caveats = [*checks.rivalry(evaluation), *_caveats(evaluation, model)]
        findings = [*own, *further.values(), *caveats]
        where = "" if scope is None else f" for {scope}"
        worst = _worst(own)
        if worst.grade == BAD:
            return cls(BAD, f"{_OPENINGS[BAD]}{where}: {worst.fault}.", findings)
        if failed := {found: on for found, on in further.items() if on.grade in _OPENINGS}:
            # A fault on other rows than those asked for limits the model, and does not fail it.
            found, on = max(failed.items(), key=lambda pair: GRADES.index(pair[1].grade))
            known = " and ".join(each.seen for each in failed)
            limit = f"Use only for {scope or 'rows'} {known}."
            headline = f"{limit} For {found.unseen}, {on.fault}. See {found.option}."
            return cls(CAUTION, headline, findings)
        if (worst := _worst(findings)).grade == CAUTION:
            return cls(CAUTION, f"{_OPENINGS[CAUTION]}{where}: {worst.fault}.", findings)
        claims = (
            "probabilities" if evaluation.predictions[MODEL].is_classification else "error bars"
        )
        passed = [found.unseen for found, on in further.items() if on.grade == GOOD]
        rows = scope or "unseen rows"
        if passed:
            rows = " and on ".join([*passed, scope or "rows held out at random"])
        return cls(GOOD, f"The model is useful, and its {claims} held up on {rows}.", findings)


def diagnostics_of(model: BayesianEstimator) -> Diagnostics | None:
    """A sampler's diagnostics; `None` for any other method."""
    found = model.posterior_.results.get("diagnostics")
    return found if isinstance(found, Diagnostics) else None


def _worst(findings: list[Finding]) -> Finding:
    return max(findings, key=lambda finding: GRADES.index(finding.grade))


def _scope(evaluation: Evaluation) -> str | None:
    """The rows that the evaluation speaks for, unless they were held out at random."""
    if not evaluation.is_split:
        return None
    if evaluation.rows.time is None:
        return None if evaluation.rows.group is None else "new groups"
    return "later dates" if evaluation.rows.group is None else "new groups at later dates"


def _further(found: Dependence, evaluation: Evaluation | str, level: float) -> Finding:
    if isinstance(evaluation, str):
        text = f"{found.sign} These scores may not hold for {found.unseen}. {evaluation}"
        return Finding(NOTE, f"{text} See {found.option}.")
    findings = checks.check(evaluation, level)
    opening = f"{found.sign} So it was also scored on {evaluation.how}"
    if (worst := _worst(findings)).grade not in _OPENINGS:
        return Finding(GOOD, f"{opening}, and passed. {findings[0].text}")
    details = " ".join(finding.text for finding in findings if finding.grade in _OPENINGS)
    return Finding(worst.grade, f"{opening}. {details}", worst.fault)


def _caveats(evaluation: Evaluation, model: BayesianEstimator) -> Iterator[Finding]:
    if (diagnostics := diagnostics_of(model)) and diagnostics.problems:
        text = " ".join(["The fit did not settle.", *diagnostics.problems])
        yield Finding(CAUTION, text, "the fit did not settle")
    rows, averages = len(evaluation.y), evaluation.averages
    few = "it was checked on too little to be sure"
    if round(averages.effective_rows) < _FEW_ROWS:
        counted = f"{rows} rows"
        if rows >= _FEW_ROWS:
            counted = f"weights that leave the worth of {averages.effective_rows:.0f} rows"
        yield Finding(CAUTION, f"With {counted} to check on, all this is rough.", few)
    elif averages.cluster is not None and (count := len(set(averages.cluster))) < FEW_CLUSTERS:
        units = "time(s)" if evaluation.rows.group is None else "group(s)"
        yield Finding(CAUTION, f"With {count} {units} to check on, all this is rough.", few)
    ours, blind = (averages.mean(evaluation.scored[name].loss) for name in (MODEL, BLIND))
    if ours < 0.02 * blind:
        yield Finding(NOTE, "It is nearly perfect. Check that no column gives the answer away.")
