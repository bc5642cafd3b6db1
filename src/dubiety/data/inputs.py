"""A module's inputs: a tensor, or a tuple or mapping of them, rows first."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dubiety.errors import InputError, InputTypeError
from dubiety.runtime import devices

# A module is called as module(x), module(*x) or module(**x).
Inputs = Tensor | tuple[Tensor, ...] | dict[str, Tensor]


def parts(x: Inputs) -> list[Tensor]:
    """The tensors of `x`."""
    return list(x.values() if isinstance(x, dict) else x if isinstance(x, tuple) else [x])


def each(function: Callable[..., Tensor], x: Any, *others: Any) -> Inputs:
    """Apply `function` to each tensor of `x`, beside its counterparts in `others`."""
    if isinstance(x, Mapping):
        return {key: function(part, *(o[key] for o in others)) for key, part in x.items()}
    if isinstance(x, tuple):
        return tuple(function(*group) for group in zip(x, *others, strict=True))
    return function(x, *others)


def count(x: Inputs) -> int:
    """The number of rows."""
    return parts(x)[0].shape[0]  # `len` would fix the batch size of an exported graph


def take(x: Inputs, rows: slice | Tensor) -> Inputs:
    """Some rows of `x`."""
    return each(lambda part: part[rows], x)


def cast(x: Inputs, like: Inputs) -> Inputs:
    """`x` on the device and in the types of `like`."""

    def convert(part: Tensor, example: Tensor) -> Tensor:
        if part.is_floating_point() and not example.is_floating_point():
            return part.to(example.device)  # rounding would be silent; the module decides
        return part.to(example.device, example.dtype)

    return each(convert, x, like)


def describe(x: Inputs) -> str:
    """The form of `x`, for a message."""

    def shape(part: Tensor) -> str:
        return f"({', '.join(['rows', *map(str, part.shape[1:])])})"

    if isinstance(x, dict):
        return "a mapping of " + ", ".join(f"{key} {shape(x[key])}" for key in sorted(x))
    return (
        "a tuple of " + ", ".join(map(shape, x)) if isinstance(x, tuple) else f"shaped {shape(x)}"
    )


def as_tensor(value: Any, name: str) -> Tensor:
    """`value` as a tensor of real numbers."""
    if isinstance(value, Tensor):
        tensor = value.to_dense().to(devices.with_float64(value.device))
    else:
        try:
            array = np.asarray(value)
            numeric = array.astype(float) if array.dtype == object else array
            tensor = torch.from_numpy(np.array(numeric, order="C"))
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputTypeError(
                f"{name} must be a rectangular array of numbers ({str(error).split('.')[0]}). "
                "BayesianRegressor and BayesianClassifier take tables with text."
            ) from error
    if tensor.is_complex():
        raise InputTypeError(f"{name} holds complex numbers; give real ones.")
    return tensor


def checked(value: Any, name: str, first: int = 0) -> Tensor:
    """`value` as a finite tensor with at least one row. Messages number the rows from `first`."""
    tensor = as_tensor(value, name)
    if tensor.ndim == 0 or len(tensor) == 0:
        raise InputError(f"{name} has no rows.")
    if not math.isfinite(tensor.sum().item()) and not tensor.isfinite().all():  # a sum is quicker
        row, *column = (~tensor.isfinite()).nonzero()[0].tolist()
        kind = "NaN (a missing value)" if tensor[(row, *column)].isnan() else "infinity"
        place = f"row {first + row}"
        if column:
            place += f", column {', '.join(map(str, column))}"
        raise InputError(f"{name} holds {kind} at {place}, counting from 0.")
    return tensor


def as_written(values: Tensor) -> Tensor:
    """`values` in float64. One in float32 that has a short decimal form, such as 0.1, takes it."""
    exact = values.double()
    if values.dtype != torch.float32:
        return exact
    shift = 10 ** (5 - exact.abs().log10().floor()).clamp(0, 22)
    decimal = (exact * shift).round() / shift
    return decimal.where(decimal.float() == values, exact)


def column_names(x: Any) -> list[str] | None:
    """A data frame's column names, if they are distinct and all text."""
    names = list(getattr(x, "columns", ()))
    named = names and all(isinstance(name, str) for name in names)
    return names if named and len(set(names)) == len(names) else None


def as_inputs(x: Any, first: int = 0) -> Inputs:
    """Checked inputs, whose tensors agree on the number of rows."""
    if isinstance(x, list) and x and all(isinstance(part, Tensor) for part in x):
        x = tuple(x)  # what a DataLoader makes of a tuple
    inputs = each(lambda part: checked(part, "X", first), x)
    lengths = sorted({len(part) for part in parts(inputs)})
    if len(lengths) != 1:
        raise InputError(f"The parts of X must have one number of rows, and they have {lengths}.")
    return inputs
