"""Standardising inputs and targets, and folding that back into the outermost layers."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from dubiety.data import Inputs, describe
from dubiety.errors import InputError
from dubiety.network import Network


@dataclass(frozen=True, eq=False)
class Affine:
    """``user's value = shift + scale * ours``, for each column, in float64."""

    shift: Tensor
    scale: Tensor

    @classmethod
    def standardising(cls, values: Tensor, centre: bool) -> "Affine":
        columns = values.reshape(len(values), -1).double()
        size = columns.abs().amax(0)
        size = size.where(size > 0, 1)
        columns = columns / size  # so that squares cannot overflow
        shift = columns.mean(0) * centre
        scale = (columns - shift).square().mean(0).sqrt()
        # A column that is mostly one value is scaled by its departures from it, however rare:
        # a rare category is no larger a change than a common one.
        departures = columns - columns.median(0).values
        moved = (departures != 0).sum(0)
        typical = (departures.square().sum(0) / moved.clamp(min=1)).sqrt()
        scale = scale.where(2 * moved > len(columns), scale.maximum(typical / 2))
        return cls(shift * size, scale.where(scale > 1e-14, 1) * size)

    def inward(self, values: Tensor) -> Tensor:
        if values.ndim != 2:
            return self.inward(values.reshape(values.shape[0], -1)).reshape(values.shape)
        return (values.double() - self.shift).div_(self.scale)


@dataclass(frozen=True, eq=False)
class Projection:
    """The `kept` ``(K,)`` columns of a matrix, and then its product with `mixing`."""

    kept: Tensor
    mixing: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        x = x.to(self.mixing)
        return torch.cat([x.index_select(1, self.kept), x @ self.mixing], 1)

    def checked(self, x: Inputs) -> Tensor:
        if not isinstance(x, Tensor) or x.shape[1:] != self.mixing.shape[:1]:
            raise InputError(f"X is {describe(x)}, but the fit had {len(self.mixing):,} columns.")
        return x

    def fold(self, weight: Tensor) -> Tensor:
        """A layer's matrices ``(..., units, inputs)``, for the columns before the projection."""
        own, mixed = weight.to(self.mixing).tensor_split([len(self.kept)], -1)
        return (mixed @ self.mixing.T).index_add(-1, self.kept, own)


@dataclass(frozen=True)
class Units:
    """The coordinates that inference works in.

    A side is standardised only where a trainable linear layer can absorb the change. The
    network then still describes the same functions, and `fold` gives their weights exactly.
    """

    inputs: Affine | None = None
    targets: Affine | None = None
    projection: Projection | None = None  # which comes before `inputs`

    @classmethod
    def standardising(cls, network: Network, x: Inputs | None, y: Tensor | None) -> "Units":
        inputs = targets = None
        first, heads, random = network.structure.first, network.routes(), network.layout.slots
        if first and first.weight in random and isinstance(x, Tensor):
            # Pixels share their units, and a nearly blank one should not be magnified.
            values = x[:: 1 + x.numel() // 2**22].reshape(-1, 1) if x.ndim > 2 else x
            values = values.to(network.device)
            found = Affine.standardising(values, first.bias in random)
            inputs = Affine(found.shift.expand(first.inputs), found.scale.expand(first.inputs))
        if y is not None and heads and all(head.weight in random for head in heads):
            targets = Affine.standardising(y, all(head.bias in random for head in heads))
        return cls(inputs, targets)

    def inward(self, x: Inputs) -> Inputs:
        if self.inputs is None or not isinstance(x, Tensor):
            return x
        x = x if self.projection is None else self.projection(x)
        return self.inputs.inward(x.to(self.inputs.shift.device))

    def fold(self, network: Network, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """All parameters, each ``(n, *shape)``, as the user's module needs them for raw data."""
        folded = dict(tensors)
        first = network.structure.first
        if self.inputs and first:
            folded[first.weight] = folded[first.weight] / self.inputs.scale
            if first.bias:
                folded[first.bias] = folded[first.bias] - folded[first.weight] @ self.inputs.shift
            if self.projection:
                folded[first.weight] = self.projection.fold(folded[first.weight])
        if self.targets:
            others = (0, math.prod(network.output_shape) + 1)  # noise offsets and dropped units
            scales, shifts = (
                pad(self.targets.scale, others, value=1),
                pad(self.targets.shift, others),
            )
            for head, columns in network.routes().items():
                folded[head.weight] = folded[head.weight] * scales[columns, None]
                if head.bias:
                    folded[head.bias] = folded[head.bias] * scales[columns] + shifts[columns]
        return {name: folded[name].to(tensor.dtype) for name, tensor in tensors.items()}
