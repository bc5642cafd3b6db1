"""Finds the linear and convolutional layers of any module, by watching what it calls."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from dubiety.network.layout import Layout

_LAYERS = (functional.linear, functional.conv1d, functional.conv2d, functional.conv3d)
_ARGUMENTS = ("input", "weight", "bias", "stride", "padding", "dilation", "groups")


@dataclass(frozen=True)
class WeightBlock:
    """Random tensors seen as matrices ``(groups, units, columns)``; a bias is the last column.

    In a *layer*, a row's gradient is the sum over positions of (gradient at the output) times
    (input). Positions are pixels, tokens and repeated calls. Any other tensor is one column.
    """

    names: tuple[str, ...]
    shape: tuple[int, int, int]
    rows: str | None = None  # in a layer, whether rows come "before" or "after" the positions
    final: bool = False  # its outputs are the network's
    pooled: bool = False  # its positions share one input, or one gradient
    units_first: bool = False  # whether the network's outputs have its units before its positions

    def by_position(self, outputs: Tensor) -> Tensor:
        """A view ``(..., positions, units)`` of `outputs` ``(..., O)``, for a final layer."""
        if self.units_first:
            return outputs.unflatten(-1, (self.shape[1], -1)).mT
        return outputs.unflatten(-1, (-1, self.shape[1]))

    def as_outputs(self, values: Tensor) -> Tensor:
        """The inverse of `by_position`."""
        return (values.mT if self.units_first else values).flatten(-2)

    @property
    def is_layer(self) -> bool:
        return self.rows is not None

    @property
    def size(self) -> int:
        return self.shape[0] * self.shape[1] * self.shape[2]

    def gather(self, layout: Layout, weights: Tensor) -> Tensor:
        """The block ``(..., *shape)`` of weights ``(..., D)``."""
        spans = [layout.slots[name].span for name in self.names]
        return torch.cat([weights[..., s].unflatten(-1, (*self.shape[:2], -1)) for s in spans], -1)

    def tensors(self, layout: Layout, matrices: Tensor) -> dict[str, Tensor]:
        """The block ``(..., *shape)`` as named tensors ``(..., *their shapes)``."""
        parts = matrices.tensor_split([-1] * (len(self.names) - 1), -1)
        return {
            name: part.reshape((*matrices.shape[:-3], *layout.slots[name].shape))
            for name, part in zip(self.names, parts, strict=True)
        }


@dataclass(frozen=True)
class LayerCall:
    """One use of a layer. `edge` is where autograd has the gradient at its output."""

    arguments: dict[str, Any]
    shape: tuple[int, ...]  # of the output
    edge: GradientEdge | None

    @property
    def groups(self) -> int:
        return self.arguments.get("groups", 1)

    def inputs(self, rows: int, order: str, keep: slice) -> Tensor:
        """What multiplies the weights, ``(groups, rows[keep], positions, fan_in)``."""
        x, weight = self.arguments["input"], self.arguments["weight"]
        x = _by_row(x, weight.ndim - 1, rows, order)[keep]
        if weight.ndim == 2:
            return x[None]
        patches = self._patches(x.flatten(0, 1), weight.shape[2:])
        return patches.reshape(self.groups, weight[0].numel(), x.shape[0], -1).permute(0, 2, 3, 1)

    def outputs(self, gradient: Tensor, rows: int, order: str) -> Tensor:
        """The `gradient` at `edge`, as ``(groups, rows, positions, units)``."""
        weight = self.arguments["weight"]
        units_first = _by_row(gradient, weight.ndim - 1, rows, order).movedim(2, 0)
        return units_first.reshape(self.groups, len(weight) // self.groups, rows, -1).movedim(1, 3)

    def _patches(self, x: Tensor, kernel: tuple[int, ...]) -> Tensor:
        """A view ``(channels, *kernel, images, *positions)`` of what a convolution reads."""
        axes = len(kernel)

        def setting(name: str, default: int) -> list[int]:
            return list(np.broadcast_to(self.arguments.get(name, default), axes).tolist())

        reach = [(k - 1) * d for k, d in zip(kernel, setting("dilation", 1), strict=True)]
        if isinstance(padding := self.arguments.get("padding"), str):
            totals = reach if padding == "same" else [0] * axes
        else:
            totals = [2 * side for side in setting("padding", 0)]
        x = functional.pad(x, [side for n in totals[::-1] for side in (n // 2, n - n // 2)])
        steps = zip(reach, setting("stride", 1), setting("dilation", 1), strict=True)
        for axis, (extent, stride, dilation) in enumerate(steps, 2):
            x = x.unfold(axis, extent + 1, stride)[..., ::dilation]
        return x.permute(1, *range(2 + axes, 2 + 2 * axes), 0, *range(2, 2 + axes))


def _by_row(values: Tensor, trailing: int, rows: int, order: str) -> Tensor:
    """`values` as ``(rows, positions, *its trailing axes)``."""
    if order == "before":
        return values.reshape(rows, -1, *values.shape[-trailing:])
    return values.reshape(-1, rows, *values.shape[-trailing:]).transpose(0, 1)


def entered(func: Any, args: Any, options: dict[str, Any]) -> Any:
    """Call a function of `torch.nn.functional` so that the active mode sees what it calls.

    It is given its own code, but a `has_torch_function` that does not hand it back to the mode.
    """
    names = func.__globals__ | {"has_torch_function": lambda _: False}
    bare = FunctionType(func.__code__, names, None, func.__defaults__, func.__closure__)
    return bare(*args, **options)


class Watcher(TorchFunctionMode):
    """Records each call of a layer whose weight is one of `weights`, under the weight's name."""

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.calls: dict[str, list[LayerCall]] = defaultdict(list)
        self._names = {id(tensor): name for name, tensor in weights.items()}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        if func is functional.multi_head_attention_forward:
            with self:  # a mode is otherwise off within the call, where the projections are
                return entered(func, args, options)
        result = func(*args, **options)
        if func not in _LAYERS:
            return result
        arguments = dict(zip(_ARGUMENTS, args, strict=False)) | options
        if (name := self._names.get(id(arguments["weight"]))) is not None:
            if result.requires_grad and result._base is not None:
                result = result.clone()  # writing into a view would cut its node out of the graph
            edge = get_gradient_edge(result) if result.requires_grad else None
            self.calls[name].append(LayerCall(arguments, result.shape, edge))
        return result
