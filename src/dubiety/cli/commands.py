"""What `fit` and `predict` do."""

import sys
from pathlib import Path
from typing import Any

import pandas as pd

from dubiety.errors import InputError, MissingFileError
from dubiety.estimators import BayesianClassifier, BayesianEstimator, BayesianRegressor
from dubiety.files import replacing
from dubiety.loading import load
from dubiety.tables import kinds, read_table
from dubiety.tables.spelling import Spelling


def fit(
    table: Path, target: str, output: Path, ignore: list[str], task: str, options: dict[str, Any]
) -> None:
    _check_output(output, table)
    frame = read_table(table)
    for name in [target, *ignore]:
        if name not in frame.columns:
            raise InputError(f"{table} has no column {name!r}. It has: {', '.join(frame.columns)}.")
    spelling = Spelling.of(frame)
    if task == "auto":
        numeric = kinds.kind_of(frame[target], spelling) == "number"
        binary = numeric and set(pd.Series(spelling.numbers(frame[target])[0]).dropna()) == {0, 1}
        task = "regression" if numeric and not binary else "classification"
    if task == "regression":
        model, y = BayesianRegressor(**options), pd.Series(spelling.numbers(frame[target])[0])
    elif task == "classification":
        model, y = (
            BayesianClassifier(**options),
            pd.Series(spelling.labels(frame[target])),
        )
    else:
        raise InputError(f"--task must be auto, regression or classification, not {task!r}.")
    if y.isna().any():
        raise InputError(f"The target {target!r} is missing (NaN) in row {y.isna().argmax() + 1}.")
    model.fit(frame.drop(columns=[target, *ignore]), y.to_numpy()).save(output)
    print(f"Fitted a {task} of {target!r} and wrote {output}.\n{model.summary()}", file=sys.stderr)


def predict(model: Path, table: Path, level: float, output: Path | None) -> None:
    if output:
        _check_output(output, model, table)
    estimator, frame = load(model), read_table(table)
    added = _predictions(estimator, frame, level)
    if clashes := frame.columns.intersection(added.columns).tolist():
        raise InputError(f"{table} has a column {clashes[0]!r}, as the output does. Rename it.")
    result = pd.concat([frame, added], axis=1)
    if output is None:
        result.to_csv(sys.stdout, index=False, lineterminator="\n")
        return
    with replacing(output) as draft:
        result.to_csv(draft, index=False)


def _predictions(estimator: BayesianEstimator, frame: pd.DataFrame, level: float) -> pd.DataFrame:
    p = estimator.predict_dist(frame)
    if isinstance(estimator, BayesianClassifier):
        return pd.DataFrame(
            {"prediction": estimator.classes_[p.probs.argmax(1).numpy()]}
            | {
                f"p_{label}": probs
                for label, probs in zip(estimator.classes_, p.probs.T, strict=True)
            }
            | {"entropy": p.entropy, "mutual_information": p.mutual_information}
        )
    names = ["prediction", "std", "lower", "upper", "epistemic_std", "aleatoric_std"]
    values = [p.mean, p.std, *p.interval(level), p.epistemic_std, p.aleatoric_std]
    columns: dict[str, Any] = {}
    for name, value in zip(names, values, strict=True):
        outputs = value.reshape(len(frame), -1).T
        columns |= {name if len(outputs) == 1 else f"{name}_{i}": v for i, v in enumerate(outputs)}
    return pd.DataFrame(columns)


def _check_output(output: Path, *inputs: Path) -> None:
    """Refuse, before any work, an output that would fail or would destroy an input."""
    if not output.parent.is_dir():
        raise MissingFileError(f"Cannot write {output}: there is no folder {output.parent}.")
    if output.exists() and any(path.exists() and output.samefile(path) for path in inputs):
        raise InputError(f"The output {output} is also an input. Choose another name.")
