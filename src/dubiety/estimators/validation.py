"""What the estimators take: frames matched by name, and targets matched to their rows."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import sklearn.exceptions
import torch
from scipy import sparse
from sklearn.utils import check_array

from dubiety.errors import DubietyError, InputError, InputTypeError
from dubiety.runtime import budget
from dubiety.tables import cells, kinds
from dubiety.tables.conventions import Spelling
from dubiety.tables.table import Table, TableWarning, options_of

# How a column of objects is held, by what pandas finds in it. Anything else becomes text.
_OBJECTS = {
    "boolean": bool,
    "integer": None,
    "floating": float,
    "mixed-integer-float": float,
    "decimal": float,
    "string": object,
}


class NotFittedError(DubietyError, sklearn.exceptions.NotFittedError):
    """The estimator has not been fitted."""


@contextmanager
def as_refusals() -> Iterator[None]:
    """Turn the errors of scikit-learn's validation into ours."""
    try:
        yield
    except DubietyError:
        raise
    except (TypeError, ValueError) as error:
        raise (InputTypeError if isinstance(error, TypeError) else InputError)(
            str(error)
        ) from error


def as_frame(x: Any) -> pd.DataFrame:
    """A frame with distinct text names. Unnamed columns are called ``x0``, ``x1`` and so on."""
    frame = _as_pandas(x)
    if 0 in frame.shape:
        raise InputError(f"X has no {'rows' if len(frame) == 0 else 'columns'}.")
    names = _names(frame) if _has_names(frame) else _positional(frame.shape[1])
    if len(set(names)) < len(names):
        repeated = names[pd.Index(names).duplicated().argmax()]
        raise InputError(f"X has several columns called {repeated!r}.")
    return frame if names == list(frame.columns) else frame.set_axis(names, axis=1)


def names_of(x: Any) -> list[str] | None:
    """The names by which later columns are matched, if `x` has any."""
    if not hasattr(x, "columns") and not _is_polars(x):
        return None
    frame = _as_pandas(x)
    return _names(frame) if _has_names(frame) else None


def matched(x: Any, names: list[str] | None, columns: int, estimator: str) -> pd.DataFrame:
    """`x` as a frame whose columns are called what they were in a fit of so many `columns`."""
    given, wanted = _as_pandas(x), names or _positional(columns)
    if len(given) and given.columns.tolist() == names:
        return given
    frame = as_frame(given)
    if names is not None and _has_names(given):
        return frame
    # pandas' own numbers for columns are names too, once they are out of order or thinned out.
    numbers = [name.removeprefix("x") for name in wanted] if names is None else wanted
    if isinstance(x, pd.DataFrame) and (names or frame.shape[1] == columns):
        for labels in (wanted, numbers):
            if set(labels) <= set(found := _names(given)):
                renamed = dict(zip(labels, wanted, strict=True))
                return frame.set_axis([renamed.get(name, name) for name in found], axis=1)
    if frame.shape[1] != columns:
        raise InputError(
            f"X has {frame.shape[1]} features, but {estimator} is expecting {columns} features "
            "as input."
        )
    return frame.set_axis(wanted, axis=1)


def declare_inputs(tags: Any) -> None:
    """Tell scikit-learn what `as_frame` takes."""
    tags.allow_nan = tags.sparse = True


def as_targets(y: Any, x: Any, name: str = "y") -> np.ndarray:
    """Values with one row for each of those of `x`, in their order, none missing."""
    frame = as_frame(x)
    if y is None:
        raise InputError("The estimator requires y to be passed, but the target y is None.")
    if isinstance(x, pd.DataFrame) and isinstance(y, pd.Series | pd.DataFrame):
        y = _aligned(y, x.index, name)
    with as_refusals():
        targets = np.asarray(y)
    if targets.ndim not in (1, 2) or 0 in targets.shape[1:]:
        raise InputError(
            f"{name} must have a value or a row for each row of X, not shape {targets.shape}."
        )
    if len(targets) != len(frame):
        raise InputError(f"X has {len(frame)} rows, but {name} has {len(targets)}.")
    # The command has read and checked its own target.
    unread = not options_of(frame).origin
    if unread and isinstance(frame, Table) and targets.ndim == 1:
        targets = _as_written(targets, Spelling.of(frame), name)
    if (missing := pd.isna(np.asarray(y, object) if targets.dtype.kind == "U" else targets)).any():
        row = np.argwhere(missing)[0, 0]
        raise InputError(f"{name} holds NaN (a missing value) at row {row}, counting from 0.")
    if targets.dtype == object:
        held = _OBJECTS.get(pd.api.types.infer_dtype(targets.ravel()), str)
        with as_refusals():
            targets = np.array(targets.tolist(), held)
    if unread and name == "y" and targets.dtype.kind in "if":
        _refuse_codes(targets, Spelling.of(frame))
    return targets


def _is_polars(x: Any) -> bool:
    return type(x).__module__.startswith("polars.") and hasattr(x, "lazy")


def _as_pandas(x: Any) -> pd.DataFrame:
    if isinstance(x, pd.DataFrame):
        return x
    if _is_polars(x) or isinstance(x, pa.Table):
        return (x if isinstance(x, pa.Table) else x.lazy().collect()).to_pandas()
    if sparse.issparse(x):
        budget.require(8 * int(np.prod(x.shape)), "X, made dense,", "Use fewer rows or columns.")
        x = x.toarray()
    with as_refusals():
        array = check_array(x, dtype=float, ensure_all_finite=False, ensure_min_samples=0)
    return pd.DataFrame(array, copy=False)


def _has_names(frame: pd.DataFrame) -> bool:
    return not frame.columns.equals(pd.RangeIndex(frame.shape[1]))


def _names(frame: pd.DataFrame) -> list[str]:
    """Each column's label as text, with a slash between the levels of a MultiIndex."""
    return [
        label
        if isinstance(label, str)
        else " / ".join(
            filter(None, map(cells.text, label if isinstance(label, tuple) else [label]))
        )
        for label in frame.columns.tolist()
    ]


def _positional(columns: int) -> list[str]:
    return [f"x{i}" for i in range(columns)]


def _aligned(values: Any, index: pd.Index, name: str) -> Any:
    """`values` in the order of `index`, if they have the same labels. Otherwise, as they are."""
    own = values.index
    if len(own) != len(index) or own.nlevels != index.nlevels or own.equals(index):
        return values
    if not (own.isin(index).all() and index.isin(own).all()):
        return values
    if not index.is_unique:
        raise InputError(
            f"The index of {name} is that of X in another order, and its labels repeat. Put the "
            f"rows in one order, or pass {name}.to_numpy() if they are."
        )
    # Numbers in order may be what an array or reset_index left, and name no row.
    if any(labels.equals(pd.RangeIndex(len(index))) for labels in (own, index)):
        warnings.warn(
            f"The index of {name} is that of X in another order, so rows are matched by index. "
            f"To match them by position, pass {name}.to_numpy().",
            TableWarning,
            stacklevel=4,
        )
    return values.reindex(index)


def _as_written(targets: np.ndarray, spelling: Spelling, name: str) -> np.ndarray:
    """A column of the same table as X, as numbers if Python would read it as other ones."""
    column = pd.Series(targets, name=name)
    if kinds.type_of(column, spelling) != "number":
        return targets
    values, notation = spelling.learn(column, "number")
    if notation.unit and len(np.unique(values)) <= 10:
        return targets  # classes such as "36 mo"
    naive = pd.to_numeric(column, errors="coerce").to_numpy(float, na_value=np.nan)
    return targets if np.allclose(naive, values, 1e-12, 0) else values


def _refuse_codes(targets: np.ndarray, spelling: Spelling) -> None:
    for values in targets.reshape(len(targets), -1).T.astype(float):
        whole = (values == values.round()).all()
        if whole and len(np.unique(values)) <= 20:
            continue  # they may be classes
        if codes := ", ".join(map(cells.text, kinds.missing_codes(values, spelling))):
            raise InputError(
                f"y has {codes} again and again, far from its other values. If that marks a "
                "missing value, drop those rows. To fit it as a value, pass the inputs as "
                f"dubiety.tables.as_table(frame, keep=[{codes}])."
            )


def as_device(name: Any) -> torch.device:
    """The device of this `name`, if this machine has it."""
    try:
        return torch.zeros(1, dtype=torch.float64, device=name).device
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        cause = str(error).splitlines()[0]
        raise InputError(f"device={name!r} cannot be used here: {cause}") from error
