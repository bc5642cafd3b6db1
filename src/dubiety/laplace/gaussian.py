"""Zero-mean Gaussians over the weights, and what they imply for a linearised network."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from dubiety.laplace.linalg.dense import DenseCovariance, WoodburyCovariance
from dubiety.laplace.linalg.kronecker import KroneckerCovariance
from dubiety.laplace.outputs import LayerSpread
from dubiety.network import Layout
from dubiety.network.jacobians.layers import WeightBlock
from dubiety.network.jacobians.linearisation import Linearisation, outer, with_ones
from dubiety.runtime import budget


@dataclass(frozen=True, eq=False)
class WeightGaussian(ABC):
    """Its vectors are lists, with matrices ``(n, *shape)`` for each of `blocks`."""

    blocks: list[WeightBlock]

    @abstractmethod
    def draw(self, n: int, generator: torch.Generator) -> list[Tensor]: ...

    @abstractmethod
    def solve(self, vectors: Sequence[Tensor]) -> list[Tensor]:
        """The covariance times `vectors`."""

    @abstractmethod
    def spread(self, linear: Linearisation, marginal: bool) -> Tensor:
        """Each row's ``J @ covariance @ J.T``: ``(N, O, O)``, or if `marginal` just ``(N, O)``."""

    @abstractmethod
    def values_per_row(self, outputs: int) -> int:
        """Roughly how many numbers `spread` holds for each row, besides the activations."""

    def output_layer(self, linear: Linearisation) -> LayerSpread | None:
        """The output layer's share of `spread`, if it is independent of the other weights."""
        return None

    def output_spread(
        self, linear: Linearisation, by_layer: bool, few_outputs: int
    ) -> Tensor | LayerSpread | None:
        """The spread that `outputs.Outputs` takes. Only a few outputs get a whole covariance."""
        if by_layer:
            return self.output_layer(linear)
        return self.spread(linear, marginal=linear.output.shape[1] > few_outputs)

    def named(self, layout: Layout, vectors: Sequence[Tensor]) -> dict[str, Tensor]:
        """`vectors` as parameters ``(n, *shape)``."""
        pairs = zip(self.blocks, vectors, strict=True)
        return {k: t for block, v in pairs for k, t in block.tensors(layout, v).items()}

    def flat(self, layout: Layout, vectors: Sequence[Tensor]) -> Tensor:
        """`vectors` as weights ``(n, D)``."""
        named = self.named(layout, vectors)
        return torch.cat([named[slot.name].reshape(-1, slot.size) for slot in layout], 1)


@dataclass(frozen=True, eq=False)
class BlockGaussian(WeightGaussian):
    """Independent blocks, each with a Kronecker or diagonal covariance."""

    parts: list[KroneckerCovariance]

    def only(self, final: bool) -> "BlockGaussian":
        """The output layer's block, or all the others."""
        kept = [i for i, block in enumerate(self.blocks) if block.final == final]
        return BlockGaussian([self.blocks[i] for i in kept], [self.parts[i] for i in kept])

    def draw(self, n: int, generator: torch.Generator) -> list[Tensor]:
        return [part.draw(n, generator) for part in self.parts]

    def solve(self, vectors: Sequence[Tensor]) -> list[Tensor]:
        return [p.solve(v.to(p.variance)) for p, v in zip(self.parts, vectors, strict=True)]

    def output_layer(self, linear: Linearisation) -> LayerSpread | None:
        for block, part in zip(self.blocks, self.parts, strict=True):
            if block.final:
                a, variance = _rotated(linear, block, part)[0], part.variance[0]
                basis = None if part.left is None else part.left[0]
                whitened = a.detach() * self._column_std
                return LayerSpread(block, a.square() @ variance.T, basis, whitened)
        return None

    @cached_property
    def _column_std(self) -> Tensor:
        return self.only(final=True).parts[0].variance[0].mean(0).sqrt()

    def values_per_row(self, outputs: int) -> int:
        layers = sum(b.shape[0] * b.shape[1] for b in self.blocks if b.is_layer and not b.final)
        return outputs * (2 * layers + sum(b.size for b in self.blocks if not b.is_layer) + 1)

    def spread(self, linear: Linearisation, marginal: bool) -> Tensor:
        rows, outputs = linear.output.shape
        total = linear.output.new_zeros(rows, *[outputs] * (2 - marginal))
        parts = dict(zip(self.blocks, self.parts, strict=True))
        direct = [b for b in self.blocks if b.final and (marginal or b.shape[1] == outputs)]
        for block in direct:
            layer = self.output_layer(linear)
            assert layer is not None
            total = total + (
                block.as_outputs(layer.variance) if marginal else layer.covariance[:, 0]
            )
        if hidden := [b for b in self.blocks if b.is_layer and b not in direct]:
            for block, g in zip(hidden, linear.stacked_signals(hidden, linear.axes()), strict=True):
                a = _rotated(linear, block, parts[block])
                total = total + _hidden(parts[block], a, g, marginal)
        if others := [b for b in self.blocks if not b.is_layer]:
            for block, j in zip(others, linear.jacobians(others, linear.axes()), strict=True):
                total = total + _products((j * parts[block].variance.sqrt()).flatten(2), marginal)
        return total


@dataclass(frozen=True, eq=False)
class JointGaussian(WeightGaussian):
    """One covariance over all the blocks, end to end."""

    covariance: DenseCovariance | WoodburyCovariance

    def draw(self, n: int, generator: torch.Generator) -> list[Tensor]:
        return self._split(self.covariance.draw(n, generator))

    def solve(self, vectors: Sequence[Tensor]) -> list[Tensor]:
        return self._split(self.covariance.solve(self._joined(vectors)))

    def values_per_row(self, outputs: int) -> int:
        return outputs * (outputs + 6 * sum(block.size for block in self.blocks))

    def spread(self, linear: Linearisation, marginal: bool) -> Tensor:
        jacobian = self._joined(linear.jacobians(self.blocks, linear.axes()))
        prior, explained = self.covariance.factors(jacobian)
        total = _products(prior, marginal)
        return total if explained is None else total - _products(explained, marginal)

    def _joined(self, vectors: Sequence[Tensor]) -> Tensor:
        return torch.cat([v.flatten(-3) for v in vectors], -1).double()

    def _split(self, vectors: Tensor) -> list[Tensor]:
        parts = vectors.split([block.size for block in self.blocks], -1)
        return [v.unflatten(-1, b.shape) for v, b in zip(parts, self.blocks, strict=True)]


def _products(factor: Tensor, marginal: bool) -> Tensor:
    """Each row's inner products of the vectors in `factor` ``(O, N, P)``."""
    by_row = factor.transpose(0, 1)
    return by_row.square().sum(2) if marginal else by_row @ by_row.mT


def _rotated(linear: Linearisation, block: WeightBlock, part: KroneckerCovariance) -> Tensor:
    return _times(with_ones(block, linear.inputs(block)), part.right)


def _times(values: Tensor, basis: Tensor | None) -> Tensor:
    """`values` ``(..., groups, N, positions, width)`` in each group's `basis`."""
    return values if basis is None else (values.flatten(-3, -2) @ basis).view(values.shape)


def _hidden(part: KroneckerCovariance, a: Tensor, g: Tensor, marginal: bool) -> Tensor:
    """Another layer's share. With one position, its Jacobian is an outer product, never formed."""
    if a.shape[2] == 1:
        std = (a[:, :, 0].square() @ part.variance.mT + torch.finfo(a.dtype).tiny).sqrt()
        factor = _times(g, part.left)[:, :, :, 0] * std
        return _products(factor.transpose(1, 2).flatten(2), marginal)
    std, shares = part.variance.sqrt(), []
    for rows in budget.spans(a.shape[1], budget.BLOCK_BYTES // (len(g) * std.nbytes)):
        jacobian = outer(_times(g[:, :, rows], part.left), a[:, rows])
        shares.append(_products((jacobian * std).flatten(2), marginal))
    return torch.cat(shares)
