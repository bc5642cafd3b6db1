"""Prior scales, and MacKay's (1992) update that moves them towards the evidence's maximum."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from dubiety.errors import InputError
from dubiety.model.joint import Model
from dubiety.model.priors.base import NormalDensity
from dubiety.model.priors.hierarchical import GroupDensity
from dubiety.network.jacobians.layers import WeightBlock

# A group's starting scale counts as this many weights, which keeps every precision finite.
_ANCHOR = 0.01
# A trained network with more inputs than this gets one scale for them all.
_MOST_INPUTS = 256
# Stands in for the precision of a flat prior.
_FLAT = 1e-12


@dataclass(frozen=True)
class Scales:
    """A normal prior, with one precision for each group of columns of the `blocks`."""

    blocks: Sequence[WeightBlock]
    group: Tensor  # for each column of each block, end to end
    precisions: Tensor
    anchor: Tensor | None  # the groups' starting variances; `None` if they are fixed
    is_flat: bool = False

    @classmethod
    def of(cls, model: Model, blocks: Sequence[WeightBlock]) -> "Scales":
        """A group for each block; with ARD, one for each input and one for their layer's bias."""
        prior, layout = model.prior, model.network.layout
        if not isinstance(prior, GroupDensity | NormalDensity):
            raise InputError("laplace needs a normal prior: 'auto', Normal(std) or Flat().")
        normal = prior.for_warm_start()
        assert isinstance(normal, NormalDensity)
        columns = [block.gather(layout, normal.precision)[0, 0].double() for block in blocks]
        if isinstance(prior, NormalDensity):
            fixed = torch.cat(columns)
            own = torch.arange(len(fixed), device=fixed.device)
            return cls(blocks, own, fixed.where(fixed > 0, _FLAT), None, not fixed.all())
        groups: list[Tensor] = []
        starts: list[Tensor] = []
        for block, values in zip(blocks, columns, strict=True):
            slot = layout.slots[block.names[0]]
            separate = slot.reads_input and len(prior.group[slot.span][: slot.fan_in].unique()) > 1
            if model.pretrained and slot.fan_in > _MOST_INPUTS:
                separate = False
            own = torch.arange(len(values), device=values.device)
            groups.append(own * separate + sum(len(start) for start in starts))
            starts.append(values if separate else values[:1])
        return cls(blocks, torch.cat(groups), torch.cat(starts), 1 / torch.cat(starts))

    @property
    def columns(self) -> Tensor:
        """The precision of each column."""
        return self.precisions[self.group]

    def stds(self, model: Model) -> dict[str, Tensor]:
        """Each parameter's standard deviation: one number, or one for each input."""
        found = {}
        for block, values in self._by_block():
            parts = values.rsqrt().tensor_split([-1] * (len(block.names) - 1))
            for name, part in zip(block.names, parts, strict=True):
                found[name] = part[0].clone() if (part == part[0]).all() else part
        return {name: found[name] for name in model.network.layout.slots}

    def density(self, model: Model) -> NormalDensity:
        """This prior over the flat weights, for training."""
        layout = model.network.layout
        tensors: dict[str, Tensor] = {}
        for block, values in self._by_block():
            tensors |= block.tensors(layout, values.to(model.network.dtype).expand(block.shape))
        return NormalDensity(layout.flatten(tensors))

    def squares(self, model: Model, weights: Tensor) -> Tensor:
        """Each column's sum of squared weights."""
        matrices = (block.gather(model.network.layout, weights) for block in self.blocks)
        return torch.cat([m.double().square_().sum((0, 1)) for m in matrices])

    def updated(self, determined: Tensor, squares: Tensor, step: float) -> "Scales":
        """Moved, in logarithms, a share `step` of the way to ``gamma / |w|**2``."""
        if self.anchor is None:
            return self
        gamma, total = (
            torch.zeros_like(self.anchor).index_add(0, self.group, v) for v in (determined, squares)
        )
        target = (gamma + _ANCHOR) / (total + _ANCHOR * self.anchor)
        return replace(self, precisions=self.precisions.log().lerp(target.log(), step).exp())

    def _by_block(self) -> Iterator[tuple[WeightBlock, Tensor]]:
        return zip(self.blocks, self.columns.split([b.shape[2] for b in self.blocks]), strict=True)
