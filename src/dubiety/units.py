"""Standardising inputs and targets, and folding that back into the outermost layers."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dubiety.data import Inputs
from dubiety.network import Network
from dubiety.network.trace import DenseLayer
from dubiety.storage import storable


@storable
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
        # A rare indicator is no larger a change than a common one.
        low, high = columns.aminmax(dim=0)
        two_valued = ((columns == low) | (columns == high)).all(0) & (low < high)
        scale = scale.where(~two_valued, scale.maximum((high - low) / 2))
        return cls(shift * size, scale.where(scale > 1e-14, 1) * size)

    def inward(self, values: Tensor) -> Tensor:
        return ((values.reshape(len(values), -1) - self.shift) / self.scale).reshape(values.shape)


@storable
@dataclass(frozen=True)
class Units:
    """The coordinates that inference works in.

    A side is standardised only where a trainable linear layer can absorb the change. The
    network then still describes the same functions, and `fold` gives their weights exactly.
    """

    inputs: Affine | None = None
    targets: Affine | None = None

    @classmethod
    def standardising(cls, network: Network, x: Inputs, y: Tensor | None) -> "Units":
        def side(layer: DenseLayer | None, values: Inputs | None) -> Affine | None:
            if layer is None or layer.weight not in network.layout.slots:
                return None
            if not isinstance(values, Tensor):
                return None
            return Affine.standardising(
                values.to(network.device), layer.bias in network.layout.slots
            )

        inputs = side(network.structure.first, x)
        if inputs and isinstance(x, Tensor) and x.ndim > 2:
            # Pixels share their units, and a nearly blank one should not be magnified.
            pooled = Affine.standardising(
                x.to(network.device).reshape(-1), bool(inputs.shift.any())
            )
            inputs = Affine(*(v.expand_as(inputs.scale) for v in (pooled.shift, pooled.scale)))
        return cls(inputs, side(network.structure.last, y))

    def inward(self, x: Inputs) -> Inputs:
        if self.inputs is None or not isinstance(x, Tensor):
            return x
        return self.inputs.inward(x.to(self.inputs.shift.device))

    def fold(self, network: Network, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """All parameters, each ``(n, *shape)``, as the user's module needs them for raw data."""
        folded = dict(tensors)
        first, last = network.structure.first, network.structure.last
        if self.inputs and first:
            folded[first.weight] = folded[first.weight] / self.inputs.scale
            if first.bias:
                folded[first.bias] = folded[first.bias] - folded[first.weight] @ self.inputs.shift
        if self.targets and last:
            others = (0, last.units - len(self.targets.scale))  # noise offsets have no units
            scale = torch.nn.functional.pad(self.targets.scale, others, value=1)
            folded[last.weight] = folded[last.weight] * scale[:, None]
            if last.bias:
                shift = torch.nn.functional.pad(self.targets.shift, others)
                folded[last.bias] = folded[last.bias] * scale + shift
        return {name: folded[name].to(tensor.dtype) for name, tensor in tensors.items()}
