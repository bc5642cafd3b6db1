"""The commands that take a table with targets: `fit`, `evaluate`, `report` and `compare`."""

from dataclasses import asdict, dataclass
from itertools import product
from pathlib import Path
from typing import Any

from dubiety.analysis import cross_validation
from dubiety.analysis.cross_validation import Evaluation, cross_validate, score_on
from dubiety.analysis.report.verdict import Verdict
from dubiety.cli import inputs, output
from dubiety.cli.inputs import Labelled
from dubiety.errors import InputError
from dubiety.estimators import BayesianEstimator
from dubiety.runtime.files import replacing

# What `compare` tries if it is not told: methods and hidden layers. The last is a linear model.
_RIVALS = [("mclmc", ""), ("ensemble", ""), ("laplace", ""), ("laplace", "none")]
_DEFAULTS = {
    "task": "auto",
    "method": "auto",
    "effort": "default",
    "hidden": None,
    "ignore": None,
    "category": None,
}


def fit(table: Path, path: Path, checkpoint: Path | None, shared: dict[str, Any]) -> None:
    output.check(path, table)
    if checkpoint and checkpoint.resolve() == path.resolve():
        raise InputError("--checkpoint needs a file of its own, apart from the model.")
    data = inputs.for_fitting(table, shared)
    model = inputs.new_model(data, shared).fit(data.X, data.y, checkpoint=checkpoint)
    model.save(path)
    if checkpoint:
        checkpoint.unlink()
    if shared.get("json"):
        described = {"columns": model.encoder_.describe(), "fit": model.posterior_.notes}
        output.show_json(_facts(data) | {"model": str(path)} | described)
        return
    done = f"Fitted a {data.task} of {data.target!r} to {len(data.y):,} rows, and wrote {path}."
    output.remark(model.summary(), "", *data.notes, done)


def evaluate(
    files: list[Path], folds: int | None, test: Path | None, level: float, shared: dict[str, Any]
) -> None:
    output.check_level(level)
    study = _Study.of(files, folds, test, shared)
    scores = study.evaluation.scores(level)
    verdict = Verdict.of(study.evaluation, study.model, scores, level)
    if shared.get("json"):
        scored = {"scored_on": study.evaluation.how, "level": level, "scores": scores}
        output.show_json(_facts(study.data) | scored | {"verdict": asdict(verdict)})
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
    output.check_level(level)
    study = _Study.of(files, folds, test, shared)
    data = study.data
    made = Report(
        study.evaluation, study.model, data.X, data.target, files[-1].name, data.notes, level
    )
    page = made.html()
    with replacing(path) as draft:
        draft.write_text(page, "utf-8")
    if shared.get("json"):
        results = {"report": str(path), "scores": made.scores, "verdict": asdict(made.verdict)}
        output.show_json(_facts(data) | results)
    else:
        output.remark(*data.notes, made.verdict.headline, f"Wrote {path}.")


def compare(table: Path, methods: list[str], sizes: list[str], shared: dict[str, Any]) -> None:
    data = inputs.for_fitting(table, shared)
    pairs = list(product(methods or ["laplace"], sizes or [""])) if methods or sizes else _RIVALS
    models = {
        method + f"/{hidden}" * bool(hidden): inputs.new_model(
            data, shared | {"method": method, "hidden": hidden}
        )
        for method, hidden in pairs
    }
    found = cross_validation.compare(models, data.X, data.y, shared.get("seed", 0))
    figures = found.table.dropna(axis=1, how="all").astype(float).to_dict("index")
    if shared.get("json"):
        results = {"best": found.best, "candidates": figures, "remarks": found.notes}
        output.show_json(_facts(data) | results)
    else:
        output.remark(*data.notes)
        output.show(output.grid(figures), f"\nBest on held-out rows: {found.best}.", *found.notes)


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
        model = inputs.new_model(data, shared)
        if test is None:
            found = cross_validate(model, data.X, data.y, folds, shared.get("seed", 0))
            return cls(data, found.model, found)
        new = inputs.for_model(test, model.fit(data.X, data.y), shared)
        if inputs.seen_share(model, new.X) > inputs.SEEN:
            raise InputError(f"{test} repeats rows of {files[0]}. Leave out --test to use folds.")
        data.notes.extend(f"{test.name}: {note}" for note in new.notes)
        return cls(data, model, score_on(model, new.X, new.y, (data.X, data.y)))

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
        seen = inputs.seen_share(model, data.X)
        if seen <= inputs.SEEN and folds is None:
            if seen > 0.02:
                data.notes.append(f"About {seen:.0%} of the rows match ones that were fitted.")
            return cls(data, model, score_on(model, data.X, data.y))
        data.notes.append(
            "The model was fitted to these rows, so " * (seen > inputs.SEEN)
            + ("the" if seen > inputs.SEEN else "The")
            + " scores come from fitting it again without some of them."
        )
        return cls(data, model, cross_validate(model, data.X, data.y, folds, shared.get("seed", 0)))


def _facts(data: Labelled) -> dict[str, Any]:
    counts = {"rows": len(data.y), "skipped": data.skipped}
    return {"target": data.target, "task": data.task} | counts | {"notes": data.notes}
