"""The commands that take a model and new rows: `predict` and `suggest`."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import compute

from dubiety.analysis import active_learning, conformal
from dubiety.cli import inputs, output
from dubiety.errors import InputError, require_level
from dubiety.estimators import BayesianClassifier, BayesianEstimator
from dubiety.model.predictive import Predictive
from dubiety.runtime import budget
from dubiety.tables import cells
from dubiety.tables.conventions import Spelling
from dubiety.tables.read import LEAST_ROWS, Batch

# Rows at a time, so that a mixture's components are kept and not made again for each result.
_ROWS, _CELLS = 8192, 2_000_000


@dataclass(frozen=True)
class Wanted:
    """What to say about each row."""

    level: float
    above: list[float]
    below: list[float]
    calibrated: conformal.Conformal | None = None


def predict(
    model_path: Path,
    table: Path,
    wanted: Wanted,
    held_out: Path | None,
    path: Path | None,
    shared: dict[str, Any],
) -> None:
    output.check(path, model_path, table, held_out)
    require_level(wanted.level, "--level")
    model = inputs.load_model(model_path, shared)
    if (thresholds := wanted.above + wanted.below) and isinstance(model, BayesianClassifier):
        raise InputError("--above and --below are for numbers, and this model predicts classes.")
    if not all(map(math.isfinite, thresholds)):
        raise InputError("--above and --below need finite numbers.")
    if held_out:
        data = inputs.for_model(held_out, model, shared)
        if inputs.seen_share(model, data.X) > inputs.SEEN:
            raise InputError(f"The model was fitted to rows of {held_out}. Calibrate on new ones.")
        if np.any(data.roles.get("censored", False)):
            raise InputError(f"{held_out} has censored rows, and a guarantee needs exact targets.")
        predictive = model.predict_encoded(model.encode(data.X), data.roles.get("exposure"))
        wanted = replace(wanted, calibrated=conformal.calibrate(model, predictive, data.y))
    reader, flagged = replace(inputs.reader_for(shared, model), every_row=True), 0

    def results() -> Iterator[pa.Table]:
        nonlocal flagged
        spelling = None
        for batch in reader.batches(table):
            frame = _needed(model, batch)
            spelling = spelling or Spelling.of(frame, model.encoder_.spelling)
            for result in _extended(model, batch.original, replace(spelling, frame=frame), wanted):
                flagged += compute.sum(compute.not_equal(result["unusual"], "")).as_py()
                yield result

    output.rows(results(), path, bool(shared.get("json")))
    output.remark(*reader.notes, *model.encoder_.remarks())
    if flagged:
        output.remark(f"{flagged:,} row(s) are unlike the training rows; see the column 'unusual'.")


def suggest(
    model_path: Path,
    table: Path,
    count: int,
    goal: str,
    best: float | None,
    path: Path | None,
    shared: dict[str, Any],
) -> None:
    output.check(path, model_path, table)
    model = inputs.load_model(model_path, shared)
    reader, encoder = replace(inputs.reader_for(shared, model), every_row=True), model.encoder_
    batch = reader.whole(table)
    pool = _needed(model, batch)
    spelling, name = Spelling.of(pool, encoder.spelling), encoder.origin.get("target")
    if name and (target := cells.find(name, batch.names)):
        unlabelled = pd.isna(spelling.labels(batch.frame([target])[target]))
        if 0 < unlabelled.sum() < len(pool):
            pool = pool[unlabelled]
            reader.notes.append(f"Chose among the {len(pool):,} rows without a value for {name!r}.")
    encoder.values(pool, spelling)  # the whole pool settles what the chosen rows may leave open
    chosen = pool.iloc[active_learning.suggest(model, pool, count, goal=goal, best=best)]
    rows, spelling = chosen.index.to_numpy(), replace(spelling, frame=chosen)
    result = pa.concat_tables(
        _extended(model, batch.original.take(rows), spelling, Wanted(0.9, [], []))
    )
    for name, column in {"row": rows + 1, "rank": np.arange(1, count + 1)}.items():
        title = f"suggested_{name}" if name in result.column_names else name
        result = result.add_column(0, title, pa.array(column))
    output.rows([result], path, bool(shared.get("json")))
    output.remark(*reader.notes, *encoder.remarks())


def _needed(model: BayesianEstimator, batch: Batch) -> pd.DataFrame:
    """The columns that the model reads. The others are never parsed."""
    encoder = model.encoder_
    exposure = [encoder.origin["exposure"]] if "exposure" in encoder.origin else []
    return batch.frame([*(c.name for c in (*encoder.columns, *encoder.constants)), *exposure])


def _extended(
    model: BayesianEstimator, original: pa.Table, spelling: Spelling, wanted: Wanted
) -> Iterator[pa.Table]:
    """The `original` rows, whose cells are those of `spelling.frame`, with the added columns."""
    encoder, frame = model.encoder_, spelling.frame
    values, exposure = encoder.values(frame, spelling), inputs.exposure_of(model, frame, spelling)
    for rows in budget.spans(len(frame), max(LEAST_ROWS, min(_ROWS, _CELLS // encoder.width))):
        some, part = frame.iloc[rows], {name: column[rows] for name, column in values.items()}
        x = encoder.encode(some, part)
        predictive = model.predict_encoded(x, None if exposure is None else exposure[rows])
        added = (_classes if predictive.is_classification else _numbers)(predictive, wanted)
        added["unusual"] = encoder.unusual(some, part)
        if clashes := added.keys() & set(original.column_names):
            raise InputError(
                f"The table has a column {min(clashes)!r}, as the output does. Rename it."
            )
        new = pa.table(added)
        schema = pa.schema([*original.schema, *new.schema], original.schema.metadata)
        yield pa.Table.from_arrays([*original[rows].columns, *new.columns], schema=schema)


def _classes(p: Predictive, wanted: Wanted) -> dict[str, Any]:
    classes, probs = np.array(p.classes, object), p.probs.numpy()
    added = {"prediction": classes[probs.argmax(1)]}
    added |= {f"p_{label}": column for label, column in zip(classes, probs.T, strict=True)}
    added |= {"entropy": p.entropy.numpy(), "mutual_information": p.mutual_information.numpy()}
    if wanted.calibrated:
        sets = wanted.calibrated.sets(p, wanted.level)
        added["set"] = [" | ".join(map(str, classes[kept])) for kept in sets]
    return added


def _numbers(p: Predictive, wanted: Wanted) -> dict[str, Any]:
    level, calibrated = wanted.level, wanted.calibrated
    lower, upper = calibrated.interval(p, level) if calibrated else p.interval(level)
    results = {"prediction": p.mean, "std": p.std, "lower": lower, "upper": upper}
    results |= {"epistemic_std": p.epistemic_std, "aleatoric_std": p.aleatoric_std}
    results |= {f"p_above_{t:.12g}": 1 - p.cdf(np.float64(t)) for t in wanted.above}
    results |= {f"p_below_{t:.12g}": p.cdf(np.float64(t)) for t in wanted.below}
    added: dict[str, Any] = {}
    for name, result in results.items():
        outputs = np.asarray(result).reshape(len(p), -1).T
        added |= {name if len(outputs) == 1 else f"{name}_{i}": v for i, v in enumerate(outputs)}
    return added
