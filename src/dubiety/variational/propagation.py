"""A network's output moments, as a differentiable function of its inputs."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from dubiety.data import Inputs
from dubiety.network.compiled import moments as compiled
from dubiety.network.compiled.moments import Moments, backward, forward
from dubiety.runtime.jit import cached


def propagate(moments: Moments, weights: np.ndarray, x: Inputs) -> Tensor:
    """`Moments.forward`, with a first derivative by `x`."""
    found: Tensor = _Propagation.apply(x, moments, weights)
    return found


class _Propagation(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor, moments: Moments, weights: np.ndarray) -> Tensor:
        context.save_for_backward(x)
        context.moments, context.weights = moments, weights
        return moments.forward(weights, x)

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        (x,), moments = context.saved_tensors, context.moments
        # The compiled pass stops short of the first layer's inputs, so an empty layer goes first.
        table, tape = (np.insert(a, 0, 0, axis=0) for a in (moments.table, moments.tape()))
        by_moments = gradient.contiguous().numpy()
        by_x = _pull_to_inputs(table, context.weights, moments.rows(x), tape, by_moments)
        return torch.from_numpy(by_x).to(x).view(x.shape), None, None


@cached(calls=[compiled], error_model="numpy")
def _pull_to_inputs(table: Any, weights: Any, x: Any, tape: Any, gradient: Any) -> Any:
    by_x, by_weights = np.empty_like(x), np.zeros_like(weights)
    for n in range(len(x)):
        forward(table[1:], weights, x[n], tape[1:])
        tape[-1, 6:, : table[-1, 1]] = gradient[:, n]
        backward(table, weights, tape, by_weights)
        by_x[n] = tape[1, 6, : x.shape[1]]
    return by_x
