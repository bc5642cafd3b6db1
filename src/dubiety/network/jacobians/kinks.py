"""A network with its ReLUs rounded into softplus curves, whose Jacobian is continuous.

Training gathers several units' kinks at nearly one place. Between them lie slivers of input space
with no training row, where the exact Jacobian is unlike any that the data have seen, so that a
linearised prediction has the prior's variance there.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

# For each call of a ReLU on a matrix, in turn: each unit's width, or `None` to leave it as it is.
Widths = Sequence[Tensor | None]

# A width, as a share of the spread of the unit's input over the training rows.
_SHARE = 0.05
_KINKED = {"relu", "relu_", "leaky_relu", "leaky_relu_"}


class _Kinks(TorchFunctionMode):
    """Hands each call of a ReLU on a matrix to `change`, with its input and its slope below 0."""

    def __init__(self, change: Callable[[Tensor, float], Tensor | None]) -> None:
        super().__init__()
        self._change = change

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options, name = kwargs or {}, getattr(func, "__name__", "")
        if name in _KINKED and args and args[0].ndim == 2:
            slope = options.get("negative_slope", (*args, 0.01)[1]) if "leaky" in name else 0.0
            if (result := self._change(args[0], slope)) is not None:
                in_place = name.endswith("_") or options.get("inplace")
                return args[0].copy_(result) if in_place else result
        return func(*args, **options)


def rounded(widths: Widths) -> TorchFunctionMode:
    """A context for one forward pass, in which the ReLUs have these `widths`."""
    left = iter(widths)

    def change(z: Tensor, slope: float) -> Tensor | None:
        if (width := next(left, None)) is None or width.shape != z.shape[1:]:
            return None
        # Clamped clear of denormal numbers, which are slow.
        smooth = width * functional.softplus((z / width).clamp(min=-20))
        return smooth.lerp(z.clone(), slope) if slope else smooth

    return _Kinks(change)


def widths_in(forward: Callable[[], object]) -> Widths:
    """The widths for the rows of `forward`, a pass that records gradients. Empty if none is needed.

    A ReLU gets them if autograd saves its input here. It does not before the random weights, nor
    within a checkpoint, which would not be rounded when it runs again.
    """
    widths: list[Tensor | None] = []
    saved: list[torch.Size] = []

    def pack(tensor: Tensor) -> Tensor:
        saved.append(tensor.shape)
        return tensor.detach()

    def note(z: Tensor, slope: float) -> Tensor:
        saved.clear()
        result, values = functional.leaky_relu(z.clone(), slope), z.detach()
        least = 1e-3 * values.square().mean(0).sqrt() + 1e-6
        widths.append(_SHARE * values.std(0, correction=0).maximum(least) if saved else None)
        return result

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor), _Kinks(note):
        forward()
    return widths if any(width is not None for width in widths) else []
