"""The covariance of an infinitely wide network's outputs (Neal 1995; Lee et al. 2018)."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from dubiety.network.trace import DenseLayer
from dubiety.processes import activations
from dubiety.runtime import budget, randomness


@dataclass(frozen=True, eq=False)
class LayerVariances:
    """The prior's variances, in float64."""

    inputs: Tensor  # (K,): of the first layer's weights, for each input
    weights: Tensor  # (L - 1,): of each later layer's, times its fan-in
    biases: Tensor  # (L,)


@dataclass(frozen=True, eq=False)
class NNGPKernel:
    """``k = bias + sum of inputs * x * x'``, then ``k = bias + weights * E[phi(u) phi(v)]``."""

    layers: tuple[DenseLayer, ...]
    variances: LayerVariances

    def __call__(self, left: Tensor, right: Tensor) -> Tensor:
        """The covariances ``(N, M)`` of rows ``(N, K)`` with rows ``(M, K)``."""
        return self.between(left, right, self.diagonals(left), self.diagonals(right))

    def between(self, left: Tensor, right: Tensor, ours: Tensor, theirs: Tensor) -> Tensor:
        """The same, given each side's `diagonals`. Rows go in blocks that stay in cache."""
        blocks, v = [], self.variances
        for rows in budget.spans(len(left), max(128, budget.BLOCK_BYTES // (16 * len(right)))):
            k = v.biases[0] + (left[rows] * v.inputs) @ right.T
            for i, (layer, weight, bias) in enumerate(self._later()):
                moment = activations.cross_moment(layer, k, ours[i, rows], theirs[i])
                k = torch.addcmul(bias, weight, moment)
            blocks.append(k)
        return torch.cat(blocks)

    def diagonals(self, x: Tensor) -> Tensor:
        """Each layer's variances ``(L, N)``; the last are the output's."""
        found = [self.variances.biases[0] + x.square() @ self.variances.inputs]
        for layer, weight, bias in self._later():
            found.append(bias + weight * activations.second_moment(layer, found[-1]))
        return torch.stack(found)

    def features(self, x: Tensor, width: int, generator: torch.Generator) -> Tensor:
        """Random features ``(N, F)`` of a finite network, whose products approach the kernel."""
        v = self.variances
        scaled, bias = x * v.inputs.sqrt(), v.biases[0]
        for layer, weight, next_bias in self._later():
            drawn = randomness.normal(x.new_empty(scaled.shape[1] + 1, width), generator)
            values = activations.function(layer)(scaled @ drawn[1:] + bias.sqrt() * drawn[0])
            scaled, bias = values * (weight / width).sqrt(), next_bias
        return torch.cat([scaled, bias.sqrt().expand(len(x), 1)], 1)

    def _later(self) -> Iterator[tuple[DenseLayer, Tensor, Tensor]]:
        """Each hidden layer, with the variances of the layer that reads it."""
        v = self.variances
        return zip(self.layers[:-1], v.weights, v.biases[1:], strict=True)
