"""Products of a matrix with its own transpose, for little more than half the work."""

import torch
from torch import Tensor

from dubiety.runtime import budget

_STRIP = 128


def add_gram(total: Tensor, rows: Tensor) -> Tensor:
    """Add ``rows.mT @ rows`` to `total`, but only on and above the diagonal."""
    width = rows.shape[-1]
    for strip in budget.spans(width, width if width < 2 * _STRIP else _STRIP):
        total[..., strip, strip.start :] += rows[..., strip].mT @ rows[..., strip.start :]
    return total


def symmetric(upper: Tensor) -> Tensor:
    """The whole matrix, from what `add_gram` left."""
    return torch.triu(upper) + torch.triu(upper, 1).mT
