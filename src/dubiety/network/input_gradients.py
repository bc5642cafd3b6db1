"""Making any path's outputs differentiable with respect to the inputs.

The backward pass runs the module again, a few draws at a time. A graph that was kept would hold
every draw's activations, and would meet other weights in the module than it was made with.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dubiety import data
from dubiety.data import Inputs
from dubiety.errors import UndefinedError
from dubiety.runtime import randomness
from dubiety.runtime.devices import without_autocast

# Adds the pull-back of an output gradient to the `grad` of each leaf of some inputs.
PullToInputs = Callable[[Inputs, Tensor], None]


def wanted(x: Inputs) -> bool:
    """Whether what is computed from `x` should be part of its graph."""
    return torch.is_grad_enabled() and any(part.requires_grad for part in data.parts(x))


def attached(forward: Callable[[], Tensor], pull: PullToInputs, x: Inputs) -> Tensor:
    """``forward()``, as a function of `x` in autograd's graph."""
    return _Attached.apply(forward, pull, x, *data.parts(x))


class _Attached(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, forward: Any, pull: Any, x: Inputs, *parts: Tensor) -> Tensor:
        context.pull, context.x = pull, data.each(Tensor.detach, x)
        context.state = randomness.shared(parts[0].device).get_state()  # for dropout's masks
        return forward()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise UndefinedError("A prediction from draws can be differentiated only once.")
        x = data.each(lambda t: t.detach().requires_grad_(t.is_floating_point()), context.x)
        device = data.parts(x)[0].device
        with without_autocast(), randomness.global_seed(0, device):
            randomness.shared(device).set_state(context.state)
            context.pull(x, gradient)
        return None, None, None, *(part.grad for part in data.parts(x))
