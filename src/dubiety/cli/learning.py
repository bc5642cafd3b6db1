"""The commands that take a table with targets: `fit`, `evaluate`, `report` and `compare`."""

from dataclasses import asdict, dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

import pandas as pd

from dubiety.analysis import comparison, cross_validation, dependence
from dubiety.analysis.cross_validation import Evaluation
from dubiety.analysis.observed import Observed
from dubiety.analysis.report.verdict import Verdict
from dubiety.cli import inputs, output
from dubiety.cli.inputs import Labelled
from dubiety.errors import InputError, require_level
from dubiety.estimators import BayesianEstimator
from dubiety.runtime.files import replacing
from dubiety.tables import cells

# What `compare` tries if it is not told: methods and hidden layers. The last is a linear model.
_RIVALS = [("mclmc", ""), ("ensemble", ""), ("laplace", ""), ("laplace", "none")]
_DEFAULTS = {
    "task": "auto",
    "method": "auto",
    "effort": "default",
    "hidden": None,
    "ignore": None,
    "category": None,
    "number": None,
    "likelihood": None,
}


def fit(table: Path, path: Path, checkpoint: Path | None, shared: dict[str, Any]) -> None:
    output.check(path, table)
    if checkpoint and checkpoint.resolve() == path.resolve():
        raise InputError("--checkpoint needs a file of its own, apart from the model.")
    data = inputs.for_fitting(table, shared)
    rows = _rows(data)
    model = rows.fit(inputs.new_model(data, shared), checkpoint=checkpoint)
    model.save(path)
    if checkpoint:
        checkpoint.unlink()
    if shared.get("json"):
        described = {"columns": model.encoder_.describe(), "fit": model.posterior_.notes}
        output.show_json(_facts(data) | {"model": str(path)} | described)
        return
    done = f"Fitted a {data.task} of {data.target!r} to {len(rows):,} rows, and wrote {path}."
    output.remark(model.summary(), "", *data.notes, done)


def evaluate(
    files: list[Path], folds: int | None, test: Path | None, level: float, shared: dict[str, Any]
) -> None:
    require_level(level, "--level")
    study = _Study.of(files, folds, test, shared)
    scores = study.evaluation.scores(level)
    verdict = Verdict.of(study.evaluation, study.model, level)
    if shared.get("json"):
        scored = {"scored_on": study.evaluation.how, "level": level, "scores": scores}
        output.show_json(_facts(study.data) | scored | _judged(study, verdict, level))
        return
    output.remark(*study.data.notes)
    output.show(
        f"Scores for {study.data.target!r} on {study.evaluation.how}\n",
        output.grid(scores),
        f"\n{verdict.headline}",
        *(f"- {finding.text}" for finding in verdict.findings),
    )


def report(
    files: list[Path],
    path: Path,
    folds: int | None,
    test: Path | None,
    level: float,
    shared: dict[str, Any],
) -> None:
    from dubiety.analysis.report.page import Report  # Matplotlib is slow to import

    output.check(path, *files, test)
    require_level(level, "--level")
    study = _Study.of(files, folds, test, shared)
    data = study.data
    made = Report(
        study.evaluation, study.model, _rows(data), data.target, files[-1].name, data.notes, level
    )
    page = made.html()
    with replacing(path) as draft:
        draft.write_text(page, "utf-8")
    if shared.get("json"):
        results = {"report": str(path), "scores": made.scores}
        output.show_json(_facts(data) | results | _judged(study, made.verdict, level))
    else:
        output.remark(*data.notes, made.verdict.headline, f"Wrote {path}.")


def compare(table: Path, methods: list[str], sizes: list[str], shared: dict[str, Any]) -> None:
    data = inputs.for_fitting(table, shared)
    pairs = list(product(methods or ["laplace"], sizes or [""])) if methods or sizes else _RIVALS
    models = {
        f"{method}/{hidden}" if hidden else method: inputs.new_model(
            data, shared | {"method": method, "hidden": hidden}
        )
        for method, hidden in pairs
    }
    rows = _rows(data)
    found = comparison.compare(models, rows, seed=shared.get("seed", 0))
    remarks = found.notes + [
        f"{each.sign} The ranking may not hold for {each.unseen}; give {each.option}."
        for each in dependence.notice(
            rows, data.task == "classification", _unused(table, data, shared)
        )
    ]
    figures = found.table.dropna(axis=1, how="all").astype(float).to_dict("index")
    if shared.get("json"):
        results = {"best": found.best, "candidates": figures, "remarks": remarks}
        output.show_json(_facts(data) | results)
    else:
        output.remark(*data.notes)
        output.show(output.grid(figures), f"\nBest on held-out rows: {found.best}.", *remarks)


@dataclass(frozen=True)
class _Study:
    """A model, and an honest evaluation of it."""

    data: Labelled
    model: BayesianEstimator
    evaluation: Evaluation

    @classmethod
    def of(
        cls, files: list[Path], folds: int | None, test: Path | None, shared: dict[str, Any]
    ) -> "_Study":
        if len(files) > 2 or (test and (len(files) == 2 or folds is not None)):
            raise InputError("Give MODEL TABLE, or TABLE --target COLUMN with --folds or --test.")
        if len(files) == 2:
            return cls._of_model(inputs.load_model(files[0], shared), files[1], folds, shared)
        data = inputs.for_fitting(files[0], shared)
        model, rows, seed = inputs.new_model(data, shared), _rows(data), shared.get("seed", 0)
        if test is None:
            found = cross_validation.cross_validate(
                model, data.X, data.y, folds, seed, **data.roles
            )
        else:
            new = inputs.for_model(test, rows.fit(model), shared)
            if inputs.seen_share(model, new.X) > inputs.SEEN:
                raise InputError(
                    f"{test} repeats rows of {files[0]}. Leave out --test to use folds."
                )
            data.notes.extend(f"{test.name}: {note}" for note in new.notes)
            found = cross_validation.score_on(model, _rows_for(model, new, test), rows, seed)
        unused = _unused(files[0], data, shared)
        found = cross_validation.with_further_splits(found, rows, unused, folds, seed)
        return cls(data, found.model, found)

    @classmethod
    def _of_model(
        cls, model: BayesianEstimator, table: Path, folds: int | None, shared: dict[str, Any]
    ) -> "_Study":
        if changed := [
            name for name, usual in _DEFAULTS.items() if (shared.get(name) or usual) != usual
        ]:
            raise InputError(
                f"--{changed[0]} is fixed by the model. To change it, give only a table."
            )
        data = inputs.for_model(table, model, shared)
        rows, seed = _rows_for(model, data, table), shared.get("seed", 0)
        seen, unused = inputs.seen_share(model, data.X), _unused(table, data, shared, model)
        if seen <= inputs.SEEN and folds is None:
            if seen > 0.02:
                data.notes.append(f"About {seen:.0%} of the rows match ones that were fitted.")
            found = cross_validation.score_on(model, rows)
            why = (
                "A saved model does not say which it was fitted to, so evaluate its training table."
            )
            signs = dependence.notice(rows, data.task == "classification", unused)
            return cls(data, model, replace(found, further=dict.fromkeys(signs, why)))
        start = "The model was fitted to these rows, so the" if seen > inputs.SEEN else "The"
        data.notes.append(f"{start} scores come from fitting it again without some of them.")
        found = cross_validation.cross_validate(model, data.X, data.y, folds, seed, **data.roles)
        return cls(
            data, model, cross_validation.with_further_splits(found, rows, unused, folds, seed)
        )


def _rows(data: Labelled) -> Observed:
    return Observed.of(data.X, data.y, **data.roles)


def _rows_for(model: BayesianEstimator, data: Labelled, path: Path) -> Observed:
    """The rows of a table on which a fitted `model` is to be scored."""
    if model.fitted_.exposure != ("exposure" in data.roles):
        need = "needs" if model.fitted_.exposure else "was fitted without exposure, so cannot take"
        raise InputError(f"The model {need} --exposure.")
    for role in inputs.ROLES:
        if (name := model.encoder_.origin.get(role)) and role not in data.roles:
            data.notes.append(f"{path} lacks the {role} column {name!r}, so is scored without it.")
    return _rows(data)


def _unused(
    path: Path, data: Labelled, shared: dict[str, Any], model: BayesianEstimator | None = None
) -> pd.DataFrame | None:
    """The columns that were ignored, which may still show that rows are related."""
    if model is None and not shared.get("ignore"):
        return None
    frame = inputs.reader_for(shared, model).read(path)
    origin = {} if model is None else model.encoder_.origin
    roles = filter(None, (shared.get(role) or origin.get(role) for role in inputs.ROLES))
    used = {data.target, *data.X.columns, *(cells.find(name, frame.columns) for name in roles)}
    return frame.loc[:, [name not in used for name in frame.columns]]


def _judged(study: _Study, verdict: Verdict, level: float) -> dict[str, Any]:
    further = [
        {
            "split": found.role,
            "columns": found.columns,
            "scored_on": on.how,
            "scores": on.scores(level),
        }
        for found, on in study.evaluation.further.items()
        if isinstance(on, Evaluation)
    ]
    return {"further_splits": further, "verdict": asdict(verdict)}


def _facts(data: Labelled) -> dict[str, Any]:
    counts = {"rows": len(data.y), "skipped": data.skipped}
    return {"target": data.target, "task": data.task} | counts | {"notes": data.notes}
