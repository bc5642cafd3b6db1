"""scikit-learn's checks of arrays, raised as our own errors."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd
import sklearn.exceptions
import torch
from sklearn.utils import check_array

from dubiety.errors import DubietyError, InputError, InputTypeError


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


def _is_polars(x: Any) -> bool:
    return type(x).__module__.startswith("polars.") and hasattr(x, "lazy")


def has_names(x: Any) -> bool:
    if _is_polars(x):
        return True
    return isinstance(x, pd.DataFrame) and all(isinstance(name, str) for name in x.columns)


def as_frame(x: Any) -> pd.DataFrame:
    """A frame with distinct text names; an array's columns are called ``x0``, ``x1`` and so on."""
    if _is_polars(x):
        x = x.lazy().collect().to_pandas()
    if not isinstance(x, pd.DataFrame):
        with as_refusals():
            array = check_array(x, dtype=float, ensure_all_finite=False, ensure_min_samples=0)
        x = pd.DataFrame(array, copy=False)
    if 0 in x.shape:
        raise InputError(f"X has no {'rows' if len(x) == 0 else 'columns'}.")
    if not has_names(x):
        return x.set_axis([f"x{i}" for i in range(x.shape[1])], axis=1)
    if x.columns.has_duplicates:
        raise InputError(f"X has several columns called {x.columns[x.columns.duplicated()][0]!r}.")
    return x


def names_of(x: Any) -> list[str] | None:
    """The names by which later columns are matched, if `x` has any."""
    return list(as_frame(x).columns) if has_names(x) else None


def matched(x: Any, names: list[str] | None, columns: int, estimator: str) -> pd.DataFrame:
    """`x` as a frame whose columns are called what they were in a fit of so many `columns`."""
    frame = as_frame(x)
    if names is not None and has_names(x):
        return frame
    if frame.shape[1] != columns:
        raise InputError(
            f"X has {frame.shape[1]} features, but {estimator} is expecting {columns} features "
            "as input."
        )
    return frame.set_axis(names or [f"x{i}" for i in range(columns)], axis=1)


def declare_inputs(tags: Any) -> None:
    """Tell scikit-learn what `as_frame` takes."""
    tags.allow_nan = True


def as_targets(y: Any, x: Any, name: str = "y") -> np.ndarray:
    """Values with one row for each of those of `x`, none missing."""
    rows = len(as_frame(x))
    if y is None:
        raise InputError("The estimator requires y to be passed, but the target y is None.")
    with as_refusals():
        targets = np.asarray(y)
    if targets.ndim not in (1, 2) or 0 in targets.shape[1:]:
        raise InputError(
            f"{name} must have a value or a row for each row of X, not shape {targets.shape}."
        )
    if len(targets) != rows:
        raise InputError(f"X has {rows} rows, but {name} has {len(targets)}.")
    if (missing := pd.isna(np.asarray(y, object) if targets.dtype.kind == "U" else targets)).any():
        row = np.argwhere(missing)[0, 0]
        raise InputError(f"{name} holds NaN (a missing value) at row {row}, counting from 0.")
    return targets


def as_device(name: Any) -> torch.device:
    """The device of this `name`, if this machine has it."""
    try:
        return torch.zeros(1, dtype=torch.float64, device=name).device
    except (AssertionError, ImportError, RuntimeError, TypeError) as error:
        cause = str(error).splitlines()[0]
        raise InputError(f"device={name!r} cannot be used here: {cause}") from error
