"""From the files that a command names to inputs, targets and models."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from dubiety import fitting, loading
from dubiety.cli import options
from dubiety.errors import InputError
from dubiety.estimators import (
    BayesianClassifier,
    BayesianEstimator,
    BayesianRegressor,
)
from dubiety.estimators.classifier import MAX_CLASSES
from dubiety.tables import cells, kinds, labels
from dubiety.tables.columns import Category, Number
from dubiety.tables.conventions import Spelling
from dubiety.tables.encode import Encoder
from dubiety.tables.notation import TYPES, Notation
from dubiety.tables.read import Reader
from dubiety.tables.table import Table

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
    return loading.load_estimator(path, shared.get("device", "cpu"))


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
        known = model.fitted_.names or [f"x{i}" for i in range(model.n_features_in_)]
        names = encoder.origin.get("names", known)
        reader.names = [names, [name for name in names if name != encoder.origin.get("target")]]
        reader.expected = [column.name for column in encoder.columns]
    return reader


def for_fitting(path: Path, shared: dict[str, Any]) -> Labelled:
    """A table, read as the options say."""
    task = shared.get("task", "auto")
    if task not in ("auto", *TASKS):
        raise InputError(f"--task must be auto, regression or classification, not {task!r}.")
    reader = reader_for(shared)
    frame = reader.read(path)
    target = _column(frame, shared.get("target"), path)
    ignored, category, number = (
        [_column(frame, name, path) for name in shared.get(option) or []]
        for option in ("ignore", "category", "number")
    )
    roles = _named_roles(frame, shared, path, target)
    spelling = Spelling.of(frame)
    if task == "auto":
        task, why = _task(frame[target], spelling, target in category)
        reader.notes.append(f"The task is {task}, since {target!r} {why}; --task overrides that.")
    apart = {target, *ignored, *(name for role, name in roles.items() if role != "time")}
    if not (inputs := [name for name in frame.columns if name not in apart]):
        raise InputError(
            f"{path} has no column to predict {target!r} from. If its columns ran together, give "
            "--separator."
        )
    notations: dict[str, Notation] = {}
    data = _labelled(spelling, inputs, target, task, reader.notes, roles, notations)
    if task == "classification" and not 2 <= (count := len(set(data.y))) <= MAX_CLASSES:
        raise InputError(f"{target!r} has {count:,} class(es); it needs 2 to {MAX_CLASSES:,}.")
    if task == "classification" and shared.get("likelihood") == "ordinal":
        data = replace(data, y=_ordered(data.y, target))
    origin = {"target": target, "names": list(frame.columns), "notations": notations}
    origin |= {role: roles[role] for role in ROLES[:3] if role in roles}
    usual = frame.reading.usual | spelling.seen
    reading = replace(frame.reading, category=category, number=number, usual=usual, origin=origin)
    encoder = Encoder.of(Table.of(data.X, reading))
    # What all the rows settle, a fold of them may leave open.
    reading = replace(reading, usual=usual | encoder.spelling["own"])
    return replace(data, X=Table.of(data.X, reading), notes=[*data.notes, *encoder.remarks()])


def for_model(path: Path, model: BayesianEstimator, shared: dict[str, Any]) -> Labelled:
    """A table with targets, read as the table that `model` was fitted to was."""
    reader, encoder = reader_for(shared, model), model.encoder_
    frame, origin = reader.read(path), encoder.origin
    target = _column(frame, origin.get("target") or shared.get("target"), path)
    remembered = {role: origin[role] for role in ROLES if role in origin}
    roles = {role: cells.find(name, frame.columns) for role, name in remembered.items()}
    roles = {role: name for role, name in roles.items() if name}
    roles |= _named_roles(frame, shared, path, target)
    if "exposure" not in roles:
        exposure_of(model, frame, Spelling.of(frame))
    found = cells.match(encoder.describe(), frame.columns)
    spelling = Spelling.of(frame, encoder.spelling)
    task = "classification" if isinstance(model, BayesianClassifier) else "regression"
    notes, notations = [*reader.notes, *encoder.remarks()], dict(origin.get("notations", {}))
    inputs = frame.columns[frame.columns.isin(found.values())].tolist()
    data = _labelled(spelling, inputs, target, task, notes, roles, notations)
    # If these rows are cross-validated, each column is to be read as the model reads it.
    reading = replace(
        spelling.options,
        usual=spelling.options.usual | spelling.own,
        category=[c.name for c in encoder.columns if isinstance(c, Category)],
        number=[
            c.name for c in encoder.columns if isinstance(c, Number) and c.notation.type == "number"
        ],
        origin=origin or {"target": target},
    )
    X = Table.of(data.X.rename(columns={here: name for name, here in found.items()}), reading)
    if not isinstance(model, BayesianClassifier):
        return replace(data, X=X)
    classes = model.classes_.tolist()
    places = labels.places(data.y, list(map(cells.text, classes)))
    y = [
        classes[place] if place >= 0 else label for place, label in zip(places, data.y, strict=True)
    ]
    return replace(data, X=X, y=np.array(y))


def exposure_of(
    model: BayesianEstimator, frame: pd.DataFrame, spelling: Spelling
) -> np.ndarray | None:
    """Each row's exposure, if the model was fitted with one."""
    origin = model.encoder_.origin
    if "exposure" not in origin:
        return None
    if (name := cells.find(origin["exposure"], frame.columns)) is None:
        raise InputError(
            f"The table lacks the column {origin['exposure']!r}, which the model needs as each "
            "row's exposure."
        )
    return _role("exposure", frame[name], spelling, dict(origin["notations"]))


def seen_share(model: BayesianEstimator, X: pd.DataFrame) -> float:
    """About what share of these rows the model was fitted to."""
    assert model.encoder_.fingerprint is not None
    return model.encoder_.fingerprint.share(model.encode(X))


def _labelled(
    spelling: Spelling,
    inputs: list[str],
    target: str,
    task: str,
    notes: list[str],
    roles: dict[str, Any],
    notations: dict[str, Notation],
) -> Labelled:
    """The rows of `spelling.frame` that have a target. `notations` gains what it lacks."""
    frame, notes = spelling.frame, list(notes)
    if task == "regression":
        y = _values("target", frame[target], spelling, notations)
        if found := list(map(cells.text, kinds.missing_codes(y, spelling))):
            raise InputError(
                f"The target {target!r} has {' and '.join(found)} again and again, far from its "
                f"other values. Skip those rows with --missing {' --missing '.join(found)}, or fit "
                f"them with --keep {' --keep '.join(found)}."
            )
        if notations["target"].type == "duration":
            notes.append(f"The target {target!r} is a duration, and is counted in days.")
    else:
        y = spelling.labels(frame[target])
    kept = ~pd.isna(y)
    if not kept.any():
        raise InputError(f"No row has a value for the target {target!r}.")
    if skipped := int((~kept).sum()):
        notes.append(f"Skipped {skipped:,} row(s) without a value for {target!r}.")
        if task == "classification" and frame[target][~kept].isin(["NA"]).any():
            notes.append("If NA is a class, give --keep NA.")
    values = {
        role: _role(role, frame[name][kept], spelling, notations) for role, name in roles.items()
    }
    return Labelled(frame.loc[kept, inputs], y[kept], target, task, skipped, notes, values)


def _ordered(y: np.ndarray, target: str) -> np.ndarray:
    """Classes as the whole numbers that they spell, which gives them an order."""
    numbers = pd.to_numeric(y, errors="coerce")
    if np.isfinite(numbers).all() and (numbers % 1 == 0).all():
        return np.asarray(numbers, int)
    if len(set(y)) > 2:
        raise InputError(
            f"--likelihood ordinal needs ordered classes. Write {target!r} as whole numbers."
        )
    return y


def _named_roles(
    frame: pd.DataFrame, shared: dict[str, Any], path: Path, target: str
) -> dict[str, str]:
    roles = {role: _column(frame, shared[role], path) for role in ROLES if shared.get(role)}
    for role, name in roles.items():
        if name == target:
            raise InputError(f"--{role} names the target, {target!r}. It needs another column.")
    return roles


def _role(
    role: str, column: pd.Series, spelling: Spelling, notations: dict[str, Notation]
) -> np.ndarray:
    if role == "group":
        values = spelling.labels(column, frozenset())
    elif role == "censored":
        values = spelling.read(column, Notation("boolean"))
    else:
        values = _values(role, column, spelling, {} if role == "time" else notations)
    if (missing := pd.isna(values)).any():
        row = spelling.row(column, int(missing.argmax()))
        raise InputError(f"The {role} column {column.name!r} has no value in row {row}.")
    return values.astype(bool) if role == "censored" else values


def _values(
    role: str, column: pd.Series, spelling: Spelling, notations: dict[str, Notation]
) -> np.ndarray:
    """A column as floats, read as the model's own column with this role was, if it had one."""
    if role in notations:
        return spelling.read(column, notations[role])
    allowed = ("date", "time", "duration") if role == "time" else ("duration",)
    found = kinds.type_of(column, spelling)
    values, notations[role] = spelling.learn(column, found if found in allowed else "number")
    return values


def _task(column: pd.Series, spelling: Spelling, labelled: bool) -> tuple[str, str]:
    """The task, and the reason."""
    found = "category" if labelled else kinds.type_of(column, spelling)
    if found in ("date", "time"):
        raise InputError(
            f"The target {column.name!r} is a {TYPES[found]}. Turn it into a duration first."
        )
    if found in ("category", "boolean"):
        return "classification", "holds labels"
    distinct = pd.Series(spelling.learn(column, found)[0]).nunique()
    if distinct == 2:
        return "classification", "has only two values"
    return "regression", f"holds numbers, with {distinct:,} different values"


def _column(frame: pd.DataFrame, name: str | None, path: Path) -> str:
    names = list(frame.columns)
    found = None if name is None else cells.find(name, names)
    if found is None and name and name.isdecimal() and 1 <= int(name) <= len(names):
        found = names[int(name) - 1]
    if found is None:
        listed = ", ".join(names if len(names) <= 100 else [*names[:100], "..."])
        problem = f"has no column {name!r}" if name else "needs --target, the column to predict"
        raise InputError(f"{path} {problem}. It has: {listed}.")
    return found
