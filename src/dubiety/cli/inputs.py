"""From the files that a command names to inputs, targets and models."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from dubiety import fitting
from dubiety.cli import options
from dubiety.errors import InputError
from dubiety.estimators import (
    BayesianClassifier,
    BayesianEstimator,
    BayesianRegressor,
    SavedEstimator,
)
from dubiety.estimators.classifier import MAX_CLASSES
from dubiety.runtime import storage
from dubiety.tables import cells, columns, kinds
from dubiety.tables.conventions import HINTS, Spelling
from dubiety.tables.read import Reader

TASKS = {"regression": BayesianRegressor, "classification": BayesianClassifier}
# Above this share of training rows, a table cannot be called held out. Below it, rows of a table
# with few distinct values can match by chance.
SEEN = 0.4
# Options that name a column with a part of its own. A model remembers the first three.
ROLES = ("weight", "exposure", "censored", "group", "time")


@dataclass(frozen=True)
class Labelled:
    """The rows of a table that have a target.

    `roles` holds those of `ROLES` that were named, for the same rows: floats for the weight, the
    exposure and the time (days, for dates), booleans for censored, and labels for the group.
    """

    X: pd.DataFrame
    y: np.ndarray
    target: str
    task: str
    skipped: int
    notes: list[str]
    roles: dict[str, np.ndarray]


def load_model(path: Path, shared: dict[str, Any]) -> BayesianEstimator:
    saved = storage.read(path)
    if not isinstance(saved, SavedEstimator):
        raise InputError(f"{path} is not a model of a table, from `dubiety fit` or an estimator.")
    return saved.restore(shared.get("device", "cpu"))


def new_model(table: Labelled, shared: dict[str, Any]) -> BayesianEstimator:
    settings: dict[str, Any] = {
        name: shared[name] for name in ("method", "effort", "device") if name in shared
    }
    if likelihood := shared.get("likelihood"):
        settings["likelihood"] = likelihood
    if hidden := shared.get("hidden"):
        if not re.fullmatch(r"evidence|none|[0-9]+([-,][0-9]+)*", hidden):
            raise InputError(f"--hidden must be widths such as 30,30, none or evidence: {hidden!r}")
        widths = tuple(map(int, re.findall("[0-9]+", hidden)))
        settings["hidden"] = hidden if hidden == "evidence" else widths
    fitting.resolve_method(settings.get("method", "auto"))
    return TASKS[table.task](**settings, random_state=shared.get("seed", 0))


def reader_for(shared: dict[str, Any], model: BayesianEstimator | None = None) -> Reader:
    """A file without a header is read as the model's own, with or without its target."""
    reader = Reader(**options.of(options.reading, shared))
    if model is not None:
        encoder = model.encoder_
        reader.missing = list(dict.fromkeys([*reader.missing, *encoder.spelling["missing"]]))
        known = model.fitted_.names or [f"x{i}" for i in range(model.n_features_in_)]
        names = encoder.origin.get("names", known)
        reader.names = [names, [name for name in names if name != encoder.origin.get("target")]]
    return reader


def for_fitting(path: Path, shared: dict[str, Any]) -> Labelled:
    """A table, read as the options say."""
    task = shared.get("task", "auto")
    if task not in ("auto", *TASKS):
        raise InputError(f"--task must be auto, regression or classification, not {task!r}.")
    reader = reader_for(shared)
    frame = reader.read(path)
    target = _column(frame, shared.get("target"), path)
    ignored = [_column(frame, name, path) for name in shared.get("ignore") or []]
    labels = [_column(frame, name, path) for name in shared.get("category") or []]
    roles = _named_roles(frame, shared, path, target)
    ignored += [name for role, name in roles.items() if role != "time"]
    remembered = {role: roles[role] for role in ROLES[:3] if role in roles}
    frame.attrs[HINTS]["origin"] = {"target": target, "names": list(frame.columns), **remembered}
    frame = _categorical(frame, labels)
    if task == "auto":
        task, why = _task(frame[target], Spelling.of(frame))
        reader.notes.append(f"The task is {task}, since {target!r} {why}; --task overrides that.")
    inputs = [name for name in frame.columns if name not in (target, *ignored)]
    if not inputs:
        raise InputError(
            f"{path} has no column to predict {target!r} from. If its columns ran together, give "
            "--separator."
        )
    return _labelled(frame, inputs, target, task, reader.notes, None, roles)


def for_model(path: Path, model: BayesianEstimator, shared: dict[str, Any]) -> Labelled:
    """A table with targets, read as the table that `model` was fitted to was."""
    reader, encoder = reader_for(shared, model), model.encoder_
    frame = reader.read(path)
    frame.attrs[HINTS]["usual"] = encoder.spelling["usual"] | frame.attrs[HINTS].get("usual", {})
    target = _column(frame, encoder.origin.get("target") or shared.get("target"), path)
    found = {cells.find(name, frame.columns): name for name in encoder.describe()}
    frame = frame.rename(columns=found)
    inputs = [name for name in frame.columns if name in found.values()]
    roles = {
        role: cells.find(encoder.origin[role], frame.columns)
        for role in ROLES
        if role in encoder.origin
    }
    roles = {role: name for role, name in roles.items() if name} | _named_roles(
        frame, shared, path, target
    )
    labels = [
        c.name for c in encoder.columns if isinstance(c, columns.Category) and c.name in inputs
    ]
    classes = model.classes_.tolist() if isinstance(model, BayesianClassifier) else None
    task = "classification" if classes else "regression"
    return _labelled(
        _categorical(frame, labels), inputs, target, task, reader.notes, classes, roles
    )


def seen_share(model: BayesianEstimator, X: pd.DataFrame) -> float:
    """About what share of these rows the model was fitted to."""
    assert model.encoder_.fingerprint is not None
    return model.encoder_.fingerprint.share(model.encode(X))


def _labelled(
    frame: pd.DataFrame,
    inputs: list[str],
    target: str,
    task: str,
    notes: list[str],
    classes: list[Any] | None,
    roles: dict[str, Any],
) -> Labelled:
    spelling = Spelling.of(frame)
    y = (
        spelling.numbers(frame[target])[0]
        if task == "regression"
        else spelling.labels(frame[target])
    )
    kept = ~pd.isna(y)
    if not kept.any():
        raise InputError(f"No row has a value for the target {target!r}.")
    y, skipped = y[kept], int((~kept).sum())
    if skipped:
        notes = [*notes, f"Skipped {skipped:,} row(s) without a value for {target!r}."]
    if task == "regression" and (code := columns.suspected_code(y)) is not None:
        notes = [*notes, f"The target has a repeated extreme, {columns.code_remark(code)}."]
    if classes:
        known = {cells.key(cells.text(label)): label for label in classes}
        y = np.array([known.get(cells.key(label), label) for label in y])
    elif task == "classification" and not 2 <= (count := len(set(y))) <= MAX_CLASSES:
        raise InputError(f"{target!r} has {count:,} class(es); it needs 2 to {MAX_CLASSES:,}.")
    found = {role: _role(role, frame[name][kept], spelling) for role, name in roles.items()}
    return Labelled(frame.loc[kept, inputs], y, target, task, skipped, notes, found)


def _named_roles(
    frame: pd.DataFrame, shared: dict[str, Any], path: Path, target: str
) -> dict[str, str]:
    roles = {role: _column(frame, shared[role], path) for role in ROLES if shared.get(role)}
    for role, name in roles.items():
        if name == target:
            raise InputError(f"--{role} names the target, {target!r}. It needs another column.")
    return roles


def _role(role: str, column: pd.Series, spelling: Spelling) -> np.ndarray:
    if role == "group":
        values = spelling.labels(column)
    elif role == "censored":
        values = spelling.truths(column)
    elif role == "time" and kinds.kind_of(column, spelling) == "date":
        values = spelling.days(column)
    else:
        values = spelling.numbers(column)[0]
    if (missing := pd.isna(values)).any():
        row = column.index[missing.argmax()] + 1
        raise InputError(f"The {role} column {column.name!r} has no value in row {row}.")
    return values.astype(bool) if role == "censored" else values


def _task(column: pd.Series, spelling: Spelling) -> tuple[str, str]:
    """The task, and the reason."""
    kind = kinds.kind_of(column, spelling)
    if kind in ("date", "time of day"):
        raise InputError(f"The target {column.name!r} is a {kind}. Turn it into a duration first.")
    if kind != "number":
        return "classification", "holds labels"
    distinct = pd.Series(spelling.numbers(column)[0]).nunique()
    if distinct == 2:
        return "classification", "has only two values"
    return "regression", f"holds numbers, with {distinct:,} different values"


def _column(frame: pd.DataFrame, name: str | None, path: Path) -> str:
    names = list(frame.columns)
    found = None if name is None else cells.find(name, names)
    if found is None and name and name.isdecimal() and 1 <= int(name) <= len(names):
        found = names[int(name) - 1]
    if found is None:
        listed = ", ".join(names[:100]) + ", ..." * (len(names) > 100)
        problem = f"has no column {name!r}" if name else "needs --target, the column to predict"
        raise InputError(f"{path} {problem}. It has: {listed}.")
    return found


def _categorical(frame: pd.DataFrame, names: Sequence[str]) -> pd.DataFrame:
    for name in names:
        frame[name] = frame[name].astype("category")
    return frame
