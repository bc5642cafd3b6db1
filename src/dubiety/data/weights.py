"""What a row may have besides its inputs and targets: a weight, an exposure, a censoring mark."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from dubiety.data.inputs import checked
from dubiety.data.rows import Data
from dubiety.errors import InputError


def as_weights(values: Any, rows: int) -> Tensor:
    """Checked weights ``(N,)`` in float64, the largest being 1."""
    weight = _one_each(values, rows, "sample_weight")
    _require(weight >= 0, weight, "sample_weight cannot be negative")
    if not weight.any():
        raise InputError("Every sample_weight is zero, so no row is left to fit.")
    return weight / weight.max()


def as_exposure(values: Any, rows: int) -> Tensor:
    """Checked exposures ``(N,)`` in float64."""
    exposure = _one_each(values, rows, "exposure")
    _require(exposure > 0, exposure, "exposure must be above zero")
    return exposure


def as_censored(values: Any, rows: int) -> Tensor:
    """Checked marks ``(N,)``, as booleans."""
    marks = _one_each(values, rows, "censored")
    _require((marks == 0) | (marks == 1), marks, "censored must be true or false (1 or 0)")
    return marks.bool()


def with_weights(data: Data, values: Any) -> Data:
    """`data` with relative weights, and without the rows whose weight is zero.

    They are scaled to sum to Kish's (1965) effective sample size, ``sum(w)**2 / sum(w**2)``. A
    weighted mean then has the posterior variance that it has in repeated samples.
    """
    weight = as_weights(values, len(data)).to(data.y.device)
    if not weight.all():
        kept = weight.nonzero()[:, 0]
        data, weight = data[kept], weight[kept]
    if (weight == 1).all():
        return data
    return replace(data, weight=weight * (weight.sum() / weight.square().sum()))


def _one_each(values: Any, rows: int, name: str) -> Tensor:
    tensor = checked(values, name)
    if len(tensor) != rows or tensor.numel() != rows:
        raise InputError(
            f"{name} needs one value for each of {rows:,} rows, not shape {tuple(tensor.shape)}."
        )
    return tensor.detach().reshape(-1).to("cpu", torch.float64)


def _require(holds: Tensor, values: Tensor, rule: str) -> None:
    if not holds.all():
        row = int((~holds).nonzero()[0])
        raise InputError(f"{rule}, but row {row} has {float(values[row]):g}, counting from 0.")
