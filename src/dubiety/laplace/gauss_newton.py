"""Measures ``H = sum over rows of J.T @ Fisher @ J``, whole or one block at a time."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from dubiety.data import Data
from dubiety.laplace.fisher import Fisher
from dubiety.laplace.gaussian import BlockGaussian, JointGaussian
from dubiety.laplace.linalg import dense, kronecker
from dubiety.laplace.structure import Scheme
from dubiety.laplace.sums import Blockwise, Whole
from dubiety.model.joint import Model
from dubiety.network.jacobians.kinks import Widths
from dubiety.network.jacobians.layers import WeightBlock
from dubiety.network.jacobians.linearisation import Linearisation, rows_at_once
from dubiety.runtime import budget, checkpoints, randomness
from dubiety.runtime.progress import Advance

# Chunks between the places where a pass can be taken up again.
_STRETCH = 32


@dataclass(frozen=True)
class Precision:
    """A curvature plus a prior's precision, factorised."""

    blocks: Sequence[WeightBlock]
    parts: list[kronecker.Damped] | dense.ByWeights | dense.ByRows

    def determined(self) -> Tensor:
        """The number of well-determined weights in each column of each block, end to end."""
        if isinstance(self.parts, list):
            return torch.cat([part.determined() for part in self.parts])
        each = self.parts.determined().split([block.size for block in self.blocks])
        return torch.cat(
            [v.view(-1, b.shape[2]).sum(0) for v, b in zip(each, self.blocks, strict=True)]
        )

    def log_det(self) -> float:
        """The log of the prior's volume over the posterior's, twice."""
        parts = self.parts if isinstance(self.parts, list) else [self.parts]
        return sum(part.log_det() for part in parts)

    def inverse(self) -> BlockGaussian | JointGaussian:
        if isinstance(self.parts, list):
            return BlockGaussian(list(self.blocks), [part.inverse() for part in self.parts])
        return JointGaussian(list(self.blocks), self.parts.inverse())


@dataclass(frozen=True)
class Curvature:
    """A part for each block; or else ``J (R, D)`` if ``R < D``, and otherwise ``J.T @ J``."""

    blocks: Sequence[WeightBlock]
    parts: list[kronecker.Kronecker | kronecker.Diagonal] | Tensor

    @property
    def rank(self) -> int:
        """An upper bound."""
        if isinstance(self.parts, list):
            return sum(block.size for block in self.blocks)
        return len(self.parts)

    def plus(self, precision: Tensor, scale: float = 1.0) -> Precision:
        """``scale * H + diag(precision)``, with a `precision` for each column of each block."""
        columns = precision.split([block.shape[2] for block in self.blocks])
        if isinstance(self.parts, list):
            pairs = zip(self.parts, columns, strict=True)
            return Precision(self.blocks, [kronecker.Damped(h, p, scale) for h, p in pairs])
        each = [p.expand(b.shape).flatten() for p, b in zip(columns, self.blocks, strict=True)]
        form = dense.ByRows if len(self.parts) < self.parts.shape[1] else dense.ByWeights
        return Precision(self.blocks, form(self.parts, torch.cat(each), scale))


_Chunk = tuple[slice, Linearisation, Fisher]


def measure(
    model: Model,
    scheme: Scheme,
    h: Tensor,
    widths: Widths,
    generator: torch.Generator,
    advance: Advance,
) -> tuple[Curvature, float]:
    """The curvature and the log likelihood, at the weights that the network holds."""
    network, ranks, outputs = model.network, model.data.ranks, math.prod(model.network.output_shape)
    own = randomness.seeded(randomness.next_seed(generator) + ranks.rank, network.device)
    total = (Whole if scheme.structure == "full" else Blockwise)(model, scheme, own)
    held = outputs * (outputs + 2 * network.size) if scheme.structure == "full" else 6 * outputs
    size, fit = rows_at_once(network, held), h.new_zeros((), dtype=torch.float64)

    def chunks(data: Data, blocks: Sequence[WeightBlock], counts: bool) -> Iterator[_Chunk]:
        for rows in budget.spans(len(data), size):
            batch = data[rows]
            linear = Linearisation(network, blocks, batch.x, widths if blocks else ())
            if counts:
                value = model.log_likelihood(linear.output[None].double(), h[None].double(), batch)
                fit.add_(value[0] / model.batch_factor(len(batch)) + 0 * linear.output.sum())
                advance(len(batch))
            fisher = Fisher.of(model.likelihood, linear.output, batch.y, h)
            yield rows, linear, fisher.weighted(batch.weight)

    with checkpoints.unsynchronised():
        for data in checkpoints.resuming(model.data.chunks(_STRETCH * size), total, own, fit):
            if not scheme.skips_rows:
                for _, linear, fisher in chunks(data, scheme.blocks, True):
                    total.add(linear, fisher, len(model.data))
                continue
            traces = torch.cat([fisher.diagonal.sum(1) for _, _, fisher in chunks(data, [], True)])
            kept, counts = _informative(traces, own)
            among = len(model.data) * len(kept) // len(data)
            for rows, linear, fisher in chunks(data[kept], scheme.blocks, False):
                total.add(linear, fisher.weighted(counts[rows]), among)
    model.predictor.require_finite(fit := ranks.sum(fit))
    return Curvature(scheme.blocks, total.parts(ranks)), float(fit)


def _informative(traces: Tensor, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """A sample of rows that leaves out most with little curvature, and how often each counts.

    A row that is classified with confidence adds almost nothing. The sample is unbiased.
    """
    chances = (2 * traces / traces.mean()).nan_to_num(1.0).clamp(max=1)
    kept = torch.bernoulli(chances, generator=generator).nonzero()[:, 0]
    return kept, 1 / chances[kept]
