"""The commands that take a model and new rows: `predict` and `suggest`."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from dubiety.analysis import active_learning, conformal
from dubiety.cli import inputs, output
from dubiety.errors import InputError
from dubiety.estimators import BayesianClassifier, BayesianEstimator
from dubiety.model.predictive import Predictive
from dubiety.runtime import budget
from dubiety.tables import cells
from dubiety.tables.conventions import Spelling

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
    output.check_level(wanted.level)
    model = inputs.load_model(model_path, shared)
    if (thresholds := wanted.above + wanted.below) and isinstance(model, BayesianClassifier):
        raise InputError("--above and --below are for numbers, and this model predicts classes.")
    if not all(map(math.isfinite, thresholds)):
        raise InputError("--above and --below need finite numbers.")
    if held_out:
        data = inputs.for_model(held_out, model, shared)
        if inputs.seen_share(model, data.X) > inputs.SEEN:
            raise InputError(f"The model was fitted to rows of {held_out}. Calibrate on new ones.")
        wanted = replace(wanted, calibrated=conformal.calibrate(model, data.X, data.y))
    reader, flagged = inputs.reader_for(shared, model), 0

    def results() -> Iterator[pd.DataFrame]:
        nonlocal flagged
        spelling = None
        for batch in reader.batches(table):
            spelling = spelling or Spelling.of(batch, model.encoder_.spelling)
            for result in _extended(model, batch, replace(spelling, frame=batch), wanted):
                flagged += int((result["unusual"] != "").sum())
                yield result

    output.rows(results(), path, bool(shared.get("json")))
    output.remark(*reader.notes)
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
    reader, encoder = inputs.reader_for(shared, model), model.encoder_
    pool = reader.read(table)
    spelling, name = Spelling.of(pool, encoder.spelling), encoder.origin.get("target")
    if name and (target := cells.find(name, pool.columns)):
        unlabelled = pd.isna(spelling.labels(pool[target]))
        if 0 < unlabelled.sum() < len(pool):
            pool = pool[unlabelled]
            reader.notes.append(f"Chose among the {len(pool):,} rows without a value for {name!r}.")
    chosen = pool.iloc[active_learning.suggest(model, pool, count, goal=goal, best=best)]
    result = pd.concat(_extended(model, chosen, spelling, Wanted(0.9, [], [])))
    order = pd.DataFrame({"rank": range(1, count + 1), "row": chosen.index + 1}, chosen.index)
    order.columns = [f"suggested_{name}" if name in result else name for name in order]
    output.rows([pd.concat([order, result], axis=1)], path, bool(shared.get("json")))
    output.remark(*reader.notes)


def _extended(
    model: BayesianEstimator, batch: pd.DataFrame, spelling: Spelling, wanted: Wanted
) -> Iterator[pd.DataFrame]:
    """The rows of `batch`, with the added columns."""
    encoder = model.encoder_
    values = encoder.values(batch, spelling)
    for rows in budget.spans(len(batch), min(_ROWS, _CELLS // encoder.width)):
        frame, part = batch.iloc[rows], {name: column[rows] for name, column in values.items()}
        predictive = model.predict_encoded(encoder.encode(frame, part))
        added = (_classes if predictive.is_classification else _numbers)(predictive, wanted)
        added["unusual"] = encoder.unusual(frame, part)
        if clashes := [name for name in added if name in frame.columns]:
            raise InputError(
                f"The table has a column {clashes[0]!r}, as the output does. Rename it."
            )
        yield pd.concat([frame, pd.DataFrame(added, frame.index)], axis=1)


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
